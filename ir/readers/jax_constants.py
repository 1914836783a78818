"""Traces a JAX function so that its module shows the numbers that its source holds.

For a bf16 `x`, JAX lowers `0.999 * x` to a product with 1, or just to `x`. Here the number stays
an f32 constant that is converted. The module computes the same values, and shows what was lost.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..builder import Builder
from ..module import Instruction, Module
from ..rewrite import rewrite_module
from .mlir import imported


@cache
def _context(jax: Any) -> Any:
    """JAX caches traces by this value, so the user's own calls never get an altered trace."""
    return jax.make_user_context(default_value=False)


def _may_round(jax: Any, x: Any, dtype: Any) -> bool:
    """Say whether this is a Python number on its way to a narrow float that may not hold it."""
    if dtype is None or not jax.dtypes.issubdtype(dtype, np.floating) or dtype.itemsize >= 4:
        return False
    if isinstance(x, jax.core.Tracer):  # The operators of jax.numpy are jitted functions.
        return not x.shape and x.weak_type and x.dtype.kind in "fi"
    with np.errstate(all="ignore"):
        return isinstance(x, float) and x == x != float(np.asarray(x).astype(dtype))


def _without_barrier(b: Builder, op: Instruction) -> Instruction | None:
    is_narrowing = op.opcode == "convert" and op.shape.is_scalar and op.shape.type.bits < 32
    if is_narrowing and op.operands[0].opcode == "opt-barrier":
        return b.copy(op, op.operands[0].operands)
    return None


def with_unrounded_constants(trace: Callable[[], Module]) -> Module | None:
    """Call `trace` while constants are kept. Return None if JAX is not in use, or is too old."""
    jax = sys.modules.get("jax")
    if not jax or not hasattr(jax, "make_user_context"):
        return None
    lax, context = imported("jax._src.lax.lax", "tracing"), _context(jax)
    convert = lax._convert_element_type

    def behind_barrier(operand: Any, new_dtype: Any = None, *rest: Any, **options: Any) -> Any:
        # Only a barrier stops both JAX and the conversion to HLO from folding the convert.
        if context.value and _may_round(jax, operand, new_dtype):
            operand = jax.lax.optimization_barrier(operand)
        return convert(operand, new_dtype, *rest, **options)

    lax._convert_element_type = behind_barrier
    try:
        with context(True):
            module = trace()
    finally:
        lax._convert_element_type = convert
    return rewrite_module(module, _without_barrier)
