"""Walks nested arguments and results, whichever framework their arrays belong to."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...ir.types import TYPES


def is_array(value: Any) -> bool:
    has_form = hasattr(value, "shape") and hasattr(value, "dtype")
    return has_form and not isinstance(value, type | types.ModuleType)


def is_value(value: Any) -> bool:
    return is_array(value) or isinstance(value, int | float | complex)


def framework_of(array: Any) -> str:
    """`torch`, `tensorflow`, `jax` or `numpy`."""
    packages = {kind.__module__.partition(".")[0] for kind in type(array).__mro__}
    packages |= {"jax"} if "jaxlib" in packages else set()
    return next((name for name in ("torch", "tensorflow", "jax") if name in packages), "numpy")


def as_numpy(value: Any) -> Any:
    """The values of any framework's array, on the host. The two may share memory."""
    if framework_of(value) != "torch":
        return np.asarray(value)
    tensor, name = value.detach().cpu().resolve_conj().resolve_neg(), str(value.dtype)
    if not tensor.is_floating_point() or name in ("torch.float32", "torch.float64"):
        return tensor.numpy()
    import torch  # pyright: ignore[reportMissingImports]

    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy()
    return bits.view(numpy_type(tensor.dtype))


def numpy_type(torch_type: Any) -> np.dtype[Any]:
    name = str(torch_type).removeprefix("torch.")
    return next((x.dtype for x in TYPES.values() if x.dtype.name == name), None) or np.dtype(name)


def _is_record(value: Any) -> bool:
    """Say whether an object's attributes are data, as in a dataclass or a key-value cache."""
    if isinstance(value, type | types.ModuleType | enum.Enum) or not hasattr(value, "__dict__"):
        return False
    return dataclasses.is_dataclass(value) or not callable(value)


def map_leaves(
    function: Callable[[str, Any], Any],
    tree: Any,
    path: str = "",
    is_leaf: Callable[[Any], bool] = is_array,
) -> Any:
    """A copy of the tree with `function(path, leaf)` for each leaf. A path reads as Python does."""
    ancestors: set[int] = set()

    def visit(value: Any, path: str, is_leaf: Callable[[Any], bool]) -> Any:
        if is_leaf(value):
            return function(path, value)
        if id(value) in ancestors:
            return value
        ancestors.add(id(value))
        try:
            return rebuilt(value, path, is_leaf)
        finally:
            ancestors.remove(id(value))

    def rebuilt(value: Any, path: str, is_leaf: Callable[[Any], bool]) -> Any:
        kind: Any = type(value)
        if isinstance(value, tuple | list):
            fields = getattr(value, "_fields", None)
            steps = [f".{x}" for x in fields] if fields else [f"[{n}]" for n in range(len(value))]
            items = [visit(x, path + step, is_leaf) for x, step in zip(value, steps, strict=True)]
            return kind(*items) if fields else kind(items)
        if isinstance(value, Mapping) and (isinstance(value, dict) or not _is_record(value)):
            entries = {key: visit(x, f"{path}[{key!r}]", is_leaf) for key, x in value.items()}
            if not isinstance(value, dict):
                return kind(entries)
            new = copy.copy(value)
            for key, entry in entries.items():
                new[key] = entry
            return new
        if not _is_record(value):
            return value
        # The numbers in an arbitrary object are its settings and its bookkeeping.
        inner = is_leaf if dataclasses.is_dataclass(value) else is_array
        attributes = {key: visit(x, f"{path}.{key}", inner) for key, x in vars(value).items()}
        new = copy.copy(value)
        if new is not value:
            vars(new).update(attributes)
        return new

    return visit(tree, path, is_leaf)


def leaves_by_path(
    tree: Any, path: str = "", is_leaf: Callable[[Any], bool] = is_array
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, tree, path, is_leaf)
    return found


def named_results(result: Any) -> dict[str, Any]:
    """The arrays and numbers that a function returned, by names such as `result['loss']`."""
    return leaves_by_path(result, "result", is_value)
