"""The sparse product that `jax.experimental.sparse` calls on a CPU."""

import numpy as np

from ...ir import Instruction
from ..numerics import Array, convert, widest
from .external import register_custom_call


def csr_product(op: Instruction, values: Array, starts: Array, columns: Array, x: Array) -> Array:
    """Row i holds the values from starts[i] up to starts[i + 1]. Any after the last are padding."""
    wide = widest if x.dtype.kind in "fc" else np.asarray
    rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    used = slice(int(starts[0]), int(starts[-1]))
    if starts[0] < 0 or (columns[used] < 0).any():
        raise IndexError("a row's start or a column is negative")
    terms = wide(values[used]).reshape(-1, *[1] * (x.ndim - 1)) * wide(x)[columns[used]]
    result = np.zeros(op.shape.dims, terms.dtype)
    np.add.at(result, rows, terms)
    return convert(result, op.shape.type)


register_custom_call("cpu_csr_sparse_dense_ffi", csr_product)
