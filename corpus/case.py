"""The case format: `NAME.hlo` beside `NAME.npz`. `docs/corpus.md` describes it."""

import io
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..ir import InputError, Module, Shape, load
from ..ir.devices import depends_on_devices, device_grid
from ..ir.limiting import current_limits
from ..ir.outputs import FilePath, require_not_an_input, write_output
from ..ir.types import TYPES
from ..ir.values import array_leaves, flatten
from ..ir.verifier import require_module
from .naming import keys_by_name
from .storage import Array, read_arrays

FORMAT_VERSION = 1
_MOST_COMPRESSED_BYTES = 8 << 20
"""Compressing takes a second for every few megabytes."""

_DTYPES = {element.dtype.name: element.dtype for element in TYPES.values() if element.is_array}


@dataclass(frozen=True)
class Case:
    module: Module
    device_args: Sequence[Sequence[Any]]
    """One list of arguments for each device."""
    expected: Sequence[Sequence[Array]] = ()
    """For each device, the arrays of its result."""
    check: str = "bits"


class _Stored:
    """The arrays of one file, or the arguments in several `.npy` files."""

    def __init__(self, *paths: Path) -> None:
        self.name = ",".join(map(str, paths))
        files = list(map(read_arrays, paths))
        self.arrays = files[0]
        self._stems = [path.stem for path in paths if all(list(x) == ["arg0"] for x in files)]
        if len(files) > 1:
            self.arrays = self._merged(paths, files)
        if self._integer("version") > FORMAT_VERSION:
            raise InputError(
                f"{self.name} has format version {self.arrays['version']}; "
                f"this hlocheck reads up to {FORMAT_VERSION}"
            )
        self.devices = self._integer("devices")
        current_limits().require("max_devices", self.devices, f"{self.name} is for {{}} devices")

    def _merged(self, paths: Sequence[Path], files: list[dict[str, Array]]) -> dict[str, Array]:
        """Combine several files. Beside files of named arrays, an `.npy` is named after
        its file.
        """
        if all(list(arrays) == ["arg0"] for arrays in files):
            return {f"arg{n}": arrays["arg0"] for n, arrays in enumerate(files)}
        named = [
            (path.stem if list(arrays) == ["arg0"] else key, array)
            for path, arrays in zip(paths, files, strict=True)
            for key, array in arrays.items()
        ]
        if len(dict(named)) < len(named) or {"arg0", "arr_0"} & dict(named).keys():
            raise InputError(
                f"{self.name}: give one .npz, or an .npy for each argument, "
                "or files of arrays with distinct names"
            )
        return dict(named)

    def _integer(self, key: str) -> int:
        value = self.arrays.get(key, np.array(0))
        if value.shape or value.dtype.kind not in "iu" or value < 0:
            raise InputError(f"{self.name}: {key} must be one whole number")
        return int(value)

    def _numbered(self, stem: str, shapes: Sequence[Shape]) -> list[str]:
        keys = [f"{stem}{n}" for n in range(len(shapes))]
        numbered = {key for key in self.arrays if key.removeprefix(stem).isdigit()}
        if numbered != set(keys):
            wanted = ", ".join(f"{key}: {shape}" for key, shape in zip(keys, shapes, strict=True))
            raise InputError(
                f"{self.name} holds {', '.join(self.arrays) or 'nothing'}, "
                f"but the module needs {wanted or 'none'}"
            )
        return keys

    def _argument_keys(self, module: Module, shapes: Sequence[Shape]) -> list[str]:
        """Find the arguments' keys: `arg0` and on, np.savez's `arr_0` and on, or the parameters'
        names.
        """
        is_numbered = "arg0" in self.arrays or "arr_0" in self.arrays
        parameters = [p for p in module.entry.parameters if p.shape.is_array]
        if not is_numbered and shapes and len(parameters) == len(shapes):
            return keys_by_name(self.name, parameters, self.arrays)
        by_name = self._stems
        if len(parameters) == len(shapes) == len(set(self._stems)):
            with suppress(InputError):  # Files need not be named after the parameters.
                by_name = keys_by_name(self.name, parameters, self._stems)
        if by_name != self._stems:
            raise InputError(
                f"{self.name}: these files are taken in order, but are named after the parameters "
                f"in another; give them as {', '.join(by_name)}, or rename them"
            )
        return self._numbered("arr_" if "arr_0" in self.arrays else "arg", shapes)

    def _untyped_as(self, key: str, shape: Shape, prefix: str) -> np.dtype[Any]:
        """Find the type of an array that np.save wrote as raw bytes, as it does for ml_dtypes.

        Only bf16 has two bytes. A single byte may be of many types, so an argument is refused.
        A result came from this very module, and has its type unless the bits rule that out.
        """
        array, wanted = self.arrays[key], shape.type
        if array.itemsize == 2:
            return TYPES["bf16"].dtype
        lost = f"{self.name}: np.save did not keep the type of {key}"
        remedy = (
            f'name each array\'s type in an .npz, as with {prefix}_types=["{wanted.dtype.name}", …]'
        )
        bits = int(array.view(np.uint8).max(initial=0)).bit_length() if array.itemsize == 1 else 99
        is_narrower = wanted.bits == 8 and 0 < bits <= 4 and array.size > 1
        if bits > wanted.bits or is_narrower or np.dtype(wanted.dtype).kind != "V":
            raise InputError(f"{lost}, and its bytes do not look like {wanted}; {remedy}")
        if prefix == "arg":
            raise InputError(f"{lost}, which may be {wanted} or another one-byte type; {remedy}")
        warnings.warn(f"{lost}, which is taken to be {wanted}; {remedy}", stacklevel=1)
        return wanted.dtype

    def _typed(self, key: str, shape: Shape, declared: Any, prefix: str) -> Array:
        array = self.arrays[key]
        if declared is not None:
            dtype = _DTYPES.get(str(declared))
        elif array.dtype.kind == "V" and array.dtype.type is np.void and not array.dtype.names:
            dtype = self._untyped_as(key, shape, prefix)
        else:
            dtype = array.dtype
        if (
            dtype is None
            or dtype.itemsize != array.itemsize
            # Only raw bytes and unsigned integers stand for the bits of another type.
            or not (array.dtype.kind in "uV" or array.dtype.name == dtype.name)
            or array.dtype.names
            or (array.dtype.kind == "V" and dtype != shape.type.dtype)
            or (self.devices and array.shape[:1] != (self.devices,))
        ):
            stated = f", stated to be {declared}" * (declared is not None)
            own = dtype if declared is None else array.dtype
            raise InputError(
                f"{self.name}: {key} is {own}{list(array.shape)}{stated}, but the module "
                f"needs {shape}{f' for each of {self.devices} devices' * bool(self.devices)}"
            )
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        return native.view(dtype.newbyteorder("="))

    def _by_device(
        self, prefix: str, keys: list[str], shapes: Sequence[Shape]
    ) -> list[list[Array]]:
        declared = self.arrays.get(f"{prefix}_types", np.full(len(keys), None)).ravel().tolist()
        if len(declared) != len(keys):
            raise InputError(
                f"{self.name}: {prefix}_types names {len(declared)} types for {len(keys)} arrays"
            )
        leaves = [self._typed(*each, prefix) for each in zip(keys, shapes, declared, strict=True)]
        return [[x[device, ...] for x in leaves] for device in range(self.devices)] or [leaves]

    def _has_device_axis(self, keys: list[str], shapes: Sequence[Shape]) -> bool:
        pairs = zip(map(self.arrays.__getitem__, keys), shapes, strict=True)
        return bool(keys) and all(array.ndim == shape.rank + 1 for array, shape in pairs)

    def arguments(self, module: Module) -> list[tuple[Any, ...]]:
        shape = Shape.tuple_of(parameter.shape for parameter in module.entry.parameters)
        shapes = array_leaves(shape)
        keys = self._argument_keys(module, shapes)
        is_plain = "devices" not in self.arrays
        if is_plain and self._has_device_axis(keys, shapes) and depends_on_devices(module):
            self.devices = len(self.arrays[keys[0]])
            device_grid(module, self.devices)
        return [
            shape.nest(next(arrays) if leaf.is_array else None for leaf in shape.leaves())
            for arrays in map(iter, self._by_device("arg", keys, shapes))
        ]

    def results(self, module: Module) -> list[list[Array]]:
        shapes = array_leaves(module.entry.root.shape)
        return self._by_device("out", self._numbered("out", shapes), shapes)

    def recorded_results(self, module: Module, devices: int) -> list[list[Array]]:
        """Find the results' keys: `out0` and on, `arr_0` and on, or any whose shapes tell them
        apart."""
        shapes = array_leaves(module.entry.root.shape)
        self.devices = devices * (devices > 1)
        if "out0" in self.arrays or "version" in self.arrays:
            return self.results(module)
        if stem := next((x for x in ("arr_", "arg") if f"{x}0" in self.arrays), None):
            return self._by_device("out", self._numbered(stem, shapes), shapes)
        keys = {x.shape[bool(self.devices) :]: key for key, x in self.arrays.items()}
        if len(keys) < len(self.arrays) or sorted(keys) != sorted(x.dims for x in shapes):
            return self.results(module)  # This raises, and lists the names that are needed.
        return self._by_device("out", [keys[shape.dims] for shape in shapes], shapes)


