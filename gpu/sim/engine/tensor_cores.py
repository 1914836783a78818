"""`ldmatrix`, `stmatrix` and `mma`, in which a warp holds a matrix between its threads' registers.

One register of each of a warp's threads makes a tile of 8 rows of 16 bytes: lane `4 * row + n`
holds word `n` of that row. Every operand is a few such tiles.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import SanitizerError
from ..ptx.forms import F32, F64, U8, U16, U32, Form
from ..ptx.program import Statement, elements
from .addressing import fetch, put
from .arithmetic import floats
from .arithmetic.floats import Array
from .arithmetic.small_floats import FORMATS, halves, paired
from .events import READ, WRITE, Manner
from .operands import Reader, Step, address_reader, reader, readers, writer, writers
from .state import WARP, Threads

_ROW_READ, _ROW_WRITE = Manner(READ, "shared", team=WARP), Manner(WRITE, "shared")
_ROWS, _WORDS = 8, 4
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


def _transposed(words: Array) -> Array:
    return words.view(U16).reshape(-1, _ROWS, _ROWS).swapaxes(1, 2).copy().view(U32)


def move_matrix(statement: Statement) -> Step:
    """`ldmatrix` or `stmatrix`. Each of a warp's first lanes names one row."""
    form = Form(statement.opcode)
    loads = form.name == "ldmatrix"
    registers, address = statement.operands[:: 1 if loads else -1]
    names, transposes = elements(registers), form.take("trans")
    form.take("shared shared::cta")
    form.require("sync", "aligned", "m8n8", f"x{len(names)}")
    form.finish()
    if form.types != ["b16"] or len(names) not in (1, 2, 4):
        raise form.unknown()
    addresses_of = address_reader(address)
    writes, reads = writers(registers) if loads else [], readers(registers, U32)

    def rows_of(t: Threads) -> list[Array]:
        _require_whole_warps(t)
        both = addresses_of(t), t.running
        return [values.reshape(-1, WARP)[:, : _ROWS * len(names)].ravel() for values in both]

    def load(t: Threads) -> None:
        addresses, threads = rows_of(t)
        words = fetch(t, addresses, threads, U32, _WORDS, _ROW_READ)
        by_tile = (_transposed(words) if transposes else words).reshape(-1, len(names), WARP)
        for tile, write in enumerate(writes):
            write(t, t.spread(by_tile[:, tile].ravel()))

    def store(t: Threads) -> None:
        addresses, threads = rows_of(t)
        words = np.stack([t.of_active(read(t)).reshape(-1, WARP) for read in reads], 1)
        words = (_transposed(words) if transposes else words).reshape(-1, _WORDS)
        put(t, addresses, threads, words, _ROW_WRITE)

    return load if loads else store


def transpose_matrix(statement: Statement) -> Step:
    if statement.opcode != "movmatrix.sync.aligned.m8n8.trans.b16":
        raise Form(statement.opcode).unknown()
    target, source = statement.operands
    write, read = writer(target), reader(source, U32)

    def step(t: Threads) -> None:
        _require_whole_warps(t)
        write(t, t.spread(_transposed(np.ascontiguousarray(t.of_active(read(t)))).ravel()))

    return step


_ELEMENTS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    # How many a word holds, and their values.
    "f16": (2, lambda words: FORMATS["f16"].decode(words.view(U16))),
    "bf16": (2, lambda words: FORMATS["bf16"].decode(words.view(U16))),
    "e4m3": (4, lambda words: FORMATS["e4m3"].decode(words.view(U8))),
    "e5m2": (4, lambda words: FORMATS["e5m2"].decode(words.view(U8))),
    "tf32": (1, lambda words: (words & floats.TF32_BITS).view(F32).astype(F64)),
    "s8": (4, lambda words: words.view(np.int8).astype(F64)),
    "u8": (4, lambda words: words.view(U8).astype(F64)),
}
_FAMILIES = (
    # Types that can be multiplied together, and those of their sums.
    ({"f16"}, {"f32", "f16"}),
    ({"bf16"}, {"f32"}),
    ({"tf32"}, {"f32"}),
    ({"e4m3", "e5m2"}, {"f32", "f16"}),
    ({"s8", "u8"}, {"s32"}),
)


class Arithmetic:
    """Tensor cores round sums toward zero. They also cut each term short, which this does not."""

    def __init__(self, form: Form, total: str, a: str, b: str) -> None:
        if not any({a, b} <= factors and total in totals for factors, totals in _FAMILIES):
            raise form.unknown()
        self.is_integer, self.per_register = total == "s32", 2 if total == "f16" else 1
        self._saturates = self.is_integer and form.take("satfinite")
        (self.per_word, self._a), (_, self._b) = _ELEMENTS[a], _ELEMENTS[b]

    def product(self, a: Array, b: Array) -> Array:
        """Both are words, in rows along the summed dimension."""
        return self._a(a) @ self._b(b).swapaxes(1, 2)

    def accumulated(self, product: Array, before: Array) -> Array:
        """Add each warp's 16 rows to its registers, which are a row of words each."""
        # For every 8 columns, a lane has two neighbours in the upper rows and two in the lower.
        by_lane = product.reshape(len(product), 2, _ROWS, -1, _WORDS, 2)
        if self.per_register == 2:
            terms = by_lane.transpose(3, 1, 0, 2, 4, 5).reshape(-1, 2)
            total = terms + FORMATS["f16"].decode(halves(before.ravel()))
            return paired(FORMATS["f16"].encode(total)).reshape(before.shape)
        terms = by_lane.transpose(3, 1, 5, 0, 2, 4).reshape(before.shape)
        if self.is_integer:
            total = terms + before.view(np.int32)
            total = total.clip(-(2**31), 2**31 - 1) if self._saturates else total
            return total.astype(np.int64).astype(np.int32)
        truncated = ((terms + before.view(F32)).view(np.int64) & -1 << 29).view(F64).astype(F32)
        return floats.with_hardware_nans(truncated.ravel()).reshape(before.shape)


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
        _require_whole_warps(t)
        t.steps += _STEPS_PER_MMA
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


def multiply_accumulate(statement: Statement) -> Step:
    form = Form(statement.opcode)
    form.require("sync", "aligned", "row", "col")
    if ".row.col." not in statement.opcode or len(form.types) != 4:
        raise form.unknown()
    if set(form.types) == {"f64"}:
        return _multiply_doubles(statement, form)
    targets, a_names, b_names, c_names = map(elements, statement.operands)
    arithmetic = Arithmetic(form, *form.types[:3])
    form.require(f"m16n8k{len(b_names) * _WORDS * arithmetic.per_word}")
    form.finish(types=4)
    if (
        form.types[0] != form.types[3]
        or (len(a_names), len(b_names)) not in ((4, 2), (2, 1))
        or not len(targets) == len(c_names) == 4 // arithmetic.per_register
    ):
        raise form.unknown()
    a, b, c = (readers(operand, U32) for operand in statement.operands[1:])
    writes = writers(statement.operands[0])

    def step(t: Threads) -> None:
        _require_whole_warps(t)
        t.steps += _STEPS_PER_MMA
        product = arithmetic.product(fragment_words(t, a, 2), fragment_words(t, b, 1))
        before = np.array([t.of_active(read(t)) for read in c])
        for write, total in zip(writes, arithmetic.accumulated(product, before), strict=True):
            write(t, t.spread(total))

    return step
