"""Instructions that compute registers from registers.

`operation(opcode)` gives the types in which an instruction reads its operands, and a function of
arrays with one element per thread (or one for all).
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from . import floats
from .errors import PtxError
from .floats import Array

DTYPES: dict[str, np.dtype[Any]] = {
    **{
        f"{ptx}{n}": np.dtype(f"{kind}{n // 8}")
        for ptx, kind in ("bu", "uu", "si")
        for n in (8, 16, 32, 64)
    },
    **{f"f{n}": np.dtype(f"f{n // 8}") for n in (16, 32, 64)},
    "bf16": np.dtype("u2"),
    **dict.fromkeys(["tf32", "f16x2", "bf16x2"], np.dtype("u4")),
    "pred": np.dtype(bool),
}
HELD_AS_BITS = frozenset(["bf16", "tf32", "f16x2", "bf16x2"])
"""Float types that NumPy lacks. Nothing may do integer arithmetic on them by mistake."""
U32, F32, F64, PRED = (DTYPES[name] for name in ("u32", "f32", "f64", "pred"))
_ROUNDINGS = frozenset(["rn", "rz", "rm", "rp"])


class Operation(NamedTuple):
    reads: list[np.dtype[Any]]
    compute: Callable[..., Any]


class Form:
    """An opcode's parts. Each modifier must be taken, so that none is silently ignored."""

    def __init__(self, opcode: str) -> None:
        self.opcode = opcode
        self.name, *parts = opcode.split(".")
        self.types = [part for part in parts if part in DTYPES]
        self.modifiers = [part for part in parts if part not in DTYPES]

    @property
    def dtype(self) -> np.dtype[Any]:
        if not self.types:
            raise self.unknown()
        return DTYPES[self.types[-1]]

    def take(self, choices: Any) -> str | None:
        for modifier in self.modifiers:
            if modifier in (choices.split() if isinstance(choices, str) else choices):
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *modifiers: str) -> None:
        if not all(map(self.take, modifiers)):
            raise self.unknown()

    def unknown(self) -> PtxError:
        return PtxError(f"the simulator does not implement {self.opcode}")

    def finish(self) -> None:
        if self.modifiers:
            raise self.unknown()


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _widened(x: Array) -> Array:
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def multiply_high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_widened(a) * b >> 8 * a.itemsize).astype(a.dtype)
    a_low, b_low = _unsigned(a) & 0xFFFFFFFF, _unsigned(b) & 0xFFFFFFFF
    a_high, b_high = a >> 32, b >> 32
    first = a_high * b_low.view(a.dtype) + (a_low * b_low >> 32).view(a.dtype)
    second = a_low.view(a.dtype) * b_high + (first & 0xFFFFFFFF)
    return a_high * b_high + (first >> 32) + (second >> 32)


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, a, np.fmod(a, np.where((b == 0) | (b == -1), 1, b)))


