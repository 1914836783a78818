"""Checks that each access is aligned, stays in its region, and suits that region."""

import numpy as np

from ..engine.arithmetic.floats import Array
from ..engine.events import AT_ONCE, ATOMIC, READ, VERBS, MemoryAccess, StrayAccess
from ..engine.state import Threads
from ..errors import SanitizerError, Touch
from .atomic_seeds import ordering_of
from .stray_reads import Stray, StrayReads


def _error(
    t: Threads, check: str, access: MemoryAccess, places: Array, rows: Array
) -> SanitizerError:
    region, row = access.region, rows.argmax()
    thread, verb = access.threads[row], VERBS[access.manner.kind]
    agent = int(t.blocks[thread]), int(t.rank[thread])
    return SanitizerError(
        check,
        f"{t.describe(access.threads[row])} {'reads' if access.manner.kind == READ else 'writes'} "
        f"{access.width} bytes at offset {places[row]} of {region.name}, "
        f"which has {region.size}{'' if region.writable else ' and is read-only'}",
        t.statement.place,
        (Touch(t.statement.place, verb, *agent, region.name, int(places[row])),),
    )


class BoundsCheck:
    """With `strays`, a plain load outside its region reads garbage instead of failing at once."""

    def __init__(self, t: Threads, strays: StrayReads | None) -> None:
        self._strays = strays
        t.subscribe(MemoryAccess, self._accessed)
        t.subscribe(StrayAccess, self._strayed)

    def _accessed(self, t: Threads, access: MemoryAccess) -> None:
        region, offsets, width, _, manner, *_ = access
        if width > 1 and int(np.bitwise_or.reduce(offsets)) % width:
            raise _error(t, "alignment", access, region.places(offsets), offsets % width != 0)
        if manner.kind != READ and not region.writable:
            raise _error(t, "bounds", access, region.places(offsets), offsets >= 0)
        if manner.space not in (None, "global" if region.space == "static" else region.space):
            raise SanitizerError("bounds", f"{region.name} is not in {manner.space} memory")

    def _strayed(self, t: Threads, event: StrayAccess) -> None:
        access, places = event
        size, manner = access.region.size, access.manner
        if manner.kind == ATOMIC or (manner.kind == READ and ordering_of(t.statement, access)):
            size += -size % 4  # An atomic update reaches a buffer's last bytes through their word.
        leaving = (places < 0) | (places + access.width > size)
        if not leaving.any():
            return
        is_plain_load = access.values is not None and manner.moment == AT_ONCE
        may_stray = self._strays and not (
            self._strays.is_strict and access.region.space == "global"
        )
        if (
            not (self._strays and may_stray and is_plain_load)
            or (access.offsets % access.width).any()
        ):
            raise _error(t, "bounds", access, places, leaving)
        outside = (places < 0) | (places >= size)
        for kind, rows in ((Stray.OVERHANG, leaving & ~outside), (Stray.OUTSIDE, outside)):
            if rows.any() and access.values is not None:
                access.values[rows] = self._strays.garbage(
                    kind, lambda rows=rows: _error(t, "bounds", access, places, rows)
                )
