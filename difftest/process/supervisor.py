"""A process that is reused, and whose crash or hang is an exception here. `serve.py` runs in it."""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...ir import ExecutionError, UnsupportedError
from ...ir.readers.contents import decode
from . import wire
from .crashes import last_words

START_SECONDS = 600


class WorkerLostError(ExecutionError):
    """A worker gave no answer. `failure` is `crash`, `hang`, or `node` if its machine went away."""

    def __init__(self, failure: str, message: str, signal: str = "") -> None:
        super().__init__(message)
        self.args, self.failure, self.signal = (failure, message, signal), failure, signal


def death(status: int, log: str, who: str = "the process") -> WorkerLostError:
    names = {-number: number.name for number in signal.Signals}
    cause, words = names.get(status, f"exit status {status}"), last_words(log, status < 0)
    return WorkerLostError("crash", f"{who} died ({cause}){words}", cause)


_running: set["Supervisor"] = set()
if hasattr(os, "register_at_fork"):  # A forked process must leave its parent's workers alone.
    os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _stop_all() -> None:
    for supervisor in list(_running):
        supervisor.stop()


class Supervisor:
    """Calls the functions of a module, the runner, with plain data, bytes and arrays."""

    def __init__(
        self,
        runner: str,
        python: str = sys.executable,
        environment: Mapping[str, str] = {},
        folders: Sequence[Path] = (),
    ) -> None:
        self.command = [python, str(Path(__file__).with_name("serve.py")), runner]
        self.command += map(str, folders)
        self.environment, self.calls = environment, 0
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Start anew. Raises OSError, or UnsupportedError if the runner cannot be imported."""
        self.stop()
        # Another interpreter must not import this one's packages.
        foreign = ("PYTHONPATH", "PYTHONHOME") if self.command[0] != sys.executable else ()
        inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONSAFEPATH", *foreign)}
        self._log, self.calls = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
        self._scratch = tempfile.mkdtemp(prefix="hlocheck-")
        try:
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**inherited, **self.environment, "HLOCHECK_SCRATCH": self._scratch},
                start_new_session=True,
            )
        except OSError:
            os.rmdir(self._scratch)
            raise
        _running.add(self)
        self._exchange(None, START_SECONDS)

    def call(
        self,
        function: str,
        timeout: float,
        answer: Callable[..., Any] = lambda *_: None,
        /,
        **arguments: Any,
    ) -> Any:
        """Call one of the runner's functions, and return its result.

        The runner may call its global `ask`, which returns `answer`'s result and restarts the
        timeout. A NotImplementedError in the runner is raised here as UnsupportedError.
        """
        with self._lock:
            if not self.is_running:
                self.start()
            self.calls += 1
            self._log.seek(0)
            self._log.truncate()
            reply = self._exchange([function, arguments], timeout)
            while "question" in reply:
                try:
                    reply = self._exchange([answer(*reply["question"])], timeout)
                except BaseException:
                    self.stop()
                    raise
            return reply["result"]

    def output(self) -> str:
        """Return what the process has printed since the start of the last call."""
        self._log.seek(0)
        return decode(self._log.read())

    def interrupt(self) -> None:
        """Kill the process and its children. Any thread may call this, any number of times."""
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if process := self._process:
            self.interrupt()
            with contextlib.suppress(OSError):  # What is still unsent has nowhere to go.
                process.__exit__(None, None, None)
            process.wait()
            self._log.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
            _running.discard(self)
            self._process = None

    def _exchange(self, request: Any, timeout: float) -> dict[str, Any]:
        process, expired = self._process, threading.Event()
        assert process and process.stdin and process.stdout
        timer = threading.Timer(
            min(timeout, threading.TIMEOUT_MAX), lambda: (expired.set(), self.interrupt())
        )
        timer.daemon = True
        timer.start()
        reply: dict[str, Any]
        try:
            if request:
                wire.send(process.stdin, request)
            reply = wire.receive(process.stdout)
        except (EOFError, OSError, ValueError):
            self.interrupt()
            reply = {"died": process.wait()}
        except BaseException:  # Its answer would be taken for the next call's.
            self.stop()
            raise
        finally:
            timer.cancel()
        if "result" in reply or "question" in reply:
            return reply
        if expired.is_set():
            raise WorkerLostError("hang", f"no answer within {timeout:g} s")
        if "refused" in reply:
            raise UnsupportedError(reply["refused"])
        if "error" in reply:
            raise ExecutionError(reply["error"])
        raise death(reply["died"], self.output())
