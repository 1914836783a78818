"""Refutes a NaN or an infinity in a place where the program is far from making one.

Sound bounds often allow it: with excess precision, `x - x` need not be 0, and its exponential
then need not be finite. Nobody can use such a result, so it fails.
"""

from typing import Any

import numpy as np

from ....ir import Module
from ....ir.values import flatten
from ....ref.interpreter import Interpreter
from ....ref.numerics import native
from ....ref.running import on_devices
from ...transform.onset import Onset, onset
from ...transform.runs import DeviceArgs
from ..compare import far_mismatch
from ..freedoms import may_overflow
from ..noise import RANGE_GAIN
from ..nonfinite import NonFinite
from ..observation import Observation, ResultArray
from ..outcomes import Outcome, Refuted, Unknown
from ..running import NoResult, run_backend

_REGROUPED = frozenset("multiply divide dot convolution reduce".split())
"""A compiler may move a factor through these ops, so that they overflow in place of their
operand."""


def _count(results: list[Any]) -> int:
    return sum(sum(NonFinite.of(x)) for x in flatten(tuple(results)))


def first_non_finite(run: Observation) -> Onset | None:
    """Return where the backend first makes a NaN or an infinity that the reference does not."""
    expected = run.expected

    def has_more(part: Module, args: DeviceArgs) -> bool:
        results = run_backend(run.backend, part, args)
        if isinstance(results, NoResult):
            return False
        return _count(results) > _count(on_devices(part, args, Interpreter))

    if "non-finite" not in run.memo and run.subject is expected.module and not expected.is_large:
        run.memo["non-finite"] = onset(expected.inlined, expected.device_args, has_more)
    return run.memo.get("non-finite")


def _is_allowed_overflow(run: Observation) -> bool:
    """Say whether one op's bounds, on the reference's own operands, already allow an overflow."""
    expected = run.expected
    if "overflows" not in run.memo:
        run.memo["overflows"] = may_overflow(
            expected.inlined, expected.device_args, expected.profile
        )
    if not (ops := run.memo["overflows"]) or not (found := first_non_finite(run)):
        return bool(ops)
    suspects = [found.op, *found.op.operands * (found.op.opcode in _REGROUPED)]
    return bool(found.op.called and found.op.opcode != "reduce") or not ops.isdisjoint(suspects)


def by_finiteness(run: Observation, array: ResultArray) -> Outcome:
    """An overflow that rounding, flushing or an allowed rewrite can cause is excused."""
    expected = run.expected
    if not array.is_newly_non_finite or array.actual.shape != array.reference.shape:
        return Unknown()
    is_new = ~np.isfinite(native(array.actual)) & np.isfinite(native(array.reference))
    spread = array.pick(expected.spreads(expected.profile, RANGE_GAIN))
    wrong = is_new & spread.far_out(array.actual)
    if not wrong.any() or spread.is_residue or _is_allowed_overflow(run):
        return Unknown("not finite")
    name = expected.names[array.number]
    return Refuted("finiteness", (far_mismatch(name, array.actual, array.reference, wrong),))
