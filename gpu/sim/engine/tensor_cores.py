"""`ldmatrix`, `stmatrix` and `mma`, in which a warp holds a matrix between its threads' registers.

One register of each of a warp's threads makes a tile of 8 rows of 16 bytes: lane `4 * row + n`
holds word `n` of that row. Every operand is a few such tiles.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..errors import SanitizerError
from ..ptx.forms import F64, U8, U16, U32, Form
from ..ptx.program import Operand, Statement, elements
from .addressing import fetch, put
from .arithmetic import floats
from .arithmetic.floats import Array
from .arithmetic.matrix_units import MatrixUnit, scale_count, scales_in
from .events import READ, WRITE, Manner
from .operands import Reader, Step, Writer, address_reader, reader, readers, writer, writers
from .state import WARP, Threads

_ROW_READ, _ROW_WRITE = Manner(READ, "shared", team=WARP), Manner(WRITE, "shared")
_ROWS, _WORDS = 8, 4
STEPS_PER_MMA = 100
"""What one costs the simulator, in ordinary instructions."""


def require_whole_warps(t: Threads) -> None:
    if t.lanes is not None:
        present = t.active.reshape(-1, WARP).sum(1)
        if (is_partial := present % WARP != 0).any():
            thread = t.describe(is_partial.argmax() * WARP)
            raise SanitizerError(
                "barrier", f"only {present[is_partial.argmax()]} lanes of the warp of {thread} came"
            )


def _transposed(words: Array) -> Array:
    return words.view(U16).reshape(-1, _ROWS, _ROWS).swapaxes(1, 2).copy().view(U32)


def _bytes_reordered(shape: tuple[int, ...], order: tuple[int, ...], words: Array) -> Array:
    return words.view(U8).reshape(-1, *shape).transpose(0, *order).ravel().view(U32)


_TRANSPOSITIONS = {
    "m8n8": _transposed,
    "m16n16": partial(_bytes_reordered, (16, 16), (2, 1)),
    # A lane has two neighbours in one of the upper 8 rows, and the two that lie 8 rows below.
    "m16n8": partial(_bytes_reordered, (_ROWS, _WORDS, 2, 2), (2, 4, 3, 1)),
}


def move_matrix(statement: Statement) -> Step:
    """`ldmatrix` or `stmatrix`. Each of a warp's first lanes names one row."""
    form = Form(statement.opcode)
    loads = form.name == "ldmatrix"
    registers, address = statement.operands[:: 1 if loads else -1]
    names, transposes = elements(registers), form.take("trans")
    form.take("shared shared::cta")
    shape = form.one_of("m8n8 m16n16" if loads else "m8n8 m16n8")
    form.require("sync", "aligned", f"x{len(names) // (2 if shape == 'm16n16' else 1)}")
    form.finish()
    is_usual = form.types == ["b16"] if shape == "m8n8" else transposes and form.types == ["b8"]
    if not is_usual or len(names) not in (1, 2, 4):
        raise form.unknown()
    arranged = _TRANSPOSITIONS[shape] if transposes else np.asarray
    addresses_of = address_reader(address)
    writes, reads = writers(registers) if loads else [], readers(registers, U32)

    def rows_of(t: Threads) -> list[Array]:
        require_whole_warps(t)
        both = addresses_of(t), t.running
        return [values.reshape(-1, WARP)[:, : _ROWS * len(names)].ravel() for values in both]

    def load(t: Threads) -> None:
        addresses, threads = rows_of(t)
        words = fetch(t, addresses, threads, U32, _WORDS, _ROW_READ)
        by_tile = arranged(words).reshape(-1, len(names), WARP)
        for tile, write in enumerate(writes):
            write(t, t.spread(by_tile[:, tile].ravel()))

    def store(t: Threads) -> None:
        addresses, threads = rows_of(t)
        words = np.stack([t.of_active(read(t)).reshape(-1, WARP) for read in reads], 1)
        words = arranged(words).reshape(-1, _WORDS)
        put(t, addresses, threads, words, _ROW_WRITE)

    return load if loads else store


def transpose_matrix(statement: Statement) -> Step:
    if statement.opcode != "movmatrix.sync.aligned.m8n8.trans.b16":
        raise Form(statement.opcode).unknown()
    target, source = statement.operands
    write, read = writer(target), reader(source, U32)

    def step(t: Threads) -> None:
        require_whole_warps(t)
        write(t, t.spread(_transposed(np.ascontiguousarray(t.of_active(read(t)))).ravel()))

    return step


def as_matrices(registers: Array, rows: int) -> Array:
    """Turns accumulator registers, a row for each, into matrices whose warps hold 16 rows each."""
    # For every 8 columns, a lane has two neighbours in the upper rows and two in the lower.
    if registers.dtype == U16:
        by_lane = registers.reshape(len(registers) // 2, 2, -1, _ROWS, _WORDS, 2).transpose(
            2, 1, 3, 0, 4, 5
        )
    else:
        by_lane = registers.reshape(len(registers) // 4, 2, 2, -1, _ROWS, _WORDS).transpose(
            3, 1, 4, 0, 5, 2
        )
    return by_lane.reshape(-1, rows, by_lane.shape[3] * _ROWS)


