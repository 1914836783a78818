"""CUDA graphs on the simulator. Like real ones, they hold addresses and keep no memory alive."""

import heapq
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...ir import ExecutionError
from ..sim import Allocation
from .base import Argument, Binary, Dim3, Queue, Span


class _Addresses:
    """Numbers the live allocations. As in a memory pool, a freed number is used again."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[Allocation, int] = weakref.WeakKeyDictionary()
        self._owners: list[weakref.ref[Allocation]] = []
        self._free: list[int] = []
        self._lock = threading.Lock()

    def of(self, allocation: Allocation) -> int:
        with self._lock:
            if allocation not in self._numbers:
                number = heapq.heappop(self._free) if self._free else len(self._owners)
                owner = weakref.ref(allocation, lambda _: heapq.heappush(self._free, number))
                self._owners[number : number + 1] = [owner]
                self._numbers[allocation] = number
            return self._numbers[allocation]

    def allocation(self, number: int) -> Allocation:
        allocation = self._owners[number]()
        if allocation is None:
            raise ExecutionError("a graph uses memory that has been freed")
        return allocation


ADDRESSES = _Addresses()


class _CapturedSpan(NamedTuple):
    number: int
    offset: int
    size: int
    writable: bool

    @staticmethod
    def of(span: Span) -> "_CapturedSpan":
        return _CapturedSpan(ADDRESSES.of(span.memory), span.offset, span.size, span.writable)

    def span(self) -> Span:
        return Span(ADDRESSES.allocation(self.number), self.offset, self.size, self.writable)


class Recording(Queue):
    """Notes work in place of doing it. Calling it does that work on `device`."""

    def __init__(self, device: Queue) -> None:
        self._device = device
        self._steps: list[partial[Any]] = []

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def copy(self, target: Span, source: Span) -> None:
        self._steps.append(
            partial(_copy, self._device, _CapturedSpan.of(target), _CapturedSpan.of(source))
        )

    def discard(self, span: Span) -> None:
        self._steps.append(partial(_discard, self._device, _CapturedSpan.of(span)))

    def launch(
        self,
        binary: Binary,
        name: str,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[Argument],
        measure: bool = False,
        shared_bytes: int = 0,
    ) -> dict[str, float]:
        if measure or any(isinstance(argument, tuple) for argument in arguments):
            raise ExecutionError("a launch that waits for the host cannot be captured")
        start = partial(self._device.launch, binary, name, grid, block, shared_bytes=shared_bytes)
        kept = [_CapturedSpan.of(a) if isinstance(a, Span) else a for a in arguments]
        self._steps.append(partial(_launch, start, kept))
        return {}


def _copy(device: Queue, target: _CapturedSpan, source: _CapturedSpan) -> None:
    device.copy(target.span(), source.span())


def _discard(device: Queue, place: _CapturedSpan) -> None:
    device.discard(place.span())


def _launch(start: partial[Any], arguments: Sequence[Any]) -> None:
    start([a.span() if isinstance(a, _CapturedSpan) else a for a in arguments])
