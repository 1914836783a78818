"""Conformance cases: their format, a runner, and the bundled cases."""

from .case import Case, load_case, load_inputs, save_case
from .runner import Outcome, find_cases, run_cases

__all__ = ["Case", "Outcome", "find_cases", "load_case", "load_inputs", "run_cases", "save_case"]
