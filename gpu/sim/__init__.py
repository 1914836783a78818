"""A PTX simulator in NumPy, vectorised across threads. It knows nothing of HLO.

It checks bounds, alignment, uninitialised reads, races and barriers. It says nothing about time.
"""

from .budget import Budget
from .errors import BudgetError, PtxError, PtxPlace, SanitizerError
from .launching import launch
from .memory import Allocation, Pointer, PointerTable, TensorMap
from .ordering import Clock
from .ptx import PtxModule, parse_ptx
from .state import Counters

__all__ = [
    "Allocation",
    "Budget",
    "BudgetError",
    "Clock",
    "Counters",
    "Pointer",
    "PointerTable",
    "PtxError",
    "PtxModule",
    "PtxPlace",
    "SanitizerError",
    "TensorMap",
    "launch",
    "parse_ptx",
]
