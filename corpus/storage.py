"""Reads files of arrays, which may be damaged."""

import math
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..ir import HloError, InputError
from ..ir.limiting import current_limits
from ..ir.types import TYPES

Array = NDArray[Any]

_SAFETENSORS_TYPES = {"bool": "pred", "f8e4m3": "f8e4m3fn", "f8e8m0": "f8e8m0fnu"}


def _read_array(file: IO[bytes], path: Path, bytes_so_far: int) -> Array:
    """Check the header against the limits before reading, since it may claim any size."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        dims, _, dtype = read_header(file)
    except ValueError as error:
        if "'<f1'" not in str(error):
            raise
        raise ValueError(
            "NumPy cannot read back the float8_e5m2 arrays that it saves; save x.view(np.uint8), "
            'and name the types in the .npz, as with arg_types=["float8_e5m2"]'
        ) from None
    if dtype.hasobject:
        raise ValueError("it is not a plain .npz or .npy file, but holds pickled objects")
    size = bytes_so_far + math.prod(dims) * dtype.itemsize
    current_limits().require("max_array_bytes", size, f"the arrays in {path} take {{}} bytes")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_safetensors(file: IO[bytes], path: Path) -> dict[str, Array]:
    current_limits().require("max_array_bytes", path.stat().st_size, f"{path} holds {{}} bytes")
    arrays = {}
    for name, tensor in safetensors.deserialize(file.read()):
        spelled = tensor["dtype"].lower().replace("_", "")
        element = TYPES.get(_SAFETENSORS_TYPES.get(spelled) or spelled.replace("i", "s"))
        if element is None or 1 < element.bits < 8:
            raise ValueError(f"{name} has the type {tensor['dtype']}, which is not read")
        arrays[name] = np.frombuffer(tensor["data"], element.dtype).reshape(tensor["shape"])
    return arrays


def _read_arrays(file: IO[bytes], path: Path) -> dict[str, Array]:
    start = file.read(9)
    file.seek(0)
    if start[4:] == b"\0\0\0\0{":  # The length of a header, and the start of its JSON.
        return _read_safetensors(file, path)
    if start.startswith(npy.MAGIC_PREFIX):
        return {"arg0": _read_array(file, path, 0)}
    if not start.startswith(b"PK"):
        raise ValueError("it is not a plain .npz or .npy file, nor safetensors")
    arrays, size = {}, 0
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if not name.endswith(".npy"):
                raise ValueError(f"{name} is not an array")
            with archive.open(name) as member:
                array = arrays[name.removesuffix(".npy")] = _read_array(member, path, size)
            size += array.nbytes
    return arrays


def read_arrays(path: Path) -> dict[str, Array]:
    """Return a file's arrays by name. The array of an `.npy` is `arg0`. Nothing is unpickled."""
    try:
        with path.open("rb") as file:
            return _read_arrays(file, path)
    except HloError:
        raise
    # Damaged files raise a dozen kinds of exception in zipfile and NumPy.
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or "it is cut off"
        raise InputError(f"cannot read {path}: {reason}") from None
