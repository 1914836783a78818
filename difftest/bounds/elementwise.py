"""Bounds for elementwise ops. Where the operands are points and the op is exact, so is the
result.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.types import F16, PRED, ElementType
from ...ref.numerics import Array, convert, native, total_order_key, widest
from ...ref.ops.dynamic import common_extent
from ...ref.ops.elementwise import TRANSCENDENTAL, arithmetic, is_total_order
from .complex import complex_op
from .interpreter import IntervalInterpreter, are_exact, bounds
from .interval import (
    Interval,
    Value,
    computed,
    hull,
    join,
    not_a_number,
    of,
    rounded,
    spacing,
    unknown,
    unless,
    where,
    widened,
)
from .real import fused_multiply_add, real_op

_ROUNDS = frozenset("add subtract multiply divide sqrt".split())
_MONOTONIC_ON_INTEGERS = frozenset("maximum minimum sign".split())


def intervals(op: Instruction, operands: Sequence[Any]) -> list[Interval]:
    return list(map(of, common_extent(op, operands)))


def _all_points(operands: Sequence[Interval]) -> Array:
    return reduce(np.logical_and, (x.is_point for x in operands))


def _integer_op(opcode: str, operands: Sequence[Interval]) -> Interval:
    element = operands[0].type

    def at(*ends: Array) -> Array:
        return native(arithmetic(opcode, element, *(convert(end, element) for end in ends)))

    low, high = at(*(x.low for x in operands)), at(*(x.high for x in operands))
    result = Interval(element, low, high, np.zeros(low.shape, bool))
    if opcode == "power" and element.kind == "signed":
        # XLA's evaluator gives 0 for a negative power of -1, and its compilers give ±1.
        is_open = (operands[0].low == -1) & (operands[1].low < 0)
        sign = np.where(operands[1].low & 1, -1, 1).astype(low.dtype)
        result = where(is_open, hull(result, Interval(element, sign, sign, result.nan)), result)
    if opcode in _MONOTONIC_ON_INTEGERS or (element is PRED and opcode in ("and", "or")):
        return result
    return unless(~_all_points(operands), result)


def _is_open_division(run: IntervalInterpreter, x: Interval, y: Interval) -> Array:
    # Even where 0 / 0 is defined, a simplifier may have replaced x / x with 1.
    if run.profile.defines_integer_overflow:
        return (x.low == 0) & (y.low == 0) & run.profile.rewrites_algebra
    return (y.low == 0) | ((x.low == x.type.limits[0]) & (y.low == -1))


def _complex_op(run: IntervalInterpreter, opcode: str, operands: Sequence[Interval]) -> Interval:
    element = operands[0].type
    if opcode in ("real", "imag"):
        return operands[0].parts[opcode == "imag"]
    if opcode in ("add", "subtract", "negate"):
        real, imag = (
            compute(run, opcode, *parts) for parts in zip(*(x.parts for x in operands), strict=True)
        )
        return join(real, imag, element)
    if opcode in ("maximum", "minimum"):
        x, y = operands
        greater, less = x.low.real > y.high.real, x.high.real < y.low.real
        picked = where(greater == (opcode == "maximum"), x, y)
        return unless(x.nan | y.nan, where(greater | less, picked, hull(x, y)))
    return complex_op(run, opcode, *operands)


def _is_exact(run: IntervalInterpreter, opcode: str, element: ElementType) -> bool:
    """Say whether the operands' values determine the result exactly."""
    if element.is_complex:
        return opcode in ("real", "imag", "negate") or (
            opcode in ("add", "subtract") and not run.outward
        )
    if not element.is_float:
        return opcode not in ("power", "divide", "remainder")
    no_nan = element.bits < 8 and opcode in ("divide", "sqrt", "remainder")
    return not (
        no_nan
        or opcode in TRANSCENDENTAL
        or opcode in ("maximum", "minimum")
        or (opcode in _ROUNDS and run.outward)
        or run.profile.inexactness(opcode, element)
    )


