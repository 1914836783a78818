"""Finds races between devices, in memory that they share, with a vector clock per block.

A block's clock ticks at each barrier. A release publishes what the block did before its last
barrier, and an acquire takes effect at its next one: threads that skip the barrier are unordered.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np

from ..engine.arithmetic.floats import Array
from ..engine.events import ATOMIC, WRITE, BlockBarrier, LaunchEnd, MemoryAccess
from ..engine.memory import Allocation
from ..engine.state import Threads
from ..errors import SanitizerError
from .atomic_seeds import ordering_of

Agent = tuple[Hashable, int]
"""A device and a block's number."""
Times = dict[Agent, int]


def _join(into: Times, other: Times) -> None:
    for agent, time in other.items():
        into[agent] = max(time, into.get(agent, 0))


class Clock:
    """What is known to have happened before a block's, or a device's, next step."""

    def __init__(self, agent: Agent, known: Times | None = None) -> None:
        self.agent = agent
        self.known: Times = dict(known or {})
        self.acquired: Times = {}

    @property
    def now(self) -> int:
        return self.known.get(self.agent, 0) + 1

    def tick(self) -> None:
        self.known[self.agent] = self.now
        _join(self.known, self.acquired)

    def learn(self, other: "Clock") -> None:
        _join(self.known, other.known)


class PeerHistory:
    """When each agent last read and wrote each byte of an allocation."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._last: dict[tuple[Agent, bool], Array] = {}
        self._released: dict[int, Times] = {}

    def record(self, clock: Clock, offsets: Array, width: int, writes: bool, name: str) -> None:
        cells = (offsets[:, None] + np.arange(width)).ravel()
        for (agent, wrote), times in self._last.items():
            if agent != clock.agent and (writes or wrote):
                late = times[cells] > clock.known.get(agent, 0)
                if late.any():
                    raise SanitizerError(
                        "race",
                        f"block {clock.agent[1]} of device {clock.agent[0]} "
                        f"{'writes' if writes else 'reads'} byte {cells[late.argmax()]} of {name}, "
                        f"which block {agent[1]} of device {agent[0]} "
                        f"{'wrote' if wrote else 'read'} "
                        "with no release and acquire between them",
                    )
        if (clock.agent, writes) not in self._last:
            self._last[clock.agent, writes] = np.zeros(self._size, np.int32)
        self._last[clock.agent, writes][cells] = clock.now

    def release(self, clock: Clock, offsets: Array) -> None:
        for offset in offsets.tolist():
            self._released[offset] = dict(clock.known)

    def acquire(self, clock: Clock, offsets: Array) -> None:
        for offset in offsets.tolist():
            _join(clock.acquired, self._released.get(offset, {}))


_histories: WeakKeyDictionary[Allocation, PeerHistory] = WeakKeyDictionary()


def peer_history(memory: Allocation) -> PeerHistory:
    return _histories.get(memory) or _histories.setdefault(memory, PeerHistory(memory.data.size))


def check_peers(t: Threads, clock: Clock) -> None:
    def accessed(t: Threads, access: MemoryAccess) -> None:
        region, kind = access.region, access.manner.kind
        if region.allocation.shared_with_peers and kind != ATOMIC:
            history, ordering = peer_history(region.allocation), ordering_of(t.statement, access)
            if ordering is None:
                history.record(clock, access.offsets, access.width, kind == WRITE, region.name)
            elif ordering == "release":
                history.release(clock, access.offsets)
            elif ordering == "acquire":
                history.acquire(clock, access.offsets)

    t.subscribe(MemoryAccess, accessed)
    for barrier in (BlockBarrier, LaunchEnd):
        t.subscribe(barrier, lambda *_: clock.tick())
