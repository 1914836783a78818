"""`hlocheck compile`."""

from typing import Any

import click

from .common import (
    json_option,
    print_json,
    settings_option,
)


@click.command("compile")
@click.argument("file")
@click.option(
    "--arch", metavar="sm_90", help="The target.  [default: this machine's GPU, or sm_90]"
)
@click.option(
    "--dump",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="Write each pass's HLO, the CUDA, the PTX, the buffers and the thunks.",
)
@settings_option
@json_option
def compile_(
    file: str, arch: str | None, dump: str | None, options: dict[str, Any], as_json: bool
) -> None:
    """Show the GPU compiler's plan. Needs no GPU."""
    from ... import ir
    from ..backends import GpuBackend

    program = GpuBackend({"arch": arch, **options}).compile(ir.load(file))
    if dump:
        program.dump(dump)
    summary = {**program.summary(), "strategies": program.strategies()}
    if as_json:
        print_json(summary)
        return
    for name, value in (summary | {"strategies": " ".join(summary["strategies"])}).items():
        click.echo(f"{name:<15} {value:{',' if isinstance(value, int) else ''}}")
