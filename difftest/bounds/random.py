"""Bounds for random numbers. Generated bits are exact, but only the range of `rng` is specified."""

from typing import Any

import numpy as np

from ...ir import Instruction
from .interpreter import IntervalInterpreter, are_exact, bounds
from .interval import Interval, Value, of, unknown_value, unless


@bounds("rng-bit-generator")
def _rng_bit_generator(run: IntervalInterpreter, op: Instruction, state: Value) -> Any:
    is_known = are_exact(state) and run.profile.draws_xla_bits
    return run.exact(op, state) if is_known else unknown_value(op.shape)


@bounds("rng-get-and-update-state")
def _state(_: IntervalInterpreter, op: Instruction) -> Any:
    return unknown_value(op.shape)


@bounds("rng")
def _rng(_: IntervalInterpreter, op: Instruction, first: Value, second: Value) -> Any:
    a, b = of(first), of(second)
    if op.attr("distribution") == "rng_normal":
        return unknown_value(op.shape)
    low, high = (
        (np.where(a.low == 0, -0.0, a.low), np.where(b.high == 0, 0.0, b.high))
        if a.type.is_float
        else (a.low, b.high)
    )
    within = unless(
        ~(a.is_finite & b.is_finite & (a.high < b.low)), Interval(a.type, low, high, a.nan)
    )
    return within.map(lambda plane: np.broadcast_to(plane, op.shape.dims))
