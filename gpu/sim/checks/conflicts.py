"""Finds the conflicts in a log of accesses.

Threads run in lockstep here, which would hide a missing barrier, so accesses are logged instead.
Two race if they touch the same byte, come from different threads with nothing ordering them, are
not both reads and are not both atomic.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..engine.arithmetic.floats import Array
from ..engine.events import AT_ONCE, ATOMIC, END, READ, START, VERBS, WRITE
from ..engine.memory import Allocation, MemoryRegion
from ..engine.state import WARP, Threads
from ..errors import SanitizerError
from ..ptx.program import Statement
from .atomic_seeds import inserts_bits
from .spare_loads import stores_fed_by
from .warp_clocks import widened

_NOBODY, _SEVERAL = -1, -2


class LoggedAccess(NamedTuple):
    region: MemoryRegion
    offsets: Array
    width: int
    threads: Array
    kind: int
    statement: Statement
    known: Array
    time: int
    """The warps' clocks, and their time."""
    values: Array | None = None
    """What a plain store wrote, with a row for each thread."""
    moment: int = AT_ONCE
    """Work in the background is logged when it starts, and again when it is seen to have ended."""
    column: int = -1
    """In the clocks, for an end that is not its own thread's to announce."""
    team: int = 1
    is_pipelined: bool = False

    def part(self, chosen: Array) -> "LoggedAccess":
        values = None if self.values is None else self.values[chosen]
        return self._replace(
            offsets=self.offsets[chosen], threads=self.threads[chosen], values=values
        )

    def byte(self, row: int) -> str:
        return f"byte {self.region.places(self.offsets[row])} of {self.region.name}"


