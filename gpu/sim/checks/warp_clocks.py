"""Orders the warps of a cluster between its barriers, with a vector clock for each warp.

A clock has a column for each warp of the cluster, and one for each agent that finishes work in the
background, such as an mbarrier or a warpgroup's tensor cores. All share one count of time.
"""

from collections.abc import Hashable

import numpy as np

from ..engine.arithmetic.floats import Array
from ..engine.events import Arrival, Passage, PhaseEnd, WarpBarrier
from ..engine.state import WARP, Threads

_GATHERED, _COMPLETED = range(2)


def widened(rows: Array, columns: int) -> Array:
    extra = columns - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, extra))) if extra else rows


class WarpClocks:
    def __init__(self, t: Threads) -> None:
        self._blocks, self.warps = t.block_count, t.cluster_size * t.block_size // WARP
        self.known: Array = np.zeros((t.count // WARP, self.warps), np.int32)
        """Each warp's clock. Logged accesses hold it, so it is replaced and never changed."""
        self.time, self.last_barrier = 1, 0
        self._columns: dict[Hashable, int] = {None: -1}
        self._barriers: dict[tuple[Hashable, int], Array] = {}
        t.subscribe(Arrival, self._release)
        t.subscribe(PhaseEnd, self._complete)
        t.subscribe(Passage, self._acquire)
        t.subscribe(WarpBarrier, self._join_lanes)

    def finish(self, agent: Hashable) -> tuple[int, int]:
        """Gives the agent's column, and the time at which its work ends."""
        if agent not in self._columns:
            self._columns[agent] = self.known.shape[1]
            self.known = widened(self.known, self.known.shape[1] + 1)
        self.time += 1
        return self._columns[agent], self.time - 1

    def common(self, threads: Array, team: int) -> Array:
        """Any warp of a team may start its work, so its first gets only what all of them know."""
        first, known = np.flatnonzero(np.bincount(threads // WARP)), self.known.copy()
        known[first] = self.known[first[:, None] + np.arange(team // WARP)].min(1)
        return known

    def _of(self, barrier: Hashable, stage: int) -> Array:
        """The barrier's clock in each block."""
        clocks = self._barriers.get((barrier, stage), np.zeros((self._blocks, 0), np.int32))
        clocks = self._barriers[barrier, stage] = widened(clocks, self.known.shape[1])
        return clocks

    def _published(self, warps: Array) -> Array:
        rows = self.known[warps]
        rows[np.arange(warps.size), warps % self.warps] = self.time
        self.time += 1
        return rows

    def _release(self, _: Threads, event: Arrival) -> None:
        if event.threads is None:
            column, time = self.finish(event.agent)
            self._of(event.barrier, _GATHERED)[event.blocks, column] = time
        else:
            pairs = np.unique(event.threads // WARP * self._blocks + event.blocks)
            warps, blocks = np.divmod(pairs, self._blocks)
            np.maximum.at(self._of(event.barrier, _GATHERED), blocks, self._published(warps))

    def _complete(self, _: Threads, event: PhaseEnd) -> None:
        gathered = self._of(event.barrier, _GATHERED)
        self._of(event.barrier, _COMPLETED)[event.done] = gathered[event.done]
        gathered[event.done & event.forgets] = 0

    def _acquire(self, t: Threads, event: Passage) -> None:
        warps, known = np.unique(event.threads // WARP), self.known.copy()
        learnt = self._of(event.barrier, _COMPLETED)[t.local_block[warps * WARP]]
        known[warps] = np.maximum(known[warps], learnt)
        self.known = known

    def _join_lanes(self, t: Threads, _: WarpBarrier) -> None:
        warps, known = np.flatnonzero(t.active.reshape(-1, WARP).any(1)), self.known.copy()
        known[warps] = self._published(warps)
        self.known = known

    def pass_barrier(self) -> None:
        self.last_barrier, self.time = self.time, self.time + 1
