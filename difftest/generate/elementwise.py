"""Steps for elementwise ops."""

from typing import Any

from ...ir import Instruction, Shape
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.types import PRED, TYPES, ElementType, element_type
from .choices import grouped
from .draft import Draft, ancestors, generates, produces
from .relatives import applied, partner
from .swarm import ANY, ARRAY_TYPES, INTEGER, NUMBER, REAL

DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_STANDARD_TYPES = "f32 s32 f16 bf16 f64 s8 s16 s64 u8 u16 u32 u64 pred".split()
_LOGICAL = ("and", "or", "xor")


@generates(" ".join(UNARY_KINDS))
def _unary(d: Draft, opcode: str) -> None:
    d.keep(d.b.op(opcode, d.operand(UNARY_KINDS[opcode])))


@generates(" ".join(BINARY_KINDS))
def _binary(d: Draft, opcode: str) -> None:
    # Otherwise every comparison would turn the rest of a chain to logic.
    takes_pred = opcode in _LOGICAL or d.chance(PRED in d.swarm.types)

    def allowed(element: ElementType) -> bool:
        if element is PRED:
            return takes_pred
        return opcode != "complex" or element.bits >= 32

    x = d.operand(BINARY_KINDS[opcode].replace("pred", "pred" * allowed(PRED)), allowed=allowed)
    d.keep(d.b.op(opcode, *[x, partner(d, x)][:: -1 if d.chance(0.35) else 1]))


@generates("fma")
def _fma(d: Draft, opcode: str) -> None:
    x = d.operand("float")
    d.keep(d.b.op(opcode, *d.shuffled([x, partner(d, x), partner(d, x)])))


@produces("negate not abs exponential sqrt add subtract multiply divide maximum minimum and")
def _elementwise_result(d: Draft, opcode: str, shape: Shape) -> Instruction | None:
    kinds = UNARY_KINDS.get(opcode) or BINARY_KINDS[opcode]
    if shape.type.kind not in kinds or (shape.type.is_complex and opcode == "abs"):
        return None
    return applied(d, opcode, d.source(shape))


def _compared(d: Draft, x: Instruction, y: Instruction) -> Instruction:
    order = {"type": "TOTALORDER"} if x.shape.type.is_float and d.chance(0.2) else {}
    return d.b.op("compare", *d.shuffled([x, y]), direction=d.pick(DIRECTIONS), **order)


@generates("compare")
def _compare(d: Draft, _: str) -> None:
    x = d.operand()
    d.keep(_compared(d, x, partner(d, x)))


@produces("compare")
def _comparison(d: Draft, _: str, shape: Shape) -> Instruction | None:
    if shape.type is not PRED:
        return None
    compared = shape.with_type(d.element(NUMBER))
    return _compared(d, d.source(compared), d.like(compared))


@grouped
def _condition(d: Draft, x: Instruction, y: Instruction) -> Instruction:
    """The predicate often tests the very values that it chooses between, or their positions."""
    habits, dims = {"any": 8, "both": 5, "first": 4, "positions": 3}, x.shape.dims
    habit = d.weighted(habits) if d.allows("compare") else "any"
    if habit == "both":
        return _compared(d, x, y)
    if habit == "first":
        return _compared(d, x, partner(d, x))
    if habit == "positions" and dims:
        element = d.element(INTEGER)
        first, second = (d.b.iota(element, dims, d.below(len(dims))) for _ in range(2))
        return _compared(d, first, second if d.chance(0.3) else d.splat(first.shape))
    return d.like(Shape(PRED, () if d.chance(0.15) else dims))


@generates("select")
def _select(d: Draft, _: str) -> None:
    x = d.operand()
    if x.shape.type is PRED and d.chance(0.8):
        tested = [y for y in ancestors(x, 2) if y.shape.dims == x.shape.dims]
        fresh = not tested or d.chance(0.4)
        y = d.like(x.shape.with_type(d.element())) if fresh else d.pick(tested)
        d.keep(d.b.op("select", x, *d.shuffled([y, partner(d, y)])))
        return
    y = partner(d, x)
    d.keep(d.b.op("select", _condition(d, x, y), *d.shuffled([x, y])))


@produces("select")
def _selection(d: Draft, _: str, shape: Shape) -> Instruction:
    x, y = d.source(shape), d.splat(shape)
    return d.b.op("select", d.source(shape.with_type(PRED)), *d.shuffled([x, y]))


@generates("clamp")
def _clamp(d: Draft, _: str) -> None:
    x = d.operand(REAL)
    low, high = (
        d.like(x.shape.with_dims(())) if d.chance(0.35) else partner(d, x) for _ in range(2)
    )
    d.keep(d.b.op("clamp", low, x, high))


@grouped
def _other_type(d: Draft, near: ElementType) -> ElementType:
    """The target is often the same kind of number, since only then may a convert be exact."""
    names = _STANDARD_TYPES if d.usually(0.7) else ARRAY_TYPES
    alike = [n for n in names if TYPES[n].is_integer == near.is_integer and n != "pred"]
    return d.element() if d.chance(0.2) else d.any_element(alike if d.chance(0.5) else names)


@generates("convert")
def _convert(d: Draft, opcode: str) -> None:
    # There are many pairs of types, and one more conversion in a kernel costs next to nothing.
    is_table = d.chance(0.3)
    x = d.edge_values(d.any_element(_STANDARD_TYPES)) if is_table else d.operand()
    own = x.shape.type
    earlier = [y.shape.type for y in ancestors(x) if y.shape.type is not own]
    for _ in range(d.integer(1, 5) if is_table else 1):
        with d.group():
            target = d.pick(earlier) if d.chance(0.4) and earlier else _other_type(d, own)
            # By way of a type that may or may not lose something.
            midway = d.b.convert(x, _other_type(d, own)) if d.chance(0.4) else x
            d.keep(d.b.op(opcode, midway, result_type=target))


@produces("convert")
def _conversion(d: Draft, _: str, shape: Shape) -> Instruction:
    return d.b.convert(d.source(shape.with_type(_other_type(d, shape.type))), shape.type)


@generates("bitcast-convert")
def _bitcast_convert(d: Draft, _: str) -> None:
    x = d.operand(ANY.removeprefix("pred "), most=d.room(2048), allowed=lambda t: t.bits != 6)
    bits, dims = x.shape.type.bits, x.shape.dims
    widths = [bits, bits, bits // 2, bits // 4, *(bits * n for n in dims[-1:] * 2 if n > 1)]
    choices = [
        t.name
        for width in widths
        for t in TYPES.values()
        if t.bits == width and t.is_array and t is not PRED and t.bits != 6
    ]
    d.keep(d.b.op("bitcast-convert", x, result_type=d.any_element([x.shape.type.name, *choices])))


@generates("reduce-precision")
def _reduce_precision(d: Draft, _: str) -> None:
    x = d.operand("float", allowed=lambda t: t.bits >= 8 and not t.name.endswith("fnu"))
    info = x.shape.type.finfo
    bits: dict[str, Any] = {
        "exponent_bits": d.pick([d.integer(1, info.nexp + 1), info.nexp, 5]),
        "mantissa_bits": d.pick([d.integer(0, info.nmant + 1), info.nmant, 2]),
    }
    d.keep(d.b.op("reduce-precision", x, **bits))


@generates("stochastic-convert")
def _stochastic_convert(d: Draft, _: str) -> None:
    x = d.operand("float", allowed=lambda t: t.bits >= 8)
    random = d.like(x.shape.with_type(element_type(f"u{x.shape.type.bits}")))
    d.keep(d.b.op("stochastic-convert", x, random, result_type=d.element(INTEGER)))
