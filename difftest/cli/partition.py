"""`hlocheck partition`."""

from pathlib import Path

import click

from ... import ir
from ...gpu.spmd import partitioned
from ...ir.outputs import write_output
from .common import json_option, print_json, print_table
from .limits import limit_options


@click.command()
@click.argument("file")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="F",
    help="Where to write the per-device module.  [default: print it]",
)
@click.option(
    "--explain", is_flag=True, help="Say what each collective is for, and the bytes that it moves."
)
@limit_options
@json_option
def partition(file: str, out: Path | None, explain: bool, as_json: bool) -> None:
    """Turn a sharded module into a per-device one."""

    found = partitioned(ir.load(file))
    traffic, devices = found.traffic(), found.local.num_partitions
    total = sum(row.bytes for row in traffic)
    if out:
        write_output(out, str(found.local))
    if as_json:
        facts = {"file": file, "out": out and str(out), "devices": devices, "bytes": total}
        facts |= {} if out else {"module": str(found.local)}
        print_json(facts | {"collectives": [row._asdict() for row in traffic]})
        return
    if not (out or explain):
        click.echo(found.local)
        return
    if explain and traffic:
        rows = ((f"%{name}", *rest, f"{sent:,}", why) for name, *rest, sent, why in traffic)
        print_table(["instruction", "collective", "result", "bytes", "purpose"], rows)
    click.echo(
        f"{out or file}: {devices} devices, {len(traffic)} collectives, {total:,} bytes sent in all"
    )
