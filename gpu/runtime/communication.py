"""Runs the thunks that involve other devices."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from ...ir import ExecutionError
from ..devices.base import Span
from ..devices.cluster import Cluster, Communicator
from .executable import Executable
from .thunks import (
    ABORT_BYTES,
    Buffer,
    Collective,
    KernelLaunch,
    PeerArea,
    PeerCollective,
    PeerLaunch,
    Thunk,
    Transfer,
    walk,
)

Communicating = Collective | PeerCollective | Transfer


class SharedState:
    """What an executable keeps on a cluster between runs: symmetric buffers and launch counts."""

    def __init__(self, executable: Executable, cluster: Cluster) -> None:
        self.cluster = cluster
        self.memory: list[Span] = []
        self.epochs: Counter[tuple[int, PeerArea | PeerLaunch]] = Counter()
        for device in cluster.devices if executable.symmetric_bytes else ():
            with device.activate():
                self.memory.append(device.allocate(executable.symmetric_bytes, symmetric=True))
                device.fill(self.memory[-1], 0)
                device.synchronize()

    def abort(self) -> None:
        """The main streams are stuck behind the spinning kernels, so this goes round them."""
        for device, memory in zip(self.cluster.devices, self.memory, strict=False):
            device.interrupt(memory.part(0, ABORT_BYTES))


def _groups(thunk: Communicating, devices: int) -> Sequence[tuple[int, ...]]:
    if isinstance(thunk, Transfer) or thunk.kind == "collective-permute":
        return [tuple(range(devices))]
    return thunk.groups


def connect(executable: Executable, cluster: Cluster) -> None:
    """Make every communicator before any device starts: making one waits for the whole group."""
    thunks = (t for t in walk(executable.thunks) if isinstance(t, Communicating))
    needing = (t for t in thunks if not isinstance(t, PeerCollective) or _has_nccl_barrier(t))
    cluster.connect([group for t in needing for group in _groups(t, len(cluster.devices))])


def _has_nccl_barrier(thunk: PeerCollective) -> bool:
    return thunk.kind != "all-reduce" and not thunk.barrier


def _scratch_sizes(thunk: Thunk, number: int) -> list[int]:
    """Return the sizes of the scratch buffers that one thunk borrows on one device."""
    match thunk:
        case Transfer(kind="send"):
            return [b.size for sender, _ in thunk.pairs if sender == number for b in thunk.reads]
        case Transfer(kind="recv"):
            return [*thunk.sizes]
        case Collective(kind="ragged-all-to-all"):
            return [thunk.reads[2].size] * 2
        case PeerCollective() if _has_nccl_barrier(thunk):
            return [1 + len(group) for group in thunk.groups if number in group]
    return []


def _table_sizes(thunk: Thunk) -> list[int]:
    arguments = thunk.arguments if isinstance(thunk, KernelLaunch) else ()
    return [8 * len(table) for table in arguments if isinstance(table, tuple)]


class _Posted(NamedTuple):
    channel: int
    is_send: bool
    span: Span
    peer: int


class Communication:
    """One device's part in a run."""

    def __init__(self, executable: Executable, shared: SharedState, number: int) -> None:
        self.binaries, self.shared, self.number = executable.binaries, shared, number
        self.cluster, self._thunks = shared.cluster, list(walk(executable.thunks))
        self._scratch: dict[int, list[Span]] = defaultdict(list)
        self.device, self.count = self.cluster.devices[number], len(self.cluster.devices)
        self._posted: list[_Posted] = []
        self._arriving: dict[Any, deque[list[Span]]] = defaultdict(deque)

    def get_ready(self) -> None:
        for binary in set(self.binaries.values()):
            for name in binary.kernels:
                self.device.load(binary, name)
        for thunk in self._thunks:
            self._give_back([*map(self.device.allocate, _scratch_sizes(thunk, self.number))])
        # A launch allocates its own table of pointers, and will find this one in the pool.
        for size in {size for thunk in self._thunks for size in _table_sizes(thunk)}:
            self.device.allocate(size)
        self.cluster.start_together()

    def _borrow(self, size: int) -> Span:
        """Borrow scratch memory. Only a loop that never ends its transfers can use it all up."""
        return self._scratch[size].pop() if self._scratch[size] else self.device.allocate(size)

    def _give_back(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self._scratch[span.size].append(span)

    def _group(self, thunk: Communicating) -> tuple[int, ...]:
        return next((g for g in _groups(thunk, self.count) if self.number in g), ())

    def _communicator(self, thunk: Communicating) -> Communicator:
        group = self._group(thunk)
        return self.cluster.communicators(group)[group.index(self.number)]

    def run(self, thunk: Communicating, reads: list[Span], writes: list[Span]) -> None:
        if isinstance(thunk, Transfer):
            self._transfer(thunk, reads, writes)
        elif isinstance(thunk, PeerCollective) and thunk.kind == "all-reduce":
            self._one_shot_all_reduce(thunk, reads, writes[0])
        elif isinstance(thunk, PeerCollective):
            self._one_shot_ragged(thunk, reads, writes[0])
        else:
            with self.device.side_stream() if thunk.asynchronous else nullcontext():
                self._collective(thunk, reads, writes[0])

    def _collective(self, thunk: Collective, reads: list[Span], target: Span) -> None:
        kind, source = thunk.kind, reads[0]
        if not self._group(thunk):
            self.device.fill(target, 0)
            return
        peers = self._communicator(thunk)
        if kind in ("all-reduce", "reduce-scatter"):
            reduce = peers.all_reduce if kind == "all-reduce" else peers.reduce_scatter
            reduce(source, target, thunk.element, thunk.reduction)
        elif kind == "all-gather":
            peers.all_gather(source, target)
        elif kind == "collective-broadcast":
            peers.broadcast(source, target, 0)
        elif kind == "all-to-all":
            _all_to_all(peers, source, target)
        elif kind == "ragged-all-to-all":
            self._ragged(thunk, peers, reads, target)
        elif kind == "collective-permute":
            pairs = thunk.groups
            if all(receiver != self.number for _, receiver in pairs):
                self.device.fill(target, 0)
            with peers.group():
                for sender, receiver in pairs:
                    if sender == self.number:
                        peers.send(source, receiver)
                    if receiver == self.number:
                        peers.recv(target, sender)
        else:
            raise ExecutionError(f"the runtime has no collective named {kind}")

    def _ragged(
        self, thunk: Collective, peers: Communicator, reads: list[Span], target: Span
    ) -> None:
        """NCCL takes sizes from the host, so the tables are read back."""
        source, output, *tables = reads
        self.device.copy(target, output)
        if not tables[0].size:
            return
        # Each sender knows where its rows go, but it is the receiver that must be told.
        told = [self._borrow(tables[0].size) for _ in range(2)]
        _all_to_all(peers, tables[2], told[0])
        _all_to_all(peers, tables[1], told[1])
        dtype, row = thunk.element.dtype, thunk.row_bytes
        starts, send_sizes, receive_sizes, places, promised = (
            self.device.read(span).view(dtype).reshape(peers.size, -1).tolist()
            for span in (*tables[:2], tables[3], *told)
        )
        self._give_back(told)
        calls = []
        for peer, update in np.ndindex(peers.size, len(starts[0])):
            other = self._group(thunk)[peer]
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
        channel = thunk.channel
        if thunk.kind == "send":
            self._post_sends(thunk, channel, reads)
        elif thunk.kind == "recv":
            self._post_receives(thunk, channel)
        else:
            self._exchange_posted(thunk)
            is_awaited = thunk.kind == "recv-done" and self._arriving[channel]
            arrived = self._arriving[channel].popleft() if is_awaited else []
            for n, target in enumerate(writes):
                if arrived:
                    self.device.copy(target, arrived[n])
                else:
                    self.device.fill(target, 0)
            self._give_back(arrived)

    def _post_sends(self, thunk: Transfer, channel: int, spans: list[Span]) -> None:
        for receiver in (receiver for sender, receiver in thunk.pairs if sender == self.number):
            for span in spans:
                kept = self._borrow(span.size)
                self.device.copy(kept, span)
                self._posted.append(_Posted(channel, True, kept, receiver))

    def _post_receives(self, thunk: Transfer, channel: int) -> None:
        senders = [sender for sender, receiver in thunk.pairs if receiver == self.number]
        spans = [self._borrow(size) for size in thunk.sizes] if senders else []
        self._posted += [_Posted(channel, False, span, senders[0]) for span in spans]
        self._arriving[channel].append(spans)

    def _exchange_posted(self, thunk: Transfer) -> None:
        peers, posted, self._posted = self._communicator(thunk), self._posted, []
        with peers.group():
            for call in sorted(posted, key=lambda call: call.channel):
                (peers.send if call.is_send else peers.recv)(call.span, call.peer)
        self._give_back([call.span for call in posted if call.is_send])

    def _launch(self, kernel: KernelLaunch, buffers: Sequence[Span], rank: int, epoch: int) -> None:
        arguments = [*buffers, np.int32(rank), np.int64(epoch).astype(np.int32)]
        binary = self.binaries[kernel.name]
        self.device.launch(binary, kernel.name, kernel.grid, kernel.block, arguments)

    def launch(self, thunk: PeerLaunch, bind: Callable[[Buffer], Span]) -> None:
        group, kernel = next(g for g in thunk.groups if self.number in g), thunk.kernel
        self.shared.epochs[self.number, thunk] += thunk.increment
        numbers = {
            "rank": group.index(self.number),
            "count": self.shared.epochs[self.number, thunk],
        }

        def bound(argument: Buffer | range | str) -> Any:
            if isinstance(argument, range):
                memory = self.shared.memory
                return tuple(memory[peer].part(argument.start, len(argument)) for peer in group)
            return np.int32(numbers[argument]) if isinstance(argument, str) else bind(argument)

        launch = self.binaries[kernel.binary or kernel.name], kernel.name, kernel.grid, kernel.block
        self.device.launch(*launch, list(map(bound, thunk.arguments)), False, kernel.shared_bytes)

    def _flags(self, thunk: PeerCollective) -> tuple[list[Span], int]:
        """A peer kernel's first buffers, and the number of this launch."""
        area, memory = thunk.area, self.shared.memory
        self.shared.epochs[self.number, area] += 1
        flags = [
            memory[device].part(area.offset, area.flag_bytes)
            for device in (self.number, *self._group(thunk))
        ]
        return [memory[self.number].part(0, 4), *flags], self.shared.epochs[self.number, area]

    def _staging(self, thunk: PeerCollective, size: int, which: int = 0) -> list[Span]:
        start = thunk.area.offset + thunk.area.flag_bytes + which * thunk.area.staging_bytes
        return [self.shared.memory[device].part(start, size) for device in self._group(thunk)]

    def _one_shot_all_reduce(self, thunk: PeerCollective, reads: list[Span], target: Span) -> None:
        (flags, epoch), rank = self._flags(thunk), self._group(thunk).index(self.number)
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
            peers = self._communicator(thunk)
            scratch = self._borrow(1 + peers.size)
            self.device.fill(scratch, 0)
            peers.all_gather(scratch.part(0, 1), scratch.part(1, peers.size))
            self._give_back([scratch])

    def _one_shot_ragged(self, thunk: PeerCollective, reads: list[Span], target: Span) -> None:
        (source, output, *tables), rank = reads, self._group(thunk).index(self.number)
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
