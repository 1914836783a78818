"""Generates modules, and judges an executor's results against the reference."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .asserting import assert_matches
    from .backends import Backend
    from .bounds import Profile
    from .checking import check, check_replicated
    from .generate import Example, modules
    from .verdict import Verdict

__all__ = [
    "Backend",
    "Example",
    "Profile",
    "Verdict",
    "assert_matches",
    "check",
    "check_replicated",
    "modules",
]

_HOMES = {
    "assert_matches": "asserting",
    "Backend": "backends",
    "Profile": "bounds",
    "check": "checking",
    "check_replicated": "checking",
    "Example": "generate",
    "modules": "generate",
    "Verdict": "verdict",
}


def __getattr__(name: str) -> Any:
    # The command line lives in this package, and `--help` should not wait for the compiler.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
