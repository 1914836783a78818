"""Runs other programs under the supervisor, so that none outlives hlocheck or its timeout."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...ir import InputError
from .supervisor import Supervisor

_launchers = threading.local()


class ProgramEnd(NamedTuple):
    status: int
    """The exit status, or minus the number of the signal that killed the program."""
    output: str
    """Its standard output and standard error together."""


def run_program(words: Sequence[str], timeout: float) -> ProgramEnd:
    """Run a program with no shell and no input.

    After `timeout` seconds the program and its children are killed, and `WorkerLostError` is
    raised. They are also killed if this process is interrupted or dies.
    """
    if getattr(_launchers, "owner", None) != os.getpid():
        _launchers.owner = os.getpid()
        _launchers.process = Supervisor("launcher", folders=[Path(__file__).parent])
    process: Supervisor = _launchers.process
    given = {"words": list(words), "folder": os.getcwd(), "environment": dict(os.environ)}
    status = process.call("launch", timeout, **given)
    if isinstance(status, str):
        raise InputError(f"cannot run {words[0]}: {status}")
    return ProgramEnd(status, process.output())