def load_outputs(paths: Sequence[FilePath], module: Module, devices: int) -> list[list[Array]]:
    """Load each device's result arrays from files that a user saved after running the module."""
    return _Stored(*map(Path, paths)).recorded_results(module, devices)


def load_inputs(path: FilePath | Sequence[FilePath], module: Module) -> list[tuple[Any, ...]]:
    """Load each device's arguments, from a case's `.npz`, a plain one, `.npy`s or safetensors."""
    require_module(module)
    paths = [path] if isinstance(path, str | os.PathLike) else path
    return _Stored(*map(Path, paths)).arguments(module)


def load_results(path: FilePath, module: Module, devices: int) -> list[list[Array]]:
    """Load each device's arrays from `out0` and on, which for several devices have a leading
    axis."""
    stored = _Stored(Path(path))
    stored.devices = devices * (devices > 1)
    return stored.results(module)


def load_case(path: FilePath) -> Case:
    module, stored = load(path), _Stored(Path(path).with_suffix(".npz"))
    check = str(stored.arrays.get("check", "bits"))
    return Case(module, stored.arguments(module), stored.results(module), check)


def _structure(value: Any) -> str:
    return f"({','.join(map(_structure, value))})" if isinstance(value, tuple) else "*"


def save_arrays(path: Path, case: Case) -> None:
    replicated = len(case.device_args) > 1
    arrays: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "structure": _structure(tuple(case.device_args[0])),
        "devices": len(case.device_args) * replicated,
        "check": case.check,
    }
    for prefix, per_device in (("arg", case.device_args), ("out", case.expected)):
        rows = [
            [np.asarray(leaf) for leaf in flatten(tuple(values)) if leaf is not None]
            for values in per_device
        ]
        leaves = [
            np.stack(column) if replicated else column[0] for column in zip(*rows, strict=True)
        ]
        arrays[f"{prefix}_types"] = np.array([leaf.dtype.name for leaf in leaves], str)
        for n, leaf in enumerate(leaves):
            arrays[f"{prefix}{n}"] = (
                leaf if leaf.dtype.type.__module__ == "numpy" else leaf.view(f"u{leaf.itemsize}")
            )
    packed = io.BytesIO()
    is_small = sum(np.asarray(x).nbytes for x in arrays.values()) <= _MOST_COMPRESSED_BYTES
    (np.savez_compressed if is_small else np.savez)(packed, **arrays)
    write_output(path, packed.getvalue())


def save_case(path: FilePath, case: Case) -> None:
    """Write `path`, which ends in `.hlo`, and the `.npz` beside it."""
    text = str(case.module).encode()
    require_not_an_input(path, text)
    save_arrays(Path(path).with_suffix(".npz"), case)
    write_output(path, text)
