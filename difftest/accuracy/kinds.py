"""Names how a step loses accuracy: by its own rounding, or by magnifying that of others."""

from typing import Any, Literal

import numpy as np

from ...ir import Instruction
from ...ir.ops import RULES
from ...ref.numerics import Array, convert, native, type_of, widest
from ..bounds.interval import is_inexact, unit_roundoff
from ..bounds.reduction import can_round
from ..evidence.measures import norm
from .steps import HUGE, Evaluation, gap, unmasked_error

Kind = Literal[
    "rounding",
    "rounded constant",
    "overflow",
    "underflow",
    "absorption",
    "narrow sum",
    "cancellation",
    "flipped comparison",
    "beyond rounding",
]

MEANINGS: dict[Kind, str] = {
    "rounding": "its result has few digits",
    "rounded constant": "a number in the source does not fit its type",
    "overflow": "its result is too large for its type",
    "underflow": "its result is too small for its type",
    "absorption": "the smaller operand is lost in the larger",
    "narrow sum": "the total is kept in few digits while it grows",
    "cancellation": "terms of about one size cancel, and leave their rounding errors",
    "flipped comparison": "a rounding error tips a choice the other way",
    "beyond rounding": "the backend's result is further off than rounding explains",
}

_CANCELLING = 16
"""A step cancels if it multiplies a relative error by this much."""
_ABSORBED = 8
"""An error of this fraction of the smaller operand has lost it."""
_BEYOND = 256
"""A backend that errs by more than this many roundings is taken to be wrong."""
_SUMS = frozenset(
    "reduce reduce-window scatter select-and-scatter all-reduce reduce-scatter scan".split()
)
_JUMPS = frozenset("floor ceil round-nearest-even round-nearest-afz sign".split())


def _adds_up(op: Instruction) -> bool:
    reducer = op.attr("scatter") or op.attr("to_apply")
    return op.opcode in _SUMS and can_round(reducer)


def rounded_constant(op: Instruction) -> str:
    """If the op converts a number to a float type that cannot hold it, say what that becomes."""
    if op.opcode != "convert" or op.operands[0].opcode != "constant" or not op.shape.is_scalar:
        return ""
    written = np.asarray(op.operands[0].attr("value"))
    with np.errstate(all="ignore"):
        before, after = (native(x).item() for x in (written, convert(written, op.shape.type)))
    is_rounded = op.shape.type.is_float and before == before != after
    return f"{before:.7g} becomes {after:.7g} in {op.shape.type}" if is_rounded else ""


def _mostly(credits: Array, is_so: Any) -> bool:
    weights = np.abs(credits)
    return bool(np.where(is_so, weights, 0).sum() > weights.sum() / 2)


def _terms(step: Evaluation, dims: tuple[int, ...]) -> list[Array]:
    """The sizes of what it adds, if that is all that it does."""
    sizes = [
        np.abs(widest(x.value)) for x in step.operands if step.op.opcode in ("add", "subtract")
    ]
    return sizes if all(x.shape == dims for x in sizes) else []


def own_kind(step: Evaluation, leaf: int, credits: Array, may_be_wrong: bool) -> Kind:
    """Classify the step's own rounding, by the elements that have most of the blame."""
    value, exact = step.results[leaf].value, step.exact[leaf]
    if not is_inexact(type_of(value)):
        return "beyond rounding" if may_be_wrong else "rounding"
    element = step.op.shape.leaves()[leaf].type
    element = element if type_of(value).bits > 32 else type_of(value)
    size, error = np.abs(exact), np.abs(gap(value, exact))
    unit, info = unit_roundoff(element), element.finfo
    is_sum = _adds_up(step.op) and element.bits < 32
    if _mostly(credits, (size > float(info.max)) | ((error >= HUGE) & is_sum)):
        return "overflow"
    if _mostly(credits, (size < float(info.smallest_normal)) & (error <= size)):
        return "underflow"
    if rounded_constant(step.op):
        return "rounded constant"
    if is_sum and _mostly(credits, error > 2 * unit * size):
        return "narrow sum"
    usual = norm(exact) / np.sqrt(exact.size)
    if may_be_wrong and _mostly(
        credits, error > min(_BEYOND * unit, 0.1) * np.maximum(size, usual)
    ):
        return "beyond rounding"
    if (terms := _terms(step, exact.shape)) and _mostly(
        credits, _ABSORBED * error >= np.minimum(*terms)
    ):
        return "absorption"
    return "overflow" if _mostly(credits, error >= HUGE) else "rounding"


def magnifying_kind(step: Evaluation, leaf: int, credits: Array) -> Kind | None:
    """Say how the step magnifies earlier errors. It passes `credits` on to its operands."""
    result, op = step.results[leaf], step.op
    floats = [x for x in step.operands if x.shadow is not None and is_inexact(type_of(x.value))]
    if not floats or op.opcode in ("while", "conditional"):
        return None
    if op.opcode in _JUMPS or not is_inexact(type_of(result.value)):
        return "flipped comparison"
    if terms := _terms(step, credits.shape):
        is_lost = np.maximum(*terms) > _CANCELLING * np.abs(result.truth)
        return "cancellation" if _mostly(credits, is_lost & np.isfinite(step.exact[leaf])) else None
    if _adds_up(op) or RULES[op.opcode].family == "linalg":
        passed = unmasked_error(step.exact[leaf], result.truth)
        before = max(unmasked_error(x.value, x.truth) for x in floats)
        if passed > _CANCELLING * before and np.isfinite(step.exact[leaf]).all():
            return "cancellation"
    return None
