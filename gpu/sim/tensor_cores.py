"""`ldmatrix` and `mma`, in which a warp holds a matrix between its threads' registers.

One register of each of a warp's threads makes a tile of 8 rows of 16 bytes: lane `4 * row + n`
holds word `n` of that row. Every operand is a few such tiles.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from . import floats
from .access import require_written
from .alu import DTYPES, F32, F64, U32, Form
from .errors import SanitizerError
from .floats import Array
from .operands import Reader, Step, address_reader, elements, reader, writer
from .ptx import Statement
from .races import READ
from .state import WARP, Threads

_ROWS, _WORDS, _ROW_BYTES = 8, 4, 16
_STEPS_PER_MMA = 100
"""What one costs the simulator, in ordinary instructions."""


def _require_whole_warps(t: Threads) -> None:
    if t.lanes is not None:
        present = t.active.reshape(-1, WARP).sum(1)
        if (partial := present % WARP != 0).any():
            thread = t.describe(partial.argmax() * WARP)
            raise SanitizerError(
                "barrier", f"only {present[partial.argmax()]} lanes of the warp of {thread} came"
            )


def load_matrix(statement: Statement) -> Step:
    form, (targets, address) = Form(statement.opcode), statement.operands
    writers = [writer(statement.scope, name) for name in elements(targets)]
    tiles, transposes = len(writers), form.take("trans")
    form.take("shared shared::cta")
    form.require("sync", "aligned", "m8n8", f"x{tiles}")
    form.finish()
    if form.types != ["b16"] or tiles not in (1, 2, 4):
        raise form.unknown()
    addresses_of = address_reader(statement.scope, address)

    def of_addressing_lanes(values: Array) -> Array:
        return values.reshape(-1, WARP)[:, : _ROWS * tiles].ravel()

    def step(t: Threads) -> None:
        _require_whole_warps(t)
        addresses, threads = map(of_addressing_lanes, (addresses_of(t), t.running))
        words = np.empty((addresses.size, _WORDS), U32)
        for region, offsets, chosen in t.locate(addresses, _ROW_BYTES, READ, threads=threads):
            if region.space != "shared":
                raise SanitizerError("bounds", f"{region.name} is not in shared memory")
            # A row goes to other lanes than the one that names it, so they read it too.
            t.log.append(t.log[-1]._replace(threads=threads[chosen] ^ 1))
            (data, written), rows = region.rows(U32, _WORDS), offsets // _ROW_BYTES
            require_written(t, region, offsets, written.take(rows, 0), threads[chosen])
            words[chosen] = data.take(rows, 0)
        if transposes:
            words = words.view(np.uint16).reshape(-1, _ROWS, _ROWS).swapaxes(1, 2).copy().view(U32)
        by_tile = words.reshape(-1, tiles, WARP)
        for tile, write in enumerate(writers):
            write(t, t.spread(by_tile[:, tile].ravel()))

    return step


@cache
def _sixteen_bit_values(name: str) -> Array:
    bits = np.arange(1 << 16, dtype=np.uint16)
    return (bits.view(np.float16) if name == "f16" else floats.from_bfloat16(bits)).astype(F64)


_ELEMENTS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    # How many a word holds, and their values.
    "f16": (2, lambda words: _sixteen_bit_values("f16").take(words.view(np.uint16))),
    "bf16": (2, lambda words: _sixteen_bit_values("bf16").take(words.view(np.uint16))),
    "tf32": (1, lambda words: (words & floats.TF32_BITS).view(F32).astype(F64)),
    "s8": (4, lambda words: words.view(np.int8).astype(F64)),
    "u8": (4, lambda words: words.view(np.uint8).astype(F64)),
}


def _matrices(t: Threads, registers: Sequence[Reader], tiles_down: int) -> Array:
    """Each warp's matrix of words. Its tiles are listed column by column."""
    warps = t.running.size // WARP
    words = np.empty((warps, tiles_down, _ROWS, len(registers) // tiles_down, _WORDS), U32)
    for n, read in enumerate(registers):
        tile = t.of_active(read(t)).reshape(warps, _ROWS, _WORDS)
        words[:, n % tiles_down, :, n // tiles_down] = tile
    return words.reshape(warps, tiles_down * _ROWS, -1)


def _truncated_to_f32(total: Array) -> Array:
    """Tensor cores round sums toward zero. They also cut each term short, which this does not."""
    return (total.view(np.int64) & -1 << 29).view(F64).astype(F32)


def multiply_accumulate(statement: Statement) -> Step:
    form, scope = Form(statement.opcode), statement.scope
    targets, a_names, b_names, c_names = map(elements, statement.operands)
    d_type, a_type, b_type, c_type = form.types
    is_integer = {a_type, b_type} <= {"s8", "u8"}
    is_known = is_integer or (a_type == b_type and a_type in _ELEMENTS)
    counts = tuple(map(len, (targets, a_names, b_names, c_names)))
    if (
        not is_known
        or {d_type, c_type} != {"s32" if is_integer else "f32"}
        or counts not in ((4, 4, 2, 4), (4, 2, 1, 4))
        or ".row.col." not in statement.opcode
    ):
        raise form.unknown()
    (per_word, a_values), (_, b_values) = _ELEMENTS[a_type], _ELEMENTS[b_type]
    saturates = is_integer and form.take("satfinite")
    form.require("sync", "aligned", "row", "col", f"m16n8k{len(b_names) * _WORDS * per_word}")
    form.finish()
    a, b = ([reader(scope, name, U32) for name in names] for names in (a_names, b_names))
    c = [reader(scope, name, DTYPES[c_type]) for name in c_names]
    writers = [writer(scope, name) for name in targets]

    def rounded(total: Array) -> Array:
        if not is_integer:
            return _truncated_to_f32(total)
        total = total.clip(-(2**31), 2**31 - 1) if saturates else total
        return total.astype(np.int64).astype(np.int32)

    def step(t: Threads) -> None:
        _require_whole_warps(t)
        t.steps += _STEPS_PER_MMA
        product = a_values(_matrices(t, a, 2)) @ b_values(_matrices(t, b, 1)).swapaxes(1, 2)
        # Each lane has two neighbours in the upper half of the result, and two in the lower.
        by_lane = product.reshape(-1, 2, WARP, 2)
        totals = [
            by_lane[:, n // 2, :, n % 2].ravel() + t.of_active(read(t)) for n, read in enumerate(c)
        ]
        for write, total in zip(writers, totals, strict=True):
            write(t, t.spread(rounded(total)))

    return step
