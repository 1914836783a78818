"""Calls a JAX function on copies of its arguments, and leaves the user's state as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.lax.lax import _convert_element_type

from ...ir import ExecutionError, Shape, UnsupportedError
from ...ir.readers.jax_tracer import is_value
from .jax_runtime import host_copies, physical
from .program import summary


def host_array(value: Any, shape: Shape) -> Any:
    with jax.transfer_guard("allow"):
        array = np.asarray(physical(value))
    # JAX narrows 64-bit values unless they are turned on. A Ref's buffer is overwritten in place.
    return array.astype(shape.type.dtype, copy=isinstance(value, jax.Ref))


def _like(model: Any, array: Any) -> Any:
    """A new value that JAX treats as it does `model`, with the contents of a NumPy array."""
    if isinstance(model, jax.Ref):
        return jax.new_ref(_like(model._refs._buf, array))
    if not hasattr(model, "dtype"):
        return array.item()
    if model.dtype == jax.dtypes.float0:
        return np.zeros(model.shape, model.dtype)
    value, dtype = cast(Any, np.array(array)), model.dtype
    if not isinstance(model, jax.Array | jax.ShapeDtypeStruct):
        return value
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        value = jax.random.wrap_key_data(value, impl=dtype._impl)
    elif getattr(model, "weak_type", False):
        value = _convert_element_type(value, model.dtype, weak_type=True)
    is_placed = getattr(model, "committed", True) and model.sharding is not None
    placed = jax.device_put(value, model.sharding if is_placed else None)
    wanted = getattr(model, "format", None)
    has_own_layout = is_placed and wanted and wanted.layout not in (None, placed.format.layout)
    return jax.device_put(placed, wanted) if has_own_layout else placed


@contextmanager
def _holding(refs: Sequence[Any], arrays: Sequence[Any]) -> Iterator[None]:
    """Lends other buffers to the Refs that a function closes over."""
    originals = [ref._refs._buf for ref in refs]
    try:
        for ref, original, array in zip(refs, originals, arrays, strict=True):
            ref._refs._buf = _like(original, array)
        yield
    finally:
        for ref, original in zip(refs, originals, strict=True):
            ref._refs._buf = original


@contextmanager
def restoring(constants: Sequence[Any]) -> Iterator[None]:
    """An un-jitted function can donate an array that it closes over, which deletes that array."""
    arrays: list[Any] = [x for x in map(physical, constants) if isinstance(x, jax.Array)]
    spares = [jax.device_put(x, may_alias=False) for x in arrays]
    try:
        yield
    finally:
        for x, spare in zip(arrays, spares, strict=True):
            if x.is_deleted():
                x._replace_with(spare)


@dataclass(frozen=True)
class JaxCaller:
    leaves: Sequence[Any]
    """The user's values for the module's parameters. Refs that are closed over come last."""
    closed_over: int
    """How many of those are closed over."""
    arguments_with: Callable[[Sequence[Any]], tuple[Sequence[Any], Mapping[str, Any]]]
    written: Sequence[int]
    """The positions of the Refs whose final values follow the function's own results."""
    results: Sequence[Shape]

    def call(self, function: Any, arrays: Sequence[Any], op_by_op: bool = False) -> list[list[Any]]:
        count = len(self.leaves) - self.closed_over
        refs = self.leaves[count:]
        with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
            values = list(map(_like, self.leaves[:count], arrays))
            if op_by_op:  # Otherwise NumPy or Python would do some of the arithmetic.
                values = [x if _is_on_device(x) else jnp.asarray(x) for x in values]
            args, kwargs = self.arguments_with(values)
            with _holding(refs, arrays[count:]):
                try:
                    returned = filter(is_value, jax.tree.leaves(function(*args, **kwargs)))
                    found = [*returned, *([*values, *refs][n] for n in self.written)]
                    return host_copies(self._typed(found))
                except jax.errors.JaxRuntimeError as error:
                    raise ExecutionError(f"JaxRuntimeError: {error}") from None
                except UnsupportedError:
                    raise
                except Exception as error:
                    raise UnsupportedError(f"the call raised {summary(error)}") from None

    def _typed(self, found: list[Any]) -> list[Any]:
        """An un-jitted function may return a Python number or a NumPy array of a wider type."""
        if len(found) != len(self.results):
            return found
        return [
            x if _is_on_device(x) else np.asarray(x).astype(shape.type.dtype)
            for x, shape in zip(found, self.results, strict=True)
        ]


def _is_on_device(x: Any) -> bool:
    return isinstance(x, jax.Array | jax.Ref) or getattr(x, "dtype", None) == jax.dtypes.float0
