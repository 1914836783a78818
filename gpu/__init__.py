"""An optimising compiler from HLO to CUDA, which runs on a GPU or on a checking simulator."""

from .custom_calls import register_custom_call
from .devices import Device, Simulator, get_device
from .program import Program, compile
from .spmd import partition

__all__ = [
    "Device",
    "Program",
    "Simulator",
    "compile",
    "get_device",
    "partition",
    "register_custom_call",
]
