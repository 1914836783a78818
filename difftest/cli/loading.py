"""Turns the files named on the command line into modules and their inputs."""

from typing import Any


def module_and_inputs(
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
