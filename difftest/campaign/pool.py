"""Keeps workers running, here or on a cluster, and hands tasks to those that are free."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ...ir import ExecutionError, HloError
from ..process.supervisor import WorkerLostError

_LIFETIME = 900
"""A worker is replaced after this many seconds, which bounds what a compiler can leak."""
_MOST_FAILED_STARTS = 3


class Executor(Protocol):
    """See `Worker`."""

    def start(self) -> None: ...
    def call(self, function: Callable[..., Any], args: tuple[Any, ...], patience: float) -> Any: ...
    def interrupt(self) -> None: ...
    def stop(self) -> None: ...


@dataclass(frozen=True)
class Task:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    patience: float
    on_result: Callable[[Any], None]
    on_error: Callable[[Exception], None]
    nodes_lost: int = 0


class Pool:
    """A thread tends each worker. Tasks' callbacks run only inside `wait`.

    With no workers, tasks run in this process.
    """

    def __init__(self, workers: Sequence[Executor]) -> None:
        self.size = len(workers) or 1
        self.free, self.busy = 0 if workers else 1, 0
        self._workers = workers
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._tend, args=(worker,), daemon=True) for worker in workers
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Task) -> None:
        self.free -= 1
        self.busy += 1
        self._tasks.put(task)

    def wait(self, seconds: float) -> None:
        """Take in what has happened, waiting at most this long for the first thing."""
        if not self._workers and self.busy and (task := self._tasks.get()):
            self._perform(task, lambda function, args, _: function(*args))
            self._became_free()
        try:
            self._events.get(timeout=seconds)()
            while True:
                self._events.get_nowait()()
        except queue.Empty:
            return

    def close(self) -> None:
        self._closed.set()
        for _ in self._workers:
            self._tasks.put(None)
        for worker in self._workers:
            worker.interrupt()
        for worker, thread in zip(self._workers, self._threads, strict=True):
            while thread.is_alive():
                thread.join(0.1)
                worker.interrupt()  # It may have been about to start.

    def _became_free(self) -> None:
        self.free += 1

    def _perform(self, task: Task, call: Callable[..., Any]) -> None:
        try:
            callback, value = task.on_result, call(task.function, task.args, task.patience)
        except Exception as error:
            callback, value = task.on_error, error

        def finish() -> None:
            self.busy -= 1
            callback(value)

        self._events.put(finish)

    def _start(self, worker: Executor) -> None:
        for attempts_left in reversed(range(_MOST_FAILED_STARTS)):
            try:
                return worker.start()
            except WorkerLostError:
                if not attempts_left or self._closed.is_set():
                    raise
        return None

    def _tend(self, worker: Executor) -> None:
        born = time.monotonic()
        try:
            while not self._closed.is_set():
                if time.monotonic() - born > _LIFETIME:
                    worker.stop()
                    born = time.monotonic()
                self._start(worker)
                self._events.put(self._became_free)
                if (task := self._tasks.get()) and not self._closed.is_set():
                    self._perform(task, worker.call)
        except Exception as error:
            reason = str(error) if isinstance(error, HloError | WorkerLostError) else repr(error)

            def give_up() -> None:
                raise ExecutionError(f"a worker cannot start: {reason}")

            self._events.put(give_up)
        finally:
            worker.stop()
