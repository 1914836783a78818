"""What the commands share: options, exit statuses and output."""

import functools
import json
import os
from collections.abc import Callable, Iterable
from enum import IntEnum
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table

from ...ir import HloError, UnsupportedError
from ..backends.options import parse_options
from ..evidence.policy import Policy
from ..process.workers import keep_freed_memory


class Status(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    UNJUDGED = 3


STATUSES = {"pass": Status.PASSED, "fail": Status.FAILED, "error": Status.BAD_INPUT}
"""The exit status for each verdict. Any other verdict gives UNJUDGED."""


def worst(statuses: Iterable[Status]) -> Status:
    found = set(statuses)
    return next(
        (s for s in (Status.BAD_INPUT, Status.FAILED, Status.UNJUDGED) if s in found), Status.PASSED
    )


def exit_status(invoke: Callable[[click.Context], Any], context: click.Context) -> int:
    keep_freed_memory()
    try:
        return int(invoke(context) or Status.PASSED)
    except BrokenPipeError:
        raise
    except (HloError, OSError, MemoryError) as error:
        print_error(error)
        return Status.UNJUDGED if isinstance(error, UnsupportedError) else Status.BAD_INPUT


def _settings(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:

    return parse_options(pairs)


def comma_separated(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    return tuple(word.strip() for value in values for word in value.split(",") if word.strip())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
html_option = click.option(
    "--html",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write an HTML page that shows where NaNs arise and accuracy is lost.",
)
jobs_option = click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1),
    default=_cores,
    help="The number of worker processes.  [default: one per core]",
)
settings_option = click.option(
    "--option",
    "-O",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_settings,
    help="A backend option, such as vector_width=4.",
)


def backend_options(command: Callable[..., Any]) -> Callable[..., Any]:
    backend = click.option(
        "--backend",
        "-b",
        metavar="NAME",
        default="gpu",
        show_default=True,
        help="What to check: gpu, ref, xla, xla-gpu, iree, pjrt, command or package.module:name.",
    )
    return backend(settings_option(command))


def input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option(
            "--fill-constants", is_flag=True, help="Invent values for constants printed as {...}."
        ),
        click.option(
            "--devices",
            type=click.IntRange(1),
            help="How many devices to make up inputs for.  [default: as the module says]",
        ),
        click.option(
            "--seed", type=click.IntRange(0), default=0, help="The seed for made-up inputs."
        ),
        click.option(
            "--inputs",
            metavar="X.npz",
            help="The module's arguments, as one file or as A.npy,B.npy.  [default: made up]",
        ),
    ):
        command = option(command)
    return command


def policy_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options for judging, which the command's function receives as one `policy`."""

    @click.option("--strict", is_flag=True, help="Require every op to round its result.")
    @click.option("--rtol", type=float, help="Judge by this relative tolerance alone.")
    @click.option("--atol", type=float, help="Judge by this absolute tolerance alone.")
    @click.option(
        "--repeat",
        type=click.IntRange(1),
        help="Run this many times, to catch an intermittent fault.",
    )
    @functools.wraps(command)
    def with_policy(
        strict: bool, rtol: float | None, atol: float | None, repeat: int | None, **rest: Any
    ) -> Any:

        return command(policy=Policy(strict, rtol, atol, repeat), **rest)

    return with_policy


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def print_error(error: object) -> None:
    click.echo(f"error: {error}", err=True)


def print_table(headers: list[str], rows: Iterable[Iterable[object]]) -> None:

    table = Table(*(Column(header, overflow="fold") for header in headers), box=None)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
