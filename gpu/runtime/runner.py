"""Runs thunks on one device."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...ir import ExecutionError
from ...ir.limiting import Limits, current_limits
from ..codegen.kernel import MAX_DIRECT_ARGUMENTS
from ..devices.base import Argument, Device, Queue, Span
from ..devices.work import current_budget
from ..planning.plan import Plan
from .communication import Communication
from .host import Host, read_value
from .replay import Graphs, Stretch, stretches
from .thunks import Await, Branch, Buffer, Copy, CustomLaunch, HostTransfer, Launch, Loop, Thunk


def _blamed_on(thunk: Thunk, error: ExecutionError) -> ExecutionError:
    placed = type(error)(f"{error.message} (%{thunk.op.name})", thunk.op.location)
    placed.failure = error.failure
    return placed


@dataclass
class Runner:
    plan: Plan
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
    """Of the fusion that is being observed."""

    def span(self, buffer: Buffer) -> Span:
        own = buffer.storage
        if own in self.spans:
            return self.spans[own]
        memory = self.arena if own.kind == "temporary" else self.constants
        return memory.part(own.offset, own.size)

    def run(self, thunks: Sequence[Thunk]) -> None:
        self._run_stretches(stretches(thunks))

    def _run_stretches(self, parts: Sequence[Stretch]) -> None:
        for stretch in parts:
            if not (stretch.is_replayable and self._replay(stretch)):
                self._run_each(stretch.thunks, self.device)

    def _replay(self, stretch: Stretch) -> bool:
        capture = partial(self.device.capture, partial(self._run_each, stretch.thunks))
        graph = self.graphs.find(stretch, capture) if self.graphs else None
        if graph is None:
            return False
        try:
            graph()
        except ExecutionError as error:
            named = (t for t in stretch.thunks if isinstance(t, Launch) and t.name in error.message)
            raise _blamed_on(next(named, stretch.thunks[0]), error) from error.__cause__
        return True

    def _run_each(self, thunks: Sequence[Thunk], queue: Queue) -> None:
        for thunk in thunks:
            try:
                self._run(thunk, queue)
            except ExecutionError as error:
                if not thunk.bodies and error.location is None:
                    raise _blamed_on(thunk, error) from error.__cause__
                raise

    def _run(self, thunk: Thunk, queue: Queue) -> None:
        if self.peers:
            self.peers.cluster.check_alive()
        reads, writes = list(map(self.span, thunk.reads)), list(map(self.span, thunk.writes))
        if isinstance(thunk, Launch | CustomLaunch):
            self._observe_operands(thunk)
            for span in writes:
                if span not in reads:
                    queue.discard(span)
            self._launch(thunk, writes, queue)
            self._observe_result(thunk)
        elif isinstance(thunk, Copy):
            queue.copy(writes[0], reads[0])
        elif isinstance(thunk, Loop):
            self._loop(thunk, reads)
        elif isinstance(thunk, Branch):
            selector = self.device.read(reads[0])
            chosen = not selector[0] if selector.size == 1 else selector.view(np.uint32)[0]
            self.run(thunk.branches[min(int(chosen), len(thunk.branches) - 1)])
        elif isinstance(thunk, HostTransfer):
            self.host.transfer(self.device, thunk.op, reads, writes)
        elif isinstance(thunk, Await):
            self.device.join_side_stream()
        elif self.peers:
            self.peers.run(thunk, reads, writes)

    def _launch(self, thunk: Launch | CustomLaunch, writes: list[Span], queue: Queue) -> None:
        buffers = thunk.arguments if isinstance(thunk, Launch) else thunk.reads + thunk.writes
        spans = [span if span in writes else span.read_only() for span in map(self.span, buffers)]
        arguments: list[Argument] = list(spans)
        if isinstance(thunk, Launch):
            key, grid, block = thunk.name, thunk.kernel.blocks, thunk.kernel.threads
            shared_bytes = thunk.kernel.shared_bytes
            arguments = [tuple(spans)] if len(spans) > MAX_DIRECT_ARGUMENTS else arguments
            arguments += thunk.integers
        else:
            key, grid, block, shared_bytes = thunk.source, thunk.grid, thunk.block, 0
        binary, profile = self.plan.binaries[key], self.host.profile
        figures = queue.launch(
            binary, thunk.name, grid, block, arguments, profile is not None, shared_bytes
        )
        if profile is not None:
            fusion = thunk.op.attr("calls")
            inside = fusion.instructions if fusion else [thunk.op]
            names = [op.name for op in inside if op.opcode not in ("parameter", "constant")]
            profile.append({"kernel": thunk.name, "instructions": names, **figures})

    def _observe_operands(self, thunk: Thunk) -> None:
        if self.host.observe and isinstance(thunk, Launch) and thunk.operands is not None:
            self._operands = [
                read_value(self.device, [self.span(buffer)], x.shape)
                if buffer
                else np.zeros(x.shape.dims, x.shape.type.dtype)
                for buffer, x in zip(thunk.operands, thunk.op.operands, strict=True)
            ]

    def _observe_result(self, thunk: Thunk) -> None:
        if self.host.observe and isinstance(thunk, Launch) and thunk.results is not None:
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
            trips += 1
            if thunk.trips:
                budget.require((budget.spent - spent_before) * (thunk.trips - trips) // trips)

    def _require_an_end(self, thunk: Loop, trips: int, seconds: float) -> None:
        op, devices = thunk.op, self.plan.topology.devices if self.device.is_simulated else 1
        if trips >= self.limits.max_loop_trips:
            what = f"%{op.name} has not ended after {trips:,} trips"
            raise self.limits.error("max_loop_trips", what, op.location)
        if seconds * devices > self.limits.max_loop_seconds:
            what = f"%{op.name} may never end: {trips:,} trips took {seconds * devices:.1f} s"
            raise self.limits.error("max_loop_seconds", what, op.location)
