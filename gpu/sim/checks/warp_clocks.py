"""Orders the warps of a block between its barriers, with a vector clock for each warp.

A clock has a column for each warp of the block, and one for each thing that finishes work in the
background: an mbarrier, or a warpgroup's tensor cores. All share one count of time.
"""

from collections.abc import Hashable

import numpy as np

from ..engine.arithmetic.floats import Array

WARP = 32


def widened(rows: Array, columns: int) -> Array:
    extra = columns - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, extra))) if extra else rows


class WarpClocks:
    def __init__(self, blocks: int, warps_per_block: int) -> None:
        self.blocks, self.warps_per_block = blocks, warps_per_block
        self.known: Array = np.zeros((blocks * warps_per_block, warps_per_block), np.int32)
        """Each warp's clock. Logged accesses hold it, so it is replaced and never changed."""
        self.time = 1
        self.last_barrier = 0
        self._columns: dict[Hashable, int] = {}

    def column(self, agent: Hashable) -> int:
        if agent not in self._columns:
            self._columns[agent] = self.known.shape[1]
            self.known = widened(self.known, self.known.shape[1] + 1)
        return self._columns[agent]

    def nothing(self) -> Array:
        """A clock for each block, which knows of nothing."""
        return np.zeros((self.blocks, self.known.shape[1]), np.int32)

    def _published(self, warps: Array) -> Array:
        rows = self.known[warps]
        rows[np.arange(warps.size), warps % self.warps_per_block] = self.time
        self.time += 1
        return rows

    def release(self, threads: Array, into: Array) -> Array:
        """Each block's clock in `into`, having learnt what these threads' warps did and knew."""
        warps, joined = np.unique(threads // WARP), widened(into, self.known.shape[1]).copy()
        np.maximum.at(joined, warps // self.warps_per_block, self._published(warps))
        return joined

    def acquire(self, threads: Array, clocks: Array) -> None:
        warps, known = np.unique(threads // WARP), self.known.copy()
        learnt = widened(clocks, known.shape[1])[warps // self.warps_per_block]
        known[warps] = np.maximum(known[warps], learnt)
        self.known = known

    def join_lanes(self, warps: Array) -> None:
        known = self.known.copy()
        known[warps] = self._published(warps)
        self.known = known

    def pass_barrier(self) -> None:
        self.last_barrier, self.time = self.time, self.time + 1