def compute(run: IntervalInterpreter, opcode: str, *operands: Interval) -> Interval:
    """Bound a unary or binary op whose result has its operands' type, or their component type."""
    element = operands[0].type
    if element.is_complex:
        return _complex_op(run, opcode, operands)
    if not element.is_float:
        result = _integer_op(opcode, operands)
        is_division = opcode in ("divide", "remainder")
        return unless(_is_open_division(run, *operands), result) if is_division else result
    if opcode in ("real", "imag"):
        return (
            operands[0] if opcode == "real" else of(convert(np.zeros(operands[0].shape), element))
        )
    result = real_op(run.profile, opcode, *operands)
    # The result is exact, except that either of +0 and -0 may win.
    if opcode in ("maximum", "minimum"):
        return result
    if _is_exact(run, opcode, element):
        return where(
            _all_points(operands),
            of(arithmetic(opcode, element, *(x.sample for x in operands))),
            result,
        )
    if run.profile.goes_through_f16(element):
        return widened(result, spacing(result.magnitude, F16) * ~result.is_point)
    return result


@bounds(" ".join(UNARY_KINDS | BINARY_KINDS))
def _arithmetic(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Value:
    if are_exact(*operands) and _is_exact(run, op.opcode, op.operands[0].shape.type):
        value = run.exact(op, *operands)
        return value if op.opcode in ("real", "imag", "complex") else computed(value)
    x, *rest = intervals(op, operands)
    if op.opcode == "complex":
        return join(x, rest[0], op.shape.type)
    if op.opcode == "is-finite":
        return _truth(x.is_finite, ~x.must_be_nan & (x.low < np.inf) & (x.high > -np.inf))
    return compute(run, op.opcode, x, *rest)


@bounds("fma")
def _fma(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Value:
    element = op.shape.type
    is_determined = not run.outward and element.bits >= 8
    if is_determined and are_exact(*operands):
        return computed(run.exact(op, *operands))
    given = intervals(op, operands)
    result = fused_multiply_add(run.profile, *given)
    if is_determined:
        return where(_all_points(given), of(run.exact(op, *(x.sample for x in given))), result)
    if run.profile.goes_through_f16(element):
        return widened(result, spacing(result.magnitude, F16))
    return result


def _truth(certain: Array, possible: Array) -> Interval:
    return Interval(
        PRED, np.asarray(certain), np.asarray(possible), np.zeros(np.shape(certain), bool)
    )


@bounds("compare")
def _compare(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Value:
    if are_exact(*operands):
        return run.exact(op, *operands)
    (x, y), direction = intervals(op, operands), op.attr("direction")
    if x.type.is_complex:
        apart = x.low.real > y.high.real, x.high.real < y.low.real
        decided = _all_points([x, y]) | ((apart[0] | apart[1]) & ~x.nan & ~y.nan)
        return unless(~decided, of(run.exact(op, x.sample, y.sample)))
    nan, total = x.nan | y.nan, is_total_order(op) and x.type.is_float
    # Comparing a value with itself is a test for NaN.
    if op.operands[0] is op.operands[1] and direction in ("EQ", "NE") and not total:
        return _truth(x.must_be_nan, nan) if direction == "NE" else _truth(~nan, ~x.must_be_nan)
    (a, b), (c, d) = (
        [total_order_key(convert(end, v.type)) if total else end for end in (v.low, v.high)]
        for v in ((y, x) if direction[0] == "G" else (x, y))
    )
    if direction in ("EQ", "NE"):
        certain, possible = (a == d) & (b == c) & ~nan, (a <= d) & (c <= b)
        result = _truth(certain, possible) if direction == "EQ" else _truth(~possible, ~certain)
    else:
        relation = np.less if direction[1] == "T" else np.less_equal
        result = _truth(relation(b, c) & ~nan, relation(a, d))
    return unless(nan, result) if total else result


@bounds("select")
def _select(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Value:
    if are_exact(*operands):
        return run.exact(op, *operands)
    condition, x, y = intervals(op, operands)
    return where(condition.is_point, where(condition.low, x, y), hull(x, y))


@bounds("clamp")
def _clamp(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Value:
    low, x, high = intervals(op, operands)
    return compute(run, "minimum", compute(run, "maximum", x, low), high)


def converted(run: IntervalInterpreter, x: Interval, target: ElementType) -> Interval:
    source = x.type
    if source is target:
        return x
    if target.is_complex:
        real, imag = (
            x.parts
            if source.is_complex
            else (x, of(np.zeros(x.shape, source.dtype if not source.is_float else float)))
        )
        return join(
            converted(run, real, target.component), converted(run, imag, target.component), target
        )
    if source.is_complex:
        real, imag = (converted(run, part, target) for part in x.parts)
        return compute(run, "or", real, imag) if target is PRED else real
    if target is PRED:
        return _truth(
            (x.low > 0) | (x.high < 0) | x.must_be_nan, (x.low != 0) | (x.high != 0) | x.nan
        )
    exact = of(convert(x.low, target))
    if target.is_float:
        # Quantising is the whole point of a conversion to 8 bits or fewer.
        may_skip = run.outward and (
            run.profile.skips_conversions or (source.is_float and target.bits > 8)
        )
        is_long = source.is_integer and source.bits == 64
        ends = [
            widest(convert(end, target) if is_long and not may_skip else end)
            for end in (x.low, x.high)
        ]
        result = where(
            x.must_be_nan,
            not_a_number(target),
            rounded(target, ends[0], ends[1], x.nan, may_skip),
        )
        loses_sign = (x.low == 0) & target.name.endswith("fnuz")
        settled = x.is_point & ~x.nan & ~(((exact.low != x.low) | loses_sign) & may_skip)
        return where(
            settled, exact, unless((np.isnan(ends[0]) | np.isnan(ends[1])) & ~x.nan, result)
        )
    result = Interval(target, exact.low, native(convert(x.high, target)), exact.nan)
    if source.is_float and not run.profile.defines_integer_overflow:
        least, greatest = map(float, target.limits)
        return unless(x.nan | (np.trunc(x.low) < least) | (x.high >= greatest + 1), result)
    if source.is_float:
        return where(x.nan, hull(result, of(np.zeros((), target.dtype))), result)
    fits = (
        (widest(x.low) >= target.limits[0])
        & (widest(x.high) < float(target.limits[1] + 1))
        & (result.low <= result.high)
    )
    return unless(~(fits | x.is_point), result)


@bounds("convert")
def _convert(run: IntervalInterpreter, op: Instruction, x: Value) -> Value:
    target = op.shape.type
    is_determined = run.profile.defines_integer_overflow and not run.outward
    if are_exact(x) and is_determined and not (target.is_float and target.bits < 8):
        return computed(run.exact(op, x))
    return converted(run, of(x), target)


@bounds("reduce-precision")
def _reduce_precision(run: IntervalInterpreter, op: Instruction, value: Value) -> Value:
    x = of(value)
    low, high = (of(run.exact(op, convert(end, x.type))) for end in (x.low, x.high))
    result = Interval(x.type, low.low, high.high, x.nan | low.nan | high.nan)
    # With no mantissa, NaN becomes an infinity in the evaluator, and stays NaN elsewhere.
    return unless((x.nan & (op.attr("mantissa_bits") == 0)) | (low.nan != high.nan), result)


@bounds("stochastic-convert")
def _stochastic_convert(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Value:
    x, random = intervals(op, operands)
    return unless(~_all_points([x, random]), of(run.exact(op, x.sample, random.sample)))


def reinterpreted(run: IntervalInterpreter, op: Instruction, value: Value) -> Value:
    """A result is known where all the bits that it is made of are."""
    if are_exact(value):
        return run.exact(op, value)
    x = of(value)
    doubtful = ~x.is_point | x.nan
    if x.type.bits * x.low.size != op.shape.type.bits * op.shape.size and PRED not in (
        x.type,
        op.shape.type,
    ):
        return unknown(op.shape.type, op.shape.dims)
    # Send through a mask with every bit of each doubtful element set.
    mask = np.repeat(
        np.ravel(doubtful) * np.uint8(0xFF >> max(0, 8 - x.type.bits)), x.type.dtype.itemsize
    )
    moved = np.ascontiguousarray(
        run.exact(op, mask.astype(np.uint8).view(x.type.dtype).reshape(x.shape))
    )
    result = of(run.exact(op, x.sample))
    return unless(
        moved.reshape(-1).view(np.uint8).reshape(*result.shape, moved.itemsize).max(-1) > 0, result
    )


bounds("bitcast-convert")(reinterpreted)