def _divide(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // np.where(b == 0, 1, b))


def _shift(shift: Callable[..., Array], a: Array, count: Array) -> Array:
    # NumPy, like PTX, shifts everything out when the count reaches the width.
    return shift(a, np.minimum(count, 64).astype(a.dtype))


def _bit_length(a: Array) -> Array:
    high, low = (np.frexp(half.astype(F64))[1] for half in (a.astype("u8") >> 32, a.astype(U32)))
    return np.where(high, high + 32, low).astype(U32)


def _bit_field_extract(a: Array, start: Array, length: Array) -> Array:
    width, start, length = 8 * a.itemsize, start & 0xFF, length & 0xFF
    spare = width - np.minimum(length, width)
    field = _shift(
        np.right_shift, _shift(np.left_shift, _shift(np.right_shift, a, start), spare), spare
    )
    return np.where(length == 0, 0, field)


def _bit_field_insert(field: Array, base: Array, start: Array, length: Array) -> Array:
    mask = _shift(
        np.left_shift, ~_shift(np.left_shift, ~np.zeros_like(base), length & 0xFF), start & 0xFF
    )
    return base & ~mask | _shift(np.left_shift, field, start & 0xFF) & mask


def _reverse_bits(a: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(a.byteswap()).view(np.uint8))
    return np.packbits(bits, bitorder="little").view(a.dtype)


def _permute_bytes(a: Array, b: Array, selectors: Array) -> Array:
    pool, result = b.astype("u8") << 32 | a, np.zeros(1, U32)
    for n in range(4):
        selector = selectors >> 4 * n
        byte = (pool >> 8 * (selector & 7)).astype(U32) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * n
    return result


def _lookup_table(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros(1, U32)
    for row in range(8):
        if table[0] >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (
                c if row & 1 else ~c
            )
    return result


_INTEGER: dict[str, tuple[str, Callable[..., Any]]] = {
    # In each signature, t is the instruction's type, u is u32 and p is a predicate.
    "add": ("tt", np.add),
    "sub": ("tt", np.subtract),
    "div": ("tt", _divide),
    "rem": ("tt", _remainder),
    "min": ("tt", np.minimum),
    "max": ("tt", np.maximum),
    "neg": ("t", np.negative),
    "abs": ("t", np.abs),
    "and": ("tt", np.bitwise_and),
    "or": ("tt", np.bitwise_or),
    "xor": ("tt", np.bitwise_xor),
    "not": ("t", np.invert),
    "shl": ("tu", partial(_shift, np.left_shift)),
    "shr": ("tu", partial(_shift, np.right_shift)),
    "popc": ("t", lambda a: np.bitwise_count(a).astype(U32)),
    "clz": ("t", lambda a: 8 * a.itemsize - _bit_length(a)),
    "bfind": ("t", lambda a: _bit_length(_unsigned(np.where(a < 0, ~a, a))) - 1),
    "brev": ("t", _reverse_bits),
    "bfe": ("tuu", _bit_field_extract),
    "bfi": ("ttuu", _bit_field_insert),
    "prmt": ("ttt", _permute_bytes),
    "lop3": ("tttt", _lookup_table),
}


def _packed_dot(form: Form) -> Operation:
    """dp4a multiplies bytes by bytes; dp2a, half-words by the low or high two bytes."""
    count, skipped = (4, 0) if form.name == "dp4a" else (2, 2 * (form.take("lo hi") == "hi"))

    def field(x: Array, bits: int, n: int) -> Array:
        return (x << 32 - bits * (n + 1) >> 32 - bits).view(U32)

    def compute(a: Array, b: Array, total: Array) -> Array:
        for n in range(count):
            total = total + field(a, 32 // count, n) * field(b, 8, skipped + n)
        return total

    return Operation([DTYPES[form.types[0]], form.dtype, U32], compute)


def _integer(form: Form) -> Operation:
    dtype = form.dtype
    if form.name in ("dp2a", "dp4a"):
        return _packed_dot(form)
    if form.name in ("mul", "mad"):
        half = form.take("lo hi wide") or "lo"
        product = {"lo": np.multiply, "hi": multiply_high, "wide": lambda a, b: _widened(a) * b}[
            half
        ]
        if form.name == "mul":
            return Operation([dtype, dtype], product)
        total = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}") if half == "wide" else dtype
        return Operation([dtype, dtype, total], lambda a, b, c: product(a, b) + c)
    if form.name == "shf":
        left, wraps = form.take("l r") == "l", form.take("wrap clamp") == "wrap"

        def funnel(low: Array, high: Array, count: Array) -> Array:
            count = count & 31 if wraps else np.minimum(count, 32)
            return ((high.astype("u8") << 32 | low) >> (32 - count if left else count)).astype(U32)

        return Operation([U32] * 3, funnel)
    if form.name not in _INTEGER:
        raise form.unknown()
    signature, compute = _INTEGER[form.name]
    return Operation([dtype if letter == "t" else U32 for letter in signature], compute)


def _extreme(largest: bool, propagates_nan: bool, a: Array, b: Array) -> Array:
    """-0 counts as less than +0."""
    pair = (np.maximum, np.minimum) if propagates_nan else (np.fmax, np.fmin)
    tied = _unsigned(a) & _unsigned(b) if largest else _unsigned(a) | _unsigned(b)
    return np.where(a == b, tied.view(a.dtype), pair[not largest](a, b))


_NEAREST = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
}
_DIRECTED: dict[str, tuple[int, Callable[..., Array]]] = {
    "add": (2, floats.add),
    "sub": (2, lambda a, b, mode: floats.add(a, -b, mode)),
    "mul": (2, floats.multiply),
    "div": (2, floats.divide),
    "sqrt": (1, floats.square_root),
    "rcp": (1, lambda a, mode: 1 / a if mode == "rn" else floats.divide(np.ones_like(a), a, mode)),
    "fma": (3, floats.fma),
    "mad": (3, floats.fma),
}
_APPROXIMATE: dict[str, Callable[..., Array]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sqrt": np.sqrt,
    "div": np.divide,
}
_EXACT = {
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    "copysign": (2, lambda a, b: np.copysign(b, a)),
}
_CLASSES: dict[str, Callable[..., Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "notanumber": np.isnan,
    "number": lambda a: ~np.isnan(a),
}


def _approximation(name: str, coarse: bool, *operands: Array) -> Array:
    """Correctly rounded, where hardware is within a few ULP. The coarse f64 forms keep 20 bits."""
    if coarse:
        cut = np.uint64(0xFFFFFFFF00000000)
        return (_unsigned(_APPROXIMATE[name]((_unsigned(operands[0]) & cut).view(F64))) & cut).view(
            F64
        )
    return _APPROXIMATE[name](*(x.astype(F64) for x in operands)).astype(operands[0].dtype)


def _saturate(x: Array) -> Array:
    return np.where(x > 0, np.minimum(x, 1), 0).astype(x.dtype)


def _with_modes(form: Form, reads: list[np.dtype[Any]], compute: Callable[..., Array]) -> Operation:
    """Apply `.ftz` and `.sat`."""
    flushes, saturates = form.take("ftz"), form.take("sat")
    if not (flushes or saturates):
        return Operation(reads, compute)

    def flushed(x: Array) -> Array:
        return floats.flush(x) if flushes and x.dtype in (F32, F64) else x

    def modal(*operands: Array) -> Array:
        result = flushed(compute(*map(flushed, operands)))
        return _saturate(result) if saturates and result.dtype.kind == "f" else result

    return Operation(reads, modal)


def _floating(form: Form) -> Operation:
    name, dtype = form.name, form.dtype
    if dtype not in (F32, F64):
        raise form.unknown()
    if form.take("approx full") and name in _APPROXIMATE:
        coarse = dtype == F64 and "ftz" in form.modifiers
        count, compute = 2 if name == "div" else 1, partial(_approximation, name, coarse)
    elif name in _DIRECTED:
        mode, (count, compute) = form.take(_ROUNDINGS) or "rn", _DIRECTED[name]
        compute = (
            _NEAREST[name] if mode == "rn" and name in _NEAREST else partial(compute, mode=mode)
        )
    elif name in ("min", "max"):
        count, compute = 2, partial(_extreme, name == "max", bool(form.take("NaN")))
    elif name == "testp" and (kind := form.take(_CLASSES)):
        count, compute = 1, _CLASSES[kind]
    elif name in _EXACT:
        count, compute = _EXACT[name]
    else:
        raise form.unknown()
    return _with_modes(form, [dtype] * count, compute)


_COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _comparison(form: Form) -> Operation:
    relation, joiner = form.take(_COMPARISONS), form.take("and or xor")
    if not relation or HELD_AS_BITS.intersection(form.types):
        raise form.unknown()
    test, reads = _COMPARISONS[relation], [form.dtype] * 2
    if joiner:
        join = _INTEGER[joiner][1]
        return _with_modes(form, [*reads, PRED], lambda a, b, c: join(test(a, b), c))
    if form.name == "set":
        result = DTYPES[form.types[0]]
        true = np.ones(1, result) if result.kind == "f" else ~np.zeros(1, result)
        return _with_modes(form, reads, lambda a, b: true * test(a, b))
    return _with_modes(form, reads, test)


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _float_to_integer(x: Array, dtype: np.dtype[Any]) -> Array:
    limits, wide = np.iinfo(dtype), x.astype(F64)
    result = np.where((wide > limits.min) & (wide < float(limits.max)), wide, 0).astype(dtype)
    result[wide <= limits.min], result[wide >= float(limits.max)] = limits.min, limits.max
    if x.dtype == F64 or dtype.itemsize == 8:  # For these, the manual gives NaN the top bit alone.
        _unsigned(result)[np.isnan(wide)] = 1 << 8 * dtype.itemsize - 1
    return result


def _conversion_of_bits(form: Form) -> Operation:
    if form.types == ["f32", "bf16"]:
        return Operation([form.dtype], floats.from_bfloat16)
    target = form.types[0]
    mode = form.take("rna rn rz" if target == "tf32" else "rn rz")
    if form.dtype != F32 or mode is None:
        raise form.unknown()
    if target == "tf32":
        return Operation([F32], partial(floats.to_tf32, mode=mode))

    def half(x: Array) -> Array:
        if target == "f16x2":
            return _unsigned(floats.narrow(x.astype(F64), np.float16, mode))
        return floats.to_bfloat16(x, mode)

    if target == "bf16":
        return Operation([F32], half)
    return Operation([F32, F32], lambda high, low: half(high).astype(U32) << 16 | half(low))


def _conversion(form: Form) -> Operation:
    if len(form.types) != 2:
        raise form.unknown()
    if HELD_AS_BITS.intersection(form.types):
        return _conversion_of_bits(form)
    (target_name, source_name), mode = form.types, form.take(_ROUNDINGS) or "rn"
    target, source = DTYPES[target_name], DTYPES[source_name]
    whole = _TO_WHOLE.get(form.take(_TO_WHOLE) or "", lambda x: x)
    if source.kind == "f" and target.kind == "f":
        return _with_modes(
            form, [source], lambda x: floats.narrow(whole(x).astype(F64), target, mode)
        )
    if source.kind == "f":
        return _with_modes(form, [source], lambda x: _float_to_integer(whole(x), target))
    if target.kind == "f":
        return _with_modes(form, [source], lambda x: floats.from_integer(x, target, mode))
    if form.take("sat"):
        low = max(np.iinfo(source).min, np.iinfo(target).min)
        high = min(np.iinfo(source).max, np.iinfo(target).max)
        return Operation([source], lambda x: np.clip(x, low, high).astype(target))
    return Operation([source], lambda x: x.astype(target))


@cache
def operation(opcode: str) -> Operation:
    form = Form(opcode)
    if form.name in ("mov", "cvta"):
        # Every space shares one range of addresses, so converting between them changes nothing.
        while form.name == "cvta" and form.take("to global shared local const"):
            pass
        found = Operation([form.dtype], lambda a: a)
    elif form.name == "selp":
        found = Operation([form.dtype, form.dtype, PRED], lambda a, b, p: np.where(p, a, b))
    elif form.name in ("setp", "set"):
        found = _comparison(form)
    elif form.name == "cvt":
        found = _conversion(form)
    elif form.dtype.kind == "f" or HELD_AS_BITS.intersection(form.types):
        found = _floating(form)
    else:
        found = _integer(form)
    form.finish()
    return found


def with_carry(opcode: str) -> tuple[Operation, bool]:
    """An add, sub or mad that reads or writes the carry flag, and whether it writes it.

    The function takes the incoming carry last, and returns the result and the outgoing carry.
    """
    form = Form(opcode)
    reads_carry, writes_carry = form.name.endswith("c"), bool(form.take("cc"))
    high, dtype = form.take("lo hi") == "hi", form.dtype
    form.finish()

    def compute(*operands: Array) -> tuple[Array, Array]:
        *terms, carry = operands
        if len(terms) == 3:
            terms = [(multiply_high if high else np.multiply)(terms[0], terms[1]), terms[2]]
        a, b, carry = _unsigned(terms[0]), _unsigned(terms[1]), carry & reads_carry
        if form.name.startswith("sub"):
            return a - b - carry, (a < b) | ((a == b) & carry)
        total = a + b + carry
        return total, (total < a) | ((total == a) & carry)

    return Operation([dtype] * (3 if form.name.startswith("mad") else 2), compute), writes_carry
