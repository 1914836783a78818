"""The protections that every command gets, without having to ask for them."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import click

from ...ir.outputs import protect_input, protecting_inputs, require_not_an_input

_OUTPUTS = ("out", "html", "junit", "dump")
"""The parameters that name what a command writes. A file named by any other is an input."""


def _possible_files(value: Any) -> Iterator[str | int]:
    """Yield each path that a parameter's value may name, as in `a.npy,b.npy` or `log.txt#2`."""
    if isinstance(value, dict | tuple | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _possible_files(part)
    elif value == "-":
        yield 0
    elif isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        yield from (text, text.rpartition("#")[0], *text.split(","), *text.split())


def guarded(command: click.Command) -> click.Command:
    """Return a copy of the command that cannot overwrite its inputs."""
    function = command.callback
    assert function is not None

    def callback(**given: Any) -> Any:
        with protecting_inputs():
            protect_input(*_possible_files([v for k, v in given.items() if k not in _OUTPUTS]))
            for path in filter(None, map(given.get, _OUTPUTS)):
                require_not_an_input(path)  # Refuse now, and not after the work is done.
            return function(**given)

    command = copy.copy(command)
    command.callback = callback
    return command
