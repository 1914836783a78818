"""The protections that every command gets, without having to ask for them."""

import copy
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ...ir.outputs import protect_input, protecting_inputs, require_not_an_input
from .replacing import require_replaceable

_OUTPUTS = ("out", "html", "junit", "dump")
"""The parameters that name what a command writes. A file named by any other is an input."""
_OWN_FILES = ("mute",)
"""These name files of findings, which a campaign keeps up to date."""
_ONLY_ONCE = ("--backend", "--inputs", "--outputs", "--against", "--test", "--baseline", "--module")
"""A second one of these looks as if it added to the first, but would replace it."""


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


def _require_clear_options(command: click.Command, context: click.Context, args: list[str]) -> None:
    """Refuse values that would be dropped in silence: an empty one, or one of two for an option.

    An empty value usually comes from a shell variable that is not set.
    """
    options = [x for x in command.params if isinstance(x, click.Option) and not x.is_flag]
    probe = copy.copy(command)
    probe.params = [copy.copy(x) if x in options else x for x in command.params]
    for twin, original in zip(probe.params, command.params, strict=True):
        twin.multiple = twin.multiple or original in options
    given = probe.make_parser(context).parse_args(list(args))[0]
    for option in options:
        name, values = max(option.opts, key=len), given.get(option.name or "")
        values = list(dict.fromkeys(values)) if isinstance(values, list) else []
        if "" in values and name != "--match":  # Every name holds the empty string.
            raise click.UsageError(f"the value of {name} is empty", context)
        if values[1:] and name in _ONLY_ONCE and not option.multiple:
            message = f"give {name} only once, and not both {values[0]} and {values[1]}"
            raise click.UsageError(message, context)


def guarded(command: click.Command) -> click.Command:
    """Return a copy of the command that loses no file and no option, and that stops cleanly."""
    function = command.callback
    assert function is not None

    def callback(**given: Any) -> Any:
        with protecting_inputs(), _ending_cleanly():
            inputs = [value for name, value in given.items() if name not in _OUTPUTS + _OWN_FILES]
            protect_input(*_possible_files(inputs))
            for name in filter(given.get, _OUTPUTS):  # Refuse now, and not after the work is done.
                require_not_an_input(given[name])
                require_replaceable(command.name or "", name, Path(given[name]))
            return function(**given)

    def parse_args(ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            _require_clear_options(command, ctx, args)
        return type(command).parse_args(command, ctx, args)

    command = copy.copy(command)
    command.callback, command.parse_args = callback, parse_args
    return command
