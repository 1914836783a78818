"""`hlocheck compile`."""

from typing import Any

import click

from ... import ir
from ..backends import GpuBackend
from .common import (
    json_option,
    print_json,
    settings_option,
)
from .limits import limit_options


def _print_explanation(explanation: dict[str, Any]) -> None:
    click.echo(f"\nKernels. The times are the cost model's, for the {explanation['target']}.")
    for kernel in explanation["kernels"]:
        time = kernel.get("modelled_seconds")
        click.echo(
            f"  %{kernel['fusion']}: {kernel['scheme']}; {kernel['blocks']:,} x {kernel['threads']}"
            f" threads, {kernel['registers']} registers{f', {time * 1e6:,.1f} us' if time else ''}"
        )
        click.echo(f"    computes {', '.join(kernel['instructions'])}")
        if kernel["tiles"]:
            click.echo(f"    a block reads {', '.join(kernel['tiles'])}")
    click.echo("\nEdges")
    for edge in explanation["edges"]:
        verdict = "fused" if edge["fused"] else "not fused"
        click.echo(f"  %{edge['producer']} -> %{edge['consumer']}: {verdict}: {edge['reason']}")


@click.command()
@click.argument("file")
@click.option(
    "--arch", metavar="sm_90", help="The GPU architecture.  [default: this machine's GPU, or sm_90]"
)
@click.option(
    "--dump",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="Write each pass's HLO, the CUDA, the PTX, the buffers and the thunks.",
)
@click.option(
    "--explain", is_flag=True, help="Show each kernel, and why each edge was fused or not."
)
@settings_option
@limit_options
@json_option
def compile(
    file: str,
    arch: str | None,
    dump: str | None,
    explain: bool,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Show the GPU compiler's plan for a module. No GPU is needed."""

    program = GpuBackend({"arch": arch, **options}).compile(ir.load(file))
    if dump:
        program.dump(dump)
    summary = {**program.summary(), "strategies": program.strategies()}
    if as_json:
        print_json(summary | ({"explanation": program.explain()} if explain else {}))
        return
    for name, value in (summary | {"strategies": " ".join(summary["strategies"])}).items():
        click.echo(f"{name:<15} {value:{',' if isinstance(value, int) else ''}}")
    if explain:
        _print_explanation(program.explain())
