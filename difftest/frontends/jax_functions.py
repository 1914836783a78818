"""Turns a JAX function and its arguments into a module, its arrays and its results' names."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...ir import InputError, Module, Shape
from ...ir.readers.jax_bridge import from_lowered, showing_jax_frames, static_arguments
from ...ir.readers.mlir import imported


class Traced(NamedTuple):
    module: Module
    args: list[Any] | None
    """None if only shapes were given."""
    names: list[str]


def is_function(program: object) -> bool:
    return callable(program) or hasattr(program, "mlir_module_serialized")


def _traced(jax: Any, function: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """Also gives the leaves that are its parameters."""
    if static := static_arguments(function):
        numbers, names = (
            {n % len(args) for n in static[0] if -len(args) <= n < len(args)},
            static[1],
        )
        traced = (
            [x for n, x in enumerate(args) if n not in numbers],
            {name: x for name, x in kwargs.items() if name not in names},
        )
        return function.trace(*args, **kwargs), jax.tree.leaves(traced)
    leaves, tree = jax.tree.flatten((args, kwargs))

    def trace_with(is_traced: Callable[[Any], bool]) -> tuple[Any, list[Any]]:
        @functools.wraps(function, updated=())
        def with_the_rest(*args: Any, **kwargs: Any) -> Any:
            given = iter(jax.tree.leaves((args, kwargs)))
            args, kwargs = tree.unflatten([next(given) if is_traced(x) else x for x in leaves])
            return function(*args, **kwargs)

        args, kwargs = tree.unflatten([x if is_traced(x) else None for x in leaves])
        return jax.jit(with_the_rest).trace(*args, **kwargs), list(filter(is_traced, leaves))

    def is_array(x: Any) -> bool:
        return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type)

    try:
        return trace_with(lambda x: is_array(x) or isinstance(x, int | float | complex))
    except TypeError:  # A number is an axis or a size, or steers Python, so it must be static.
        if not any(isinstance(x, int | float | complex) for x in leaves):
            raise
        return trace_with(is_array)


def _lowered(traced: Any, platform: str | None) -> Any:
    if platform:
        # A callback needs that platform's device, and a few ops have no lowering for it.
        with suppress(ValueError, NotImplementedError):
            return traced.lower(lowering_platforms=(platform,))
    return traced.lower()


def _array(jax: Any, value: Any, shape: Shape) -> Any:
    dtype = getattr(value, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if dtype == jax.dtypes.float0:
        return np.zeros(shape.dims, shape.type.dtype)
    # JAX narrows 64-bit values, unless they are turned on.
    return np.asarray(value).astype(shape.type.dtype, copy=False)


def trace(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None
) -> Traced:
    """It may be jitted or not, or be what `jax.export` gives."""
    jax = imported("jax", "checking a function")
    name = getattr(function, "__name__", None) or getattr(function, "fun_name", "<jax>")
    with showing_jax_frames():
        traced, leaves = _traced(
            jax, function if callable(function) else function.call, tuple(args), dict(kwargs)
        )
        lowered = _lowered(traced, platform)
    module = from_lowered(lowered, name)
    paths = [path for path, _ in jax.tree.flatten_with_path(lowered.out_info)[0]]
    names = [f"result{jax.tree_util.keystr(path)}" for path in paths]
    shapes_only = [isinstance(x, jax.ShapeDtypeStruct) for x in leaves]
    if any(shapes_only):
        if not all(shapes_only):
            raise InputError("give a value for every argument, or only a shape for every one")
        return Traced(module, None, names)
    pairs = zip(leaves, module.entry.parameters, strict=True)
    return Traced(module, [_array(jax, x, parameter.shape) for x, parameter in pairs], names)
