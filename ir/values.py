"""Checks the values that callers pass against a module's shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .demands import require_few_instructions
from .errors import InputError, UnsupportedError
from .module import Module
from .shapes import Shape
from .verifier import verify

_MOST_DIMENSIONS = 64


def array_leaves(shape: Shape) -> list[Shape]:
    return [leaf for leaf in shape.leaves() if leaf.is_array]


def flatten(value: Any) -> list[Any]:
    """Return the leaves of nested tuples."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in flatten(item)]
    return [value]


def require_executable(module: Module) -> None:
    verify(module)
    require_few_instructions(module)
    for op in module.entry.walk():
        if op.shape.totals.is_unbounded:
            message = f"%{op.name} has an unbounded dynamic shape, {op.shape}: fix it with --inputs"
            raise UnsupportedError(message, op.location)
        if op.shape.rank > _MOST_DIMENSIONS:
            message = f"%{op.name} has {op.shape.rank} dimensions; NumPy allows {_MOST_DIMENSIONS}"
            raise UnsupportedError(message, op.location)
        is_packed = op.attr("sparsity_config") or op.attr("block_scaling_config")
        if is_packed and (
            op.opcode == "convolution" or any(s.sparsity[0] > 1 for s in op.attr("sparsity_config"))
        ):
            message = f"%{op.name}: only 1:m sparsity runs, and no scaled or sparse convolution"
            raise UnsupportedError(message, op.location)


def elided_constant_error(module: Module) -> InputError | None:
    for op in module.entry.walk():
        if op.opcode == "constant" and op.attr("value") is None:
            return InputError(
                f"constant %{op.name} was printed as {{...}} and has lost its values; dump the "
                "module with --xla_dump_large_constants, or invent values with --fill-constants",
                op.location,
            )
    return None


def checked_arguments(
    module: Module, arguments: Sequence[Any], as_array: Callable[[Any], Any] = np.asarray
) -> list[Any]:
    """Return the arguments as arrays in tuples, or raise InputError if they do not fit."""
    parameters = module.entry.parameters
    if len(arguments) != len(parameters):
        expected = ", ".join(str(p.shape) for p in parameters)
        message = (
            f"{module.name} takes {len(parameters)} arguments ({expected}), not {len(arguments)}"
        )
        raise InputError(message, module.entry.location)
    checked = []
    for number, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
        try:
            what = f"argument {number} (%{parameter.name})"
            checked.append(checked_value(argument, parameter.shape, what, as_array))
        except InputError as error:
            raise InputError(error.message, parameter.location) from None
    return checked


def checked_value(
    value: Any, shape: Shape, what: str, as_array: Callable[[Any], Any] = np.asarray
) -> Any:
    if shape.is_tuple:
        if not isinstance(value, tuple | list) or len(value) != len(shape.elements):
            raise InputError(f"{what} must be a tuple of {len(shape.elements)}: {shape}")
        pairs = enumerate(zip(value, shape.elements, strict=True))
        return tuple(checked_value(v, s, f"{what}[{i}]", as_array) for i, (v, s) in pairs)
    if not shape.is_array:
        return None
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise InputError(f"{what} has masked elements, which HLO lacks; use its .filled(value)")
    try:
        array = as_array(_typed_number(value, shape))
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{what} must be {shape}: {error}") from None
    fits = len(array.shape) == shape.rank and all(
        size <= bound if axis in shape.dynamic else size == bound
        for axis, (size, bound) in enumerate(zip(array.shape, shape.dims, strict=True))
    )
    if not fits or array.dtype != shape.type.dtype:
        expected = f"{shape} ({shape.type.dtype.name})"
        raise InputError(f"{what} must be {expected}, not {array.dtype.name}{list(array.shape)}")
    return array


def _typed_number(value: Any, shape: Shape) -> Any:
    """A Python number has no type of its own, so it takes the parameter's if it fits."""
    kinds = {bool: "pred", int: "signed unsigned float complex", float: "float complex"}
    if shape.type.kind not in {**kinds, complex: "complex"}.get(type(value), "").split():
        return value
    if shape.type.is_integer and not shape.type.limits[0] <= value <= shape.type.limits[1]:
        raise OverflowError(f"{value} is out of range")
    with np.errstate(over="ignore"):
        typed = np.array(value, shape.type.dtype)
    if not shape.type.is_integer and np.isfinite(complex(value)) and not np.isfinite(typed):
        raise OverflowError(f"{value} is out of range")
    return typed
