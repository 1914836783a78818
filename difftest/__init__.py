"""Generates modules, and judges an executor's results against the reference."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .accuracy.analysis import Numerics
    from .api import assert_matches, check, check_replicated, compare, numerics, reduce
    from .backends import Backend, get_backend
    from .backends.base import Traits
    from .bounds import Profile
    from .comparing.reporting import Comparison
    from .generate import Example, arguments, element_types, modules, mutants, shapes
    from .kernels.records import KernelError
    from .kernels.session import simulate
    from .oracle.verdict import Output, Verdict

__all__ = [
    "Backend",
    "Comparison",
    "Example",
    "KernelError",
    "Numerics",
    "Output",
    "Profile",
    "Traits",
    "Verdict",
    "arguments",
    "assert_matches",
    "check",
    "check_replicated",
    "compare",
    "element_types",
    "get_backend",
    "modules",
    "mutants",
    "numerics",
    "reduce",
    "shapes",
    "simulate",
]

_HOMES = {
    **dict.fromkeys("assert_matches check check_replicated compare numerics reduce".split(), "api"),
    "Comparison": "comparing.reporting",
    "Numerics": "accuracy.analysis",
    **dict.fromkeys(["Backend", "get_backend"], "backends"),
    "Traits": "backends.base",
    "KernelError": "kernels.records",
    "simulate": "kernels.session",
    "Profile": "bounds",
    **dict.fromkeys("Example arguments element_types modules mutants shapes".split(), "generate"),
    **dict.fromkeys(["Output", "Verdict"], "oracle.verdict"),
}


def __getattr__(name: str) -> Any:
    # The command line lives in this package, and `--help` should not wait for the compiler.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
