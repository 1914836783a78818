"""Hands a workload to XLA with its layouts, which the way through StableHLO would drop."""

from collections.abc import Sequence
from typing import Any

from ... import ir
from ...gpu.passes.layouts import assign_layouts
from ...ir.values import flatten


def in_memory_order(module: ir.Module, args: Sequence[Any]) -> tuple[ir.Module, list[Any]]:
    """A module whose row-major parameters and results are this one's as they lie in memory, with
    its arguments. A compiler makes nothing of the transposes but a change of layout."""
    if (stored := assign_layouts(module, module)) is module:
        return module, list(args)
    parameters = ir.Shape.tuple_of(module.entry_shapes[0])
    pairs = zip(flatten(tuple(args)), parameters.leaves(), strict=True)
    leaves = (x if x is None else x.transpose(shape.major_to_minor) for x, shape in pairs)
    return stored, list(parameters.nest(leaves))
