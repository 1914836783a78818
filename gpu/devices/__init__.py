"""Where programs run: a GPU through CuPy, or the simulator."""

import os
from functools import cache

from ...ir import InputError, UnsupportedError
from .base import Device
from .cuda import CudaDevice, probe
from .simulator import Simulator

__all__ = ["CudaDevice", "Device", "Simulator", "get_device"]


@cache
def _named(kind: str) -> Device:
    if kind not in ("auto", "cuda", "simulator"):
        raise InputError(f"the device must be auto, cuda or simulator, not {kind!r}")
    count, reason = (0, "") if kind == "simulator" else probe()
    if kind == "cuda" and not count:
        raise UnsupportedError(f"there is no GPU to run on: {reason}")
    return CudaDevice() if count else Simulator()


def get_device(kind: str | None = None) -> Device:
    """`cuda`, `simulator`, or `auto` for a GPU if there is one. HLOCHECK_DEVICE is the default."""
    return _named(kind or os.environ.get("HLOCHECK_DEVICE") or "auto")
