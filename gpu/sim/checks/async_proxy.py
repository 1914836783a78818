"""Work that the hardware does in the background: bulk copies, and `wgmma`'s reads.

It may touch its memory at any time from its start until a thread has waited for it. It reaches
memory by another path than threads do, and sees their stores only after a `fence.proxy.async`.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..engine.arithmetic.floats import Array
from ..engine.events import (
    AT_ONCE,
    ATOMIC,
    READ,
    START,
    VERBS,
    LaunchEnd,
    MemoryAccess,
    ProxyFence,
    WorkDone,
)
from ..engine.state import WARP, Threads
from ..errors import SanitizerError
from .conflicts import LoggedAccess
from .warp_clocks import WarpClocks


class _Outstanding(NamedTuple):
    """Work that has not been waited for, or a store that has not been fenced."""

    access: LoggedAccess
    extent: tuple[int, int]
    queue: Hashable
    groups: Array
    """For each row, how many groups its thread had committed before."""

    def part(self, chosen: Array) -> "_Outstanding":
        return self._replace(access=self.access.part(chosen), groups=self.groups[chosen])

    def __str__(self) -> str:
        name = self.access.statement.name
        return f"the {'copy' if name == 'cp' else name} at line {self.access.statement.line}"


def _issuers(t: Threads, access: MemoryAccess | LoggedAccess) -> int:
    """Pipelined work comes from the same warp in each block."""
    return int(t.rank[access.threads[0]]) // WARP


def _overlaps(
    t: Threads, event: MemoryAccess, others: list[_Outstanding]
) -> Iterator[tuple[_Outstanding, int]]:
    """Gives each of the others that shares a byte with the access, and the row that has it."""
    low, high = event.extent
    for other in others:
        old, (start, end) = other.access, other.extent
        is_near = low < end and start < high and old.region.allocation is event.region.allocation
        if is_near and {event.manner.kind, old.kind} not in ({READ}, {ATOMIC}):
            if (
                event.manner.is_pipelined
                and old.is_pipelined
                and _issuers(t, event) == _issuers(t, old)
            ):
                continue
            width = max(event.width, old.width)  # Accesses are aligned to their widths.
            shared = np.isin(event.offsets // width, old.offsets // width, kind="table")
            if shared.any():
                yield other, int(shared.argmax())


class AsyncProxy:
    def __init__(
        self, t: Threads, clocks: WarpClocks, excuse: Callable[[SanitizerError], None] | None
    ) -> None:
        """`excuse` is told of a missing fence for shared memory, which is then no fault."""
        self._clocks, self._excuse = clocks, excuse
        self._in_flight: list[_Outstanding] = []
        self._unfenced: list[_Outstanding] = []
        t.subscribe(ProxyFence, self._fence)
        t.subscribe(LaunchEnd, self._require_idle)

    def check(self, t: Threads, event: MemoryAccess, access: LoggedAccess) -> None:
        """This must see every access to memory that can change."""

        def race(row: int, other: _Outstanding, rest: str) -> SanitizerError:
            own, distances = access.touch(row), np.abs(other.access.offsets - access.offsets[row])
            message = f"{t.describe(access.threads[row])} {own.verb} {access.byte(row)}{rest}"
            touches = own, other.access.touch(int(distances.argmin()))
            return SanitizerError("race", message, own.place, touches)

        manner = event.manner
        for other, row in _overlaps(t, event, self._in_flight):
            verb = VERBS[other.access.kind]
            raise race(row, other, f", which {other} still {verb}: nothing has waited for it")
        if access.moment == START and access.statement.name in ("cp", "wgmma", "tcgen05"):
            for store, row in _overlaps(t, event, self._unfenced):
                rest = f" in the background, with no fence.proxy.async since {store}"
                if not self._excuse or access.region.space != "shared":
                    raise race(row, store, rest)
                self._excuse(race(row, store, rest))
                self._unfenced = [x for x in self._unfenced if x is not store]
        # The address that `tcgen05.alloc` stores has arrived by the time that a thread can load it.
        needs_fence = (
            manner.kind != READ and not manner.is_opaque and "alloc" not in access.statement.parts
        )
        if access.moment != AT_ONCE or needs_fence:
            groups = t.committed(manner.grouped_by)[access.threads]
            held = self._unfenced if access.moment == AT_ONCE else self._in_flight
            held.append(_Outstanding(access, event.extent, manner.queue, groups))

    def finish(self, event: WorkDone) -> Iterator[LoggedAccess]:
        transfers, self._in_flight = self._in_flight, []
        for transfer in transfers:
            if (
                transfer.queue != event.queue
                or not (due := transfer.groups < event.groups[transfer.access.threads]).any()
            ):
                self._in_flight.append(transfer)
            elif due.all():
                yield transfer.access
            else:
                yield transfer.access.part(due)
                self._in_flight.append(transfer.part(~due))

    def _fence(self, t: Threads, fence: ProxyFence) -> None:
        """A fence covers its threads' own stores, and those that are ordered before it."""
        clocks, warps = self._clocks, np.flatnonzero(t.active.reshape(-1, WARP).any(1))
        seen = np.zeros((t.block_count // t.cluster_size, clocks.known.shape[1]), np.int32)
        np.maximum.at(
            seen, warps // clocks.warps, np.maximum(clocks.known[warps], clocks.last_barrier)
        )
        stores, self._unfenced = self._unfenced, []
        for store in stores:
            access = store.access
            clusters, columns = np.divmod(access.threads // WARP, clocks.warps)
            covered = t.active[access.threads] | (seen[clusters, columns] >= access.time)
            if fence.space and (fence.space == "shared") != (access.region.space == "shared"):
                self._unfenced.append(store)
            elif not covered.all():
                self._unfenced.append(store.part(~covered))

    def _require_idle(self, _: Threads, __: LaunchEnd) -> None:
        """The blocks have ended, and their shared memory goes to others."""
        for access, *_rest in self._in_flight:
            if access.region.space == "shared" and access.statement.name == "cp":
                message = f"the block ends while a copy still {VERBS[access.kind]} {access.byte(0)}"
                raise SanitizerError("race", message, access.statement.place)
