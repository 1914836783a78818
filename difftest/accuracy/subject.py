"""Decides which run of a program `numerics` explains."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import HloError, Module
from ...ir.readers.jax_constants import with_unrounded_constants
from ...ir.values import checked_arguments
from ...ref.running import check_runnable, execute
from ..backends.base import Backend, traits_of
from ..backends.observed import own_call_backend
from ..evidence.measures import worst_error
from ..frontends.table import load_program
from ..inputs.arguments import make_inputs
from ..judging.programs import backend_for
from ..transform.runs import DeviceArgs
from ..transform.surgery import without_calls
from .analysis import MADE_UP, Numerics
from .footprint import spare_bytes
from .kinds import rounded_constant


def _has_narrow_floats(module: Module) -> bool:
    types = (leaf.type for op in module.entry.walk() for leaf in op.shape.leaves())
    return any(element.is_float and element.bits < 32 for element in types)


def _rounds_constants(module: Module) -> bool:
    return any(map(rounded_constant, without_calls(module).entry.walk()))


@np.errstate(all="ignore")
def _is_same_program(module: Module, other: Module, device_args: DeviceArgs) -> bool:
    """A function that is not pure, or whose globals have changed, traces to another program."""
    shapes = [[x.shape for x in (*m.entry.parameters, m.entry.root)] for m in (module, other)]
    if shapes[0] != shapes[1]:
        return False
    results = (tuple(execute(x, device_args)) for x in (module, other))
    return not worst_error(*results)


def numerics_of(
    subject: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    backend: Backend | None,
    target: float | None,
    seed: int,
    source_folders: Sequence[str | os.PathLike[str]],
) -> Numerics:
    """Explain a function's own call, or a module on the reference, unless a backend is given."""
    platform = traits_of(backend).jax_platform
    program = load_program(subject, args, kwargs, platform)
    module, notes = program.module, [*program.notes]
    check_runnable(module)
    spare_bytes(without_calls(module), 1)  # Refuse before the inputs are made or anything runs.
    if program.args is None:
        device_args = make_inputs(module, seed)
        notes += [MADE_UP] * bool(module.entry.parameters)
    else:
        device_args = [checked_arguments(module, program.args)]
    unfolded = None
    if program.calls and _has_narrow_floats(module):
        try:
            unfolded = with_unrounded_constants(
                lambda: load_program(subject, args, kwargs, platform).module
            )
        except HloError:
            notes.append("the function cannot be traced again, so its constants count as exact")
    is_telling = unfolded and _rounds_constants(unfolded)
    if not (unfolded and is_telling and _is_same_program(module, unfolded, device_args)):
        unfolded = None
    backends = [backend_for(program, backend)] if backend else []
    backends = backends or [own_call_backend(program, call) for call in program.calls]
    return Numerics(
        module,
        device_args,
        backends,
        target,
        program.names,
        notes,
        source_folders=source_folders,
        with_unrounded_constants=unfolded,
    )
