"""`hlocheck bench`."""

import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ... import gpu, ir
from ...gpu import Device
from ...ir.devices import depends_on_devices
from ..bench.counting import count
from ..bench.timing import time_on_gpu
from ..bench.workloads import Workload, bundled_names, load_workload
from .common import Status, json_option, print_json, print_table, settings_option
from .limits import limit_options

_SIMULATED_WHOLE = 4 << 20
"""A module that moves no more bytes than this needs no smaller sizes."""
_PEERS = ("hlocheck", "xla", "unfused", "copy", "cublas")


def _sizes(_: click.Context, __: click.Parameter, text: str | None) -> dict[int, int] | None:
    pairs = [pair.strip().partition("=") for pair in text.split(",")] if text else []
    if not all(
        old.isdecimal() and new.isdecimal() and len(old + new) < 40 for old, _, new in pairs
    ):
        raise click.BadParameter(f"write OLD=NEW[,OLD=NEW…] with whole numbers, not {text!r}")
    return {int(old): int(new) for old, _, new in pairs} or None


def _measure(
    workload: Workload, device: Device, options: dict[str, Any], simulates: bool
) -> dict[str, Any]:

    program = gpu.compile(workload.module, device, **options)
    row = {"name": workload.name, **program.summary(), "xla": workload.xla, "simulated": {}}
    if depends_on_devices(workload.module):
        return row
    if simulates:
        modules = {label: workload.resized(sizes) for label, sizes in workload.reduced.items()}
        row["simulated"] = {label: count(module, options) for label, module in modules.items()}
        if not modules and row["bytes_accessed"] <= _SIMULATED_WHOLE:
            with suppress(ir.LimitError):  # Few bytes may yet be much work, as in attention.
                row["simulated"] = {"whole": count(workload.module, options)}
    return row if device.is_simulated else row | time_on_gpu(program, options)


def _geometric_mean(ratios: list[float]) -> float | None:
    return statistics.geometric_mean(ratios) if ratios and min(ratios) > 0 else None


def _print_plans(rows: list[dict[str, Any]]) -> None:
    def pair(row: dict[str, Any], name: str, unit: float) -> list[str]:
        figures = row[name], (row["xla"] or {}).get(name)
        return ["-" if n is None else f"{n / unit:,.{int(unit > 1)}f}" for n in figures]

    print_table(
        [
            "workload",
            "launches",
            "XLA's",
            "MB moved",
            "XLA's",
            "MB temporary",
            "XLA's",
            "registers",
            "spills",
        ],
        (
            [
                row["name"],
                *pair(row, "launches", 1),
                *pair(row, "bytes_accessed", 1e6),
                *pair(row, "temp_bytes", 1e6),
                row["max_registers"],
                row["spill_bytes"],
            ]
            for row in rows
        ),
    )


def _print_counters(rows: list[dict[str, Any]]) -> None:
    def ratio(counts: dict[str, Any], name: str) -> str:
        return f"{counts[f'modelled_{name}'] / counts[name]:.2f}" if counts[name] else "-"

    click.echo("\nOn the simulator. The last two columns are the cost model's over its count.")
    print_table(
        [
            "workload",
            "sizes",
            "sectors used",
            "by block",
            "bank conflicts",
            "distinct bytes",
            "requested bytes",
        ],
        (
            [
                row["name"],
                label,
                f"{counts['sector_efficiency']:.1%}",
                f"{counts['block_sector_efficiency']:.1%}",
                counts["bank_conflicts"],
                ratio(counts, "memory_bytes"),
                ratio(counts, "requested_bytes"),
            ]
            for row in rows
            for label, counts in row["simulated"].items()
        ),
    )


def _print_times(rows: list[dict[str, Any]], device: str) -> None:
    click.echo(f"\nMilliseconds on {device}. The copy moves as many bytes as the plan.")
    print_table(
        ["workload", "error", "against", *_PEERS],
        (
            [
                row["name"],
                f"{row['relative_error']:.1e}{'' if row['correct'] else ' WRONG'}",
                row["checked_against"],
                *(f"{t:.3f}" if (t := row.get("milliseconds", {}).get(n)) else "-" for n in _PEERS),
            ]
            for row in rows
        ),
    )
    for peer, reason in dict.fromkeys(item for row in rows for item in row["skipped"].items()):
        click.echo(f"{peer} was skipped: {reason}")


@click.command()
@click.argument("workloads", nargs=-1, metavar="[FILE|NAME]...")
@click.option(
    "--arch", metavar="sm_90", help="The target.  [default: this machine's GPU, or sm_90]"
)
@click.option(
    "--xla-plans",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="XLA:GPU's plans.  [default: xla_gpu_plans.json beside each file]",
)
@click.option(
    "--resize", metavar="OLD=NEW[,…]", callback=_sizes, help="Smaller sizes, for the simulator."
)
@click.option(
    "--simulate/--no-simulate",
    default=None,
    help="Count sectors and bank conflicts.  [default: unless there is a GPU]",
)
@settings_option
@limit_options
@json_option
def bench(
    workloads: tuple[str, ...],
    arch: str | None,
    xla_plans: Path | None,
    resize: dict[int, int] | None,
    simulate: bool | None,
    options: dict[str, Any],
    as_json: bool,
) -> Status:
    """Measure the GPU compiler beside XLA:GPU, by default on the bundled workloads.

    Anywhere, it shows each plan and the simulator's counters. On a GPU it checks each result at
    full size, and then times it.
    """

    options = {"arch": arch, **options}
    device = gpu.get_device(options.pop("device", None))
    loaded = [load_workload(name, xla_plans, resize) for name in workloads or bundled_names()]
    simulates = device.is_simulated if simulate is None else simulate
    rows = []
    for workload in loaded:
        click.echo(f"{workload.name} ({len(rows) + 1} of {len(loaded)})", err=True)
        rows.append(_measure(workload, device, options, simulates))
    planned = [row for row in rows if row["xla"] and row["xla"]["bytes_accessed"]]
    times = [row["milliseconds"] for row in rows if "xla" in row.get("milliseconds", {})]
    means = {
        "bytes_over_xla": _geometric_mean(
            [r["bytes_accessed"] / r["xla"]["bytes_accessed"] for r in planned]
        ),
        "time_over_xla": _geometric_mean([t["hlocheck"] / t["xla"] for t in times]),
    }
    status = Status.PASSED if all(row.get("correct", True) for row in rows) else Status.FAILED
    if as_json:
        print_json({"device": device.name, "workloads": rows, **means})
        return status
    _print_plans(rows)
    if any(row["simulated"] for row in rows):
        _print_counters(rows)
    if timed := [row for row in rows if "correct" in row]:
        _print_times(timed, device.name)
    click.echo()
    for name, mean in means.items():
        if mean:
            click.echo(f"{name.partition('_')[0]}: {mean:.2f} of XLA:GPU's, in the geometric mean")
    if device.is_simulated:
        click.echo("No time was measured: there is no GPU.")
    return status
