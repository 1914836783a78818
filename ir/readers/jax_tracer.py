"""Traces and lowers a JAX function on example arguments."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from ..module import Module
from .jax_bridge import from_lowered
from .jax_state import StoredState
from .mlir import imported
from .pallas import describing_device, lowering_options

_NEEDS_A_DEVICE = "is different from the lowering platform"
"""JAX says this when it lowers a Python callback for a platform that the machine lacks."""

_traced_files: set[str] = set()


class JaxTrace(NamedTuple):
    traced: Any
    """The `jax.stages.Traced`."""
    leaves: list[Any]
    """The leaves of the arguments that became parameters. The others are static."""
    arguments_with: Callable[[Sequence[Any]], tuple[Sequence[Any], Mapping[str, Any]]]
    """Rebuilds the positional and keyword arguments with other values for those leaves."""
    inner_options: Mapping[str, Any] = {}
    """The `compiler_options` of the jitted functions that an un-jitted function calls."""
    keeping_state: Callable[[], AbstractContextManager[None]] = nullcontext
    """Undoes what the function stores, as in an attribute or a global, when it runs again."""


def is_jitted(function: object) -> bool:
    """Transformations such as `jax.grad` copy a jitted function's attributes, but not its type."""
    return isinstance(function, imported("jaxlib._jax", "tracing").PjitFunction)


def is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type)


def is_value(x: Any) -> bool:
    return is_array(x) or isinstance(x, int | float | complex)


def export_of(function: Any) -> Any:
    """Return the `jax.export.Exported` that this is, or whose `call` method it is, or None."""
    owner = getattr(function, "__self__", function)
    return owner if hasattr(owner, "mlir_module_serialized") else None


def runnable_anywhere(exported: Any) -> Callable[..., Any]:
    """Return the export's function, without JAX's refusal to run it on another platform."""
    check = imported("jax.export", "tracing").DisabledSafetyCheck.platform()
    checks = (*exported.disabled_safety_checks, check)
    return dataclasses.replace(exported, disabled_safety_checks=checks).call


@contextmanager
def _showing_jax_frames() -> Iterator[None]:
    """JAX leaves all its own frames out of an op's stack, though those of `jax.nn` say much."""
    sources = imported("jax._src.source_info_util", "tracing")
    own = os.path.dirname(sources.__file__)
    shown = [os.path.join(own, name) for name in ("nn", "scipy", "random", "ops/special.py")]
    for path in shown:
        sources.register_inclusion(path)
    try:
        yield
    finally:
        for path in shown:
            sources._include_paths.remove(path)
        sources._include_path_regex.cache_clear()
        sources.is_user_filename.cache_clear()


@contextmanager
def _collecting_inner_options() -> Iterator[dict[str, Any]]:
    """JAX refuses to trace through a jit that has `compiler_options`, so they are set aside."""
    rules = imported("jax._src.interpreters.partial_eval", "tracing").custom_staging_rules
    jit = imported("jax._src.pjit", "tracing").jit_p
    stage, options = rules[jit], {}

    def stage_without_options(*args: Any, **params: Any) -> Any:
        options.update(params["compiler_options_kvs"])
        return stage(*args, **params | {"compiler_options_kvs": ()})

    rules[jit] = stage_without_options
    try:
        yield options
    finally:
        rules[jit] = stage


def _trace_jitted(jax: Any, function: Any, args: Sequence[Any], kwargs: Any) -> JaxTrace:
    facts = function._jit_info
    static = {n % len(args) for n in facts.static_argnums if -len(args) <= n < len(args)}
    named = {name: x for name, x in kwargs.items() if name in facts.static_argnames}
    leaves, tree = jax.tree.flatten(
        (
            [None if n in static else x for n, x in enumerate(args)],
            {name: x for name, x in kwargs.items() if name not in named},
        )
    )

    def arguments_with(values: Sequence[Any]) -> tuple[Any, Any]:
        own, keywords = tree.unflatten(values)
        return [args[n] if n in static else x for n, x in enumerate(own)], keywords | named

    return JaxTrace(function.trace(*args, **kwargs), leaves, arguments_with)