class Owners:
    """For each cell of some memory and each kind of access, the one agent that has made it."""

    def __init__(self, start: int, stop: int, cell: int) -> None:
        self.start, self.cell = start, cell
        self.table = np.full((3, -(-(stop - start) // cell)), _NOBODY, np.int32)
        self.kinds: set[int] = set()

    def claim(self, access: LoggedAccess, agents: Array) -> tuple[int, int, int] | None:
        """Record an access. On a clash, returns the lane, the rival and its kind of access."""
        if access.width < self.cell:
            self.table, self.cell = (
                np.repeat(self.table, self.cell // access.width, 1),
                access.width,
            )
        cells, span = (access.offsets - self.start) // self.cell, access.width // self.cell
        if span > 1:
            cells, agents = (cells[:, None] + np.arange(span)).ravel(), np.repeat(agents, span)
        own = self.table[access.kind]
        before = own[cells]
        own[cells] = agents
        contested = (own[cells] != agents) | ((before != agents) & (before != _NOBODY))
        if np.count_nonzero(contested):
            lane = int(contested.argmax())
            if access.kind == WRITE:
                rival = own[cells[lane]] if own[cells[lane]] != agents[lane] else before[lane]
                return lane // span, int(rival), WRITE
            own[cells[contested]] = _SEVERAL
        self.kinds.add(access.kind)
        for kind in self.kinds - {access.kind}:
            rivals = self.table[kind][cells]
            clash = (rivals != agents) & (rivals != _NOBODY)
            if np.count_nonzero(clash):
                return int(clash.argmax()) // span, int(rivals[clash.argmax()]), kind
        return None


def _may_clash(accesses: list[LoggedAccess]) -> bool:
    """A quick test that knows of no order but each thread's own."""
    if {a.kind for a in accesses} in ({READ}, {ATOMIC}):
        return False
    if any(a.moment != AT_ONCE for a in accesses):
        return True
    low = min(int(a.offsets.min()) for a in accesses) // 16 * 16
    high = max(int(a.offsets.max()) + a.width for a in accesses)
    owners = Owners(low, high, min(a.width for a in accesses))
    return any(owners.claim(a, a.threads.astype(np.int32)) for a in accesses)


def _throw_it_away(load: Statement, threads: Array, log: list[LoggedAccess]) -> Array:
    """A thread may load what it likes, if it makes none of the stores that the value feeds."""
    stores, is_shuffled = stores_fed_by(load) or ((), False)
    if not stores:
        return np.zeros(threads.size, bool)
    storing = [x.threads for x in log if x.statement in stores]
    writers = np.concatenate([np.zeros(0, threads.dtype), *storing])
    if is_shuffled:  # Any lane of the warp may have the value.
        threads, writers = threads // WARP, writers // WARP
    return ~np.isin(threads, writers)


class _CellHistory:
    """An entry for each cell of each access, sorted by cell and then in the order that they ran.

    Order is transitive, so it is enough to hold each entry against the writes on either side.
    """

    def __init__(
        self, accesses: list[LoggedAccess], cluster_threads: int, log: list[LoggedAccess]
    ) -> None:
        self.accesses, self.cluster_threads, self.log = accesses, cluster_threads, log
        self.cell = min(a.width for a in accesses)
        spans = [a.width // self.cell for a in accesses]
        cells = np.concatenate(
            [
                ((a.offsets // self.cell)[:, None] + np.arange(span)).ravel()
                for a, span in zip(accesses, spans, strict=True)
            ]
        )
        counts = [a.offsets.size * span for a, span in zip(accesses, spans, strict=True)]
        self.order = np.argsort(cells, kind="stable")
        self.firsts = np.cumsum([0, *counts])
        self.cells = cells[self.order]
        self.access = np.repeat(np.arange(len(accesses), dtype=np.int32), counts)[self.order]
        threads = [np.repeat(a.threads, span) for a, span in zip(accesses, spans, strict=True)]
        self.threads = np.concatenate(threads)[self.order]

    def _field(self, name: str, entries: Array | slice) -> Array:
        return np.array([getattr(a, name) for a in self.accesses], np.int32)[self.access[entries]]

    def _neighbours(self) -> Iterator[tuple[Array, Array]]:
        """Pairs of entries in one cell, the earlier first."""
        kinds, present = self._field("kind", slice(None)), {a.kind for a in self.accesses}
        for kind, others in ((WRITE, kinds != WRITE), (ATOMIC, kinds == READ)):
            if kind in present:
                marked, rest = np.flatnonzero(kinds == kind), np.flatnonzero(others)
                following = np.cumsum(kinds == kind)[rest]
                before, after = following > 0, following < marked.size
                pairs = [(marked[following[before] - 1], rest[before])]
                pairs.append((rest[after], marked[following[after]]))
                for a, b in pairs + [(marked[:-1], marked[1:])] * (kind == WRITE):
                    together = self.cells[a] == self.cells[b]
                    yield a[together], b[together]

    def _are_ordered(self, a: Array, b: Array) -> Array:
        first, second = self.threads[a], self.threads[b]
        earlier, later = self._field("moment", a), self._field("moment", b)
        # What runs between a start and its end is caught as it runs.
        ordered = (earlier == START) | (later == END)
        by_warpgroup = np.array([x.team > WARP for x in self.accesses])
        ordered |= (
            (first == second) & ~by_warpgroup[self.access[b]] & (self._field("column", a) < 0)
        )
        are_pipelined = self._field("is_pipelined", a) & self._field("is_pipelined", b) > 0
        ordered |= are_pipelined & (first // WARP == second // WARP)
        clocks = {id(access.known): access.known for access in self.accesses}
        places = {key: n for n, key in enumerate(clocks)}
        columns = max(max(x.known.shape[1], x.column + 1) for x in self.accesses)
        known = np.stack([widened(clock, columns) for clock in clocks.values()])
        clock = np.array([places[id(access.known)] for access in self.accesses])[self.access[b]]
        column = self._field("column", a)
        column = np.where(column < 0, first % self.cluster_threads // WARP, column)
        is_local = first // self.cluster_threads == second // self.cluster_threads
        return ordered | (
            is_local & (known[clock, second // WARP, column] >= self._field("time", a))
        )

    def _stores_the_same(self, a: Array, b: Array) -> Array:
        """Threads that hold copies of a value may all store it, with one instruction."""
        stored = np.zeros((self.firsts[-1], self.cell), np.uint8)
        for access, first, end in zip(self.accesses, self.firsts, self.firsts[1:], strict=False):
            if access.values is not None:
                data = np.ascontiguousarray(access.values).view(np.uint8)
                stored[first:end] = data.reshape(-1, self.cell)
        places = np.array([-1 if x.values is None else id(x.statement) for x in self.accesses])
        first, second = places[self.access[a]], places[self.access[b]]
        are_equal = (stored[self.order[a]] == stored[self.order[b]]).all(1)
        return (first == second) & (first >= 0) & are_equal

    def _writer_read_it_too(self, a: Array, b: Array) -> Array:
        """A warp's load of global memory is over before a lane that took part stores there."""
        if self.accesses[0].region.space != "global":
            return np.zeros(a.size, bool)
        starts = np.ones(self.cells.size, bool)
        starts[1:] = (np.diff(self.cells) != 0) | (np.diff(self.access) != 0)
        loads = np.cumsum(starts) << 32
        took_part = np.isin(loads[a] + self.threads[b], loads + self.threads)
        is_read_then_write = (self._field("kind", a) == READ) & (self._field("kind", b) == WRITE)
        return took_part & is_read_then_write & (self.threads[a] // WARP == self.threads[b] // WARP)

    def _reads_its_own_bits(self, a: Array, b: Array) -> Array:
        """Threads that each swap their own bits into a word may first read those bits there."""
        inserts = np.array([inserts_bits(x.statement) for x in self.accesses])[self.access]
        reads = self._field("kind", a) == READ
        reader, other = np.where(reads, a, b), np.where(reads, b, a)
        keys = (self.cells << 32) + self.threads
        is_read = self._field("kind", reader) == READ
        return is_read & inserts[other] & np.isin(keys[reader], keys[inserts])

    def _reader_stores_nothing(self, a: Array, b: Array) -> Array:
        reader = np.where(self._field("kind", a) == READ, a, b)
        is_spare = np.zeros(a.size, bool)
        for number in np.unique(self.access[reader]):
            spare = _throw_it_away(self.accesses[number].statement, self.threads[reader], self.log)
            is_spare |= (self.access[reader] == number) & spare
        return is_spare

    def _row(self, entry: int) -> tuple[LoggedAccess, int]:
        access = self.accesses[self.access[entry]]
        index = self.order[entry] - self.firsts[self.access[entry]]
        return access, int(index) // (access.width // self.cell)

    def check(self, t: Threads) -> None:
        blocks = t.blocks
        for a, b in self._neighbours():
            excuses = self._stores_the_same, self._writer_read_it_too, self._reads_its_own_bits
            for is_safe in (self._are_ordered, *excuses, self._reader_stores_nothing):
                if a.size:
                    unsafe = ~is_safe(a, b)
                    a, b = a[unsafe], b[unsafe]
            if a.size:
                (earlier, _), (later, row) = self._row(a[0]), self._row(b[0])
                threads = self.threads[[a[0], b[0]]]
                rival, agent = (
                    (f"thread {t.rank[n]}" for n in threads)
                    if blocks[threads[0]] == blocks[threads[1]]
                    else (f"block {blocks[n]}" for n in threads)
                )
                rival = f"{rival}, at line {earlier.statement.line},"
                lacking = "wait" if earlier.moment == END else "barrier"
                raise _race(later, row, agent, rival, earlier.kind, lacking)


def _race(
    access: LoggedAccess, row: int, agent: str, rival: str, kind: int, lacks: str
) -> SanitizerError:
    return SanitizerError(
        "race",
        f"{agent} {VERBS[access.kind]} {access.byte(row)}, which {rival} {VERBS[kind]} "
        f"with no {lacks} between them",
        access.statement.place,
    )


def _between_blocks(access: LoggedAccess, log: list[LoggedAccess]) -> LoggedAccess:
    """A swap of a few bits leaves the rest of its word alone, for other blocks to read."""
    if inserts_bits(access.statement):
        return access._replace(kind=READ)
    spare = _throw_it_away(access.statement, access.threads, log)
    return access.part(~spare) if spare.any() else access


class RaceDetector:
    def __init__(self, watched: list[MemoryRegion]) -> None:
        self._spans: dict[MemoryRegion, tuple[Allocation, int, int]] = {}
        for region in watched:
            start, stop = region.start, region.start + region.size
            for other in sorted(watched, key=lambda r: r.start) * 2:
                if (
                    other.allocation is region.allocation
                    and other.start < stop
                    and start < other.start + other.size
                ):
                    start, stop = min(start, other.start), max(stop, other.start + other.size)
            self._spans[region] = (region.allocation, start // 16 * 16, -(-stop // 16) * 16)
        self._by_block: dict[tuple[Allocation, int, int], Owners] = {}

    def _span(self, region: MemoryRegion) -> tuple[Allocation, int, int]:
        return self._spans.get(region) or (region.allocation, 0, region.allocation.data.size)

    def settle(self, t: Threads, log: list[LoggedAccess]) -> None:
        """Checks the accesses that were made since the last barrier."""
        cluster_threads = t.cluster_size * t.block_size
        groups: dict[tuple[Allocation, int, int], list[LoggedAccess]] = {}
        for access in log:
            groups.setdefault(self._span(access.region), []).append(access)
        for span, accesses in groups.items():
            if _may_clash(accesses):
                _CellHistory(accesses, cluster_threads, log).check(t)
            # Nothing orders two clusters, unless they signal through memory shared with peers.
            if not accesses[0].region.stride and not span[0].shared_with_peers:
                if span not in self._by_block:
                    self._by_block[span] = Owners(*span[1:], min(a.width for a in accesses))
                for access in (_between_blocks(x, log) for x in accesses):
                    if clash := self._by_block[span].claim(access, t.leaders[access.threads]):
                        row, other, kind = clash
                        agent = f"block {t.blocks[access.threads[row]]}"
                        rival = "another block" if other == _SEVERAL else f"block {other}"
                        raise _race(access, row, agent, rival, kind, "barrier")
