"""The protections that every command gets, without having to ask for them."""

import copy
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from ...ir.outputs import protect_input, protecting_inputs, require_not_an_input

_OUTPUTS = ("out", "html", "junit", "dump")
"""The parameters that name what a command writes. A file named by any other is an input."""
_OWN_FILES = ("mute",)
"""These name files of findings, which a campaign keeps up to date."""


def _possible_files(value: Any) -> Iterator[str | int]:
    """Yield each path that a parameter's value may name, as in `a.npy,b.npy` or `log.txt#2`."""
    if isinstance(value, dict | tuple | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _possible_files(part)
    elif str(value) == "-":
        yield 0
    elif isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        yield from (text, text.rpartition("#")[0], *text.split(","), *text.split())


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """Treat a request to terminate like Ctrl-C, so that the stack unwinds and cleans up.

    The exit status is then the shell's usual one, since 1 would mean that a check has failed.
    """
    received = signal.SIGINT

    def interrupt(number: int, _: object) -> None:
        nonlocal received
        received = number
        # `timeout` sends its signal twice, and the second must not cut the cleaning short.
        signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [x for x in signal.Signals if is_main and x.name in ("SIGTERM", "SIGHUP")]
    # A signal that is ignored, as under nohup, stays so.
    numbers = [x for x in numbers if signal.getsignal(x) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        raise click.exceptions.Exit(128 + received) from None
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def guarded(command: click.Command) -> click.Command:
    """Return a copy of the command that cannot overwrite its inputs, and that stops cleanly."""
    function = command.callback
    assert function is not None

    def callback(**given: Any) -> Any:
        with protecting_inputs(), _ending_cleanly():
            inputs = [value for name, value in given.items() if name not in _OUTPUTS + _OWN_FILES]
            protect_input(*_possible_files(inputs))
            for path in filter(None, map(given.get, _OUTPUTS)):
                require_not_an_input(path)  # Refuse now, and not after the work is done.
            return function(**given)

    command = copy.copy(command)
    command.callback = callback
    return command
