"""Random bits as integer arithmetic, which fuses like any other."""

import math
from collections.abc import Sequence

from ...ir import Builder, Instruction, Shape
from ...ir.types import F64, PRED, U32, U64, element_type
from ..codegen.elements import unsupported
from ..options import Options
from .expanders import apply, compare, expands, positions, stack


def _split(b: Builder, x: Instruction) -> list[Instruction]:
    return [b.convert(x, U32), b.convert(apply(b, "shift-right-logical", x, 32), U32)]


def _join(b: Builder, low: Instruction, high: Instruction) -> Instruction:
    return b.op("or", b.convert(low, U64), apply(b, "shift-left", b.convert(high, U64), 32))


def _threefry(b: Builder, key: Instruction, counters: Instruction) -> list[Instruction]:
    schedule = _split(b, key)
    schedule.append(apply(b, "xor", b.op("xor", *schedule), 0x1BD11BDA))
    x = [apply(b, "add", word, schedule[n]) for n, word in enumerate(_split(b, counters))]
    for n in range(20):
        distance = (13, 15, 26, 6, 17, 29, 16, 24)[n % 8]
        x[0] = b.op("add", *x)
        rotated = b.op(
            "or",
            apply(b, "shift-left", x[1], distance),
            apply(b, "shift-right-logical", x[1], 32 - distance),
        )
        x[1] = b.op("xor", x[0], rotated)
        if n % 4 == 3:
            injection = n // 4 + 1
            x[0] = apply(b, "add", x[0], schedule[injection % 3])
            x[1] = apply(b, "add", x[1], apply(b, "add", schedule[(injection + 1) % 3], injection))
    return x


def _advance(
    b: Builder, low: Instruction, high: Instruction, steps: Instruction | int
) -> list[Instruction]:
    """Add to a 128-bit counter."""
    moved = apply(b, "add", low, steps)
    return [moved, apply(b, "add", b.convert(compare(b, moved, "LT", low), U64), high)]


def _philox(
    b: Builder, key: Instruction, counter: Sequence[Instruction], count: int
) -> list[Instruction]:
    keys = _split(b, key)
    x = [
        word
        for half in _advance(b, counter[0], counter[1], b.iota(U64, [count], 0))
        for word in _split(b, half)
    ]
    for _ in range(10):
        highs, lows = (
            [apply(b, opcode, x[2], 0xCD9E8D57), apply(b, opcode, x[0], 0xD2511F53)]
            for opcode in ("mulhi", "multiply")
        )
        mixed = [apply(b, "xor", b.op("xor", highs[n], x[2 * n + 1]), keys[n]) for n in range(2)]
        x = [mixed[0], lows[0], mixed[1], lows[1]]
        keys = [apply(b, "add", keys[0], 0x9E3779B9), apply(b, "add", keys[1], 0xBB67AE85)]
    return x


def _interleave(
    b: Builder, words: Sequence[Instruction], axis: int, dims: Sequence[int]
) -> Instruction:
    """Alternate between the arrays along an axis, and cut the result to `dims`."""
    whole = [*dims[:axis], words[0].shape.dims[axis] * len(words), *dims[axis + 1 :]]
    return b.slice(b.reshape(stack(b, words, axis + 1), whole), axis, 0, dims[axis])


def _scalars(b: Builder, vector: Instruction) -> list[Instruction]:
    return [b.reshape(b.slice(vector, 0, n, n + 1), []) for n in range(vector.shape.dims[0])]


def _threefry_bits(
    b: Builder, state: list[Instruction], shape: Shape
) -> tuple[list[Instruction], Instruction]:
    dims = shape.dims or (1,)
    axis = next((d for d, size in enumerate(dims) if size % 2 == 0), dims.index(max(dims)))
    counted = [
        -(-size // 2) if d == axis and shape.type.bits < 64 else size for d, size in enumerate(dims)
    ]
    words = _threefry(b, state[0], apply(b, "add", positions(b, U64, counted), state[1]))
    bits = _join(b, *words) if shape.type.bits == 64 else _interleave(b, words, axis, dims)
    return [state[0], apply(b, "add", state[1], math.prod(counted)), *state[2:]], bits


def _philox_bits(
    b: Builder, state: list[Instruction], shape: Shape
) -> tuple[list[Instruction], Instruction]:
    key, low, high = state if len(state) == 3 else (*state, state[0])
    count = math.ceil(shape.size / (2 if shape.type.bits == 64 else 4))
    words = _philox(b, key, [low, high], count)
    if shape.type.bits == 64:
        words = [_join(b, *words[:2]), _join(b, *words[2:])]
    return [key, *_advance(b, low, high, count)][: len(state)], _interleave(
        b, words, 0, [shape.size]
    )


@expands("rng-bit-generator")
def _rng_bit_generator(b: Builder, op: Instruction, _: Options) -> Instruction:
    (state,), shape = op.operands, op.shape.leaves()[-1]
    if (
        state.shape not in (Shape(U64, (2,)), Shape(U64, (3,)))
        or shape.type is PRED
        or shape.type.is_complex
        or shape.type.bits == 6
    ):
        raise unsupported(op, "it needs a u64[2] or u64[3] state and an integer or float result")
    generate = _threefry_bits if op.attr("algorithm") == "rng_three_fry" else _philox_bits
    after, words = generate(b, _scalars(b, state), shape)
    bits = b.convert(b.reshape(words, shape.dims), element_type(f"u{shape.type.bits}"))
    result = b.op("bitcast-convert", bits, result_type=shape.type)
    return b.op("tuple", stack(b, after, 0), result) if op.shape.is_tuple else result


def _unit_interval(b: Builder, bits: Instruction) -> Instruction:
    return apply(b, "multiply", b.convert(apply(b, "shift-right-logical", bits, 11), F64), 2.0**-53)


@expands("rng")
def _rng(b: Builder, op: Instruction, _: Options) -> Instruction:
    (first, second), element, size = op.operands, op.shape.type, op.shape.size
    counter = _scalars(b, b.op("rng-get-and-update-state", delta=size))
    words = _philox(b, b.convert(b.op("replica-id"), U64), counter, size)
    bits, more_bits = (b.reshape(_join(b, *pair), op.shape.dims) for pair in (words[:2], words[2:]))
    if not element.is_float:
        span = apply(
            b, "maximum", b.op("subtract", b.convert(second, U64), b.convert(first, U64)), 1
        )
        return b.convert(
            apply(b, "add", apply(b, "mulhi", bits, span), b.convert(first, U64)), element
        )
    share, a, c = _unit_interval(b, bits), b.convert(first, F64), b.convert(second, F64)
    rest = apply(b, "subtract", 1, share)
    if op.attr("distribution") == "rng_normal":  # Box and Muller's transform.
        radius = b.op("sqrt", apply(b, "multiply", b.op("log", rest), -2))
        turn = b.op("cosine", apply(b, "multiply", _unit_interval(b, more_bits), 2 * math.pi))
        return b.convert(
            apply(b, "add", apply(b, "multiply", b.op("multiply", radius, turn), c), a), element
        )
    value = b.convert(
        b.op("add", apply(b, "multiply", rest, a), apply(b, "multiply", share, c)), element
    )
    inside = b.op("and", compare(b, value, "GE", first), compare(b, value, "LT", second))
    return apply(b, "select", inside, value, first)
