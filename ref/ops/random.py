"""Counter-based generators, bit for bit as XLA's expander lays them out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Instruction, Shape, UnsupportedError
from ...ir.types import PRED, U64
from ..interpreter import Interpreter, evaluates
from ..numerics import Array, bits_of, convert, native, widest

_WORD, _LONG = (1 << 32) - 1, (1 << 64) - 1


def _halves(x: Array) -> list[Array]:
    return [x.astype(np.uint32), (x >> 32).astype(np.uint32)]


def _joined(low: Array, high: Array) -> Array:
    return low.astype(np.uint64) | high.astype(np.uint64) << 32


def threefry(key: int, counters: Array) -> list[Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    keys = [key & _WORD, key >> 32, (key ^ key >> 32) & _WORD ^ 0x1BD11BDA]
    a, b = (half + word for half, word in zip(_halves(counters), keys, strict=False))
    for block in range(1, 6):
        for distance in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a = a + b
            b = a ^ (b << distance | b >> 32 - distance)
        a, b = a + keys[block % 3], b + (keys[(block + 1) % 3] + block & _WORD)
    return [a, b]


def philox(key: int, counter: int, count: int) -> Array:
    """Run Philox-4x32 with 10 rounds, which gives four words for each of `count` counters."""
    low = np.arange(count, dtype=np.uint64) + (counter & _LONG)
    high = (low < counter & _LONG).astype(np.uint64) + (counter >> 64)
    a, b, c, d = *_halves(low), *_halves(high)
    for n in range(10):
        left_low, left_high = _halves(a.astype(np.uint64) * 0xD2511F53)
        right_low, right_high = _halves(c.astype(np.uint64) * 0xCD9E8D57)
        a, c = (
            right_high ^ b ^ (key + n * 0x9E3779B9 & _WORD),
            left_high ^ d ^ ((key >> 32) + n * 0xBB67AE85 & _WORD),
        )
        b, d = right_low, left_low
    return np.stack([a, b, c, d], -1).ravel()


def _threefry_bits(state: Sequence[int], shape: Shape) -> tuple[list[int], Array]:
    key, counter, *rest = state
    dims = list(shape.dims) or [1]
    even = [axis for axis, size in enumerate(dims) if size % 2 == 0]
    # Each counter gives two words, which become neighbours along one axis.
    axis = even[0] if even else dims.index(max(dims))
    half = (
        dims if shape.type.bits == 64 else [*dims[:axis], (dims[axis] + 1) // 2, *dims[axis + 1 :]]
    )
    words = threefry(key, (np.arange(math.prod(half), dtype=np.uint64) + counter).reshape(half))
    if shape.type.bits == 64:
        bits = _joined(*words)
    else:
        paired = np.stack(words, axis + 1).reshape(
            [*half[:axis], 2 * half[axis], *half[axis + 1 :]]
        )
        bits = paired.take(np.arange(dims[axis]), axis)
    return [key, counter + math.prod(half) & _LONG, *rest], bits


def _philox_bits(state: Sequence[int], shape: Shape) -> tuple[list[int], Array]:
    # A state of two words uses its key again as the counter's high half.
    key, counter = state[0], state[1] | state[2 if len(state) > 2 else 0] << 64
    count = -(-shape.size * (2 if shape.type.bits == 64 else 1) // 4)
    words = philox(key, counter, count)
    bits = _joined(words[::2], words[1::2]) if shape.type.bits == 64 else words
    after = [key, counter + count & _LONG, counter + count >> 64 & _LONG]
    return after[: len(state)], bits[: shape.size]


@evaluates("rng-bit-generator")
def _rng_bit_generator(_: Interpreter, op: Instruction, state: Array) -> Any:
    shape = op.shape.leaves()[-1]
    if (
        state.dtype != U64.dtype
        or state.shape not in ((2,), (3,))
        or shape.type is PRED
        or shape.type.is_complex
    ):
        message = f"%{op.name}: needs a u64[2] or u64[3] state and an integer or float result"
        raise UnsupportedError(message, op.location)
    generate = _threefry_bits if op.attr("algorithm") == "rng_three_fry" else _philox_bits
    after, bits = generate(state.tolist(), shape)
    bits = (bits & (1 << shape.type.bits) - 1).astype(f"u{shape.type.dtype.itemsize}")
    result = bits.view(shape.type.dtype).reshape(shape.dims)
    return (np.array(after, np.uint64), result) if op.shape.is_tuple else result


@evaluates("rng-get-and-update-state")
def _rng_get_and_update_state(run: Interpreter, op: Instruction) -> Array:
    before = run.rng_state
    run.rng_state = (before + op.attr("delta")) % (1 << 128)
    return np.array([before & _LONG, before >> 64], np.uint64)


@evaluates("rng")
def _rng(run: Interpreter, op: Instruction, a: Array, b: Array) -> Array:
    generator = np.random.default_rng([run.seed, run.device, run.rng_state])
    run.rng_state += op.shape.size
    element, dims = op.shape.type, op.shape.dims
    if op.attr("distribution") == "rng_normal":
        return convert(widest(a) + widest(b) * generator.standard_normal(dims), element)
    if not element.is_float:
        low, high = int(native(a)), int(native(b))
        dtype = np.int64 if element.kind == "signed" else np.uint64
        return convert(generator.integers(low, max(high, low + 1), dims, dtype), element)
    share = generator.random(dims)
    drawn = convert(widest(a) * (1 - share) + widest(b) * share, element)
    # Rounding may reach the upper limit, which is excluded.
    return np.where((bits_of(drawn) == bits_of(b)) | (native(drawn) < native(a)), a, drawn)
