"""Bounds for dynamic shapes. Nothing can be said unless the sizes are certain."""

from typing import Any

import numpy as np

from ...ir import Instruction
from .interpreter import IntervalInterpreter, are_exact, bounds
from .interval import UndecidableError, Value, of, unless


@bounds("get-dimension-size")
def _get_dimension_size(run: IntervalInterpreter, op: Instruction, x: Value) -> Value:
    return run.exact(op, of(x).low)


@bounds("set-dimension-size dynamic-reshape")
def _resize(run: IntervalInterpreter, op: Instruction, x: Value, *sizes: Value) -> Any:
    if not are_exact(*sizes):
        raise UndecidableError(f"the size of %{op.name} depends on rounding")
    result = run.moved(op, [x, *sizes], 1)
    return with_open_padding(run, result, x.shape) if op.opcode == "set-dimension-size" else result


def with_open_padding(run: IntervalInterpreter, grown: Value, dims: tuple[int, ...]) -> Value:
    """Let what lies beyond the former `dims` be anything, unless the backend defines it."""
    if run.profile.defines_dynamic_padding:
        return grown
    is_padding = np.ones(grown.shape, bool)
    is_padding[tuple(map(slice, dims))] = False
    return unless(is_padding, of(grown)) if is_padding.any() else grown
