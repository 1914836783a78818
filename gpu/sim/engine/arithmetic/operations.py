"""Instructions that compute registers from registers.

`operation(opcode)` gives the types in which an instruction reads its operands, and a function of
arrays with one element per thread (or one for all).
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from ...ptx.forms import (
    DTYPES,
    F32,
    F64,
    HELD_AS_BITS,
    PAIRS,
    PRED,
    ROUNDINGS,
    SHARED,
    U32,
    Form,
    Operation,
)
from . import floats
from .conversions import conversion
from .floats import Array, bits_of
from .small_floats import FORMATS, halves, on_pairs, paired

_HALVES = frozenset(["f16", "bf16", "f16x2", "bf16x2"])


def _widened(x: Array) -> Array:
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def multiply_high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_widened(a) * b >> 8 * a.itemsize).astype(a.dtype)
    a_low, b_low = bits_of(a) & 0xFFFFFFFF, bits_of(b) & 0xFFFFFFFF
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
    if count.size == 1:
        return shift(a, min(count.item(), 64))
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
    "bfind": ("t", lambda a: _bit_length(bits_of(np.where(a < 0, ~a, a))) - 1),
    "brev": ("t", _reverse_bits),
    "bfe": ("tuu", _bit_field_extract),
    "bfi": ("ttuu", _bit_field_insert),
    "prmt": ("ttt", _permute_bytes),
    "lop3": ("tttt", _lookup_table),
    "cnot": ("t", lambda a: (a == 0).astype(a.dtype)),
    "sad": ("ttt", lambda a, b, c: c + np.where(a < b, b - a, a - b)),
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


def _bit_range(form: Form) -> Operation:
    wraps = form.one_of("wrap clamp") == "wrap"

    def limited(count: Array) -> Array:
        return count & 31 if wraps else np.minimum(count, 32)

    if form.name == "szext":
        zero = np.zeros(1, U32)
        return Operation([form.dtype, U32], lambda a, n: _bit_field_extract(a, zero, limited(n)))
    ones = ~np.zeros(1, U32)
    return Operation(
        [U32, U32], lambda a, n: _bit_field_insert(ones, ~ones, limited(a), limited(n))
    )


def _integer(form: Form) -> Operation:
    dtype = form.dtype
    if form.name in ("dp2a", "dp4a"):
        return _packed_dot(form)
    if form.name in ("mul", "mad"):
        half = form.one_of("lo hi wide")
        product = {"lo": np.multiply, "hi": multiply_high, "wide": lambda a, b: _widened(a) * b}[
            half
        ]
        if form.name == "mul":
            return Operation([dtype, dtype], product)
        total = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}") if half == "wide" else dtype
        return Operation([dtype, dtype, total], lambda a, b, c: product(a, b) + c)
    if form.name == "shf":
        left, wraps = form.one_of("l r") == "l", form.one_of("wrap clamp") == "wrap"

        def funnel(low: Array, high: Array, count: Array) -> Array:
            count = count & 31 if wraps else np.minimum(count, 32)
            return ((high.astype("u8") << 32 | low) >> (32 - count if left else count)).astype(U32)

        return Operation([U32] * 3, funnel)
    if form.name in ("bmsk", "szext"):
        return _bit_range(form)
    if form.name == "bfind" and form.take("shiftamt"):
        find, top = _INTEGER["bfind"][1], 8 * dtype.itemsize - 1
        return Operation([dtype], lambda a: np.where(find(a) > top, find(a), top - find(a)))
    if form.name not in _INTEGER:
        raise form.unknown()
    signature, plain = _INTEGER[form.name]
    clamps = form.name in ("min", "max") and form.take("relu")
    compute = (lambda a, b: np.maximum(plain(a, b), 0)) if clamps else plain
    if form.types[0] in PAIRS:
        if form.name not in ("add", "min", "max"):
            raise form.unknown()
        half = DTYPES[form.types[0][:3]]
        return Operation([U32, U32], on_pairs(lambda a, b: compute(a.view(half), b.view(half))))
    return Operation([dtype if letter == "t" else U32 for letter in signature], compute)


def _extreme(largest: bool, propagates_nan: bool, a: Array, b: Array) -> Array:
    """-0 counts as less than +0."""
    pair = (np.maximum, np.minimum) if propagates_nan else (np.fmax, np.fmin)
    tied = bits_of(a) & bits_of(b) if largest else bits_of(a) | bits_of(b)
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
    # These two are additions on hardware, which leave an f64 NaN its sign.
    "neg": (1, lambda a: np.where(np.isnan(a), a, -a) if a.dtype == F64 else -a),
    "abs": (1, lambda a: np.where(np.isnan(a), a, np.abs(a)) if a.dtype == F64 else np.abs(a)),
    "copysign": (2, lambda a, b: np.copysign(b, a)),
}
_CLASSES: dict[str, Callable[..., Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "notanumber": np.isnan,
    "number": lambda a: ~np.isnan(a),
    "normal": lambda a: np.isfinite(a) & (floats.flush(a) == a),
    "subnormal": lambda a: np.isfinite(a) & (floats.flush(a) != a),
}


def _approximation(name: str, coarse: bool, *operands: Array) -> Array:
    """Correctly rounded, where hardware is within a few ULP. The coarse f64 forms keep 20 bits."""
    if coarse:
        cut = np.uint64(0xFFFFFFFF00000000)
        return (bits_of(_APPROXIMATE[name]((bits_of(operands[0]) & cut).view(F64))) & cut).view(F64)
    return _APPROXIMATE[name](*(x.astype(F64) for x in operands)).astype(operands[0].dtype)


def _fast_quotient(a: Array, b: Array) -> Array:
    """`div.approx` multiplies by a reciprocal, which it flushes."""
    return np.where(np.abs(b) > 2.0**126, a * (0 / b), a / b)


def _with_modes(form: Form, reads: list[np.dtype[Any]], compute: Callable[..., Array]) -> Operation:
    """Apply `.ftz` and `.sat`."""
    flushes, saturates = form.take("ftz"), form.take("sat")
    if not (flushes or saturates):
        return Operation(reads, compute)

    def flushed(x: Array) -> Array:
        return floats.flush(x) if flushes and x.dtype in (F32, F64) else x

    def modal(*operands: Array) -> Array:
        result = flushed(compute(*map(flushed, operands)))
        return floats.saturate(result) if saturates and result.dtype.kind == "f" else result

    return Operation(reads, modal)


def _floating(form: Form) -> Operation:
    name, dtype = form.name, form.dtype
    if name == "div" and dtype == F32 and form.take("approx"):
        count, compute = 2, _fast_quotient
    elif name in _APPROXIMATE and form.take("full" if name == "div" else "approx"):
        coarse = dtype == F64 and "ftz" in form.modifiers
        count, compute = 2 if name == "div" else 1, partial(_approximation, name, coarse)
    elif name in _DIRECTED:
        mode, (count, compute) = form.take(ROUNDINGS) or "rn", _DIRECTED[name]
        compute = (
            _NEAREST[name] if mode == "rn" and name in _NEAREST else partial(compute, mode=mode)
        )
    elif name in ("min", "max"):
        count, compute = 2, partial(_extreme, name == "max", bool(form.take("NaN")))
    elif name == "testp":
        count, compute = 1, _CLASSES[form.one_of(_CLASSES)]
    elif name in _EXACT:
        count, compute = _EXACT[name]
    else:
        raise form.unknown()
    reads, modal = _with_modes(form, [dtype] * count, compute)
    if dtype == F64 or name in ("testp", "copysign"):
        return Operation(reads, modal)
    return Operation(reads, lambda *operands: floats.with_hardware_nans(modal(*operands)))


_IN_F64: dict[str, tuple[int, Callable[..., Array]]] = {
    # Exact, or marked as inexact, so that rounding to 16 bits is the only rounding.
    "add": (2, floats.sum_to_odd),
    "sub": (2, lambda a, b: floats.sum_to_odd(a, -b)),
    "mul": (2, np.multiply),
    "fma": (3, lambda a, b, c: floats.sum_to_odd(a * b, c)),
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    "ex2": (1, np.exp2),
    "tanh": (1, np.tanh),
}


def _half_precision(form: Form) -> Operation:
    small = FORMATS[form.types[0].removesuffix("x2")]
    if form.name in ("min", "max"):
        count, exact = 2, partial(_extreme, form.name == "max", bool(form.take("NaN")))
    elif form.name in _IN_F64:
        form.take("approx" if form.name in _APPROXIMATE else "rn")
        count, exact = _IN_F64[form.name]
    else:
        raise form.unknown()
    flushed = small.flush if form.take("ftz") else np.asarray
    limited = {"sat": floats.saturate, "relu": floats.relu, None: np.asarray}[form.take("sat relu")]

    def compute(*operands: Array) -> Array:
        return flushed(small.encode(limited(exact(*(small.decode(flushed(x)) for x in operands)))))

    return Operation([form.dtype] * count, on_pairs(compute) if form.types[0] in PAIRS else compute)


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


def _test(form: Form) -> Callable[[Array, Array], Array]:
    """Gives a column for each half of a pair."""
    relation, source = _COMPARISONS[form.one_of(_COMPARISONS)], form.types[-1]
    if source not in HELD_AS_BITS:
        return _with_modes(form, [], relation).compute
    if source not in _HALVES:
        raise form.unknown()
    small = FORMATS[source.removesuffix("x2")]
    flushed = small.flush if form.take("ftz") else np.asarray
    parts = halves if source in PAIRS else np.asarray
    return lambda a, b: relation(*(small.decode(flushed(parts(x))) for x in (a, b)))


@cache
def comparison(opcode: str, results: int) -> Operation:
    """`setp` or `set`. With two results, the function gives a pair."""
    form = Form(opcode)
    joiner, reads, is_pair = form.take("and or xor"), [form.dtype] * 2, form.types[-1] in PAIRS
    test = _test(form)
    join: Any = _INTEGER[joiner][1] if joiner else lambda flags: flags
    form.finish(types=1 + (form.name == "set"))
    reads += [PRED] * bool(joiner)
    if form.name == "setp" and results == 1 and not is_pair:
        return Operation(reads, (lambda a, b, c: join(test(a, b), c)) if joiner else test)
    target = form.types[0].removesuffix("x2")
    one = FORMATS[target].encode(np.ones(1)) if target in FORMATS else np.ones(1, DTYPES[target])
    true = one if target[0] in "fb" else np.full(1, 0xFFFF, "u2") if is_pair else ~(one - one)

    def compute(a: Array, b: Array, *c: Array) -> Any:
        flags = test(a, b)
        both = [join(x, *c) for x in (flags.T if is_pair else (flags, ~flags))]
        if form.name == "setp":
            return both if results == 2 else both[0]
        return paired(true * np.stack(both, 1)) if is_pair else true * both[0]

    return Operation(reads, compute)


@cache
def operation(opcode: str) -> Operation:
    form = Form(opcode)
    if form.name in ("mov", "cvta"):
        # Every space shares one range of addresses, so converting between them changes nothing.
        while form.name == "cvta" and form.take(f"to global local const param {SHARED}"):
            pass
        found = Operation([form.dtype], lambda a: a)
    elif form.name == "selp":
        found = Operation([form.dtype, form.dtype, PRED], lambda a, b, p: np.where(p, a, b))
    elif form.name == "cvt":
        found = conversion(form)
    elif form.dtype.kind == "f":
        found = _floating(form)
    elif form.types[0] in _HALVES:
        found = _half_precision(form)
    elif HELD_AS_BITS.intersection(form.types) - {"s16x2", "u16x2"}:
        raise form.unknown()
    else:
        found = _integer(form)
    form.finish(types=2 if form.name in ("cvt", "dp2a", "dp4a") else 1)
    return found


def with_carry(opcode: str) -> Operation:
    """An add, sub or mad that reads or writes the carry flag.

    The function takes the incoming carry last, and returns the result and the outgoing carry.
    """
    form = Form(opcode)
    reads_carry = form.name.endswith("c")
    form.take("cc")
    high, dtype = form.name[:3] == "mad" and form.one_of("lo hi") == "hi", form.dtype
    if form.name[:3] not in ("add", "sub", "mad") or form.types[0][0] not in "su":
        raise form.unknown()
    form.finish()

    def compute(*operands: Array) -> tuple[Array, Array]:
        *terms, carry = operands
        if len(terms) == 3:
            terms = [(multiply_high if high else np.multiply)(terms[0], terms[1]), terms[2]]
        a, b, carry = bits_of(terms[0]), bits_of(terms[1]), carry & reads_carry
        if form.name.startswith("sub"):
            return a - b - carry, (a < b) | ((a == b) & carry)
        total = a + b + carry
        return total, (total < a) | ((total == a) & carry)

    return Operation([dtype] * (3 if form.name.startswith("mad") else 2), compute)
