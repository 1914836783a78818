"""Work that the hardware does in the background: bulk copies, and `wgmma`'s reads.

It may touch its memory at any time from its start until a thread has waited for it. It reaches
memory by another path than threads do, and sees their stores only after a `fence.proxy.async`.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..engine.arithmetic.floats import Array
from ..errors import SanitizerError
from .conflicts import AT_ONCE, READ, VERBS, Access
from .warp_clocks import WARP, WarpClocks, widened


class BulkTransfer(NamedTuple):
    access: Access
    queue: Hashable
    """What is waited on for it."""
    groups: Array
    """For each row, how many groups its thread had committed before."""
    extent: tuple[int, int]


def _extent(access: Access) -> tuple[int, int]:
    """Within one block's copy of the region."""
    offsets = access.offsets % access.region.stride if access.region.stride else access.offsets
    return int(offsets.min()), int(offsets.max()) + access.width


def _overlap(access: Access, other: Access) -> int | None:
    """A row of `access` that shares a byte with `other`. Accesses are aligned to their widths."""
    width = max(access.width, other.width)
    shared = np.isin(access.offsets // width, other.offsets // width)
    return int(shared.argmax()) if shared.any() else None


class AsyncProxy:
    def __init__(self, clocks: WarpClocks, describe: Callable[[int], str]) -> None:
        self._clocks, self._describe = clocks, describe
        self.in_flight: list[BulkTransfer] = []
        self._unfenced: list[Access] = []

    def _race(self, access: Access, row: int, rest: str) -> SanitizerError:
        agent = self._describe(access.threads[row])
        return SanitizerError("race", f"{agent} {VERBS[access.kind]} {access.byte(row)}{rest}")

    def check(self, access: Access) -> None:
        """For every access to memory that can change."""
        memory, extent = access.region.allocation, None
        for other, _, _, (low, high) in self.in_flight:
            if other.region.allocation is memory and {access.kind, other.kind} != {READ}:
                extent = extent or _extent(access)
                is_near = extent[0] < high and low < extent[1]
                if is_near and (row := _overlap(access, other)) is not None:
                    rest = f"{_brief(other)} still {VERBS[other.kind]}: nothing has waited for it"
                    raise self._race(access, row, f", which {rest}")
        if access.moment == AT_ONCE:
            if access.kind != READ and not access.statement.opcode.startswith("mbarrier"):
                self._unfenced.append(access)
            return
        for store in self._unfenced:
            if store.region.allocation is memory and (row := _overlap(access, store)) is not None:
                rest = f" in the background, with no fence.proxy.async since {_brief(store)}"
                raise self._race(access, row, rest)

    def start(self, access: Access, queue: Hashable, groups: Array) -> None:
        self.in_flight.append(BulkTransfer(access, queue, groups[access.threads], _extent(access)))

    def finish(self, queue: Hashable, is_due: Callable[[BulkTransfer], Array]) -> Iterator[Access]:
        transfers, self.in_flight = self.in_flight, []
        for transfer in transfers:
            due = is_due(transfer) if transfer.queue == queue else np.zeros(1, bool)
            if not due.any():
                self.in_flight.append(transfer)
                continue
            yield transfer.access.part(due)
            if not due.all():
                rest = {"access": transfer.access.part(~due), "groups": transfer.groups[~due]}
                self.in_flight.append(transfer._replace(**rest))

    def fence(self, active: Array, space: str | None) -> None:
        """Covers the fencing threads' own stores, and those that are ordered before the fence."""
        clocks, warps = self._clocks, np.flatnonzero(active.reshape(-1, WARP).any(1))
        seen = clocks.nothing()
        known = widened(clocks.known[warps], seen.shape[1])
        np.maximum.at(seen, warps // clocks.warps_per_block, np.maximum(known, clocks.last_barrier))
        stores, self._unfenced = self._unfenced, []
        for store in stores:
            blocks, columns = np.divmod(store.threads // WARP, clocks.warps_per_block)
            covered = active[store.threads] | (seen[blocks, columns] >= store.time)
            if space and (space == "shared") != (store.region.space == "shared"):
                self._unfenced.append(store)
            elif not covered.all():
                self._unfenced.append(store.part(~covered))

    def require_idle(self) -> None:
        """The blocks have ended, and their shared memory goes to others."""
        for access, *_ in self.in_flight:
            if access.region.space == "shared" and access.statement.opcode.startswith("cp"):
                message = f"the block ends while a copy still {VERBS[access.kind]} {access.byte(0)}"
                raise SanitizerError("race", message, access.statement.place)


def _brief(access: Access) -> str:
    name = access.statement.opcode.partition(".")[0]
    return f"the {'copy' if name == 'cp' else name} at line {access.statement.place.line}"
