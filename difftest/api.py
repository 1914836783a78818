"""The library's ways to a verdict."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..ir import InputError, Module, UnsupportedError
from ..ir.values import checked_arguments
from .accuracy.analysis import Numerics, analysed
from .backends import Backend, get_backend
from .backends.base import traits_of
from .evidence.policy import Policy
from .frontends.jax_functions import Traced, is_function, trace
from .generate.example import Example
from .inputs.arguments import default_devices
from .inputs.modules import as_module
from .judging import judge
from .oracle.verdict import Verdict
from .reducer.predicates import reduce_failure
from .transform.runs import DeviceArgs, Run

Checkable = Module | str | os.PathLike[str] | Callable[..., Any] | Any
"""A module, its text or its path; or a JAX function, jitted or not, or exported."""


def loaded(
    program: Checkable,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    backend: Backend | None,
) -> Traced:
    if is_function(program):
        return trace(program, args, kwargs or {}, traits_of(backend).jax_platform)
    if kwargs:
        raise InputError("kwargs are for a JAX function; a module takes its arguments in order")
    return Traced(as_module(program, args), list(args) or None, [])


def check(
    module: Checkable,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | Backend | None = None,
    against: Checkable | None = None,
    seed: int = 0,
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    repeat: int | None = None,
    **options: Any,
) -> Verdict:
    """Run a module or a JAX function on a backend, and judge the result.

    The backend is `xla` for a function and `gpu` otherwise, unless one is given. With no
    arguments, or only their shapes, they are made up from `seed`. The named options are those of
    `hlocheck diff`. Any other goes to the backend.
    """
    policy = Policy(strict, rtol, atol, repeat)
    executor = get_backend(backend or ("xla" if is_function(module) else "gpu"), **options)
    original = None if against is None else loaded(against, args, kwargs, executor)
    subject = loaded(
        module, args, kwargs if is_function(module) or not original else None, executor
    )
    _, arrays, names = subject if is_function(module) or not original else original
    given = {"against": original and original.module, "names": names}
    device_args = None if arrays is None else [arrays]
    return judge(subject.module, device_args, executor, policy, seed=seed, **given).verdict


def assert_matches(module: Checkable, *args: Any, **options: Any) -> Verdict:
    """As `check`, but raises AssertionError, with the blame, unless the verdict is a pass."""
    __tracebackhide__ = True
    if not (verdict := check(module, *args, **options)):
        raise AssertionError(str(verdict))
    return verdict


def reduce(
    module: Checkable,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | Backend | None = None,
    seconds: float = 100,
    seed: int = 0,
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    repeat: int | None = None,
    **options: Any,
) -> Example:
    """The smallest module, with its arguments, that is found to fail as this one does in `check`.

    A per-device program takes a tuple of arguments for each device. No edit is tried after
    `seconds`. Raises InputError if there is no failure.
    """
    policy = Policy(strict, rtol, atol, repeat)
    executor = get_backend(backend or ("xla" if is_function(module) else "gpu"), **options)
    subject, arrays, _ = loaded(module, args, kwargs, executor)
    device_args = None
    if arrays is not None:
        is_replicated = default_devices(subject) > 1 and all(isinstance(x, tuple) for x in arrays)
        device_args = [
            checked_arguments(subject, x) for x in (arrays if is_replicated else [arrays])
        ]
    verdict, device_args, _ = judge(subject, device_args, executor, policy.brief, seed=seed)
    if not device_args:
        raise UnsupportedError(verdict.message)
    if verdict.verdict not in ("fail", "unsupported"):
        raise InputError(f"there is nothing to reduce: {verdict}")
    small = reduce_failure(Run(subject, device_args), executor, verdict, seconds, policy)
    return Example(
        small.module, small.device_args if small.device_args[1:] else small.device_args[0]
    )


def check_replicated(
    module: Module,
    device_args: DeviceArgs,
    backend: str | Backend = "gpu",
    *,
    against: Module | None = None,
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    repeat: int | None = None,
    **options: Any,
) -> Verdict:
    """As `check`, for a per-device program with one list of arguments for each device."""
    policy = Policy(strict, rtol, atol, repeat)
    return judge(
        module, device_args, get_backend(backend, **options), policy, against=against
    ).verdict


def numerics(
    module: Checkable,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | Backend | None = None,
    target: float | None = None,
    seed: int = 0,
    **options: Any,
) -> Numerics:
    """Say where a module or a JAX function makes its first NaN, and where it loses accuracy.

    With a backend, it is of what that computes. `target` is the error that advice aims for.
    """
    if options and not backend:
        raise InputError(f"{', '.join(options)} would be an option of a backend, but none is named")
    executor = get_backend(backend, **options) if backend else None
    subject, arrays, names = loaded(module, args, kwargs, executor)
    return analysed(
        subject, None if arrays is None else [arrays], executor, target, seed, names=names
    )
