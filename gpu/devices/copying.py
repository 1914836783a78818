"""A communicator that meets on the host and moves data by device copies.

It serves replicas that share a GPU, which NCCL refuses, and is the base of the simulated one.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from ...ir import ExecutionError
from ...ir.types import ElementType
from .base import Span
from .cluster import Cluster, Communicator


@dataclass
class _Board:
    """What the ranks of one group share."""

    meeting: dict[int, tuple[Hashable, Span | None]] = field(default_factory=dict)
    letters: dict[tuple[int, int], deque[Span]] = field(default_factory=lambda: defaultdict(deque))


class CopyingCommunicator(Communicator):
    def __init__(
        self, cluster: Cluster, members: tuple[int, ...], rank: int, board: _Board
    ) -> None:
        self.cluster, self.members, self.rank, self.size = cluster, members, rank, len(members)
        self.device, self._board = cluster.devices[members[rank]], board
        self._grouped: list[tuple[bool, Span, int]] | None = None

    @classmethod
    def connect(cls, cluster: Cluster, members: tuple[int, ...]) -> Sequence[Communicator]:
        board = _Board()
        return [cls(cluster, members, rank, board) for rank in range(len(members))]

    def _wait(self, condition: Callable[[], object], why: str) -> None:
        self.cluster.turns.wait(self.members[self.rank], condition, why)

    def _meet(self, call: tuple[object, ...], span: Span | None) -> list[Span]:
        """Calls match by their order alone, so the next of each rank must be the same."""
        self.device.synchronize()
        meeting = self._board.meeting
        for rank, (other, _) in meeting.items():
            if other != call:
                own, theirs = self.members[self.rank], self.members[rank]
                raise ExecutionError(
                    f"mismatched collectives: device {own} calls "
                    f"{call} but device {theirs} calls {other}"
                )
        meeting[self.rank] = (call, span)
        if len(meeting) == self.size:
            self._board.meeting = {}
        self._wait(
            lambda: len(meeting) == self.size,
            f"waits in {call[0]} for the rest of devices {list(self.members)}",
        )
        return [span for _, (_, span) in sorted(meeting.items()) if span]

    @contextmanager
    def _together(self, source: Span, *call: object) -> Iterator[list[Span]]:
        """Every rank's source, which stays as it is until all have left."""
        yield self._meet((*call, source.size), source)
        self._meet(call, None)

    def all_reduce(self, source: Span, target: Span, element: ElementType, opcode: str) -> None:
        raise ExecutionError("reductions need NCCL")

    reduce_scatter = all_reduce

    def all_gather(self, source: Span, target: Span) -> None:
        with self._together(source, "all_gather") as sources:
            for rank, other in enumerate(sources):
                self.device.copy(target.part(rank * source.size, source.size), other)

    def broadcast(self, source: Span, target: Span, root: int) -> None:
        with self._together(source, "broadcast", root) as sources:
            self.device.copy(target, sources[root])

    def send(self, span: Span, peer: int) -> None:
        self._post(True, span, peer)

    def recv(self, span: Span, peer: int) -> None:
        self._post(False, span, peer)

    def _post(self, sends: bool, span: Span, peer: int) -> None:
        if not 0 <= peer < self.size:
            raise ExecutionError(f"rank {peer} is not in a communicator of {self.size}")
        if self._grouped is None:
            self._complete([(sends, span, peer)])
        else:
            self._grouped.append((sends, span, peer))

    @contextmanager
    def group(self) -> Iterator[None]:
        self._grouped = calls = []
        try:
            yield
        finally:
            self._grouped = None
        self._complete(calls)

    def _with_letters(self, peers: list[int]) -> list[int]:
        return [peer for peer in peers if self._board.letters[peer, self.rank]]

    def _complete(self, calls: list[tuple[bool, Span, int]]) -> None:
        self.device.synchronize()
        letters, own = self._board.letters, self.members[self.rank]
        expected: dict[int, deque[Span]] = defaultdict(deque)
        for sends, span, peer in calls:
            (letters[self.rank, peer] if sends else expected[peer]).append(span)
        while peers := [peer for peer, spans in expected.items() if spans]:
            arrived = partial(self._with_letters, peers)
            self._wait(
                arrived, f"waits to receive from devices {[self.members[peer] for peer in peers]}"
            )
            for peer in arrived():
                source, target = letters[peer, self.rank][0], expected[peer].popleft()
                if source.size != target.size:
                    raise ExecutionError(
                        f"device {self.members[peer]} sends {source.size} bytes "
                        f"but device {own} receives {target.size}"
                    )
                self.device.copy(target, source)
                self.device.synchronize()
                letters[peer, self.rank].popleft()
        receivers = sorted({peer for sends, _, peer in calls if sends})
        why = f"waits for devices {[self.members[peer] for peer in receivers]} to receive"
        self._wait(lambda: not any(letters[self.rank, peer] for peer in receivers), why)
