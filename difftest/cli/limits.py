"""The options that change limits. They set variables, which worker processes inherit."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from ...ir.limiting import read_amount

_HELP = {
    "max-file-bytes": "Of one file, once decompressed.",
    "max-nesting": "Of tuples, and of calls.",
    "max-instructions": "With every call written out.",
    "max-array-bytes": "Of the arrays that a run on the host needs at one time.",
    "max-devices": "Of one run.",
    "max-loop-trips": "Of one loop.",
    "max-loop-seconds": "Of one loop whose trips cannot be counted ahead.",
    "max-simulated-work": "Of one run on the simulator, in instructions times threads.",
}


def _restore(variable: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(variable, None)
    else:
        os.environ[variable] = value


def parsed_amount(text: str, kilo: int) -> float:
    """Read a number such as `16G`, in which K stands for `kilo`."""
    if (amount := read_amount(text, kilo)) is None:
        raise click.BadParameter(f"write a number such as 5000, 1e9, 16G or inf, not {text!r}")
    return amount


def _set_limit(context: click.Context, option: click.Parameter, text: str | None) -> None:
    if text is None:
        return
    name = str(option.name)
    amount = parsed_amount(text, 1024 if name.endswith("bytes") else 1000)
    variable = f"HLOCHECK_{name.upper()}"
    context.find_root().call_on_close(partial(_restore, variable, os.environ.get(variable)))
    os.environ[variable] = str(amount)


def limit_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add every limit's option. The command's function gets no argument for them."""
    for name, text in reversed(_HELP.items()):
        command = click.option(
            f"--{name}", metavar="N", expose_value=False, callback=_set_limit, help=text
        )(command)
    return command
