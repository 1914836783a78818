"""The arithmetic of tensor cores, bit for bit as Khattak and Mikaitis recorded it on real cards.

A tensor core adds a block of exact products to the running sum in one step. It finds the greatest
exponent among them, cuts each term toward zero a fixed number of bits below that, adds exactly, and
cuts the sum toward zero. A product is not normalised, so its exponent is the sum of its factors'.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...ptx.forms import DTYPES, F32, F64, U8, U16, U32, Form
from ...ptx.program import Statement
from . import floats
from .floats import Array
from .small_floats import FORMATS

_BYTE_FLOATS = frozenset(["e4m3", "e5m2"])
_FAMILIES = (
    # Types that can be multiplied together, and those of their sums.
    ({"f16"}, {"f32", "f16"}),
    ({"bf16"}, {"f32"}),
    ({"tf32"}, {"f32"}),
    (_BYTE_FLOATS, {"f32", "f16"}),
    ({"e2m1"}, {"f32"}),
    ({"s8", "u8"}, {"s32"}),
)
_OF_ZERO, _LOWEST = -1000, -133
"""A zero has no say in the alignment, and nothing is aligned below the second exponent."""
_SCALES = {
    "ue8m0": np.append(2.0 ** np.arange(-127, 128), np.nan).astype(F32),
    "ue4m3": FORMATS["e4m3"].decode(np.arange(256) % 128).astype(F32),
}
_CACHED_TERMS = 1 << 16


class _Adder(NamedTuple):
    block: int
    aligned_bits: int
    """Each term keeps this many bits below the greatest exponent."""
    result_bits: int = 23


def _adder(target: int, size: int) -> _Adder:
    """The adder for factors of `size` bytes."""
    if size > 1:
        return _Adder(16 // size, 24) if target < 90 else _Adder(32 // size, 25)
    return (
        _Adder(16, 13, 13)
        if target < 90
        else _Adder(32, 13, 13)
        if target == 90
        else _Adder(32, 25)
    )


def _decode(kind: str, words: Array) -> Array:
    if kind == "tf32":
        return (words & floats.TF32_BITS).view(F32)
    if kind == "bf16":
        return floats.from_bfloat16(words.view(U16))
    if kind == "e2m1":
        nibbles = np.stack([words.view(U8) & 15, words.view(U8) >> 4], -1)
        return FORMATS[kind].decode(nibbles).astype(F32).reshape(*words.shape[:-1], -1)
    if kind in FORMATS:
        return FORMATS[kind].decode(words.view(DTYPES[kind])).astype(F32)
    return words.view(DTYPES[kind]).astype(F64)


def _exponents(x: Array, kind: str) -> Array:
    """A subnormal counts with the least normal exponent of its type."""
    least = FORMATS[kind].lowest_exponent if kind in FORMATS else -126
    exponents = (x.view(U32) >> 23).astype(U8).astype(np.int16) - 127
    return np.maximum(exponents, least) + (x == 0) * np.int16(_OF_ZERO)


def _power_of_two(exponents: Array, dtype: np.dtype) -> Array:
    bias, shift = (127, 23) if dtype == F32 else (1023, 52)
    return ((exponents + bias).astype(f"i{dtype.itemsize}") << shift).view(dtype)


def _pieces(shape: tuple[int, ...], block: int) -> Iterator[tuple[slice, slice]]:
    """Cuts the two outer axes of a result, so that the terms of each piece stay in the cache."""
    rows = max(1, _CACHED_TERMS // (block * shape[2]))
    planes = max(1, rows // shape[1])
    for x in range(0, shape[0], planes):
        for y in range(0, shape[1], rows):
            yield slice(x, x + planes), slice(y, y + rows)


def _aligned_sum(a: Array, b: Array, c: Array, kinds: tuple[str, str, str], bits: int) -> Array:
    """The exact sum of the cut terms, in f64. The factors' first axis is the summed one."""
    a_exponents, b_exponents = _exponents(a, kinds[0]), _exponents(b, kinds[1])
    top = np.maximum(_exponents(c, kinds[2]), _LOWEST)
    for x, y in zip(a_exponents, b_exponents, strict=True):
        np.maximum(top, x + y, out=top)
    # Products are exact in f32, which is twice as fast, unless they may leave its range.
    is_moderate = all(((np.abs(x) <= 50) | (x < _LOWEST)).all() for x in (a_exponents, b_exponents))
    real = F32 if is_moderate else F64
    scale = _power_of_two(np.minimum(bits - top, 127) if is_moderate else bits - top, real)
    whole = np.dtype(np.int32 if len(a) << bits + 2 <= 1 << 31 else np.int64)
    a, b = (np.broadcast_to(x.astype(real, copy=False), (len(x), *c.shape)) for x in (a, b))
    total = np.empty(c.shape, whole)
    for x, y in _pieces(c.shape, len(a)):
        terms = a[:, x, y] * b[:, x, y]
        terms *= scale[x, y]
        total[x, y] = terms.astype(whole).sum(0, whole)
    up = _power_of_two(bits - top, F64)
    return (np.trunc(c * up) + total) / up


