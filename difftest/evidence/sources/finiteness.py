"""Refutes a NaN or an infinity in a place where the program is far from making one.

Sound bounds often allow it: with excess precision, `x - x` need not be 0, and its exponential
then need not be finite. Nobody can use such a result, so it fails.
"""

import numpy as np

from ....ref.numerics import native
from ..compare import far_mismatch
from ..noise import FIRM
from ..observation import Observation, ResultArray
from ..outcomes import Outcome, Refuted, Unknown


def by_finiteness(run: Observation, array: ResultArray) -> Outcome:
    """An overflow that rounding, flushing or an allowed rewrite of one op can cause is excused."""
    expected = run.expected
    if not array.is_newly_non_finite or array.actual.shape != array.reference.shape:
        return Unknown()
    is_new = ~np.isfinite(native(array.actual)) & np.isfinite(native(array.reference))
    spread = array.pick(expected.spreads(expected.profile, FIRM))
    wrong = is_new & spread.far_out(array.actual)
    if not wrong.any() or spread.is_residue or array.pick(expected.overflows):
        return Unknown("not finite")
    name = expected.names[array.number]
    return Refuted("finiteness", (far_mismatch(name, array.actual, array.reference, wrong),))
