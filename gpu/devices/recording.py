"""CUDA graphs on the simulator. Like real ones, they hold addresses and keep no memory alive."""

import heapq
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...ir import ExecutionError
from ..sim import Allocation
from .base import Argument, Binary, Dim3, Queue, Span, TiledTensor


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
                # Bound now, since this module's names may be gone when Python frees the memory.
                release = partial(heapq.heappush, self._free, number)
                owner = weakref.ref(allocation, lambda _: release())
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


def _captured(value: Any) -> Any:
    if isinstance(value, Span):
        return _CapturedSpan(ADDRESSES.of(value.memory), value.offset, value.size, value.writable)
    if isinstance(value, TiledTensor):
        return replace(value, memory=_captured(value.memory))
    return list(map(_captured, value)) if isinstance(value, list) else value


def _restored(value: Any) -> Any:
    if isinstance(value, _CapturedSpan):
        return Span(ADDRESSES.allocation(value.number), *value[1:])
    if isinstance(value, TiledTensor):
        return replace(value, memory=_restored(value.memory))
    return list(map(_restored, value)) if isinstance(value, list) else value


class Recording(Queue):
    """Notes work in place of doing it. Calling it does that work on `device`."""

    def __init__(self, device: Queue) -> None:
        self._device = device
        self._calls: list[list[Any]] = []

    def __call__(self) -> None:
        for method, *arguments in map(_restored, self._calls):
            method(*arguments)

    def copy(self, target: Span, source: Span) -> None:
        self._calls.append(_captured([self._device.copy, target, source]))

    def discard(self, span: Span) -> None:
        self._calls.append(_captured([self._device.discard, span]))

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
        call = [self._device.launch, binary, name, grid, block, [*arguments], False, shared_bytes]
        self._calls.append(_captured(call))
        return {}
