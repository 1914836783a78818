"""`hlocheck diff`, for use in a test."""

import os
from typing import Any

from ..ir import Module, load, parse, verify
from .backends import Backend, get_backend
from .inputs.arguments import make_inputs
from .oracle.checking import check_with
from .oracle.policy import Policy
from .oracle.verdict import Verdict

Program = Module | str | os.PathLike[str]


def _module(source: Program) -> Module:
    if isinstance(source, str) and "=" in source and not os.path.exists(source):
        source = parse(source)
    module = source if isinstance(source, Module) else load(source)
    verify(module)
    return module


def assert_matches(
    module: Program,
    *args: Any,
    backend: str | Backend = "gpu",
    against: Program | None = None,
    seed: int = 0,
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    repeat: int | None = None,
    **options: Any,
) -> Verdict:
    """Raise AssertionError, with the blame, unless the verdict is a pass.

    A module may be given as HLO text or as a path. With no arguments, they are made from `seed`.
    """
    __tracebackhide__ = True
    subject, original = _module(module), None if against is None else _module(against)
    executor, policy = get_backend(backend, **options), Policy(strict, rtol, atol, repeat)
    device_args = [args] if args else make_inputs(original or subject, seed, None, executor.profile)
    verdict = check_with(subject, device_args, executor, policy, original)
    if not verdict:
        raise AssertionError(str(verdict))
    return verdict
