"""The custom calls whose meaning can be written as plain HLO: mostly, those of GPU libraries.

A definition says what a call computes, in f32 or wider. It knows nothing of how the library sums.
"""

from . import attention, blas, convolutions, jax_calls, rows, tpu  # noqa: F401 - they register
from .table import definition, is_vendor_call, with_definitions

__all__ = ["definition", "is_vendor_call", "with_definitions"]
