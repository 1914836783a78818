"""Runs thunks on one device."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ir import ExecutionError, Instruction, Shape
from ..ir.values import checked_value, flatten
from .communication import Communication
from .devices.base import Argument, Device, Span
from .emit.kernel import MAX_DIRECT_ARGUMENTS
from .plan import Plan
from .thunks import Await, Branch, Buffer, Copy, CustomLaunch, HostTransfer, Launch, Loop, Thunk

MAX_LOOP_TRIPS = 1_000_000


@dataclass
class Host:
    """What a run exchanges with its caller."""

    infeed: deque[Any] = field(default_factory=deque)
    outfeed: list[Any] = field(default_factory=list)
    profile: list[dict[str, Any]] | None = None
    max_loop_trips: int = MAX_LOOP_TRIPS
    rng_state: int = 0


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

    def span(self, buffer: Buffer) -> Span:
        own = buffer.storage
        if own in self.spans:
            return self.spans[own]
        return (self.arena if own.kind == "temporary" else self.constants).part(
            own.offset, own.size
        )

    def run(self, thunks: Sequence[Thunk]) -> None:
        for thunk in thunks:
            try:
                self._run(thunk)
            except ExecutionError as error:
                if not thunk.bodies and error.location is None:
                    raise type(error)(
                        f"{error.message} (%{thunk.op.name})", thunk.op.location
                    ) from error.__cause__
                raise

    def _run(self, thunk: Thunk) -> None:
        if self.peers:
            self.peers.cluster.check_alive()
        reads, writes = list(map(self.span, thunk.reads)), list(map(self.span, thunk.writes))
        if isinstance(thunk, Launch | CustomLaunch):
            for span in writes:
                if span not in reads:
                    self.device.discard(span)
            self._launch(thunk, writes)
        elif isinstance(thunk, Copy):
            self.device.copy(writes[0], reads[0])
        elif isinstance(thunk, Loop):
            self._loop(thunk, reads)
        elif isinstance(thunk, Branch):
            selector = self.device.read(reads[0])
            chosen = (
                int(not selector[0]) if selector.size == 1 else int(selector.view(np.uint32)[0])
            )
            self.run(thunk.branches[min(chosen, len(thunk.branches) - 1)])
        elif isinstance(thunk, HostTransfer):
            self._host_transfer(thunk.op, reads, writes)
        elif isinstance(thunk, Await):
            self.device.join_side_stream()
        elif self.peers:
            self.peers.run(thunk, reads, writes)

    def _launch(self, thunk: Launch | CustomLaunch, writes: list[Span]) -> None:
        buffers = thunk.arguments if isinstance(thunk, Launch) else thunk.reads + thunk.writes
        spans = [span if span in writes else span.read_only() for span in map(self.span, buffers)]
        arguments: list[Argument] = list(spans)
        if isinstance(thunk, Launch):
            key, grid, block = thunk.name, thunk.kernel.blocks, thunk.kernel.threads
            shared_bytes = thunk.kernel.shared_bytes
            arguments = [
                *([tuple(spans)] if len(spans) > MAX_DIRECT_ARGUMENTS else spans),
                *thunk.integers,
            ]
        else:
            key, grid, block, shared_bytes = thunk.source, thunk.grid, thunk.block, 0
        profile = self.host.profile
        figures = self.device.launch(
            self.plan.binaries[key],
            thunk.name,
            grid,
            block,
            arguments,
            profile is not None,
            shared_bytes,
        )
        if profile is not None:
            inside = (
                thunk.op.attr("calls").instructions if isinstance(thunk, Launch) else [thunk.op]
            )
            names = [op.name for op in inside if op.opcode not in ("parameter", "constant")]
            profile.append({"kernel": thunk.name, "instructions": names, **figures})

    def _loop(self, thunk: Loop, predicate: list[Span]) -> None:
        trips = 0
        while trips != thunk.trips:
            self.run(thunk.condition)
            if predicate and not self.device.read(predicate[0])[0]:
                return
            if trips >= self.host.max_loop_trips:
                raise ExecutionError(
                    f"%{thunk.op.name} has not ended after {trips:,} trips; "
                    "raise max_loop_trips to go on",
                    thunk.op.location,
                )
            self.run(thunk.body)
            trips += 1

    def _host_transfer(self, op: Instruction, reads: list[Span], writes: list[Span]) -> None:
        host = self.host
        if op.opcode in ("outfeed", "send"):
            shape: Shape = op.operands[0].shape
            arrays = iter(map(self.device.read, reads))
            leaves = (
                next(arrays).view(s.type.dtype).reshape(s.dims) if s.is_array else None
                for s in shape.leaves()
            )
            host.outfeed.append(shape.nest(leaves))
            return
        if op.opcode == "replica-id":
            value: Any = np.array(self.peers.number if self.peers else 0, np.uint32)
        elif op.opcode == "rng-get-and-update-state":
            value = np.array(divmod(host.rng_state, 1 << 64)[::-1], np.uint64)
            host.rng_state = (host.rng_state + op.attr("delta")) % (1 << 128)
        elif host.infeed:
            value = checked_value(
                host.infeed.popleft(), op.shape.elements[0], f"the infeed for %{op.name}"
            )
        else:
            raise ExecutionError("a value is needed, but the infeed is empty")
        for span, array in zip(
            writes, (leaf for leaf in flatten(value) if leaf is not None), strict=True
        ):
            self.device.write(span, array)
