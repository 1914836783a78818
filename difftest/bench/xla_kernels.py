"""XLA:GPU's kernels for a workload, measured as ours are, with no GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ir
from ...gpu.targets import Target
from ...ir.readers.portable import flat_arguments
from ..backends.xla_gpu import XlaGpuBackend
from ..backends.xla_gpu.program import XlaProgram
from ..inputs.arguments import make_inputs
from .layouts import in_memory_order
from .sass import describe_kernels

COMPARED = ("thread_instructions", "global_sectors")


def _compiled(module: ir.Module, args: Sequence[Any], target: Target) -> tuple[XlaProgram, Any]:
    stored, args = in_memory_order(module, args)
    backend = XlaGpuBackend(target=target.name.replace("H200", "H100"), timeout=600)
    return backend.program(stored, [args]), args


def xla_kernels(module: ir.Module, target: Target) -> list[dict[str, Any]]:
    """Nothing is run, so the arguments take no memory."""
    shapes = ir.Shape.tuple_of(x.shape for x in module.entry.parameters)
    zeros = (
        np.broadcast_to(np.zeros((), x.type.dtype), x.dims) if x.is_array else None
        for x in shapes.leaves()
    )
    with ir.limits(max_array_bytes=math.inf):
        program, _ = _compiled(module, shapes.nest(zeros), target)
    return describe_kernels(program.translation.executable, target)


def xla_counts(module: ir.Module, target: Target) -> dict[str, Any]:
    """Totals over a run on the simulator. What its `libraries` would do is not counted."""
    (program, args), launches = _compiled(module, make_inputs(module, devices=1)[0], target), []
    program.run([flat_arguments(args)], None, launches)
    totals = {name: sum(row[name] for row in launches) for name in COMPARED}
    return totals | {"libraries": list(program.translation.libraries)}
