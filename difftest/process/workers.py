"""Processes that do work which may crash or hang, and that never outlive their owner."""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import platform
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_START_SECONDS = 600
_LAST_LINES = 40


def keep_freed_memory() -> None:
    """NVRTC frees megabytes after each program; faulting them back in takes a third of its time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


class WorkerLostError(Exception):
    """`failure` is `crash` or `hang`; or `node` if its machine went away, whatever it ran."""

    def __init__(self, failure: str, message: str) -> None:
        super().__init__(failure, message)
        self.failure, self.message = failure, message

    def __str__(self) -> str:
        return self.message


@dataclass
class _ThisProcess:
    """Empty, unless this process is a worker."""

    replies: IO[bytes] | None = None
    prepare: Callable[[], object] | None = None


_this_process = _ThisProcess()


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def heartbeat() -> None:
    """In a worker, says that the call is getting on, so that its patience starts again."""
    if _this_process.replies:
        _send(_this_process.replies, ("alive", None))


def abandon(reason: str) -> None:
    """In a worker, ends the process, which is of no more use. Elsewhere it does nothing."""
    if _this_process.replies:
        print(reason, file=sys.stderr, flush=True)
        os._exit(1)


def _prepare(prepare: Callable[[], object] | None) -> None:
    _this_process.prepare = prepare
    if prepare:
        prepare()


def _die_with_owner(lifeline: int) -> None:
    """Linux kills the whole group when the pipe closes, even in native code that holds the GIL.

    Elsewhere a worker ends at the end of its call.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def serve(lifeline: int) -> None:
    """A worker's main loop."""
    _die_with_owner(lifeline)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What the work prints or reads must not touch the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _this_process.replies = replies
    faulthandler.enable(all_threads=False)
    keep_freed_memory()
    while requests.peek(1):
        request = pickle.load(requests)
        try:
            function, args = pickle.loads(request)
            _send(replies, ("returned", function(*args)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            _send(replies, ("raised", _portable(error)))


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


class _Process:
    def __init__(self, environment: Mapping[str, str]) -> None:
        theirs, self._lifeline = os.pipe()
        # The arrays are small, and the workers already fill the cores.
        defaults = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**defaults, **os.environ, **path, **environment},
                pass_fds=[theirs] if os.name == "posix" else [],
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        self._lock = threading.Lock()
        self._last_words: deque[bytes] = deque(maxlen=_LAST_LINES)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self.child.stderr
        with self.child.stderr as lines:
            for line in lines:
                self._last_words.append(line)

    def kill(self) -> None:
        """Kill it and its children. Any thread may call this, any number of times."""
        with self._lock:
            if self.child.returncode is not None:
                return
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.name == "posix":
                    os.killpg(self.child.pid, signal.SIGKILL)
                else:
                    self.child.kill()
            self.child.wait()
            os.close(self._lifeline)

    def close(self) -> None:
        self.kill()
        for pipe in filter(None, (self.child.stdin, self.child.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()

    def call(self, request: bytes, patience: float) -> tuple[str, Any]:
        self._last_words.clear()
        reply = self._exchange(request, patience)
        while reply[0] == "alive":
            reply = self._exchange(None, patience)
        return reply

    def _exchange(self, request: bytes | None, patience: float) -> tuple[str, Any]:
        assert self.child.stdin and self.child.stdout
        expired = threading.Event()
        timer = threading.Timer(
            min(patience, threading.TIMEOUT_MAX), lambda: (expired.set(), self.kill())
        )
        timer.daemon = True
        timer.start()
        try:
            if request:
                _send(self.child.stdin, request)
            return pickle.load(self.child.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            if expired.is_set():
                raise WorkerLostError("hang", f"no answer in {patience:g} seconds") from None
            raise WorkerLostError("crash", self._obituary()) from None
        finally:
            timer.cancel()

    def _obituary(self) -> str:
        self._listener.join(1)
        self.kill()
        status = self.child.returncode
        how = (
            f"was killed by signal {-status} ({signal.strsignal(-status)})"
            if status < 0
            else f"exited with status {status}"
        )
        words = b"".join(self._last_words).decode(errors="replace")
        return f"the process {how}\n{words}".strip()


@dataclass
class Worker:
    """Calls functions in a process of its own, which is replaced whenever it is lost.

    Functions and their arguments travel by pickle, so the functions must be importable.
    """

    prepare: Callable[[], object] | None = None
    """Called in each new process. By default, the one that prepared this process."""
    environment: Mapping[str, str] = field(default_factory=dict)
    _process: _Process | None = None

    def start(self) -> None:
        if not self._process:
            self._process = _Process(self.environment)
            try:
                self.call(_prepare, (self.prepare or _this_process.prepare,), _START_SECONDS)
            except BaseException:
                self.stop()
                raise

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], patience: float) -> Any:
        """Raises what the function raises, or WorkerLostError."""
        request = pickle.dumps((function, args), pickle.HIGHEST_PROTOCOL)
        self.start()
        assert self._process
        try:
            outcome, value = self._process.call(request, patience)
        except BaseException:
            self.stop()
            raise
        if outcome == "raised":
            raise value
        return value

    def interrupt(self) -> None:
        """From another thread, make a call in progress fail."""
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()
