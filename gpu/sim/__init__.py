"""A PTX simulator in NumPy, vectorised across threads. It knows nothing of HLO.

It checks bounds, alignment, uninitialised reads, races and barriers. It says nothing about time.
"""

from .budget import Budget
from .checks.peers import Clock
from .engine.memory import Allocation, Pointer, PointerTable, TensorMap
from .engine.state import Counters
from .errors import BudgetError, PtxError, PtxPlace, SanitizerError
from .launching import launch
from .ptx.parser import PtxModule, parse_ptx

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
