"""What the backends share whose compiler runs in a process of its own, under any Python."""

import ast
import contextlib
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

from ...ir import ExecutionError, InputError, UnsupportedError
from ..process.supervisor import Supervisor

RUNNERS = Path(__file__).with_name("runners")
DEFAULT_TIMEOUT = 60.0
MLIR_PATTERNS = [(r"\bloc\(.*?\): |(?<=operation )'[\w.]+' |(?<=marked illegal):.*", "")]
_MOST_CALLS = 2000
"""Compilers leak, so a process is replaced after this many calls."""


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


class RunnerProcess(Supervisor):
    """The process of one file in `runners/`. The file is named after the extra that it needs."""

    def start(self) -> None:
        try:
            super().start()
        except (OSError, ExecutionError, UnsupportedError) as error:
            self.stop()
            name = self.command[2].removesuffix("_runner").replace("_", "-")
            raise InputError(
                f"cannot start {name} in {self.command[0]}: {error}; install hlocheck's `{name}` "
                "extra, or name another environment with -O python=PATH"
            ) from None

    @property
    def is_running(self) -> bool:
        return super().is_running and self.calls < _MOST_CALLS


_processes: dict[tuple[Any, ...], RunnerProcess] = {}


def shared_process(runner: str, python: str, environment: dict[str, str]) -> RunnerProcess:
    # A forked process must not talk over its parent.
    key = (os.getpid(), runner, python, *sorted(environment.items()))
    return _processes.setdefault(key, RunnerProcess(runner, python, environment, [RUNNERS]))


def runner_source(runner: str, *unwanted: str) -> str:
    """Return a runner's source for a standalone script, without its docstring and these
    functions.
    """
    source = (RUNNERS / f"{runner}.py").read_text(encoding="utf-8")
    lines, (docstring, *rest) = source.splitlines(), ast.parse(source).body
    unused = [docstring, *(n for n in rest if getattr(n, "name", "") in unwanted)]
    dropped = {n for node in unused for n in range(node.lineno - 1, (node.end_lineno or 0) + 2)}
    kept = (
        line.partition("  # pyright")[0] for n, line in enumerate(lines) if n not in dropped - {2}
    )
    return "\n".join(kept).strip() + "\n"
