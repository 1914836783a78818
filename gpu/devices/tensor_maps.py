"""Encodes tensor maps, which only the driver can do."""

import ctypes
import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir import ExecutionError
from .base import TiledTensor

_BYTES = 128


def library() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def encoded(tensor: TiledTensor[Any], address: int) -> NDArray[Any]:
    """An array of one element, which CuPy passes to a kernel by value."""
    cu, swizzle = library(), f"{tensor.swizzle}B" if tensor.swizzle else "NONE"
    status, descriptor = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tensor.element_size}"),
        len(tensor.dims),
        address,
        [*map(cu.cuuint64_t, tensor.dims)],
        [*map(cu.cuuint64_t, tensor.strides)],
        [*map(cu.cuuint32_t, tensor.box)],
        [cu.cuuint32_t(1) for _ in tensor.dims],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != cu.CUresult.CUDA_SUCCESS:
        raise ExecutionError(f"the driver refuses a tensor map of {tensor.dims}: {status.name}")
    return np.frombuffer(ctypes.string_at(descriptor.getPtr(), _BYTES), f"V{_BYTES}")
