"""`hlocheck numerics`."""

from pathlib import Path
from typing import Any

import click

from ...ir import InputError
from ..accuracy.analysis import analysed
from ..backends import get_backend
from ..process.progress import listening
from .common import Status, html_option, input_options, json_option, print_json, settings_option
from .limits import limit_options
from .loading import module_and_inputs
from .progress import activity


@click.command()
@click.argument("file")
@input_options
@click.option(
    "--backend", "-b", metavar="NAME", help="Study what this computes.  [default: the reference]"
)
@settings_option
@click.option(
    "--target",
    type=float,
    help="The relative error that advice aims for.  [default: four roundings of the coarsest type]",
)
@limit_options
@html_option
@json_option
def numerics(
    file: str,
    backend: str | None,
    options: dict[str, Any],
    target: float | None,
    html: Path | None,
    as_json: bool,
    **given: Any,
) -> Status:
    """Say where the first NaN is made, and where accuracy is lost."""
    if options and not backend:
        raise InputError("-O sets an option of a backend, so name one with --backend")
    executor = get_backend(backend, **options) if backend else None
    module, device_args = module_and_inputs(file, **given)
    with activity(file) as say, listening(say):
        found = analysed(module, device_args, executor, target, given["seed"], given["devices"])
        shown = found.to_json() if as_json else str(found)
    (print_json if as_json else click.echo)(shown)
    if html:
        found.write_html(html)
    return Status.PASSED
