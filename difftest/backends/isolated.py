"""Runs any backend in a process of its own, where it may crash or hang."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from ...ir import Builder, ExecutionError, InputError, Instruction, Module, parse
from ..bounds import Profile
from ..process.workers import Worker, tell_owner
from . import get_backend
from .base import Backend, DeviceArgs, Traits, traits_of
from .foreign import checked_timeout

_DEFAULT_TIMEOUT = 120
_IN_THE_WORKER = ("run_copies", "passes", "dump", "notes", "script")
"""Optional methods that take a module first, and may compile or run it."""
_IN_THIS_PROCESS = ("draw_options", "origin")
_DERIVING = ("without", "with_compile_options")
"""Optional methods that return a changed backend, which has to be isolated in its turn."""

_Observer = Callable[[Instruction, list[Any], Any], None]
_Recipe = tuple[tuple[str, Any], ...]
"""A backend's name and options, and then each deriving method with its argument."""

_worker = Worker()
_observed: dict[str, Instruction] = {}
"""In the worker, these are the kernels of the last observed run, by name."""

# Backends recognise a module by identity, and remember how they last compiled it.
_module = lru_cache(2)(parse)


@lru_cache(4)
def _backend(recipe: bytes) -> Any:
    (name, options), *steps = pickle.loads(recipe)
    backend = get_backend(name, **options)
    for method, argument in steps:
        backend = getattr(backend, method)(argument)
    return backend


def _invoke(recipe: bytes, method: str, text: str, *given: Any) -> Any:
    return getattr(_backend(recipe), method)(_module(text), *given)


def _run_observed(recipe: bytes, text: str, device_args: DeviceArgs) -> list[Any]:
    def observe(op: Instruction, operands: list[Any], result: Any) -> None:
        # Only whole modules can be pickled, so the kernel travels as the root of one.
        _observed[op.name] = op
        builder = Builder(f"{op.name}.alone")
        parameters = tuple(builder.parameter(x.shape) for x in op.operands)
        attributes = {k: v for k, v in op.attributes.items() if k != "control-predecessors"}
        alone = builder.op(op.opcode, *parameters, shape=op.shape, **attributes)
        tell_owner(op.name, Module.of(builder.build(alone)), operands, result)

    _observed.clear()
    return _backend(recipe).run_observed(_module(text), device_args, observe)


def _describe_kernel(recipe: bytes, name: str) -> str:
    return _backend(recipe).describe_kernel(_observed[name]) if name in _observed else ""


class IsolatedBackend:
    """Runs a backend in a worker. It has only the optional methods that the inner backend has."""

    def __init__(self, inner: Backend, recipe: _Recipe, timeout: float) -> None:
        self.name, self.inner, self.recipe, self.timeout = recipe[0][0], inner, recipe, timeout
        forwarded: dict[str, Any] = {
            "run_observed": self._run_observed,
            "describe_kernel": lambda op: self._call(_describe_kernel, op.name),
            **{name: partial(self._invoke, name) for name in _IN_THE_WORKER},
            **{name: partial(self._derived, name) for name in _DERIVING},
            **{name: getattr(inner, name, None) for name in _IN_THIS_PROCESS},
        }
        vars(self).update({name: call for name, call in forwarded.items() if hasattr(inner, name)})

    def __reduce__(self) -> tuple[Any, ...]:
        return IsolatedBackend, (self.inner, self.recipe, self.timeout)

    @staticmethod
    def of(name: str, timeout: float | None = None, **options: Any) -> "IsolatedBackend":
        inner = get_backend(name, **options)
        seconds = _DEFAULT_TIMEOUT if timeout is None else checked_timeout(timeout)
        if timeout is not None and traits_of(inner).has_own_process:
            with suppress(InputError):  # Otherwise its own default might end the wait first.
                inner = get_backend(name, **options, timeout=timeout)
                options["timeout"] = timeout
        return IsolatedBackend(inner, ((name, options),), seconds)

    @property
    def profile(self) -> Profile:
        return self.inner.profile

    @property
    def device(self) -> str:
        return self.inner.device

    @property
    def traits(self) -> Traits:
        return replace(traits_of(self.inner), has_own_process=True, is_cheap_to_repeat=False)

    def require_available(self) -> None:
        self.inner.require_available()

    def run(self, module: Module, device_args: Sequence[Sequence[Any]]) -> list[Any]:
        return self._invoke("run", module, device_args)

    def _derived(self, method: str, argument: Any) -> "IsolatedBackend":
        inner = getattr(self.inner, method)(argument)
        return IsolatedBackend(inner, (*self.recipe, (method, argument)), self.timeout)

    def _invoke(self, method: str, module: Module, *given: Any) -> Any:
        return self._call(_invoke, method, str(module), *given)

    def _run_observed(self, module: Module, device_args: DeviceArgs, observe: _Observer) -> Any:
        def listen(name: str, alone: Module, operands: list[Any], result: Any) -> None:
            observe(replace(alone.entry.root, name=name, location=None), operands, result)

        return self._call(_run_observed, str(module), device_args, listen=listen)

    def _call(self, function: Callable[..., Any], *given: Any, listen: Any = None) -> Any:
        try:
            return _worker.call(function, (pickle.dumps(self.recipe), *given), self.timeout, listen)
        except ExecutionError:
            _worker.stop()  # After some errors, CUDA fails every later call of the process.
            raise
