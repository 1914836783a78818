"""Logs the accesses of a batch of blocks, and has the log checked for races at each barrier."""

from ..engine.arithmetic.floats import Array
from ..engine.events import (
    AT_ONCE,
    ATOMIC,
    END,
    START,
    WRITE,
    BlockBarrier,
    LaunchEnd,
    Manner,
    MemoryAccess,
    MemoryFence,
    WorkDone,
)
from ..engine.state import WARP, Threads
from ..ptx.program import Function, per_function
from .async_proxy import AsyncProxy
from .atomic_seeds import ordering_of
from .between_blocks import RaceDetector
from .block_order import BatchLayout, Instant, Signal, polls
from .cluster_exits import ClusterExits
from .conflicts import LoggedAccess
from .held_registers import HeldRegisters
from .warp_clocks import WarpClocks


@per_function
def _uses_async_proxy(kernel: Function) -> bool:
    statements = (s for function in (kernel, *kernel.callees) for s in function.statements)
    return any(
        s.name in ("wgmma", "tcgen05") or s.parts & {"bulk", "mbarrier::complete_tx::bytes"}
        for s in statements
    )


class RaceCheck:
    def __init__(self, t: Threads, detector: RaceDetector, has_peers: bool) -> None:
        self._detector, self._has_peers, self._clocks = detector, has_peers, WarpClocks(t)
        self._log: list[LoggedAccess] = []
        self._layout = BatchLayout(t.blocks, t.leaders, t.rank, t.cluster_size * t.block_size)
        t.subscribe(MemoryFence, self._fenced)
        t.subscribe(MemoryAccess, self._accessed)
        t.subscribe(BlockBarrier, self._settle)
        t.subscribe(LaunchEnd, self._settle)
        if t.cluster_size > 1:
            ClusterExits(t, self._clocks)
        self._proxy = (
            AsyncProxy(t, self._clocks, detector.unfenced)
            if _uses_async_proxy(t.launch.kernel)
            else None
        )
        if self._proxy:
            t.subscribe(WorkDone, self._finished)
            HeldRegisters(t)

    def _now(self, known: Array) -> Instant:
        number, clocks = next(self._detector.numbers), self._clocks
        return Instant(self._layout, number, clocks.time, clocks.last_barrier, known)

    def _fenced(self, t: Threads, fence: MemoryFence) -> None:
        if self._detector.signals is not None:
            manner = Manner(ATOMIC, None, fence.ordering, fence.scope)
            self._detector.signals.append(Signal(self._now(self._clocks.known), t.running, manner))

    def _accessed(self, t: Threads, event: MemoryAccess) -> None:
        region, offsets, width, threads, manner, _, values = event
        if not region.watched:
            return
        kind, clocks = manner.kind, self._clocks
        if kind != ATOMIC and ordering_of(t.statement, event):
            if self._has_peers and region.allocation.shared_with_peers:
                return  # Flags that peers set are ordered by their history, not by barriers.
            kind = ATOMIC
        known = clocks.common(threads, manner.team) if manner.team > WARP else clocks.known
        moment = START if manner.moment == START else AT_ONCE
        stored = values if (manner.kind, moment) == (WRITE, AT_ONCE) else None
        instant, signals = self._now(known), self._detector.signals
        if signals is not None and not region.stride and (kind == ATOMIC or manner.kind == WRITE):
            is_poll = t.statement in polls(t.statement.function)
            signals.append(Signal(instant, threads, manner, region.allocation, offsets, is_poll))
        stamp = t.statement, instant, stored, moment, -1, manner.team, manner.is_pipelined
        access = LoggedAccess(region, offsets, width, threads, kind, *stamp)
        if self._proxy:
            self._proxy.check(t, event, access)
        self._log.append(access)
        if manner.team == WARP:  # A row goes to other lanes than the one that names it.
            self._log.append(access._replace(threads=threads ^ 1))

    def _finished(self, _: Threads, event: WorkDone) -> None:
        assert self._proxy
        column, time = self._clocks.finish(event.agent)
        for access in self._proxy.finish(event):
            instant = self._now(access.known)._replace(time=time)
            self._log.append(access._replace(moment=END, column=column, instant=instant))

    def _settle(self, t: Threads, _: object) -> None:
        self._detector.settle(t, self._log)
        self._log.clear()
        self._clocks.pass_barrier()
