"""Blackwell's tensor memory, in which each block has 128 lanes of 512 columns of words.

An address has its lane in the high 16 bits and its column in the low ones. The simulator stores
one column after another, and accesses 16 lanes of a column at a time.
"""

from functools import cache

import numpy as np

from ..errors import SanitizerError
from ..ptx.forms import U32, Form
from ..ptx.program import Statement, Variable, elements
from .addressing import fetch, put, touch
from .arithmetic.floats import Array
from .events import READ, START, WRITE, LaunchEnd, Manner, WorkDone
from .operands import Step, address_reader, integer, reader, readers, writers
from .state import WARP, Threads
from .tensor_cores import require_whole_warps

LANES, STRIP, _COLUMNS, _LEAST = 128, 16, 512, 32
_LOAD = Manner(READ, moment=START, queue="wait::ld")
_STORE = Manner(WRITE, moment=START, queue="wait::st")


class TensorMemory:
    def __init__(self, t: Threads) -> None:
        self._region = t.place(Variable("%tensor", "tensor", 4 * LANES * _COLUMNS))
        self._taken = np.zeros((t.block_count, _COLUMNS), bool)
        self.may_allocate = np.ones(t.block_count, bool)
        t.subscribe(LaunchEnd, self._require_freed)

    def allocate(self, block: int, count: int) -> int:
        if count not in (32, 64, 128, 256, 512) or not self.may_allocate[block]:
            why = "" if self.may_allocate[block] else " after it has given up its permit"
            raise SanitizerError(
                "bounds", f"a block cannot allocate {count} columns of tensor memory{why}"
            )
        for first in range(0, _COLUMNS - count + 1, _LEAST):
            if not self._taken[block, first : first + count].any():
                self._taken[block, first : first + count] = True
                written = self._region.allocation.written.reshape(*self._taken.shape, -1)
                written[block, first : first + count] = False
                return first
        raise SanitizerError(
            "barrier", f"a warp waits for ever for {count} columns of tensor memory"
        )

    def free(self, t: Threads, thread: Array, first: int, count: int) -> None:
        lanes, columns = (
            np.arange(0, LANES, STRIP)[None],
            first + np.arange(min(count, _COLUMNS + 1))[None],
        )
        manner = Manner(WRITE, is_opaque=True)
        touch(t, *self._cells(t, thread, lanes, columns, manner), 4 * STRIP, manner)
        self._taken[t.local_block[thread], columns[0]] = False

    def _require_freed(self, t: Threads, _: LaunchEnd) -> None:
        for block in np.flatnonzero(self._taken.any(1)):
            message = (
                f"block {t.blocks[block * t.block_size]} exits without freeing its tensor memory"
            )
            raise SanitizerError("bounds", message, t.statement.place)

    def _cells(
        self, t: Threads, threads: Array, lanes: Array, columns: Array, manner: Manner
    ) -> tuple[Array, Array]:
        blocks = t.local_block[threads, None] ^ manner.in_peer
        if (wild := (columns >= _COLUMNS) | ~self._taken[blocks, columns % _COLUMNS]).any():
            row, n = np.argwhere(wild)[0]
            place = f"column {columns[row, n]} of tensor memory, which is not allocated"
            raise SanitizerError("bounds", f"{t.describe(threads[row])} uses {place}")
        if (lanes % STRIP).any() or lanes.max() >= LANES:
            raise SanitizerError(
                "bounds", f"an access to tensor memory cannot start at lane {lanes.max()}"
            )
        addresses = self._region.base + 4 * (columns[:, :, None] * LANES + lanes[:, None])
        return addresses.ravel(), np.repeat(threads, addresses[0].size)

    def read(
        self, t: Threads, threads: Array, lanes: Array, columns: Array, manner: Manner
    ) -> Array:
        """Each thread has a row of the first lanes of strips, and a row of columns.

        The result is indexed by the thread, the column and the lane, in that order.
        """
        words = fetch(t, *self._cells(t, threads, lanes, columns, manner), U32, STRIP, manner)
        return words.reshape(*columns.shape, -1)

    def write(
        self, t: Threads, threads: Array, lanes: Array, columns: Array, words: Array, manner: Manner
    ) -> None:
        cells = self._cells(t, threads, lanes, columns, manner)
        put(t, *cells, np.ascontiguousarray(words).reshape(-1, STRIP), manner)


def _of_warps(t: Threads, values: Array) -> Array:
    """One of the active threads' values for each warp, whose lanes must agree."""
    require_whole_warps(t)
    rows = values.reshape(-1, WARP)
    if (rows != rows[:, :1]).any():
        raise SanitizerError("barrier", "the lanes of a warp give different operands")
    return rows[:, 0].astype(np.int64)


