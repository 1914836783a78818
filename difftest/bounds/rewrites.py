"""The algebra that a compiler may do on floats, as XLA's simplifier does.

Rounding outward already admits the value in exact arithmetic. A regrouped expression also has
rounding errors and overflows of its own, so the ops that could take part in one get more room. An
op with no such neighbour gets none.
"""

from collections.abc import Sequence

import numpy as np

from ...ir import Instruction
from ...ref.numerics import Array
from ..flows import Flows
from .interval import Interval, Value, of, spacing, unless, widened

_SUMS = frozenset(["add", "subtract"])
_POWERS = frozenset("multiply divide sqrt rsqrt power exponential log".split())
_LINEAR = frozenset(["dot", "convolution", "reduce"])
REWRITTEN = _SUMS | _POWERS


def _adds_a_constant(flows: Flows, op: Instruction) -> bool:
    return op.opcode in _SUMS and any(flows.may_be_constant(op, n) for n in range(2))


def _is_extreme(x: Interval) -> Array:
    """Whether a product or quotient of three such numbers could leave the type's range."""
    limit = 2.0 ** (x.type.finfo.maxexp // 3)
    return (
        ~x.must_be_nan & (x.magnitude != 0) & ~((x.magnitude < limit) & (x.magnitude > 1 / limit))
    )


def _ulp(x: Interval) -> Array:
    return spacing(x.magnitude, x.type)


def _regrouped_sum(operands: Sequence[Interval], result: Interval) -> Interval:
    """(x + a) + b as x + (a + b)."""
    size = np.maximum(operands[0].magnitude, operands[1].magnitude)
    overflows = np.isfinite(size) & (size > float(result.type.finfo.max) / 4)
    return unless(overflows, widened(result, spacing(size, result.type) * (size != 0)))


def _regrouped_product(op: Instruction, operands: Sequence[Interval], result: Interval) -> Interval:
    """(a / b) / c as a / (b c), exp(a) exp(b) as exp(a + b), log(a ^ b) as b log(a), and so on."""
    ulps = 1 + operands[0].magnitude if op.opcode == "exponential" else 1
    rounds = (result.magnitude != 0) & (~result.is_point | (op.opcode == "divide"))
    extreme = np.logical_or.reduce([_is_extreme(x) for x in (*operands, result)])
    return unless(extreme, widened(result, ulps * _ulp(result) * rounds))


def _by_reciprocal(divisor: Interval, result: Interval) -> Interval:
    info, size = divisor.type.finfo, divisor.magnitude
    is_exact = (divisor.is_point & (np.frexp(size)[0] == 0.5)) | (result.magnitude == 0)
    lost = (size > 1 / float(info.smallest_normal)) | (size < 2 / float(info.max))
    return unless(lost & np.isfinite(size) & (size != 0), widened(result, _ulp(result) * ~is_exact))


def with_rewrites(flows: Flows, op: Instruction, operands: Sequence[Value], result: Value) -> Value:
    """The result of an op in `REWRITTEN` on real floats."""
    neighbours = [*flows.producers(op), *flows.consumers(op)]
    if op.opcode in _SUMS:
        if _adds_a_constant(flows, op) and any(_adds_a_constant(flows, x) for x in neighbours):
            return _regrouped_sum(list(map(of, operands)), of(result))
        return result
    scales = op.opcode in ("multiply", "divide") and any(
        x.opcode == "broadcast" or x in flows.constants for x in flows.producers(op)
    )
    if any(x.opcode in _POWERS or (scales and x.opcode in _LINEAR) for x in neighbours):
        return _regrouped_product(op, list(map(of, operands)), of(result))
    if op.opcode == "divide" and scales:
        return _by_reciprocal(of(operands[1]), of(result))
    return result
