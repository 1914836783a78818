"""Generates modules, and judges an executor's results against the reference."""

from .checking import check, check_replicated
from .generate import Example, modules
from .verdict import Verdict

__all__ = ["Example", "Verdict", "check", "check_replicated", "modules"]
