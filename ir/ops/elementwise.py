"""Ops that compute each element of the result from the same element of their operands."""

from ..module import Instruction
from ..shapes import Shape
from ..types import F32, F64, PRED, complex_of
from .rule import (
    RuleError,
    declared_array,
    require,
    require_equal,
    require_kind,
    rule,
    same_dims,
    shapes_of,
)

_INTEGER = "signed unsigned"
_ANY = f"pred {_INTEGER} float complex"

UNARY_KINDS = {
    **dict.fromkeys(
        """acos acosh asin asinh atanh cbrt cosh cosine exp2 exponential exponential-minus-one log
        log2 log-plus-one logistic rsqrt sine sinh sqrt tan tanh real imag""".split(),
        "float complex",
    ),
    **dict.fromkeys(
        "ceil erf floor is-finite round-nearest-afz round-nearest-even".split(), "float"
    ),
    **dict.fromkeys(["abs", "sign"], "signed float complex"),
    **dict.fromkeys(["count-leading-zeros", "popcnt"], _INTEGER),
    "negate": f"{_INTEGER} float complex",
    "not": f"pred {_INTEGER}",
}
BINARY_KINDS = {
    **dict.fromkeys("add subtract multiply divide power maximum minimum".split(), _ANY),
    **dict.fromkeys(["and", "or", "xor"], f"pred {_INTEGER}"),
    **dict.fromkeys(
        "mulhi shift-left shift-right-arithmetic shift-right-logical".split(), _INTEGER
    ),
    "remainder": f"{_INTEGER} float",
    "atan2": "float complex",
    "complex": "float",
}
"""The kinds of element that each opcode takes."""

ELEMENTWISE = frozenset(UNARY_KINDS | BINARY_KINDS) | frozenset(
    "compare select clamp fma convert reduce-precision stochastic-convert".split()
)
"""With a bitcast-convert between types of one width, these keep every element in its place."""


def is_elementwise(op: Instruction) -> bool:
    if op.opcode == "bitcast-convert":
        return op.shape.dims == op.operands[0].shape.dims
    return op.opcode in ELEMENTWISE and op.shape.is_array


def _common_shape(*shapes: Shape) -> Shape:
    if any(shape != shapes[0] for shape in shapes):
        raise RuleError(f"operands must have the same shape, not {list(shapes)}")
    return next((shape for shape in shapes if shape.dynamic), shapes[0])


@rule(" ".join(UNARY_KINDS), 1, optional="result_accuracy")
def _unary(op: Instruction) -> Shape:
    shape = op.operands[0].shape
    require_kind("the operand", shape.type, UNARY_KINDS[op.opcode])
    if op.opcode in ("abs", "real", "imag"):
        return shape.with_type(shape.type.component)
    return shape.with_type(PRED if op.opcode == "is-finite" else shape.type)


@rule(" ".join(BINARY_KINDS), 2)
def _binary(op: Instruction) -> Shape:
    shape = _common_shape(*shapes_of(op))
    require_kind("the operands", shape.type, BINARY_KINDS[op.opcode])
    if op.opcode != "complex":
        return shape.with_type(shape.type)
    require(shape.type in (F32, F64), f"the parts must be f32 or f64, not {shape.type}")
    return shape.with_type(complex_of(shape.type))


@rule("fma", 3)
def _fma(op: Instruction) -> Shape:
    shape = _common_shape(*shapes_of(op))
    require_kind("the operands", shape.type, "float")
    return shape.with_type(shape.type)


@rule("compare", 2, "direction", "type order")
def _compare(op: Instruction) -> Shape:
    shape = _common_shape(*shapes_of(op))
    allowed = {
        "float": ("FLOAT", "TOTALORDER"),
        "complex": ("FLOAT",),
        "signed": ("SIGNED",),
    }.get(shape.type.kind, ("UNSIGNED",))
    if op.attr("type") not in (None, *allowed):
        raise RuleError(f"type={op.attr('type')} cannot compare {shape.type}")
    return shape.with_type(PRED)


@rule("select", 3)
def _select(op: Instruction) -> Shape:
    condition, *choices = shapes_of(op)
    shape = _common_shape(*choices)
    require_equal("the condition's type", condition.type, PRED)
    if condition.dims:
        same_dims([condition, shape])
    return shape.with_type(shape.type)


@rule("clamp", 3)
def _clamp(op: Instruction) -> Shape:
    low, shape, high = shapes_of(op)
    for limit in (low, high):
        require_equal("a limit", limit, shape if limit.dims else Shape(shape.type))
    return shape.with_type(shape.type)


@rule("convert", 1)
def _convert(op: Instruction) -> Shape:
    return op.operands[0].shape.with_type(declared_array(op).type)


@rule("bitcast-convert", 1)
def _bitcast_convert(op: Instruction) -> Shape:
    shape, target = op.operands[0].shape, declared_array(op).type
    old, new = (8 if t is PRED else t.bits for t in (shape.type, target))
    require(max(old, new) % min(old, new) == 0, f"{shape.type} does not divide into {target}")
    if old == new:
        return shape.with_type(target)
    if old > new:
        return Shape(target, (*shape.dims, old // new))
    require_equal("the operand's last dimension", list(shape.dims[-1:]), [new // old])
    return Shape(target, shape.dims[:-1])


@rule("reduce-precision", 1, "exponent_bits mantissa_bits")
def _reduce_precision(op: Instruction) -> Shape:
    shape = op.operands[0].shape
    require_kind("the operand", shape.type, "float")
    require(op.attr("exponent_bits") >= 1, "exponent_bits must be at least 1")
    require(op.attr("mantissa_bits") >= 0, "mantissa_bits must not be negative")
    return shape.with_type(shape.type)


@rule("stochastic-convert", 2)
def _stochastic_convert(op: Instruction) -> Shape:
    shape, random = shapes_of(op)
    same_dims([shape, random])
    require_kind("the operand", shape.type, "float")
    require_kind("the random bits", random.type, "unsigned")
    require_equal("the width of the random bits", random.type.bits, shape.type.bits)
    return shape.with_type(declared_array(op).type)
