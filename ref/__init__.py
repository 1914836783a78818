"""The reference interpreter, in NumPy and ml_dtypes alone."""

from .ops.external import register_custom_call
from .running import run, run_replicated, trace

__all__ = ["register_custom_call", "run", "run_replicated", "trace"]
