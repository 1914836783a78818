"""`hlocheck sanitize`."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import click

from ...ir import InputError, UnsupportedError
from ..kernels.session import DEFAULT_TARGET, simulate
from .common import Status, json_option, print_json


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """This also covers what a script's libraries and child processes print."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _run_script(script: Path, words: Sequence[str]) -> str | None:
    """Run the script as Python would, and say how it went wrong if it did."""
    path = [str(script.resolve().parent), *sys.path]
    try:
        with mock.patch.multiple(sys, argv=[str(script), *words], path=path):
            runpy.run_path(str(script.absolute()), run_name="__main__")
    except SystemExit as ending:
        return f"the script exited with {ending.code!r}" if ending.code else None
    except UnsupportedError:
        return None  # The simulation has the reason.
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        if frames is None and isinstance(error, SyntaxError | ValueError):
            raise InputError(f"{script} is not Python: {error}") from None
        traceback.print_exception(type(error), error, frames)
        return f"the script raised {type(error).__name__}"
    return None


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("words", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--target",
    default=DEFAULT_TARGET,
    show_default=True,
    help="The card to compile for: A100, L4, H100, B200 or RTX5090.",
)
@json_option
def sanitize(script: Path, words: tuple[str, ...], target: str, as_json: bool) -> int:
    """Run a script's Triton kernels on the simulator, and report their faults.

    Options go before SCRIPT, and what follows it goes to the script. A script that launches no
    kernel gives the exit status 3. With --json, the script's output goes to standard error.
    """
    with _printing_to_stderr() if as_json else nullcontext(), simulate(target) as found:
        found.keeps_going = True
        ending = _run_script(script, words)
    if found.faults[1:]:
        found.note("a fault stops its launch, so a later fault may only follow from an earlier one")
    if found.faults or (ending and found.launches and not found.refusals):
        status = Status.FAILED
    elif ending and not found.refusals:
        status = Status.BAD_INPUT
    else:
        status = Status.UNJUDGED if found.refusals or not found.launches else Status.PASSED
    if as_json:
        fields = {name: value for name, value in asdict(found).items() if name != "keeps_going"}
        for launch in fields["launches"]:  # JSON has no infinities.
            settings = launch["settings"].items()
            launch["settings"] = {k: str(x) if isinstance(x, float) else x for k, x in settings}
        print_json(fields | {"script_error": ending})
    else:
        for fault in found.faults:
            click.echo(f"{fault.message}\n")
        notes = (f"note: {x}" for x in found.notes)
        click.echo("\n".join(filter(None, [*notes, *found.refusals, ending, found.totals])))
    return status
