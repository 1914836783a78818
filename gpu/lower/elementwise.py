"""The C++ for one element of each elementwise op."""

from ...ir import Instruction
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.types import BF16, F16, F32, F64, PRED, ElementType, element_type
from ..analysis.indexing import Index, Indices, linearize
from ..codegen.code import Code
from ..codegen.elements import Elements, emits, emits_pairs, unsupported
from ..codegen.scalars import (
    converted,
    ctype,
    decoded,
    encoded,
    from_bits,
    integer_ops,
    is_narrow_float,
    literal,
    to_bits,
    working_type,
)

_FLOAT = {
    **{
        name: f"{name}({{0}})"
        for name in """acos acosh asin asinh atanh cbrt ceil cosh erf exp2
        floor log log2 rsqrt sinh sqrt tan tanh""".split()
    },
    **{name: f"float_{name}({{0}})" for name in ("abs", "negate", "sign", "logistic")},
    **{name: f"float_{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    "add": "{0} + {1}",
    "atan2": "atan2({0}, {1})",
    "cosine": "cos({0})",
    "divide": "{0} / {1}",
    "exponential": "exp({0})",
    "exponential-minus-one": "expm1({0})",
    "imag": "0.f",
    "log-plus-one": "log1p({0})",
    "multiply": "{0} * {1}",
    "power": "pow({0}, {1})",
    "real": "{0}",
    "remainder": "fmod({0}, {1})",
    "round-nearest-afz": "round({0})",
    "round-nearest-even": "rint({0})",
    "sine": "sin({0})",
    "subtract": "{0} - {1}",
}
_PRED = {
    **dict.fromkeys(["or", "add", "maximum"], "{0} | {1}"),
    **dict.fromkeys(["and", "multiply", "minimum"], "{0} & {1}"),
    **dict.fromkeys(["xor", "subtract"], "{0} != {1}"),
    **dict.fromkeys(["divide", "power"], "{0} | !{1}"),
    "not": "!{0}",
}
_RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def arithmetic(e: Elements, opcode: str, element: ElementType, *operands: str) -> str:
    """Apply an op to values of type `element`."""
    name, arguments = opcode.replace("-", "_"), ", ".join(operands)
    if element is PRED:
        return e.let(PRED, _PRED[opcode].format(*operands))
    if element.is_integer:
        name += "_" * (name in ("not", "and", "or", "xor"))
        return e.let(element, f"{integer_ops(element)}::{name}({arguments})")
    if element.is_complex:
        result = element.component if opcode in ("abs", "real", "imag") else element
        return e.let(result, f"complex_{name}({arguments})")
    if opcode == "complex":
        return e.let(element_type(f"c{2 * element.bits}"), f"{{{arguments}}}")
    if opcode in ("abs", "negate") and is_narrow_float(element) and "fnu" not in element.name:
        sign = 1 << element.bits - 1
        return e.let(
            element, f"{arguments} & {sign - 1}" if opcode == "abs" else f"{arguments} ^ {sign}"
        )
    values = [_decode(e, element, x) for x in operands]
    if opcode == "is-finite":
        return e.let(PRED, f"isfinite({values[0]})")
    return e.let(element, encoded(element, _FLOAT[opcode].format(*values)))


def _decode(e: Elements, element: ElementType, x: str) -> str:
    return e.let(F32, decoded(element, x)) if is_narrow_float(element) else x


def _operands(e: Elements, op: Instruction, index: Indices) -> list[str]:
    return [e.at(x, index if x.shape.dims else ()) for x in op.operands]


@emits(" ".join(UNARY_KINDS | BINARY_KINDS))
def _arithmetic(e: Elements, op: Instruction, index: Indices) -> str:
    return arithmetic(e, op.opcode, op.operands[0].shape.type, *_operands(e, op, index))


def _halves(code: Code, word: str) -> list[str]:
    word = code.let("u32", word)
    return [code.let("u16", f"u16({word})"), code.let("u16", f"u16({word} >> 16)")]


def rounded_pair(code: Code, element: ElementType, low: str, high: str) -> list[str]:
    """Two f32 values as f16 or bf16."""
    return _halves(code, f"to_{element}x2({low}, {high})")


@emits_pairs(" ".join(_FLOAT.keys() - {"abs", "negate", "real", "imag"} | {"convert"}))
def _in_pairs(code: Code, op: Instruction, operands: list[list[str]]) -> list[str] | None:
    element, source = op.shape.type, op.operands[0].shape.type
    if element not in (F16, BF16):
        return None
    if op.opcode == "convert":
        return rounded_pair(code, element, *operands[0]) if source is F32 else None
    if op.opcode in ("add", "subtract", "multiply"):
        words = ", ".join(f"paired({low}, {high})" for low, high in operands)
        return _halves(code, f"{op.opcode}_{element}x2({words})")
    lanes = ([code.let("float", decoded(element, x[n])) for x in operands] for n in range(2))
    return rounded_pair(code, element, *(_FLOAT[op.opcode].format(*lane) for lane in lanes))


@emits("fma")
def _fma(e: Elements, op: Instruction, index: Indices) -> str:
    element = op.shape.type
    values = ", ".join(_decode(e, element, x) for x in _operands(e, op, index))
    function = "fma_to_odd" if is_narrow_float(element) else "fma"
    return e.let(element, encoded(element, f"{function}({values})"))


def _rank(element: ElementType, x: str) -> str:
    if element.name.endswith("fnu"):
        return x
    rank = f"float_rank<{element.bits}>({to_bits(element, x)})"
    return f"({x} == 128 ? -1 : int({rank}))" if element.name.endswith("fnuz") else rank


@emits("compare")
def _compare(e: Elements, op: Instruction, index: Indices) -> str:
    element, direction, (a, b) = (
        op.operands[0].shape.type,
        op.attr("direction"),
        _operands(e, op, index),
    )
    if element.is_complex:
        a, b = (b, a) if direction[0] == "G" else (a, b)
        equal, less = f"complex_equal({a}, {b})", f"complex_less({a}, {b})"
        tests = {"EQ": equal, "NE": f"!{equal}", "LT": less, "GT": less}
        return e.let(PRED, tests.get(direction, f"{less} || {equal}"))
    total = element.is_float and (op.attr("type") == "TOTALORDER" or op.attr("order") == "TOTAL")
    a, b = (_rank(element, x) if total else _decode(e, element, x) for x in (a, b))
    return e.let(PRED, f"{a} {_RELATIONS[direction]} {b}")


@emits("select")
def _select(e: Elements, op: Instruction, index: Indices) -> str:
    return e.let(op.shape.type, "{} ? {} : {}".format(*_operands(e, op, index)))


@emits("clamp")
def _clamp(e: Elements, op: Instruction, index: Indices) -> str:
    low, x, high = _operands(e, op, index)
    return arithmetic(
        e, "minimum", op.shape.type, high, arithmetic(e, "maximum", op.shape.type, x, low)
    )


@emits("convert")
def _convert(e: Elements, op: Instruction, index: Indices) -> str:
    return e.let(
        op.shape.type,
        converted(op.operands[0].shape.type, op.shape.type, e.at(op.operands[0], index)),
    )


def _words(element: ElementType, x: str) -> list[str]:
    if element.bits == 128:
        return [f"bit_cast<u64>({x}.re)", f"bit_cast<u64>({x}.im)"]
    return [f"u64({to_bits(element, x)})"]


@emits("bitcast-convert")
def _bitcast_convert(e: Elements, op: Instruction, index: Indices) -> str:
    x, target = op.operands[0], op.shape.type
    old, new = (8 if t is PRED else t.bits for t in (x.shape.type, target))
    if old == new:
        value = e.at(x, index)
        return (
            value
            if x.shape.type is target
            else e.let(target, from_bits(target, to_bits(x.shape.type, value)))
        )
    if old > new:
        words, shift = _words(x.shape.type, e.at(x, index[:-1])), index[-1] * new
        word = f"({shift} < 64 ? {words[0]} : {words[-1]})"
        return e.let(target, from_bits(target, f"({word} >> ({shift % 64}))"))
    first = linearize(index, op.shape.dims) * (new // old)
    parts = [
        _words(x.shape.type, e.at_position(x, first + Index(constant=n)))[0]
        for n in range(new // old)
    ]
    words = [
        " | ".join(
            f"{part} << {n * old}" for n, part in enumerate(parts[start : start + 64 // old])
        )
        for start in range(0, len(parts), 64 // old)
    ]
    if new == 128:
        return e.let(target, f"{{{from_bits(F64, words[0])}, {from_bits(F64, words[1])}}}")
    return e.let(target, from_bits(target, words[0]))


@emits("reduce-precision")
def _reduce_precision(e: Elements, op: Instruction, index: Indices) -> str:
    element, stored = op.shape.type, e.at(op.operands[0], index)
    wide, info = working_type(element), element.finfo
    exponent_bits, mantissa_bits = op.attr("exponent_bits"), op.attr("mantissa_bits")
    x = value = _decode(e, element, stored)
    if mantissa_bits < info.nmant:
        odd_bias = str(mantissa_bits > 0 or info.minexp % 2 == 0).lower()
        rounded = (
            f"float_round_off<u{wide.bits}>({x}, {wide.finfo.nmant - mantissa_bits}, {odd_bias})"
        )
        if info.minexp > wide.finfo.minexp:  # The type's subnormals are normal numbers in f32.
            unit = literal(wide, 2.0 ** (info.minexp - mantissa_bits))
            rounded = (
                f"fabs({x}) < {literal(wide, 2.0**info.minexp)} ? "
                f"rint({x} / {unit}) * {unit} : {rounded}"
            )
        value = e.let(wide, rounded)
    if exponent_bits < info.nexp:
        top = 1 << exponent_bits - 1
        limits = [literal(wide, v) for v in (2.0**top, float("inf"), 2.0 ** (2 - top), 0)]
        magnitude = "fabs({0}) >= {1} ? {2} : fabs({0}) < {3} ? {4} : {0}".format(value, *limits)
        value = e.let(wide, f"copysign({magnitude}, {value})")
    nan = stored if mantissa_bits else encoded(element, literal(wide, float("inf")))
    return e.let(element, f"{x} != {x} ? {nan} : {ctype(element)}({encoded(element, value)})")


@emits("stochastic-convert")
def _stochastic_convert(e: Elements, op: Instruction, index: Indices) -> str:
    if not op.shape.type.is_integer:
        raise unsupported(op, f"XLA defines no stochastic-convert to {op.shape.type}")
    source, (stored, random) = op.operands[0].shape.type, _operands(e, op, index)
    x = e.let(F64, converted(source, F64, stored))
    whole = e.let(F64, f"trunc(fabs({x}))")
    threshold = f"Int<u64, 64>::saturate((fabs({x}) - {whole}) * {literal(F64, 2.0**source.bits)})"
    rounded = e.let(F64, f"copysign({whole} + ({random} < {threshold}), {x})")
    return e.let(op.shape.type, converted(F64, op.shape.type, rounded))
