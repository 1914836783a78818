"""Turns the files named on the command line into modules and their inputs."""

import os
import sys
import warnings
from typing import Any

from ... import corpus, ir
from ...corpus.case import load_outputs
from ...ir import InputError, Module, Source
from ...ir.demands import require_small_arrays
from ...ir.devices import device_grid
from ...ir.errors import SymbolicShapeError
from ...ir.readers.files import only_module
from ..backends.observed import checked_result
from ..inputs.arguments import with_filled_constants
from ..transform.runs import DeviceArgs


def _paths(inputs: str) -> list[str]:
    return [inputs] if os.path.lexists(inputs) else inputs.split(",")


def inputs_for(module: Module, inputs: str) -> DeviceArgs:
    if inputs.endswith(".pb"):
        if snapshot := only_module(inputs).snapshot(module):
            return snapshot.device_args
        raise InputError(f"{inputs} is not a snapshot, and holds no arguments")
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always")
        device_args = corpus.load_inputs(_paths(inputs), module)
    for doubt in doubts:
        print(f"note: {doubt.message}", file=sys.stderr)
    return device_args


def outputs_for(module: Module, outputs: str, devices: int) -> list[Any]:
    """Load each device's result, nested as the module's is."""
    if outputs.endswith(".pb"):
        snapshot = only_module(outputs).snapshot(module)
        if snapshot is None or snapshot.result is None:
            raise InputError(f"{outputs} is not a snapshot that holds a result")
        return [snapshot.result]
    by_device = load_outputs(_paths(outputs), module, devices)
    try:
        return [checked_result(module, arrays) for arrays in by_device]
    except InputError as error:
        raise InputError(f"{outputs}: {error}") from None


def module_and_inputs(
    file: str | Source, inputs: str | None, seed: int, devices: int | None, fill_constants: bool
) -> tuple[Module, DeviceArgs | None]:
    """Load a module and its inputs. If none are named, they are a snapshot's own or None."""
    source = only_module(file) if isinstance(file, str) else file
    paths = _paths(inputs) if inputs else []
    try:
        module = source.load()
    except SymbolicShapeError as error:
        if not paths:
            raise
        module = error.signature
    if paths and any(p.shape.totals.is_unbounded for p in module.entry.parameters):
        module = source.load(corpus.load_inputs(paths, module)[0])
    ir.verify(module)
    if fill_constants:
        require_small_arrays(module)
        module = with_filled_constants(module, seed)
    if inputs:
        device_args = inputs_for(module, inputs)
        if devices not in (None, len(device_args)):
            raise InputError(f"--devices is {devices}, but {inputs} is for {len(device_args)}")
        return module, device_args
    if snapshot := source.snapshot(module):
        return module, snapshot.device_args
    if devices and devices > 1:
        device_grid(module, devices)
    return module, None
