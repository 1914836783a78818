"""`hlocheck run`."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from ...corpus.case import Case, save_arrays
from ...ir import element_type
from ...ir.values import flatten
from ...ref.numerics import native
from ..backends import GpuBackend, get_backend
from ..inputs.arguments import make_inputs
from .common import (
    backend_options,
    input_options,
    json_option,
    print_json,
    print_table,
)
from .limits import limit_options
from .loading import module_and_inputs


@click.command()
@click.argument("file")
@backend_options
@input_options
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="X.npz",
    help="Save the arguments and the results in this file.",
)
@click.option(
    "--profile",
    is_flag=True,
    help="List each kernel with its time, or its counters on the simulator.",
)
@json_option
@limit_options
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

    executor, kernels = get_backend(backend, **options), []
    module, device_args = module_and_inputs(file, **given)
    device_args = device_args or make_inputs(module, given["seed"], given["devices"])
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
