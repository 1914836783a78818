"""Runs the thunks that involve other devices."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from ...ir import ExecutionError, Instruction
from ..codegen.kernel import Kernel
from ..devices.base import Argument, Span
from ..devices.cluster import Cluster, Communicator
from ..planning.plan import Plan
from ..planning.sequence import ABORT_BYTES
from .thunks import Collective, PeerArea, PeerCollective, Thunk, Transfer, walk


class SharedState:
    """What one plan keeps on one cluster between runs: its symmetric buffers and launch counts."""

    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        self.cluster = cluster
        self.memory: list[Span] = []
        self.epochs: Counter[tuple[int, PeerArea]] = Counter()
        for device in cluster.devices if plan.symmetric_bytes else ():
            with device.activate():
                self.memory.append(device.allocate(plan.symmetric_bytes, symmetric=True))
                device.fill(self.memory[-1], 0)
                device.synchronize()

    def abort(self) -> None:
        """The main streams are stuck behind the spinning kernels, so this goes round them."""
        for device, memory in zip(self.cluster.devices, self.memory, strict=False):
            device.interrupt(memory.part(0, ABORT_BYTES))


def connect(plan: Plan, cluster: Cluster) -> None:
    """Make every communicator before any device starts: making one waits for the whole group."""
    everyone = tuple(range(len(cluster.devices)))
    for thunk in walk(plan.thunks):
        needs_barrier = (
            isinstance(thunk, PeerCollective)
            and thunk.op.opcode != "all-reduce"
            and not thunk.barrier
        )
        if isinstance(thunk, Collective | Transfer) or needs_barrier:
            for group in thunk.op.attr("replica_groups") or [everyone]:
                cluster.communicators(group)


class _Posted(NamedTuple):
    channel: int
    is_send: bool
    span: Span
    peer: int


class Communication:
    """One device's part in a run."""

    def __init__(self, plan: Plan, shared: SharedState, number: int) -> None:
        self.plan, self.shared, self.cluster, self.number = plan, shared, shared.cluster, number
        self.device = self.cluster.devices[number]
        self._posted: list[_Posted] = []
        self._arriving: dict[Any, deque[list[Span]]] = defaultdict(deque)

    def get_ready(self) -> None:
        for binary in set(self.plan.binaries.values()):
            for name in binary.resources:
                self.device.load(binary, name)
        self.cluster.start_together()

    def _group(self, op: Instruction) -> tuple[int, ...]:
        groups = op.attr("replica_groups") or [tuple(range(len(self.cluster.devices)))]
        return next((group for group in groups if self.number in group), ())

    def _communicator(self, op: Instruction) -> Communicator:
        group = self._group(op)
        return self.cluster.communicators(group)[group.index(self.number)]

    def run(self, thunk: Thunk, reads: list[Span], writes: list[Span]) -> None:
        if isinstance(thunk, Transfer):
            self._transfer(thunk, reads, writes)
        elif isinstance(thunk, PeerCollective) and thunk.op.opcode == "all-reduce":
            self._one_shot_all_reduce(thunk, reads, writes[0])
        elif isinstance(thunk, PeerCollective):
            self._one_shot_ragged(thunk, reads, writes[0])
        elif isinstance(thunk, Collective):
            with self.device.side_stream() if thunk.asynchronous else nullcontext():
                self._collective(thunk, reads, writes[0])

    def _collective(self, thunk: Collective, reads: list[Span], target: Span) -> None:
        op, source = thunk.op, reads[0]
        if not self._group(op):
            self.device.fill(target, 0)
            return
        peers = self._communicator(op)
        if op.opcode in ("all-reduce", "reduce-scatter"):
            reduce = peers.all_reduce if op.opcode == "all-reduce" else peers.reduce_scatter
            reduce(source, target, thunk.element, op.attr("to_apply").root.opcode)
        elif op.opcode == "all-gather":
            peers.all_gather(source, target)
        elif op.opcode == "collective-broadcast":
            peers.broadcast(source, target, 0)
        elif op.opcode == "all-to-all":
            _all_to_all(peers, source, target)
        elif op.opcode == "ragged-all-to-all":
            self._ragged(op, peers, reads, target)
        else:
            pairs = op.attr("source_target_pairs")
            if all(receiver != self.number for _, receiver in pairs):
                self.device.fill(target, 0)
            with peers.group():
                for sender, receiver in pairs:
                    if sender == self.number:
                        peers.send(source, receiver)
                    if receiver == self.number:
                        peers.recv(target, sender)

    def _ragged(
        self, op: Instruction, peers: Communicator, reads: list[Span], target: Span
    ) -> None:
        """NCCL takes sizes from the host, so the tables are read back."""
        source, output, *tables = reads
        self.device.copy(target, output)
        if not tables[0].size:
            return
        # Each sender knows where its rows go, but it is the receiver that must be told.
        told = [self.device.allocate(tables[0].size) for _ in range(2)]
        _all_to_all(peers, tables[2], told[0])
        _all_to_all(peers, tables[1], told[1])
        dtype, row = op.operands[2].shape.type.dtype, target.size // op.shape.dims[0]
        starts, send_sizes, receive_sizes, places, promised = (
            self.device.read(span).view(dtype).reshape(peers.size, -1).tolist()
            for span in (*tables[:2], tables[3], *told)
        )
        calls = []
        for peer, update in np.ndindex(peers.size, len(starts[0])):
            other = self._group(op)[peer]
            if promised[peer][update] != receive_sizes[peer][update]:
                raise ExecutionError(
                    f"device {other} sends {promised[peer][update]} rows to device {self.number}, "
                    f"which expects {receive_sizes[peer][update]}"
                )
            for call, span, firsts, counts in (
                (peers.send, source, starts, send_sizes),
                (peers.recv, target, places, receive_sizes),
            ):
                first, count = firsts[peer][update], counts[peer][update]
                if count and not 0 <= first < first + count <= span.size // row:
                    raise ExecutionError(
                        f"{count} rows at {first}, between devices {self.number} "
                        f"and {other}, overrun {span.size // row}"
                    )
                if count:
                    calls.append((call, span.part(first * row, count * row), peer))
        with peers.group():
            for call, span, peer in calls:
                call(span, peer)

    def _transfer(self, thunk: Transfer, reads: list[Span], writes: list[Span]) -> None:
        """Sends and receives wait in buffers of their own, until the next `-done`."""
        channel = thunk.op.attr("channel_id") or 0
        if thunk.op.opcode == "send":
            self._post_sends(thunk, channel, reads)
        elif thunk.op.opcode == "recv":
            self._post_receives(thunk, channel)
        else:
            self._exchange_posted(thunk.op)
            is_awaited = thunk.op.opcode == "recv-done" and self._arriving[channel]
            arrived = self._arriving[channel].popleft() if is_awaited else []
            for n, target in enumerate(writes):
                if arrived:
                    self.device.copy(target, arrived[n])
                else:
                    self.device.fill(target, 0)

    def _post_sends(self, thunk: Transfer, channel: int, spans: list[Span]) -> None:
        for receiver in (receiver for sender, receiver in thunk.pairs if sender == self.number):
            for span in spans:
                kept = self.device.allocate(span.size)
                self.device.copy(kept, span)
                self._posted.append(_Posted(channel, True, kept, receiver))

    def _post_receives(self, thunk: Transfer, channel: int) -> None:
        senders = [sender for sender, receiver in thunk.pairs if receiver == self.number]
        leaves = thunk.op.shape.elements[0].leaves() if senders else []
        spans = [self.device.allocate(leaf.nbytes) for leaf in leaves if leaf.is_array]
        self._posted += [_Posted(channel, False, span, senders[0]) for span in spans]
        self._arriving[channel].append(spans)

    def _exchange_posted(self, op: Instruction) -> None:
        peers, posted, self._posted = self._communicator(op), self._posted, []
        with peers.group():
            for call in sorted(posted, key=lambda call: call.channel):
                (peers.send if call.is_send else peers.recv)(call.span, call.peer)

    def _launch(self, kernel: Kernel, buffers: Sequence[Span], rank: int, epoch: int) -> None:
        name = self.plan.peer_kernel_names[kernel]
        arguments: list[Argument] = [*buffers, rank, (epoch + (1 << 31)) % (1 << 32) - (1 << 31)]
        self.device.launch(self.plan.binaries[name], name, kernel.blocks, kernel.threads, arguments)

    def _flags(self, thunk: PeerCollective) -> tuple[list[Span], int]:
        """A peer kernel's first buffers, and the number of this launch."""
        area, memory = thunk.area, self.shared.memory
        self.shared.epochs[self.number, area] += 1
        flags = [
            memory[device].part(area.offset, area.flag_bytes)
            for device in (self.number, *self._group(thunk.op))
        ]
        return [memory[self.number].part(0, 4), *flags], self.shared.epochs[self.number, area]

    def _staging(self, thunk: PeerCollective, size: int, which: int = 0) -> list[Span]:
        start = thunk.area.offset + thunk.area.flag_bytes + which * thunk.area.staging_bytes
        return [self.shared.memory[device].part(start, size) for device in self._group(thunk.op)]

    def _one_shot_all_reduce(self, thunk: PeerCollective, reads: list[Span], target: Span) -> None:
        (flags, epoch), rank = self._flags(thunk), self._group(thunk.op).index(self.number)
        staging = self._staging(thunk, target.size, epoch % 2)
        self._launch(
            thunk.kernel,
            [*flags, *staging, reads[0].read_only(), staging[rank], target],
            rank,
            epoch,
        )

    def _barrier(self, thunk: PeerCollective, rank: int) -> None:
        if thunk.barrier:
            flags, epoch = self._flags(thunk)
            self._launch(thunk.barrier, flags, rank, epoch)
        else:
            peers = self._communicator(thunk.op)
            scratch = self.device.allocate(1 + peers.size)
            self.device.fill(scratch, 0)
            peers.all_gather(scratch.part(0, 1), scratch.part(1, peers.size))

    def _one_shot_ragged(self, thunk: PeerCollective, reads: list[Span], target: Span) -> None:
        (source, output, *tables), rank = reads, self._group(thunk.op).index(self.number)
        staging = self._staging(thunk, target.size)
        self.device.copy(staging[rank], output)
        self._barrier(thunk, rank)
        self._launch(
            thunk.kernel, [*staging, *(span.read_only() for span in (source, *tables[:3]))], rank, 0
        )
        self._barrier(thunk, rank)
        self.device.copy(target, staging[rank])


def _all_to_all(peers: Communicator, source: Span, target: Span) -> None:
    part = source.size // peers.size
    with peers.group():
        for peer in range(peers.size):
            peers.send(source.part(peer * part, part), peer)
            peers.recv(target.part(peer * part, part), peer)
