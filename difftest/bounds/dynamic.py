"""Bounded dynamic shapes. Sizes must be certain for anything to be said."""

from typing import Any

from ...ir import Instruction
from .interval import UndecidableError, Value, of
from .observer import Observer, are_exact, bounds


@bounds("get-dimension-size")
def _get_dimension_size(run: Observer, op: Instruction, x: Value) -> Value:
    return run.exact(op, of(x).low)


@bounds("set-dimension-size dynamic-reshape")
def _resize(run: Observer, op: Instruction, x: Value, *sizes: Value) -> Any:
    if not are_exact(*sizes):
        raise UndecidableError(f"the size of %{op.name} depends on rounding")
    return run.moved(op, [x, *sizes], 1)
