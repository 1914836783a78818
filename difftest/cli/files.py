"""The commands that take HLO files. Imports wait until a command runs, so that --help is quick."""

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
    print_table,
    settings_option,
    worst,
)

_STATUSES = {"pass": Status.PASSED, "fail": Status.FAILED, "error": Status.BAD_INPUT}


def _module_and_inputs(
    file: str,
    profile: Any,
    inputs: str | None,
    seed: int,
    devices: int | None,
    fill_constants: bool,
) -> tuple[Any, Any]:
    from ... import corpus, ir
    from ..inputs import make_inputs, with_filled_constants

    module = ir.load(file)
    ir.verify(module)
    if fill_constants:
        module = with_filled_constants(module, seed)
    return module, corpus.load_inputs(inputs, module) if inputs else make_inputs(
        module, seed, devices, profile
    )


@click.command()
@click.argument("files", nargs=-1, required=True)
@json_option
def verify(files: tuple[str, ...], as_json: bool) -> Status:
    """Parse and verify modules."""
    from ... import ir

    rows = []
    for file in files:
        try:
            module = ir.load(file)
            ir.verify(module)
            rows.append(
                {
                    "file": file,
                    "valid": True,
                    "instructions": sum(len(c.instructions) for c in module.computations),
                }
            )
            if not as_json:
                click.echo(f"{file}: valid, {rows[-1]['instructions']:,} instructions")
        except ir.HloError as error:
            rows.append(
                {
                    "file": file,
                    "valid": False,
                    "error": error.message,
                    "line": error.line,
                    "column": error.column,
                }
            )
            print_error(error)
    if as_json:
        print_json(rows)
    return Status.PASSED if all(row["valid"] for row in rows) else Status.BAD_INPUT


@click.command()
@click.argument("file")
@backend_options
@input_options
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="X.npz",
    help="Save the arguments and the results.",
)
@click.option(
    "--profile",
    is_flag=True,
    help="List each kernel with its time, or its counters on the simulator.",
)
@json_option
def run(
    file: str,
    backend: str,
    options: dict[str, Any],
    out: Path | None,
    profile: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Run one module."""
    import numpy as np

    from ...corpus.case import Case, save_arrays
    from ...ir import element_type
    from ...ir.values import flatten
    from ...ref.numerics import native
    from ..backends import GpuBackend, get_backend

    executor, kernels = get_backend(backend, **options), []
    module, device_args = _module_and_inputs(file, None, **given)
    if profile:
        if not isinstance(executor, GpuBackend) or len(device_args) > 1:
            raise click.UsageError("--profile needs the gpu backend and one device")
        results = [executor.compile(module).run(*device_args[0], profile=kernels)]
    else:
        results = executor.run(module, device_args)
    arrays = [[leaf for leaf in flatten(result) if leaf is not None] for result in results]
    if out:
        save_arrays(out, Case(module, device_args, arrays))
    rows = [
        {
            "device": device,
            "index": n,
            "shape": f"{element_type(x.dtype)}{list(x.shape)}",
            "values": np.array2string(native(x), threshold=64),
        }
        for device, own in enumerate(arrays)
        for n, x in enumerate(own)
    ]
    if as_json:
        print_json(
            {
                "file": file,
                "backend": backend,
                "device": executor.device,
                "results": rows,
                "kernels": kernels,
            }
        )
        return
    click.echo(f"{file} on {backend} ({executor.device})")
    for row in rows:
        place = f" on device {row['device']}" * (len(arrays) > 1)
        click.echo(f"out{row['index']}{place} = {row['shape']}\n{row['values']}")
    if kernels:
        print_table(
            list(kernels[0]),
            ([" ".join(v) if isinstance(v, list) else v for v in row.values()] for row in kernels),
        )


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
            module, device_args = _module_and_inputs(original or file, executor.profile, **given)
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
