"""Another compiler's process. It is reused, and its crash or hang is an exception here."""

import atexit
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from ...ir import ExecutionError, InputError, UnsupportedError
from .base import HangError
from .runners import wire

RUNNERS = Path(__file__).with_name("runners")
DEFAULT_TIMEOUT = 60.0

_START_SECONDS = 120
_MOST_CALLS = 2000
"""Compilers leak, so a worker is replaced after this many calls."""


def interpreter(python: str | None) -> str:
    """`python` names an interpreter, or an environment that has one."""
    if not python:
        return sys.executable
    given = Path(python).expanduser()
    for candidate in (given, given / "bin/python", given / "Scripts/python.exe"):
        if found := shutil.which(candidate):
            return os.path.abspath(found)  # Resolving links would leave a virtual environment.
    raise InputError(f"python={python} is neither an interpreter nor an environment")


def checked_timeout(timeout: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(timeout) < threading.TIMEOUT_MAX:
            return float(timeout)
    raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")


def _last_words(log: str) -> str:
    lines = [
        line for line in log.splitlines() if line.strip() and not re.match(r"\s+@|\*\*\*", line)
    ]
    fatal = [
        line for line in lines if re.match(r"F\d{4} |LLVM ERROR| +what\(\): |.*Assertion", line)
    ]
    # A log line starts with the time and the thread, which would make each crash look new.
    return re.sub(r"^F\d{4} [\d:.]+ +\d+ ", "", (fatal[:1] or lines[-1:] or [""])[0]).strip()[:2000]


class Worker:
    def __init__(self, runner: str, python: str, environment: dict[str, str]) -> None:
        self.runner, self.python, self.environment = runner, python, environment
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._calls = 0

    def call(self, function: str, timeout: float, /, **arguments: Any) -> Any:
        with self._lock:
            if self._calls >= _MOST_CALLS or not self._process or self._process.poll() is not None:
                self._start()
            self._calls += 1
            return self._exchange([function, arguments], timeout)

    def stop(self) -> None:
        if process := self._process:
            self._kill(process)
            with contextlib.suppress(OSError):  # What is still unsent has nowhere to go.
                process.__exit__(None, None, None)
            process.wait()
            self._log.close()
            self._process = None

    @staticmethod
    def _kill(process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)

    def _variables(self) -> dict[str, str]:
        # Another interpreter must not import this one's packages.
        foreign = ("PYTHONPATH", "PYTHONHOME") if self.python != sys.executable else ()
        dropped = ("PYTHONSAFEPATH", *foreign)
        return {k: v for k, v in os.environ.items() if k not in dropped} | self.environment

    def _start(self) -> None:
        self.stop()
        self._log, self._calls = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [self.python, str(RUNNERS / "serve.py"), self.runner],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._variables(),
                start_new_session=True,
            )
            self._exchange(None, _START_SECONDS)
        except (OSError, ExecutionError, UnsupportedError) as error:
            self.stop()
            name = self.runner.removesuffix("_runner")
            raise InputError(
                f"cannot start {name} in {self.python}: {error}; install hlocheck's `{name}` "
                "extra, or name another environment with -O python=PATH"
            ) from None

    def _exchange(self, request: Any, timeout: float) -> Any:
        process, expired = self._process, threading.Event()
        assert process and process.stdin and process.stdout
        timer = threading.Timer(timeout, lambda: (expired.set(), self._kill(process)))
        timer.daemon = True
        timer.start()
        reply: dict[str, Any]
        try:
            if request:
                self._log.seek(0)
                self._log.truncate()
                wire.send(process.stdin, request)
            reply = wire.receive(process.stdout)
        except (EOFError, OSError, ValueError):
            self._kill(process)
            reply = {"died": process.wait()}
        except BaseException:  # Its answer would be taken for the next call's.
            self.stop()
            raise
        finally:
            timer.cancel()
        if "result" in reply:
            return reply["result"]
        if expired.is_set():
            raise HangError(f"no answer within {timeout:g} s; -O timeout=SECONDS waits longer")
        if "refused" in reply:
            raise UnsupportedError(reply["refused"])
        raise ExecutionError(reply.get("error") or self._obituary(reply["died"]))

    def _obituary(self, status: int) -> str:
        self._log.seek(0)
        words = _last_words(self._log.read().decode(errors="replace"))
        names = {-number: number.name for number in signal.Signals}
        cause = names.get(status, f"exit status {status}")
        return f"the process died ({cause}){words and ': ' + words}"


_workers: dict[tuple[Any, ...], Worker] = {}


def shared_worker(runner: str, python: str, environment: dict[str, str]) -> Worker:
    # A forked process must not talk over its parent.
    key = (os.getpid(), runner, python, *sorted(environment.items()))
    return _workers.setdefault(key, Worker(runner, python, environment))


@atexit.register
def stop_workers() -> None:
    for (owner, *_), worker in list(_workers.items()):
        if owner == os.getpid():
            worker.stop()