def allocation(statement: Statement, form: Form, action: str) -> Step:
    """The blocks of a pair each allocate for themselves, and get the same columns."""
    form.require("sync", "aligned", "cta_group::1 cta_group::2")
    form.take("shared::cta")
    form.finish(types=len(statement.operands) // 2)
    if action == "relinquish_alloc_permit":
        return lambda t: t.own(TensorMemory).may_allocate.put(t.local_block[t.running], False)
    place, counts_of = statement.operands[0], reader(statement.operands[1], U32)
    places_of = address_reader(place) if action == "alloc" else reader(place, U32)

    def step(t: Threads) -> None:
        memory, threads = t.own(TensorMemory), t.running[::WARP]
        places = _of_warps(t, places_of(t) if action == "alloc" else t.of_active(places_of(t)))
        counts = _of_warps(t, t.of_active(counts_of(t))).tolist()
        if action == "alloc":
            firsts = list(map(memory.allocate, t.local_block[threads], counts))
            put(t, places, threads, np.array(firsts, U32)[:, None], Manner(WRITE, "shared"))
        else:
            for n, count in enumerate(counts):
                memory.free(t, threads[n : n + 1], places[n], count)

    return step


@cache
def _places(shape: str, count: int) -> tuple[Array, Array]:
    """The column and the lane of tensor memory that go with each register of each thread."""
    register, thread = np.ogrid[:count, :WARP]
    column, lane = {
        "32x32b": (register, thread),
        "16x32bx2": (register + thread // 16 * count, thread % 16),
        "16x64b": (2 * register + thread // 2 % 2, thread // 4 + thread % 2 * 8),
        "16x128b": (register // 2 * 4 + thread % 4, thread // 4 + register % 2 * 8),
        "16x256b": (
            register // 4 * 8 + thread % 4 * 2 + register % 2,
            thread // 4 + register // 2 % 2 * 8,
        ),
    }[shape]
    return np.broadcast_to(column, (count, WARP)), np.broadcast_to(lane, (count, WARP))


def transfer(statement: Statement, form: Form, loads: bool) -> Step:
    """`tcgen05.ld` or `tcgen05.st`."""
    operands, shape = (
        list(statement.operands),
        form.one_of("32x32b 16x32bx2 16x64b 16x128b 16x256b"),
    )
    registers = operands.pop(0 if loads else -1)
    count, packs = (
        len(elements(registers)),
        bool(form.take("pack::16b" if loads else "unpack::16b")),
    )
    form.require("sync", "aligned", f"x{count // {'16x128b': 2, '16x256b': 4}.get(shape, 1)}")
    form.finish()
    addresses_of, (column, lane) = address_reader(operands[0]), _places(shape, count)
    strips, width = np.arange(0, lane.max(), STRIP), column.max() + 1
    steps = np.arange(width << packs)
    if shape == "16x32bx2":  # Its second half of the columns starts at a given offset.
        steps = np.concatenate([steps[: count << packs] + x for x in (0, integer(operands[1]))])
    reads, writes = readers(registers, U32), writers(registers) if loads else []

    def step(t: Threads) -> None:
        addresses, threads = _of_warps(t, addresses_of(t)), t.running[::WARP]
        named, own = addresses >> 16, t.rank[threads] % LANES
        # A card takes the quarter from the warp's number, so kernels may leave it at 0.
        if (
            wrong := ((named >= WARP) & (named // WARP != own // WARP))
            | (named % WARP + lane.max() >= WARP)
        ).any():
            thread, first = t.describe(threads[wrong.argmax()]), named[wrong.argmax()]
            raise SanitizerError(
                "bounds", f"the warp of {thread} cannot reach tensor memory from lane {first}"
            )
        place = (
            threads,
            (own + named % WARP)[:, None] + strips,
            (addresses & 0xFFFF)[:, None] + steps,
        )
        if loads:
            words = t.own(TensorMemory).read(t, *place, _LOAD)
            words = words[:, ::2] & 0xFFFF | words[:, 1::2] << 16 if packs else words
            for write, values in zip(writes, words[:, column, lane].swapaxes(0, 1), strict=True):
                write(t, t.spread(values.ravel()))
            return
        # Kernels store what they have computed from a load over it, and rely on that dependence.
        t.emit(WorkDone(_LOAD.queue, t.active))
        words = np.empty((threads.size, width, STRIP * strips.size), U32)
        words[:, column, lane] = np.stack(
            [t.of_active(read(t)).reshape(-1, WARP) for read in reads], 1
        )
        words = np.stack([words & 0xFFFF, words >> 16], 2) if packs else words
        t.own(TensorMemory).write(t, *place, words, _STORE)

    return step
