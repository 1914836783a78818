"""Steps for elementwise ops."""

from typing import Any

from ...ir import Shape
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.types import PRED, TYPES, element_type
from .draft import ANY, INTEGER, REAL, Draft, generates

DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


@generates(" ".join(UNARY_KINDS))
def _unary(d: Draft, opcode: str) -> None:
    d.keep(d.b.op(opcode, d.operand(UNARY_KINDS[opcode])))


@generates(" ".join(BINARY_KINDS))
def _binary(d: Draft, opcode: str) -> None:
    x = d.operand(BINARY_KINDS[opcode], allowed=lambda t: opcode != "complex" or t.bits >= 32)
    d.keep(d.b.op(opcode, *d.shuffled([x, x if d.chance(0.1) else d.like(x.shape)])))


@generates("compare")
def _compare(d: Draft, _: str) -> None:
    x = d.operand()
    order = {"type": "TOTALORDER"} if x.shape.type.is_float and d.chance(0.3) else {}
    d.keep(d.b.op("compare", x, d.like(x.shape), direction=d.random.choice(DIRECTIONS), **order))


@generates("select")
def _select(d: Draft, _: str) -> None:
    x = d.operand()
    condition = d.like(Shape(PRED, () if d.chance(0.1) else x.shape.dims))
    d.keep(d.b.op("select", condition, *d.shuffled([x, d.like(x.shape)])))


@generates("clamp")
def _clamp(d: Draft, _: str) -> None:
    x = d.operand(REAL)
    low, high = (d.like(x.shape.with_dims(()) if d.chance(0.5) else x.shape) for _ in range(2))
    d.keep(d.b.op("clamp", low, x, high))


@generates("convert")
def _convert(d: Draft, _: str) -> None:
    target = (
        d.element() if d.chance(0.5) else d.random.choice([t for t in TYPES.values() if t.is_array])
    )
    d.keep(d.b.op("convert", d.operand(), result_type=target))


@generates("bitcast-convert")
def _bitcast_convert(d: Draft, _: str) -> None:
    x = d.operand(ANY.removeprefix("pred "), most=2048, allowed=lambda t: t.bits != 6)
    bits, dims = x.shape.type.bits, x.shape.dims
    widths = [bits, bits, bits // 2, bits // 4, *(bits * n for n in dims[-1:] if n > 1)]
    choices = [
        t
        for width in widths
        for t in TYPES.values()
        if t.bits == width and t.is_array and t is not PRED and t.bits != 6
    ]
    d.keep(d.b.op("bitcast-convert", x, result_type=d.random.choice(choices)))


@generates("reduce-precision")
def _reduce_precision(d: Draft, _: str) -> None:
    x = d.operand("float", allowed=lambda t: t.bits >= 8 and not t.name.endswith("fnu"))
    info = x.shape.type.finfo
    bits: dict[str, Any] = {
        "exponent_bits": d.random.randint(1, info.nexp + 1),
        "mantissa_bits": d.random.randint(0, info.nmant + 1),
    }
    d.keep(d.b.op("reduce-precision", x, **bits))


@generates("stochastic-convert")
def _stochastic_convert(d: Draft, _: str) -> None:
    x = d.operand("float", allowed=lambda t: t.bits >= 8)
    random = d.like(x.shape.with_type(element_type(f"u{x.shape.type.bits}")))
    d.keep(d.b.op("stochastic-convert", x, random, result_type=d.element(INTEGER)))
