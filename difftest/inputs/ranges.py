"""The least and the greatest value that any element of an array can have, whatever the inputs.

This only has to show that one side of a choice cannot be reached, so it is coarse, and it ignores
NaNs. An integer's range has an infinite end where a loop moves it that way without a known limit.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...ir import ElementType, Instruction
from ...ir.types import PRED
from ...ref.numerics import Array, convert, native, widest
from ...ref.ops.elementwise import DIRECT, TRANSCENDENTAL
from ...ref.scalar import monoids

_INCREASING = frozenset(
    """asinh cbrt ceil erf exp2 exponential exponential-minus-one floor logistic round-nearest-afz
    round-nearest-even sign sinh tanh sqrt log log2 log-plus-one""".split()
)
_LEAST_ARGUMENT = {"sqrt": 0, "log": 0, "log2": 0, "log-plus-one": -1}
_FIXED = {"sine": (-1, 1), "cosine": (-1, 1), "rsqrt": (0, math.inf), "cosh": (1, math.inf)}
_AT_CORNERS: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": lambda a, b: a * b if a and b else 0,
    "maximum": max,
    "minimum": min,
}


class ValueRange(NamedTuple):
    low: float
    high: float


def whole_range(element: ElementType) -> ValueRange:
    is_whole = element.is_integer or element is PRED
    return ValueRange(*element.limits) if is_whole else ValueRange(-math.inf, math.inf)


def spanning(ranges: Iterable[ValueRange]) -> ValueRange:
    lows, highs = zip(*ranges, strict=True)
    return ValueRange(min(lows), max(highs))


@np.errstate(all="ignore")
def range_of_array(x: Array, element: ElementType) -> ValueRange:
    if element.is_complex or not x.size:
        return whole_range(element)
    return _fitted((native(x).min().item(), native(x).max().item()), element)


def _fitted(ends: Sequence[float], element: ElementType) -> ValueRange:
    """Round the ends to a type. Integers that may wrap around can have any value."""
    whole = whole_range(element)
    if element.is_float:
        ends = widest(convert(np.array(ends, np.float64), element)).tolist()
    if element.is_complex or any(math.isnan(end) for end in ends):
        return whole
    if any(math.isfinite(end) and not whole.low <= end <= whole.high for end in ends):
        return whole
    return ValueRange(min(ends), max(ends))


def _converted(op: Instruction, x: ValueRange) -> Sequence[float] | None:
    source, target = op.operands[0].shape.type, op.shape.type
    if op.opcode == "bitcast-convert":
        # Random floats are made by putting random bits under a fixed exponent.
        if not (source.is_integer and target.is_float and source.bits == target.bits >= 16):
            return None
        if not 0 <= x.low <= x.high < 1 << source.bits - 1:
            return None
        return widest(np.array(x, source.dtype).view(target.dtype)).tolist()
    if target is PRED:
        return (int(x.low > 0 or x.high < 0), 1)
    if target.is_integer and source.is_float:
        return [math.trunc(min(max(end, target.limits[0]), target.limits[1])) for end in x]
    return x


def _of_bits(
    opcode: str, element: ElementType, x: ValueRange, y: ValueRange
) -> Sequence[float] | None:
    if opcode == "and" and (natural := [v.high for v in (x, y) if v.low >= 0]):
        return 0, min(natural)
    if opcode in ("or", "xor") and min(x.low, y.low) >= 0:
        return max(x.low, y.low) * (opcode == "or"), min(x.high + y.high, element.limits[1])
    if opcode.startswith("shift-right") and 0 <= y.low <= y.high < element.bits:
        if x.low >= 0 and (opcode.endswith("logical") or x.high < 1 << element.bits - 1):
            return 0, x.high if math.isinf(x.high) else int(x.high) >> int(y.low)
        if opcode.endswith("logical") and y.low:
            return 0, (1 << element.bits - int(y.low)) - 1
    return None


def _of_two(op: Instruction, x: ValueRange, y: ValueRange) -> Sequence[float] | None:
    element, opcode = op.shape.type, op.opcode
    if opcode == "multiply" and op.operands[0] is op.operands[1]:
        return max(x.low, -x.high, 0) * max(x.low, -x.high, 0), max(a * a for a in x)
    if opcode in _AT_CORNERS:
        return [_AT_CORNERS[opcode](a, b) for a, b in itertools.product(x, y)]
    if opcode == "divide" and y.low > 0 and math.isfinite(y.high):
        if element.is_float:
            return [a / b for a, b in itertools.product(x, y)]
        return [
            a if math.isinf(a) else abs(a) // b * (1 if a > 0 else -1)
            for a, b in itertools.product(x, y)
        ]
    if opcode in ("divide", "power") and element.is_float and x.low >= 0:
        return (0, math.inf) if y.low >= 0 or opcode == "power" else None
    if opcode == "remainder" and y.low > 0:
        most = y.high - element.is_integer
        return max(min(x.low, 0), -most), min(max(x.high, 0), most)
    return _of_bits(opcode, element, x, y) if not element.is_float else None


def _of_one(op: Instruction, x: ValueRange) -> Sequence[float] | None:
    element, opcode = op.shape.type, op.opcode
    if opcode in ("convert", "bitcast-convert"):
        return _converted(op, x)
    if opcode == "abs":
        return max(x.low, -x.high, 0), max(-x.low, x.high)
    if opcode == "negate":
        return -x.high, -x.low
    if opcode in ("popcnt", "count-leading-zeros"):
        return 0, element.bits
    if opcode == "not" and element is PRED:
        return 1 - x.high, 1 - x.low
    if opcode in _INCREASING:
        inside = np.maximum(np.array(x, np.float64), _LEAST_ARGUMENT.get(opcode, -math.inf))
        ends = (TRANSCENDENTAL | DIRECT)[opcode](inside).tolist()
        return ends if element.is_float else list(map(int, ends))
    return _FIXED.get(opcode)


def _reduced(op: Instruction, leaf: int, operands: Sequence[ValueRange]) -> Sequence[float] | None:
    count, reducer = len(operands) // 2, op.attr("to_apply")
    x, init = operands[leaf], operands[count + leaf]
    opcodes, root = monoids(reducer), reducer.root
    if opcodes and opcodes[leaf] == "add":
        terms = op.operands[0].shape.size
        terms //= max(op.shape.leaves()[0].size, 1) if op.opcode == "reduce" else 1
        return init.low + min(x.low, 0) * terms, init.high + max(x.high, 0) * terms
    result = root.operands[leaf] if root.opcode == "tuple" else root
    picks = result.opcode in ("select", "maximum", "minimum") or op.shape.type is PRED
    if picks and set(result.operands[-2:]) <= set(reducer.parameters[leaf::count]):
        return spanning([x, init]) if result.opcode != "xor" else None
    return None


@np.errstate(all="ignore")
def range_of(op: Instruction, leaf: int, operands: Sequence[ValueRange]) -> ValueRange:
    """The range of one array that `op` computes from operands which are all arrays."""
    element, ends = op.shape.leaves()[leaf].type, None
    if any(x.shape.type.is_complex for x in op.operands):
        ends = (0, math.inf) if op.opcode == "abs" else None
    elif op.opcode == "iota":
        ends = 0, max(op.shape.dims[op.attr("iota_dimension")] - 1, 0)
    elif op.opcode in ("reduce", "reduce-window"):
        ends = _reduced(op, leaf, operands)
    elif op.opcode == "sort":
        ends = operands[leaf]
    elif op.opcode == "topk" or op.attr("custom_call_target") == "TopK":
        ends = (0, op.operands[0].shape.dims[-1] - 1) if leaf else operands[0]
    elif op.opcode == "clamp":
        ends = [min(max(x, low), high) for low, x, high in zip(*operands, strict=True)]
    elif op.shape.is_array and len(operands) in (1, 2):
        ends = (_of_one if len(operands) == 1 else _of_two)(op, *operands)
    return _fitted(ends, element) if ends and element.is_array else whole_range(element)
