"""Asks whether rounding explains why a result is not what its step-by-step copy gave.

In a narrow type, a fault of fusion can be smaller than the noise of the whole program. Rounding
differently, however, trades the copy's rounding errors for others. Projected on the difference,
the copy's own error then accounts for half of it, and for all of it if the result kept excess
precision. A fault is added on top of the copy's errors, so they account for none of it.
"""

import numpy as np

from ....ir import HloError
from ....ref.numerics import Array, native, type_of, widest
from ....ref.running import execute
from ...bounds.interval import unit_roundoff
from ...bounds.pieces import blocks
from ...process.progress import doing
from ..noise import with_precise_sums
from ..observation import Observation, ResultArray
from ..outcomes import Outcome, Unknown

_LEAST_SHARE = 0.3
_RARE = 0.02
"""So few elements may differ by one ULP because a sum in f32 was taken in another order."""


def _exact(run: Observation) -> list[object] | None:
    if "exact" not in run.memo:
        doing("running the reference in f64")
        try:
            run.memo["exact"] = execute(run.expected.module, run.expected.device_args, f64=True)
        except HloError:
            run.memo["exact"] = None
    return run.memo["exact"]


@np.errstate(all="ignore")
def _is_explained(actual: Array, copy: Array, exact: Array) -> bool:
    ulp = 2.01 * unit_roundoff(type_of(actual))
    along = squares = differing = far = 0
    for at in blocks(actual.shape):
        result, centre, right = (widest(native(x[at])) for x in (actual, copy, exact))
        is_finite = np.isfinite(result) & np.isfinite(centre) & np.isfinite(right)
        change = (result - centre)[is_finite]
        along += np.vdot(change, (right - centre)[is_finite]).real
        squares += np.vdot(change, change).real
        differing += np.count_nonzero(change)
        far += np.count_nonzero(np.abs(change) > ulp * np.abs(centre[is_finite]))
    are_rare_flips = not far and differing <= max(1, _RARE * actual.size)
    return bool(are_rare_flips or along >= _LEAST_SHARE * squares)


def _may_be_tf32(run: Observation, array: ResultArray) -> bool:
    """Where TF32 is the coarsest rounding, the result may have it though the copy has none."""
    expected, profile = run.expected, run.expected.profile
    is_coarsest = expected.unit(with_precise_sums(profile)) < expected.unit(profile)
    return is_coarsest and array.error <= array.pick(expected.spreads(profile)).noise


def by_agreement_with_copy(run: Observation, array: ResultArray) -> Outcome:
    """This source never proves or refutes. It can only be adverse."""
    steps = run.steps(seeks_proof=True)
    if not steps or array.equals(steps.results) or run.subject is not run.expected.module:
        return Unknown()
    if steps.needs_liberties and _may_be_tf32(run, array):
        return Unknown()
    if not (results := _exact(run)):
        return Unknown()
    copy, exact = (np.asarray(array.within(x)) for x in (steps.results, results))
    is_comparable = copy.shape == exact.shape == array.actual.shape
    if not is_comparable or _is_explained(array.actual, copy, exact):
        return Unknown()
    return Unknown("differs from copy", is_adverse=True)
