"""`hlocheck diff`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from .common import (
    Status,
    backend_options,
    input_options,
    json_option,
    print_error,
    print_json,
    worst,
)
from .loading import module_and_inputs

_STATUSES = {"pass": Status.PASSED, "fail": Status.FAILED, "error": Status.BAD_INPUT}


@click.command()
@click.argument("files", nargs=-1, required=True)
@backend_options
@input_options
@click.option(
    "--against",
    "original",
    metavar="GLOBAL.hlo",
    help="Hold a partitioned module to its unpartitioned original, whose inputs it then takes.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Shrink each failure, and save it in this folder.",
)
@json_option
def diff(
    files: tuple[str, ...],
    backend: str,
    options: dict[str, Any],
    original: str | None,
    out: Path | None,
    as_json: bool,
    **given: Any,
) -> Status:
    """Compare a backend with the reference."""
    from ... import ir
    from ..backends import get_backend
    from ..checking import check_replicated
    from ..findings import record
    from ..partitioned import check_partitioned
    from ..shrink import Run

    executor, rows = get_backend(backend, **options), []
    for file in files:
        try:
            module, device_args = module_and_inputs(original or file, executor.profile, **given)
            if original:
                verdict = check_partitioned(ir.load(file), module, device_args[0], executor)
            else:
                verdict = check_replicated(module, device_args, executor)
            row, text = {"file": file, **asdict(verdict)}, str(verdict)
            if out and verdict.verdict == "fail" and not original:
                finding = record(Run(module, device_args, options), backend, verdict, out)
                row["finding"] = asdict(finding)
                text += (
                    f"\nshrunk to {finding.instructions} instructions; "
                    f"replay with\n  {finding.replay}"
                )
        except ir.HloError as error:
            outcome = "unsupported" if isinstance(error, ir.UnsupportedError) else "error"
            row = {
                "file": file,
                "verdict": outcome,
                "tight_fraction": 0.0,
                "culprit": None,
                "message": str(error),
            }
            text = f"{outcome}\n{error}"
        rows.append(row)
        if row["verdict"] == "error":
            print_error(row["message"])
        elif not as_json:
            click.echo(f"{file}: {text}".replace("\n", "\n  "))
    if as_json:
        print_json(rows)
    return worst(_STATUSES.get(row["verdict"], Status.UNJUDGED) for row in rows)
