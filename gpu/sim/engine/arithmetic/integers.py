"""Integer and bitwise instructions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...ptx.forms import DTYPES, F64, PAIRS, U32, Form, Operation
from .floats import Array, bits_of
from .small_floats import on_pairs

_S32, _S64 = DTYPES["s32"], DTYPES["s64"]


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


def _field_limits(a: Array, start: Array, length: Array) -> tuple[Array, Array]:
    """On a card, only the 32-bit forms ignore all but the low byte of each."""
    return (start, length) if a.itemsize == 8 else (start & 0xFF, length & 0xFF)


def _bit_field_extract(a: Array, start: Array, length: Array) -> Array:
    width, (start, length) = 8 * a.itemsize, _field_limits(a, start, length)
    spare = width - np.minimum(length, width)
    field = _shift(
        np.right_shift, _shift(np.left_shift, _shift(np.right_shift, a, start), spare), spare
    )
    return np.where(length == 0, 0, field)


def _bit_field_insert(field: Array, base: Array, start: Array, length: Array) -> Array:
    start, length = _field_limits(base, start, length)
    mask = _shift(np.left_shift, ~_shift(np.left_shift, ~np.zeros_like(base), length), start)
    return base & ~mask | _shift(np.left_shift, field, start) & mask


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


_PERMUTATIONS = {
    # The selectors that each mode of `prmt` stands for, by the low two bits of its operand.
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _nth_set_bit(mask: Array, base: Array, offset: Array) -> Array:
    """`fns` counts set bits up or down from the base, which is included."""
    bit, base, offset = np.arange(32), base[:, None], offset.view(_S32)[:, None]
    is_set = (mask[:, None] >> bit & 1 == 1) & np.where(offset > 0, bit >= base, bit <= base)
    counts = np.where(offset > 0, is_set.cumsum(1), -is_set[:, ::-1].cumsum(1)[:, ::-1])
    found = is_set & np.where(offset == 0, bit == base, counts == offset)
    return np.where(found.any(1), found.argmax(1), -1).astype(U32)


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
    "fns": ("ttt", _nth_set_bit),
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


def _saturated(x: Array) -> Array:
    return x.clip(-(2**31), 2**31 - 1).astype(_S32)


def _product24(shift: int, a: Array, b: Array) -> Array:
    return ((a << 8 >> 8).astype(_S64) * (b << 8 >> 8) >> shift).astype(a.dtype)


def _product(form: Form) -> Operation:
    dtype, is_short = form.dtype, form.name.endswith("24")
    half = form.one_of("lo hi" if is_short else "lo hi wide")
    whole = {"lo": np.multiply, "hi": multiply_high, "wide": lambda a, b: _widened(a) * b}
    product: Any = partial(_product24, 16 * (half == "hi")) if is_short else whole[half]
    if form.name.startswith("mul"):
        return Operation([dtype, dtype], product)
    if (half, dtype) == ("hi", _S32) and form.take("sat"):
        return Operation([dtype] * 3, lambda a, b, c: _saturated(product(a, b) + _widened(c)))
    total = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}") if half == "wide" else dtype
    return Operation([dtype, dtype, total], lambda a, b, c: product(a, b) + c)


def integer_operation(form: Form) -> Operation:
    dtype = form.dtype
    if form.name in ("dp2a", "dp4a"):
        return _packed_dot(form)
    if form.name in ("mul", "mad", "mul24", "mad24"):
        return _product(form)
    if form.name in ("add", "sub") and dtype == _S32 and form.take("sat"):
        exact = _INTEGER[form.name][1]
        return Operation([dtype, dtype], lambda a, b: _saturated(exact(_widened(a), b)))
    if form.name == "prmt" and (mode := form.take(_PERMUTATIONS)):
        selectors = np.array(_PERMUTATIONS[mode], U32)
        return Operation([U32] * 3, lambda a, b, c: _permute_bytes(a, b, selectors[c & 3]))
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


def with_carry(opcode: str) -> Operation:
    """An add, sub or mad that reads or writes the carry flag.

    The function takes the incoming carry last, and returns the result and the outgoing carry.
    """
    form = Form(opcode)
    reads_carry, subtracts = form.name.endswith("c"), form.name.startswith("sub")
    form.take("cc")
    high, dtype = form.name[:3] == "mad" and form.one_of("lo hi") == "hi", form.dtype
    if form.name[:3] not in ("add", "sub", "mad") or form.types[0][0] not in "su":
        raise form.unknown()
    form.finish()

    def compute(*operands: Array) -> tuple[Array, Array]:
        *terms, carry = operands
        if len(terms) == 3:
            terms = [(multiply_high if high else np.multiply)(terms[0], terms[1]), terms[2]]
        # A card subtracts by adding the complement and a carry, so the flag means "no borrow".
        a, b = bits_of(terms[0]), ~bits_of(terms[1]) if subtracts else bits_of(terms[1])
        carry = carry if reads_carry else np.array([subtracts])
        total = a + b + carry
        return total, (total < a) | ((total == a) & carry)

    return Operation([dtype] * (3 if form.name.startswith("mad") else 2), compute)
