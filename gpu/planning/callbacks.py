"""Python callbacks, which are the user's own host functions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir import ExecutionError, HloError, Instruction, UnsupportedError
from ...ir.values import checked_value, flatten


def call_back(op: Instruction, *buffers: NDArray[np.uint8]) -> list[Any]:
    """The function of a `HostCall`, once it has `op`. The runner adds that to each error."""
    # The callback is not refused sooner, since it may be in a branch that is not taken.
    if op.attr("callback") is None:
        raise UnsupportedError(
            "it calls Python, which a file cannot hold; give the function itself"
        )
    given = iter(buffers)
    operands = [
        next(given).view(s.type.dtype).reshape(s.dims) if s.is_array else np.zeros(0, bool)
        for x in op.operands
        for s in x.shape.leaves()
    ]
    try:
        results = op.shape.nest(op.attr("callback")(*operands))
        results = checked_value(results, op.shape, "its result")
    except (UnsupportedError, MemoryError):
        raise
    except Exception as error:
        reason = error.message if isinstance(error, HloError) else repr(error)
        raise ExecutionError(f"a Python callback failed: {reason}") from error
    return [array for array in flatten(results) if array is not None]
