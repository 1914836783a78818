"""Finds data races within one launch.

Threads run in lockstep here, which would hide a missing barrier, so accesses are logged instead.
Two race if they touch the same byte, come from different threads with no barrier between them,
are not both reads and are not both atomic. A warp barrier counts for the threads of that warp.
"""

from typing import NamedTuple

import numpy as np

from .errors import SanitizerError
from .floats import Array
from .memory import Allocation, Region

WARP = 32
READ, WRITE, ATOMIC = range(3)
_VERBS = ("reads", "writes", "atomically updates")
_NOBODY, _SEVERAL = -1, -2


class Access(NamedTuple):
    region: Region
    offsets: Array
    width: int
    threads: Array
    kind: int
    warp_barriers: Array | None
    """For every thread, how many it had passed since the block's last barrier."""


class Owners:
    """For each cell of some memory and each kind of access, the one agent that has made it."""

    def __init__(self, start: int, stop: int, cell: int) -> None:
        self.start, self.cell = start, cell
        self.table = np.full((3, -(-(stop - start) // cell)), _NOBODY, np.int32)
        self.kinds: set[int] = set()

    def claim(self, access: Access, agents: Array) -> tuple[int, int, int] | None:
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
        if contested.any():
            lane = int(contested.argmax())
            if access.kind == WRITE:
                rival = own[cells[lane]] if own[cells[lane]] != agents[lane] else before[lane]
                return lane // span, int(rival), WRITE
            own[cells[contested]] = _SEVERAL
        self.kinds.add(access.kind)
        for kind in self.kinds - {access.kind}:
            rivals = self.table[kind][cells]
            clash = (rivals != agents) & (rivals != _NOBODY)
            if clash.any():
                return int(clash.argmax()) // span, int(rivals[clash.argmax()]), kind
        return None


def _report(
    access: Access, agents: Array, clash: tuple[int, int, int], role: str
) -> SanitizerError:
    lane, rival, kind = clash
    region, other = access.region, f"another {role}" if rival == _SEVERAL else f"{role} {rival}"
    byte = (access.offsets[lane] - region.start) % (region.stride or region.allocation.data.size)
    return SanitizerError(
        "race",
        f"{role} {agents[lane]} {_VERBS[access.kind]} byte {byte} of {region.name}, which {other} "
        f"{_VERBS[kind]} with no barrier between them",
    )


def _check_within_blocks(accesses: list[Access], blocks: Array, block_size: int, role: str) -> None:
    """Look for a race between two agents, which are the `thread`s or the `warp`s."""
    if {a.kind for a in accesses} in ({READ}, {ATOMIC}):
        return
    size = WARP if role == "warp" else 1
    low = min(int(a.offsets.min()) for a in accesses) // 16 * 16
    high = max(int(a.offsets.max()) + a.width for a in accesses)
    owners = Owners(low, high, min(a.width for a in accesses))
    for access in accesses:
        agents = access.threads.astype(np.int32) // size
        if clash := owners.claim(access, agents):
            lane, rival, kind = clash
            if rival >= 0 and blocks[rival * size] != blocks[access.threads[lane]]:
                clash = lane, int(blocks[rival * size]), kind
                raise _report(access, blocks[access.threads], clash, "block")
            per_block = block_size // size
            clash = lane, rival % per_block if rival >= 0 else rival, kind
            raise _report(access, agents % per_block, clash, role)


def _between_warp_barriers(accesses: list[Access]) -> list[list[Access]]:
    """The accesses, grouped by how many warp barriers their threads had passed."""
    phases: dict[int, list[Access]] = {}
    for access in accesses:
        if access.warp_barriers is None:
            phases.setdefault(0, []).append(access)
            continue
        passed = access.warp_barriers[access.threads]
        for phase in np.flatnonzero(np.bincount(passed)).tolist():
            chosen = passed == phase
            part = access._replace(offsets=access.offsets[chosen], threads=access.threads[chosen])
            phases.setdefault(phase, []).append(part)
    return list(phases.values())


class RaceDetector:
    def __init__(self, watched: list[Region]) -> None:
        self._spans: dict[Region, tuple[Allocation, int, int]] = {}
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

    def _span(self, region: Region) -> tuple[Allocation, int, int]:
        return self._spans.get(region) or (region.allocation, 0, region.allocation.data.size)

    def settle(self, log: list[Access], blocks: Array, block_size: int) -> None:
        """Check the accesses made since the last barrier. `blocks` maps threads to their blocks."""
        groups: dict[tuple[Allocation, int, int], list[Access]] = {}
        for access in log:
            groups.setdefault(self._span(access.region), []).append(access)
        for span, accesses in groups.items():
            phases = _between_warp_barriers(accesses)
            if len(phases) > 1:
                _check_within_blocks(accesses, blocks, block_size, "warp")
            for phase in phases:
                _check_within_blocks(phase, blocks, block_size, "thread")
            # Nothing orders two blocks, unless they signal through memory shared with peers.
            if accesses[0].region.space == "global" and not span[0].history:
                if span not in self._by_block:
                    self._by_block[span] = Owners(*span[1:], min(a.width for a in accesses))
                for access in accesses:
                    if clash := self._by_block[span].claim(access, blocks[access.threads]):
                        raise _report(access, blocks[access.threads], clash, "block")
