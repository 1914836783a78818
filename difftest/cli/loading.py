"""Turns the files named on the command line into modules and their inputs."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ...ir import Module, Source


def module_and_inputs(
    file: "str | Source",
    profile: Any,
    inputs: str | None,
    seed: int,
    devices: int | None,
    fill_constants: bool,
) -> tuple["Module", Any]:
    from ... import corpus, ir
    from ...ir.demands import require_small_arrays
    from ...ir.devices import device_grid
    from ..inputs.arguments import make_inputs, with_filled_constants

    module = ir.load(file) if isinstance(file, str) else file.load()
    ir.verify(module)
    if fill_constants:
        require_small_arrays(module)
        module = with_filled_constants(module, seed)
    if inputs:
        paths = [inputs] if os.path.lexists(inputs) else inputs.split(",")
        return module, corpus.load_inputs(paths, module)
    if devices and devices > 1:
        device_grid(module, devices)
    return module, make_inputs(module, seed, devices, profile)
