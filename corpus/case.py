"""The case format: `NAME.hlo` beside `NAME.npz`. `docs/corpus.md` describes it."""

import io
import os
import threading
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir import InputError, Module, Shape, load
from ..ir.types import TYPES
from ..ir.values import flatten

FORMAT_VERSION = 1

Array = NDArray[Any]

_DTYPES = {element.dtype.name: element.dtype for element in TYPES.values() if element.is_array}


@dataclass(frozen=True)
class Case:
    module: Module
    device_args: Sequence[Sequence[Any]]
    """One list of arguments for each device."""
    expected: Sequence[Sequence[Array]] = ()
    """For each device, the arrays of its result."""
    check: str = "bits"


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            data = np.load(file, allow_pickle=False)
            arrays = {"arg0": data} if isinstance(data, np.ndarray) else dict(data)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = (
            "it is not a plain .npz or .npy file"
            if "pickle" in str(error)
            else getattr(error, "strerror", None) or error
        )
        raise InputError(f"cannot read {path}: {reason}") from None
    for name in (name for name, array in arrays.items() if not isinstance(array, np.ndarray)):
        raise InputError(f"{path}: {name} is not an array")
    if _integer(path, arrays, "version") > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {arrays['version']}; "
            f"this hlocheck reads up to {FORMAT_VERSION}"
        )
    return arrays


def _integer(path: Path, arrays: dict[str, Array], key: str) -> int:
    value = arrays.get(key, np.array(0))
    if value.shape or value.dtype.kind not in "iu" or value < 0:
        raise InputError(f"{path}: {key} must be one whole number")
    return int(value)


def _stored(
    path: Path, arrays: dict[str, Array], prefix: str, shapes: Sequence[Shape]
) -> list[list[Array]]:
    """For each device, the arrays `prefix0`, `prefix1`, … or, from a plain np.savez, `arr_0`, …"""
    stem = "arr_" if "arr_0" in arrays and prefix == "arg" else prefix
    count = sum(name.removeprefix(stem).isdigit() for name in arrays)
    if count != len(shapes) or any(f"{stem}{n}" not in arrays for n in range(count)):
        wanted = ", ".join(f"{stem}{n}: {shape}" for n, shape in enumerate(shapes)) or "none"
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}, but the module needs {wanted}"
        )
    names, devices, leaves = (
        np.ravel(arrays.get(f"{prefix}_types", [])).tolist(),
        _integer(path, arrays, "devices"),
        [],
    )
    for n, shape in enumerate(shapes):
        array = arrays[f"{stem}{n}"]
        # np.save writes the types of ml_dtypes as untyped bytes.
        dtype = (
            _DTYPES.get(names[n])
            if n < len(names)
            else shape.type.dtype
            if array.dtype.kind == "V"
            else array.dtype
        )
        if (
            dtype is None
            or dtype.itemsize != array.itemsize
            or (devices and array.shape[:1] != (devices,))
        ):
            raise InputError(
                f"{path}: {stem}{n} is {array.dtype}{list(array.shape)}, "
                f"which does not fit {prefix}_types and devices"
            )
        leaves.append(array.astype(array.dtype.newbyteorder("=")).view(dtype.newbyteorder("=")))
    return [[leaf[device, ...] for leaf in leaves] for device in range(devices)] or [leaves]


def _array_leaves(shape: Shape) -> list[Shape]:
    return [leaf for leaf in shape.leaves() if leaf.is_array]


def _arguments(path: Path, arrays: dict[str, Array], module: Module) -> list[tuple[Any, ...]]:
    shape, device_args = Shape.tuple_of(p.shape for p in module.entry.parameters), []
    for leaves in _stored(path, arrays, "arg", _array_leaves(shape)):
        remaining = iter(leaves)
        device_args.append(
            shape.nest(next(remaining) if leaf.is_array else None for leaf in shape.leaves())
        )
    return device_args


def load_inputs(path: str | os.PathLike[str], module: Module) -> list[tuple[Any, ...]]:
    """Each device's arguments, from a case's `.npz`, a plain one, or an `.npy` of the only
    argument.
    """
    return _arguments(Path(path), _read_arrays(Path(path)), module)


def load_case(path: str | os.PathLike[str]) -> Case:
    module, data = load(path), Path(path).with_suffix(".npz")
    arrays = _read_arrays(data)
    expected = _stored(data, arrays, "out", _array_leaves(module.entry.root.shape))
    return Case(
        module, _arguments(data, arrays, module), expected, str(arrays.get("check", "bits"))
    )


def _structure(value: Any) -> str:
    return f"({','.join(map(_structure, value))})" if isinstance(value, tuple) else "*"


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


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
                leaf if leaf.dtype.isbuiltin == 1 else leaf.view(f"u{leaf.itemsize}")
            )
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)
    write_atomically(path, packed.getvalue())


def save_case(path: str | os.PathLike[str], case: Case) -> None:
    """Write `path`, which ends in `.hlo`, and the `.npz` beside it."""
    save_arrays(Path(path).with_suffix(".npz"), case)
    write_atomically(Path(path), str(case.module).encode())