def _trace_plain(
    jax: Any, function: Any, args: Any, kwargs: Any, is_traced: Callable[[Any], bool]
) -> JaxTrace:
    leaves, tree = jax.tree.flatten((args, kwargs))

    def arguments_with(values: Sequence[Any]) -> tuple[Any, Any]:
        given = iter(values)
        return tree.unflatten([next(given) if is_traced(x) else x for x in leaves])

    @functools.wraps(function, updated=())
    def with_static_leaves(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = arguments_with(jax.tree.leaves((args, kwargs)))
        return jax.tree.map(lambda x: x if is_value(x) else None, function(*args, **kwargs))

    args, kwargs = tree.unflatten([x if is_traced(x) else None for x in leaves])
    with _collecting_inner_options() as options:
        traced = jax.jit(with_static_leaves).trace(*args, **kwargs)
    # What an inner jit is given to overwrite stays donated when the whole function is compiled.
    jaxpr = traced.jaxpr.jaxpr
    donated = {
        id(variable)
        for call in jaxpr.eqns
        for variable, flag in zip(call.invars, call.params.get("donated_invars", ()), strict=False)
        if flag
    }
    flags = tuple(id(variable) in donated for variable in jaxpr.invars)
    traced._params = {**traced._params, "donated_invars": flags}
    return JaxTrace(traced, list(filter(is_traced, leaves)), arguments_with, options)


def trace(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JaxTrace:
    """Trace a function, jitted or not. What cannot be traced, such as a string, is static."""
    jax, args, kwargs = imported("jax", "tracing a function"), tuple(args), dict(kwargs)
    state = StoredState(jax.core.Tracer, function, args, kwargs)

    def traced_by(method: Callable[..., JaxTrace], *how: Any) -> JaxTrace:
        with state.kept():
            return method(jax, function, args, kwargs, *how)._replace(keeping_state=state.kept)

    with _showing_jax_frames():
        if is_jitted(function):
            return traced_by(_trace_jitted)
        try:
            return traced_by(_trace_plain, is_value)
        except Exception:  # A number may be an axis or a size, or steer Python, and so be static.
            if all(map(is_array, filter(is_value, jax.tree.leaves((args, kwargs))))):
                raise
        return traced_by(_trace_plain, is_array)


def _note_files(jaxpr: Any, seen: set[int]) -> None:
    seen.add(id(jaxpr))
    for stack in {x.source_info.traceback for x in jaxpr.eqns} - {None}:
        _traced_files.update(code.co_filename for code in stack.raw_frames()[0])
    for inner in imported("jax._src.core", "tracing").subjaxprs(jaxpr):
        if id(inner) not in seen:
            _note_files(inner, seen)


def was_traced(file: str) -> bool:
    """Say whether code from this file made an op of a function that this process has lowered."""
    return file in _traced_files


def lower(traced: Any, platform: str | None = None) -> Any:
    """Lower for a platform such as `cuda`, or by default for the device that a call would use."""
    _note_files(traced.jaxpr.jaxpr, set())
    options = lowering_options(traced.jaxpr.jaxpr)
    with _showing_jax_frames(), describing_device(platform):
        try:
            return traced.lower(
                lowering_platforms=(str(platform),) if platform else None, **options
            )
        except ValueError as error:
            if _NEEDS_A_DEVICE not in str(error):
                raise
        return traced.lower()


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or getattr(function, "fun_name", "<jax>")


def from_jax(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Module:
    """Trace a JAX function on example arguments. Its parameters are their leaves, in order."""
    exported = export_of(function)
    traced = trace(runnable_anywhere(exported) if exported else function, args, kwargs).traced
    return from_lowered(lower(traced), name_of(exported or function))
