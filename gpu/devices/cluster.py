"""Runs one host thread per device, and ends them all when one fails."""

import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any

from ...ir import ExecutionError, LimitError, UnsupportedError
from ...ir.types import ElementType
from .base import Device, Span

_MOST_IDLE_TURNS = 20_000
"""Turns in a row that only spin, after which the devices are taken to wait for ever."""
_GRACE_SECONDS = 10
_MOST_GROUPS = 8
"""Each of NCCL's communicators holds hundreds of megabytes of every GPU in its group."""


class Communicator(ABC):
    """One rank's end of a group, with NCCL's calls and NCCL's rules."""

    rank: int
    size: int

    @abstractmethod
    def all_reduce(self, source: Span, target: Span, element: ElementType, opcode: str) -> None: ...

    @abstractmethod
    def reduce_scatter(
        self, source: Span, target: Span, element: ElementType, opcode: str
    ) -> None: ...

    @abstractmethod
    def all_gather(self, source: Span, target: Span) -> None: ...

    @abstractmethod
    def broadcast(self, source: Span, target: Span, root: int) -> None: ...

    @abstractmethod
    def send(self, span: Span, peer: int) -> None: ...

    @abstractmethod
    def recv(self, span: Span, peer: int) -> None: ...

    @abstractmethod
    def group(self) -> AbstractContextManager[Any]:
        """Sends and receives inside make progress together; outside, each blocks."""

    def abort(self) -> None:
        return None


class Aborted(BaseException):
    """Unwinds a device's thread after another has failed."""


class Turns:
    """Lets one thread run at a time, in a seeded random order, and reports a deadlock at once."""

    def __init__(self, count: int, seed: int) -> None:
        self.random = random.Random(seed)
        self._gates = [threading.Semaphore(0) for _ in range(count)]
        self._waiting: dict[int, tuple[Callable[[], object], str]] = dict.fromkeys(
            range(count), (lambda: True, "")
        )
        self._idle = 0
        self.is_over = False
        self._hand_over()

    def _hand_over(self) -> None:
        ready = [device for device, (condition, _) in self._waiting.items() if condition()]
        if self._waiting and (not ready or self._idle > _MOST_IDLE_TURNS):
            reasons = (
                f"device {device} {why}" for device, (_, why) in sorted(self._waiting.items())
            )
            raise ExecutionError(f"deadlock: {'; '.join(reasons)}")
        if ready:
            self._gates[self.random.choice(ready)].release()

    def begin(self, device: int) -> None:
        self._gates[device].acquire()
        if self.is_over:
            raise Aborted
        del self._waiting[device]

    def wait(
        self, device: int, condition: Callable[[], object], why: str, spinning: bool = False
    ) -> None:
        if self.is_over:
            raise Aborted
        self._idle = self._idle + 1 if spinning else 0
        self._waiting[device] = (condition, why)
        self._hand_over()
        self.begin(device)

    def finish(self) -> None:
        self._hand_over()

    def abort(self) -> None:
        self.is_over = True
        for gate in self._gates:
            gate.release()


class Cluster:
    """`connect` makes a group's communicators. With `takes_turns`, they wait on the host."""

    def __init__(
        self,
        devices: Sequence[Device],
        connect: Callable[["Cluster", tuple[int, ...]], Sequence[Communicator]],
        nccl_version: int,
        peer_access: bool,
        takes_turns: bool,
        seed: int = 0,
    ) -> None:
        self.devices, self.nccl_version, self.peer_access = devices, nccl_version, peer_access
        self._connect, self._takes_turns = connect, takes_turns
        self._communicators: dict[tuple[int, ...], Sequence[Communicator]] = {}
        self._seeds = random.Random(seed)
        self.lock = threading.Lock()
        """Runs must not interleave their collectives."""
        self.turns = Turns(0, seed)
        self.failure: BaseException | None = None
        self._start_line = threading.Barrier(1)

    def communicators(self, group: tuple[int, ...]) -> Sequence[Communicator]:
        if group not in self._communicators:
            self._communicators[group] = self._connect(self, group)
        return self._communicators[group]

    def connect(self, groups: Sequence[tuple[int, ...]]) -> None:
        """Make the communicators for a run, and free those that have lain unused the longest."""
        unused = [group for group in self._communicators if group not in groups]
        self._drop_communicators(unused[: max(0, len({*unused, *groups}) - _MOST_GROUPS)])
        for group in groups:
            self._communicators[group] = self._communicators.pop(group, ()) or self._connect(
                self, group
            )

    def check_alive(self) -> None:
        if self.failure:
            raise Aborted

    def start_together(self) -> None:
        """Allocating and loading may wait for peers' kernels, which may wait for this device."""
        try:
            self._start_line.wait()
        except threading.BrokenBarrierError:
            raise Aborted from None

    def run(
        self, work: Callable[[int], Any], timeout: float | None, on_failure: Callable[[], None]
    ) -> list[Any]:
        """Call `work` with each device's number. `on_failure` must release any spinning kernels."""
        count, over = len(self.devices), threading.Event()
        turns = self.turns = Turns(count if self._takes_turns else 0, self._seeds.getrandbits(32))
        self._start_line = threading.Barrier(1 if self._takes_turns else count)
        results: dict[int, Any] = {}
        self.failure = None

        def main(number: int) -> None:
            try:
                if self._takes_turns:
                    turns.begin(number)
                with self.devices[number].activate():
                    result = work(number)
                    self.devices[number].synchronize()
                turns.finish()
                results[number] = result
                if len(results) == count:
                    over.set()
            except Aborted:
                pass
            except BaseException as error:
                self.failure = self.failure or error
                over.set()

        threads = [
            threading.Thread(target=copy_context().run, args=(main, n), daemon=True)
            for n in range(count)
        ]
        try:
            for thread in threads:
                thread.start()
            if not over.wait(timeout):
                late = LimitError(f"the devices had not finished after the timeout of {timeout} s")
                late.limit = "timeout"
                raise late
        except RuntimeError as error:
            self.failure = UnsupportedError(f"cannot run {count:,} devices: {error}")
        except BaseException as error:
            self.failure = error
        if self.failure is None:
            return [results[number] for number in range(count)]
        turns.abort()
        self._start_line.abort()
        on_failure()
        self._drop_communicators(list(self._communicators))
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))
        raise self.failure

    def _drop_communicators(self, groups: Sequence[tuple[int, ...]]) -> None:
        """Abort all the communicators at once, since NCCL's abort may wait for the other ranks."""
        aborts = [
            threading.Thread(target=c.abort, daemon=True)
            for group in groups
            for c in self._communicators.pop(group)
        ]
        for thread in aborts:
            thread.start()
        for thread in aborts:
            thread.join(_GRACE_SECONDS)
