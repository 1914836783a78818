"""Hands CuPy the arrays of types that it refuses through DLPack, as unsigned integers.

CuPy 13 takes no bf16 that way, and no version takes 8-bit floats.
"""

import ctypes
from typing import Any

import numpy as np

from ...ir import element_type

_UNSIGNED = 1
_NAMES = {
    4: "bf16", 7: "f8e3m4", 8: "f8e4m3", 9: "f8e4m3b11fnuz", 10: "f8e4m3fn", 11: "f8e4m3fnuz",
    12: "f8e5m2", 13: "f8e5m2fnuz", 14: "f8e8m0fnu",
}  # fmt: skip
"""The type for each `DLDataTypeCode` in dlpack.h."""
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where that code lies in the struct of each kind of capsule."""

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class AsBits:
    """Exports what another library's array does, but with a type that CuPy has."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.dtype: np.dtype[Any] | None = None
        """The type that the bits stand for, once an export has changed it."""

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _name_of(capsule)
        # Each export makes a struct of its own, which belongs to whoever takes the capsule.
        code = ctypes.c_uint8.from_address(_address_of(capsule, name) + _CODE_OFFSETS[name])
        if code.value in _NAMES:
            self.dtype, code.value = element_type(_NAMES[code.value]).dtype, _UNSIGNED
        return capsule