def write_matrices(t: Threads, writes: list[Writer], matrices: Array) -> None:
    """This undoes `as_matrices`."""
    by_lane = matrices.reshape(-1, 2, _ROWS, matrices.shape[2] // _ROWS, _WORDS, 2)
    order = (3, 1, 0, 2, 4, 5) if matrices.itemsize == 2 else (3, 1, 5, 0, 2, 4)
    registers = np.ascontiguousarray(by_lane.transpose(order)).reshape(len(writes), -1).view(U32)
    for write, values in zip(writes, registers, strict=True):
        write(t, t.spread(values))


def fragment_words(t: Threads, registers: Sequence[Reader], tiles_down: int) -> Array:
    """Each warp's matrix of words. Its tiles are listed column by column."""
    warps = t.running.size // WARP
    words = np.empty((warps, tiles_down, _ROWS, len(registers) // tiles_down, _WORDS), U32)
    for n, read in enumerate(registers):
        tile = t.of_active(read(t)).reshape(warps, _ROWS, _WORDS)
        words[:, n % tiles_down, :, n // tiles_down] = tile
    return words.reshape(warps, tiles_down * _ROWS, -1)


def _multiply_doubles(statement: Statement, form: Form) -> Step:
    """These round as a chain of fused multiply-adds does. A register holds a whole element."""
    targets, a_names, b_names, c_names = map(elements, statement.operands)
    tiles_down, depth = len(targets) // 2, _WORDS * len(b_names)
    form.require(f"m{_ROWS * tiles_down}n8k{depth}")
    mode = form.take("rn rz rm rp") or "rn"
    form.finish(types=4)
    if (len(a_names), len(c_names)) != (tiles_down * len(b_names), len(targets)):
        raise form.unknown()
    a, b, c = (readers(operand, F64) for operand in statement.operands[1:])
    writes = writers(statement.operands[0])

    def step(t: Threads) -> None:
        require_whole_warps(t)
        t.steps += STEPS_PER_MMA
        left, right = ([t.of_active(r(t)).reshape(-1, _ROWS, _WORDS) for r in x] for x in (a, b))
        totals = [t.of_active(read(t)) for read in c]
        for n, write in enumerate(writes):
            total = totals[n]
            for tile, k in np.ndindex(len(b), _WORDS):
                row = left[tile * tiles_down + n // 2][:, :, None, k]
                x, y = np.broadcast_arrays(row, right[tile][:, None, n % 2 :: 2, k])
                total = floats.fma(x.ravel(), y.ravel(), total, mode)
            write(t, t.spread(total))

    return step


def _scales(t: Threads, count: int, kind: str, *operands: Operand) -> list[Array]:
    """Each factor has a register of scales, and a pair that selects its bytes and its lanes."""
    found = []
    for words, selectors, halves in zip(operands[::2], operands[1::2], (2, 1), strict=True):
        byte, lane = (int(read(t)[0]) for read in readers(selectors, U16))
        by_row = t.of_active(reader(words, U32)(t)).reshape(-1, _ROWS, _WORDS)
        chosen = np.concatenate([by_row[:, :, halves * lane + n] for n in range(halves)], 1)
        found.append(scales_in(chosen, byte, count, kind))
    return found


def multiply_accumulate(statement: Statement) -> Step:
    form = Form(statement.opcode)
    form.require("sync", "aligned", "row", "col")
    is_scaled = form.take("kind::mxf8f6f4 kind::mxf4 kind::mxf4nvf4")
    scaling = (scale_count(form, is_scaled), form.one_of("ue8m0 ue4m3")) if is_scaled else None
    if ".row.col." not in statement.opcode or len(form.types) != 4:
        raise form.unknown()
    if set(form.types) == {"f64"}:
        return _multiply_doubles(statement, form)
    targets, a_names, b_names, c_names = map(
        elements, statement.operands[: -4 if is_scaled else None]
    )
    total, left, right, _ = form.types
    form.take("kind::f8f6f4")
    unit = MatrixUnit(
        statement, total, left, right, saturates=total == "s32" and bool(form.take("satfinite"))
    )
    form.require(f"m16n8k{len(b_names) * _WORDS * unit.per_word}")
    form.finish(types=4)
    if (
        form.types[0] != form.types[3]
        or (len(a_names), len(b_names)) not in ((4, 2), (2, 1))
        or not len(targets) == len(c_names) == unit.sums.itemsize
    ):
        raise form.unknown()
    a, b, c = (readers(operand, U32) for operand in statement.operands[1:4])
    writes = writers(statement.operands[0])

    def step(t: Threads) -> None:
        require_whole_warps(t)
        t.steps += STEPS_PER_MMA
        before = as_matrices(np.array([t.of_active(read(t)) for read in c]).view(unit.sums), 16)
        factors = fragment_words(t, a, 2), fragment_words(t, b, 1)
        scales = _scales(t, *scaling, *statement.operands[4:]) if scaling else ()
        write_matrices(t, writes, unit.multiply(*factors, before, scales=scales))

    return step
