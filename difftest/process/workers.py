"""Calls hlocheck's own functions in a supervised process."""

import ctypes
import gc
import os
import pickle
import platform
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from .supervisor import START_SECONDS, Supervisor, WorkerLostError

ask: Callable[..., Any] | None = None
"""In a worker, `serve.py` sets this."""
_preparation: Callable[[], object] | None = None

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Stop the allocator from returning freed memory to the system.

    NVRTC frees megabytes after each program, and faulting them back in takes a third of its time.
    """
    # The IR is many small objects in few cycles, and by default Python looks for cycles every 700.
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def heartbeat() -> None:
    """In a worker, report that the call is making progress, which restarts its timeout."""
    if ask:
        ask()


def tell_owner(*values: Any) -> None:
    """In a worker, passes values to the `listen` function of the call, and waits for it."""
    assert ask
    ask(pickle.dumps(values))


def abandon(reason: str) -> None:
    """End the worker process, which can run nothing more. Outside a worker this does nothing."""
    if ask:
        print(reason, file=sys.stderr, flush=True)
        os._exit(1)


def _prepare(prepare: Callable[[], object] | None) -> None:
    global _preparation
    _preparation = prepare
    keep_freed_memory()
    if prepare:
        prepare()


def perform(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        return pickle.dumps((function(*args), None))
    except Exception as error:
        error.add_note(traceback.format_exc())
        try:
            return pickle.dumps((None, pickle.loads(pickle.dumps(error))))
        except Exception:
            return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}")))


class Worker:
    """Functions and their arguments travel by pickle, so the functions must be importable.

    `prepare` is called in each new process. By default it is the one that prepared this process.
    """

    def __init__(
        self, prepare: Callable[[], object] | None = None, environment: Mapping[str, str] = {}
    ) -> None:
        self.prepare, self.environment = prepare, environment
        self._process = Supervisor(__name__)
        self.interrupt, self.stop = self._process.interrupt, self._process.stop

    def start(self) -> None:
        if not self._process.is_running:
            # The arrays are small, and the workers already fill the cores.
            threads = {
                k: os.environ.get(k, "1") for k in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")
            }
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            self._process.environment = {**threads, "PYTHONPATH": path, **self.environment}
            try:
                self._call(_prepare, (self.prepare or _preparation,), START_SECONDS)
            except BaseException:
                self.stop()
                raise

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        patience: float,
        listen: Callable[..., None] | None = None,
    ) -> Any:
        """Call a function in the worker.

        Its own exception is raised here, or else WorkerLostError.
        """
        self.start()
        return self._call(function, args, patience, listen)

    def _call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        patience: float,
        listen: Callable[..., None] | None = None,
    ) -> Any:
        def answer(told: bytes = b"") -> None:
            if told and listen:
                listen(*pickle.loads(told))

        request = pickle.dumps((function, args))
        try:
            reply = self._process.call("perform", patience, answer, request=request)
            value, error = pickle.loads(reply)
        except WorkerLostError:
            self.stop()  # The child that takes its place has not been prepared.
            raise
        if error:
            raise error
        return value
