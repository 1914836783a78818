"""The frameworks whose functions can be checked."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...ir import InputError
from ..inputs.modules import as_module
from .program import TracedProgram
from .trees import framework_of, leaves_by_path


class Frontend(NamedTuple):
    recognises: Callable[[Any, Sequence[Any]], bool]
    """Takes the program and all its arguments. It must not import its framework."""
    file: str
    """A module of this folder with `load(program, args, kwargs, platform) -> TracedProgram`."""


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Act as `isinstance` without importing, since an unloaded class has no instances."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, x) for x in classes))


def wraps_a_jax_stage(program: Any) -> bool:
    """Flax and Equinox have their own classes for traced, lowered and compiled functions."""
    name = type(program).__name__.removeprefix("Simple")
    is_named_so = name in ("Traced", "Lowered", "Compiled")
    return is_named_so and is_instance(getattr(program, name.lower(), None), "jax.stages", name)


def _is_jax(program: Any, _: Sequence[Any]) -> bool:
    is_staged = is_instance(program, "jax.stages", "Lowered", "Traced")
    is_staged = is_staged or wraps_a_jax_stage(program)
    return callable(program) or is_staged or is_instance(program, "jax.export", "Exported")


def owner_of(program: Any) -> Any:
    """The object of a bound method, or the function of a partial application."""
    inner = program.func if isinstance(program, partial) else getattr(program, "__self__", None)
    return program if inner is None else owner_of(inner)


def framework_of_function(program: Any) -> str | None:
    """Return a function's framework, or None for a plain callable, which must be run to tell."""
    owner = owner_of(program)
    if is_instance(owner, "torch.nn", "Module"):
        return "torch"
    if is_instance(owner, "tensorflow.python.trackable.base", "Trackable"):
        return "tensorflow"
    is_jitted = is_instance(owner, "jaxlib._jax", "PjitFunction")
    return "jax" if is_jitted or (not callable(program) and _is_jax(program, ())) else None


def _belongs_to(framework: str, program: Any, args: Sequence[Any]) -> bool:
    if framework not in sys.modules or not callable(program):
        return False
    if own := framework_of_function(program):
        return own == framework
    return any(framework_of(x) == framework for x in leaves_by_path(args).values())


# The first that recognises a program takes it. JAX takes any callable, so it comes last.
FRONTENDS = [
    Frontend(partial(_belongs_to, "torch"), "pytorch.programs"),
    Frontend(partial(_belongs_to, "tensorflow"), "tensorflow_programs"),
    Frontend(_is_jax, "jax_programs"),
]


def frontend_of(
    program: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Frontend | None:
    """Return the program's frontend, or None if it is not a function of any framework."""
    given = [*args, *(kwargs or {}).values()]
    return next((x for x in FRONTENDS if x.recognises(program, given)), None)


def load_program(
    program: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    platform: str | None = None,
) -> TracedProgram:
    """Load a framework's function, or a module, its text or its path.

    A function is lowered for `platform`, such as `cuda`, or by default for the device that calling
    it would use. Raises UnsupportedError, with a next step, for one that cannot be traced.
    """
    if frontend := frontend_of(program, args, kwargs):
        try:
            reader = importlib.import_module(f".{frontend.file}", __package__)
        except ImportError as error:
            raise InputError(f"checking this function needs {error.name}: install it") from None
        return reader.load(program, args, kwargs or {}, platform)
    if kwargs:
        raise InputError("kwargs are for a function; a module takes its arguments in order")
    return TracedProgram(as_module(program, args), list(args) or None)
