"""Generates modules, and judges an executor's results against the reference."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import assert_matches
    from .backends import Backend
    from .bounds import Profile
    from .generate import Example, modules
    from .oracle.checking import check, check_replicated
    from .oracle.verdict import Verdict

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
    "assert_matches": "api",
    "Backend": "backends",
    "Profile": "bounds",
    "check": "oracle.checking",
    "check_replicated": "oracle.checking",
    "Example": "generate",
    "modules": "generate",
    "Verdict": "oracle.verdict",
}


def __getattr__(name: str) -> Any:
    # The command line lives in this package, and `--help` should not wait for the compiler.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
