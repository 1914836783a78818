"""Buffer assignment: liveness, the removal of copies, and packing into one arena."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..runtime.thunks import Branch, Buffer, Copy, Loop, Thunk, walk

ALIGNMENT = 256

Overwritable = Mapping[Thunk, Sequence[tuple[Buffer, Buffer]]]
"""Each input of a thunk with an output that may take its place."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Liveness:
    """`times[b]` has bit 2n set if b matters as thunk n starts, and bit 2n + 1 if as it ends.

    A thunk's inputs matter until it ends, but for those that its output may overwrite.
    """

    def __init__(
        self, thunks: Sequence[Thunk], results: Sequence[Buffer], reuse: Overwritable
    ) -> None:
        self._reuse = reuse
        self.order = {thunk: n for n, thunk in enumerate(walk(thunks))}
        self.buffers = list(
            dict.fromkeys([*results, *(b for t in self.order for b in t.reads + t.writes)])
        )
        self._numbers = {buffer: n for n, buffer in enumerate(self.buffers)}
        self._live = [0] * (2 * len(self.order) + 1)
        self._loop_needs: dict[Loop, int] = {}
        self._flow(thunks, self._set(results))
        self.times: dict[Buffer, int] = defaultdict(int)
        since, previous = {}, 0
        for time, live in enumerate(self._live):
            for number in _bits(live ^ previous):
                if live >> number & 1:
                    since[number] = time
                else:
                    self.times[self.buffers[number]] |= (1 << time) - (1 << since[number])
            previous = live

    def _set(self, buffers: Sequence[Buffer]) -> int:
        return sum(1 << number for number in {self._numbers[b] for b in buffers})

    def _trip(self, loop: Loop, live: int) -> int:
        needed = live | self._set(loop.reads) | self._flow(loop.body, live)
        return self._flow(loop.condition, needed)

    def _flow(self, thunks: Sequence[Thunk], live: int) -> int:
        """Walk backwards from the buffers that are live at the end, to those live at the start."""
        for thunk in reversed(thunks):
            reads, writes = self._set(thunk.reads), self._set(thunk.writes)
            if isinstance(thunk, Loop):
                if thunk not in self._loop_needs:
                    self._loop_needs[thunk] = self._trip(thunk, 0)
                # What one trip needs is live all the way round.
                before = after = self._trip(thunk, live | self._loop_needs[thunk])
            elif isinstance(thunk, Branch):
                before = reads
                for branch in thunk.branches:
                    before |= self._flow(branch, live)
                after = before
            else:
                reusable = self._set([old for old, _ in self._reuse.get(thunk, ())])
                before, after = live & ~writes | reads, live | writes | reads & ~reusable
            self._live[2 * self.order[thunk] : 2 * self.order[thunk] + 2] = before, after
            live = before
        return live


def _clashes(reuse: Overwritable) -> dict[Buffer, list[Buffer]]:
    """An input that one output may overwrite must still stay apart from the others."""
    clashes = defaultdict(list)
    for thunk in reuse:
        pairs = set(reuse[thunk])
        for old in {old for old, _ in pairs}:
            for new in thunk.writes:
                if (old, new) not in pairs:
                    clashes[old].append(new)
                    clashes[new].append(old)
    return clashes


def _innermost_first(thunks: Sequence[Thunk]) -> list[Thunk]:
    inner = [t for outer in thunks for body in outer.bodies for t in _innermost_first(body)]
    return [*inner, *thunks]


def _coalesce(
    thunks: Sequence[Thunk],
    times: dict[Buffer, int],
    results: Sequence[Buffer],
    reuse: Overwritable,
) -> None:
    """Let a thunk's output take the place of an input whose life it does not overlap."""
    writable, clashes = set(results), _clashes(reuse)
    for thunk in sorted(_innermost_first(thunks), key=lambda t: not isinstance(t, Copy)):
        for source, target in reuse.get(thunk, ()):
            keep, drop = sorted(
                (source.storage, target.storage), key=lambda b: b.kind == "temporary"
            )
            may_write = keep.kind == "temporary" or keep in writable
            if keep is drop or not may_write or drop.kind != "temporary" or keep.size != drop.size:
                continue
            if not times[keep] & times[drop] and all(b.storage is not keep for b in clashes[drop]):
                drop.home = keep
                times[keep] |= times.pop(drop)
                clashes[keep] += clashes.pop(drop)


def _pack(times: dict[Buffer, int]) -> int:
    """Largest first, each at the lowest offset that is free for its whole life."""
    buffers = sorted(
        (b for b, t in times.items() if b.kind == "temporary" and t), key=lambda b: -b.size
    )
    first = np.array([((times[b] & -times[b]).bit_length() - 1) // 2 for b in buffers])
    last = np.array([(times[b].bit_length() - 1) // 2 for b in buffers])
    starts, ends = np.zeros((2, len(buffers)), np.int64)
    for n, buffer in enumerate(buffers):
        rivals = np.flatnonzero((first[:n] <= last[n]) & (first[n] <= last[:n]))
        for rival in rivals[np.argsort(starts[rivals])]:
            if buffer.offset + buffer.size <= starts[rival]:
                break
            buffer.offset = max(buffer.offset, int(ends[rival]))
        starts[n], ends[n] = buffer.offset, buffer.offset + aligned(buffer.size)
    return int(ends.max(initial=0))


def _drop_idle_copies(thunks: list[Thunk]) -> None:
    thunks[:] = [
        t for t in thunks if not (isinstance(t, Copy) and t.reads[0].storage is t.writes[0].storage)
    ]
    for body in (body for thunk in thunks for body in thunk.bodies):
        _drop_idle_copies(body)


def assign_buffers(thunks: list[Thunk], results: Sequence[Buffer], reuse: Overwritable) -> int:
    """Give every temporary a place. Returns the arena's size."""
    copies = {t: [(t.reads[0], t.writes[0])] for t in walk(thunks) if isinstance(t, Copy)}
    reuse = {**reuse, **copies}
    times = Liveness(thunks, results, reuse).times
    _coalesce(thunks, times, results, reuse)
    _drop_idle_copies(thunks)
    return _pack(times)
