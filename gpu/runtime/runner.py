"""Runs thunks on one device."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ...ir import ExecutionError, HloError, UnsupportedError
from ...ir.limiting import Limits, current_limits
from ..devices.base import Device, Queue, Span, TiledTensor
from ..devices.simulator import KernelFault
from ..devices.work import current_budget
from . import thunks as kinds
from .communication import Communication
from .executable import Executable
from .host import Host, read_value
from .replay import Graphs, Stretch, stretches
from .thunks import Buffer, KernelLaunch, Loop, Thunk


def _blame(thunk: Thunk, error: HloError) -> None:
    error.message, error.location = f"{error.message} (%{thunk.op.name})", thunk.op.location
    error.args = error.message, error.location


@dataclass
class Runner:
    executable: Executable
    device: Device
    spans: dict[Buffer, Span]
    """The arguments and the results."""
    arena: Span
    constants: Span
    host: Host
    peers: Communication | None = None
    graphs: Graphs | None = None
    limits: Limits = field(default_factory=current_limits)
    _operands: list[Any] = field(default_factory=list)
    """The operands of the fusion that is being observed."""
    _trips: list[int] = field(default_factory=list)
    """How many each running loop has finished, the innermost last."""

    def span(self, buffer: Buffer) -> Span:
        own, offset = buffer, 0
        while own.home:
            own, offset = own.home, offset + own.offset
        if own in self.spans:
            return self.spans[own].part(offset, buffer.size)
        memory = self.arena if own.kind == "temporary" else self.constants
        return memory.part(own.offset + offset, buffer.size)

    def run(self, thunks: Sequence[Thunk]) -> None:
        self._run_stretches(stretches(thunks))

    def _run_stretches(self, parts: Sequence[Stretch]) -> None:
        for stretch in parts:
            if not (stretch.is_replayable and self._replay(stretch)):
                self.run_each(stretch.thunks, self.device)

    def _replay(self, stretch: Stretch) -> bool:
        capture = partial(self.device.capture, partial(self.run_each, stretch.thunks))
        graph = self.graphs.find(stretch, capture) if self.graphs else None
        if graph is None:
            return False
        try:
            graph()
        except (ExecutionError, UnsupportedError) as error:
            kernel = error.kernel if isinstance(error, KernelFault) else None
            named = (t for t in stretch.thunks if isinstance(t, KernelLaunch) and t.name == kernel)
            _blame(next(named, stretch.thunks[0]), error)
            raise
        return True

    def run_each(self, thunks: Sequence[Thunk], queue: Queue) -> None:
        for thunk in thunks:
            try:
                self._run(thunk, queue)
            except (ExecutionError, UnsupportedError) as error:
                if not thunk.bodies and error.location is None:
                    _blame(thunk, error)
                raise

    def _run(self, thunk: Thunk, queue: Queue) -> None:
        if self.peers:
            self.peers.cluster.check_alive()
        reads, writes = list(map(self.span, thunk.reads)), list(map(self.span, thunk.writes))
        match thunk:
            case KernelLaunch():
                self._observe_operands(thunk)
                for span in writes:
                    if span not in reads:
                        queue.discard(span)
                self._launch(thunk, writes, queue)
                self._observe_result(thunk)
            case kinds.Copy():
                queue.copy(writes[0], reads[0])
            case Loop():
                self._trips.append(0)
                self._loop(thunk, reads)
                self._trips.pop()
            case kinds.Branch():
                selector = self.device.read(reads[0])
                chosen = not selector[0] if selector.size == 1 else selector.view(np.uint32)[0]
                self.run(thunk.branches[min(int(chosen), len(thunk.branches) - 1)])
            case kinds.Infeed():
                self._write(writes, self.host.next_infeed(thunk.op, thunk.shape))
            case kinds.Outfeed():
                self.host.outfeed.append(read_value(self.device, reads, thunk.shape))
            case kinds.HostCall():
                read = self.device.read_partial if thunk.is_partial else self.device.read
                self._write(writes, thunk.function(*map(read, reads)))
            case kinds.Sliced():
                self.spans |= {window.view: self._window(window) for window in thunk.windows}
                self.run_each(thunk.body, queue)
            case kinds.Background():
                with self.device.side_stream():
                    self.run_each(thunk.body, queue)
            case kinds.PeerLaunch() if self.peers:
                self.peers.launch(thunk, lambda buffer: self._bound(buffer, writes))
            case kinds.DeviceId():
                number = thunk.ids[self.host.number] if thunk.ids else self.host.number
                self._write(writes, [np.array(number, np.uint32)])
            case kinds.RngUpdate():
                self._write(writes, [self.host.rng_state.advance(thunk.delta)])
            case kinds.Await():
                self.device.join_side_stream()
            case kinds.Collective() | kinds.PeerCollective() | kinds.Transfer() if self.peers:
                self.peers.run(thunk, reads, writes)
            case _:
                raise ExecutionError(f"the runtime cannot run a {type(thunk).__name__} here")

    def _window(self, window: kinds.Window) -> Span:
        is_inside = window.loop is not None and window.loop < len(self._trips)
        trip, size = self._trips[~(window.loop or 0)] if is_inside else 0, window.view.size
        start = window.table[trip] if window.table else window.start + trip * window.stride
        return self.span(window.whole).part(max(0, min(start, window.whole.size - size)), size)

    def _write(self, spans: Sequence[Span], arrays: Sequence[Any]) -> None:
        for span, array in zip(spans, arrays, strict=True):
            self.device.write(span, array)

    def _bound(self, argument: Any, writes: list[Span]) -> Any:
        if isinstance(argument, tuple):
            return tuple(self._bound(buffer, writes) for buffer in argument)
        if isinstance(argument, TiledTensor):
            return replace(argument, memory=self._bound(argument.memory, writes))
        if not isinstance(argument, Buffer):
            return argument
        return span if (span := self.span(argument)) in writes else span.read_only()

    def _launch(self, thunk: KernelLaunch, writes: list[Span], queue: Queue) -> None:
        arguments = [self._bound(argument, writes) for argument in thunk.arguments]
        binary, profile = self.executable.binaries[thunk.binary or thunk.name], self.host.profile
        launch = binary, thunk.name, thunk.grid, thunk.block, arguments
        figures = queue.launch(*launch, profile is not None, thunk.shared_bytes)
        if profile is not None:
            fusion = thunk.op.attr("calls")
            inside = fusion.instructions if fusion else [thunk.op]
            names = [op.name for op in inside if op.opcode not in ("parameter", "constant")]
            profile.append({"kernel": thunk.name, "instructions": names, **figures})

    def _observe_operands(self, thunk: KernelLaunch) -> None:
        if self.host.observe and thunk.operands is not None:
            self._operands = [
                read_value(self.device, [self.span(buffer)], x.shape)
                if buffer
                else np.zeros(x.shape.dims, x.shape.type.dtype)
                for buffer, x in zip(thunk.operands, thunk.op.operands, strict=True)
            ]

    def _observe_result(self, thunk: KernelLaunch) -> None:
        if self.host.observe and thunk.results is not None:
            result = read_value(self.device, list(map(self.span, thunk.results)), thunk.op.shape)
            self.host.observe(thunk.op, self._operands, result)

    def _loop(self, thunk: Loop, predicate: list[Span]) -> None:
        op, budget = thunk.op, current_budget()
        what = f"%{op.name} takes {{}} trips"
        self.limits.require("max_loop_trips", thunk.trips or 0, what, op.location)
        condition, body = stretches(thunk.condition), stretches(thunk.body)
        trips, spent_before, started = 0, budget.spent, time.thread_time()
        while trips != thunk.trips:
            self._run_stretches(condition)
            if predicate and not self.device.read(predicate[0])[0]:
                return
            if thunk.trips is None:
                self._require_an_end(thunk, trips, time.thread_time() - started)
            self._run_stretches(body)
            trips = self._trips[-1] = trips + 1
            if thunk.trips:
                budget.require((budget.spent - spent_before) * (thunk.trips - trips) // trips)

    def _require_an_end(self, thunk: Loop, trips: int, seconds: float) -> None:
        op = thunk.op
        devices = self.peers.count if self.peers and self.device.is_simulated else 1
        if trips >= self.limits.max_loop_trips:
            raise self.limits.loop_error(op.name, trips, op.location)
        if seconds * devices > self.limits.max_loop_seconds:
            raise self.limits.loop_error(op.name, trips, op.location, seconds * devices)