def _cut(x: Array, bits: int) -> Array:
    """Rounds toward zero, to an f32 with this many bits of fraction."""
    result = (x.view(np.int64) & -1 << 52 - bits).view(F64).astype(F32)
    if np.count_nonzero(tiny := result.view(U32) * 2 - 1 < 1 << 24):
        result[tiny] = np.trunc(x[tiny] * 2.0 ** (126 + bits)) * 2.0 ** -(126 + bits)
    return result


def scale_count(form: Form, kind: str) -> int:
    """How many scales each row of a factor has in one instruction."""
    form.require("block_scale")
    size = form.take("block16 block32 scale_vec::1X scale_vec::2X scale_vec::4X")
    return 1 if kind == "kind::mxf8f6f4" else 4 if size in ("block16", "scale_vec::4X") else 2


def scales_in(words: Array, first: int, count: int, kind: str) -> Array:
    """The scales that some bytes of each word hold, along a new last axis."""
    return _SCALES[kind][words[..., None] >> 8 * np.arange(first, first + count, dtype=U32) & 0xFF]


class MatrixUnit:
    """The tensor core that a statement uses, on the architecture that it was compiled for."""

    def __init__(
        self, statement: Statement, total: str, a: str, b: str, saturates: bool = False
    ) -> None:
        if not any({a, b} <= factors and total in totals for factors, totals in _FAMILIES):
            raise Form(statement.opcode).unknown()
        size, target = DTYPES[a].itemsize, statement.function.module.target
        self.per_word, self.sums = 4 // size, U16 if total == "f16" else U32
        self._a, self._b, self._total, self._saturates = a, b, total, saturates
        # Hopper's and the B200's warps have no fp8 unit of their own, and widen the factors.
        self._widens = a in _BYTE_FLOATS and statement.name == "mma" and 90 <= target < 120
        self._aligned_as = ("f32", "f32") if "block_scale" in statement.parts else (a, b)
        self._adder = _adder(target, 2 if self._widens else size)
        if a == "e2m1":
            if not {"kind::mxf4", "kind::mxf4nvf4"} & statement.parts:
                raise Form(statement.opcode).unknown()
            # No card's fp4 has been recorded, so this adder is simply a wide one.
            self.per_word, self._adder = 8, _Adder(64, 35)

    def multiply(
        self, a: Array, b: Array, c: Array, sign: int = 1, scales: Sequence[Array] = ()
    ) -> Array:
        """Gives the bits of `c + sign * a @ b.T`, for a batch of matrices.

        The factors are words, in rows along the summed dimension, and `c` has the type `sums`.
        `scales` has an array for `a` and one for `b`, with a scale for each equal part of a row.
        """
        a, b = _decode(self._a, a), _decode(self._b, b)
        if scales:
            a, b = (
                x * s.repeat(x.shape[2] // s.shape[2], 2)
                for x, s in zip((a, b), scales, strict=True)
            )
        if self._total == "s32":
            total = a @ b.swapaxes(1, 2) + c.view(np.int32)
            total = total.clip(-(2**31), 2**31 - 1) if self._saturates else total
            return total.astype(np.int64).astype(U32)
        a, c = (
            -a if sign < 0 else a,
            floats.from_float16(c) if self._total == "f16" else c.view(F32),
        )
        if all(np.isfinite(x).all() for x in (a, b, c)):
            total = self._finite(a, b, c)
        else:
            plain = a.astype(F64) @ b.astype(F64).swapaxes(1, 2) + c
            finite = self._finite(*(np.where(np.isfinite(x), x, 0) for x in (a, b, c)))
            total = np.where(np.isfinite(plain), finite, plain.astype(F32))
            total = floats.with_hardware_nans(total.ravel()).reshape(c.shape)
        return floats.to_float16(total) if self._total == "f16" else total.view(U32)

    def _finite(self, a: Array, b: Array, c: Array) -> Array:
        order = np.argsort(c.shape, kind="stable")  # NumPy is fastest with the longest axis last.
        a, b = (np.ascontiguousarray(x.transpose(3, *order)) for x in (a[:, :, None], b[:, None]))
        c = np.ascontiguousarray(c.transpose(order))
        if self._widens:  # Alternate pairs of factors make a block each, and `c` is added last.
            pairs = np.argsort(np.arange(len(a)) // 2 % 2, kind="stable")
            c = c + self._in_blocks(a[pairs], b[pairs], np.zeros_like(c), "f16", "f16")
        else:
            c = self._in_blocks(a, b, c, *self._aligned_as)
        return c.transpose(np.argsort(order))

    def _in_blocks(self, a: Array, b: Array, c: Array, a_kind: str, b_kind: str) -> Array:
        block, aligned_bits, result_bits = self._adder
        for k in range(0, len(a), block):
            total = _aligned_sum(
                a[k : k + block], b[k : k + block], c, (a_kind, b_kind, self._total), aligned_bits
            )
            rounded = (
                total.astype(np.float16).astype(F32)
                if self._total == "f16"
                else _cut(total, result_bits)
            )
            c = rounded if k == 0 else np.where(np.isinf(c), c, rounded)
        return c
