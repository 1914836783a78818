"""Runs one of hlocheck's own backends in a subprocess, where it may crash or hang."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...ir import ExecutionError, Module
from ..bounds import Profile
from ..process.workers import Worker
from . import get_backend
from .base import Backend, HasCopies, Traits, traits_of

_worker = Worker()


def _run(
    name: str, options: dict[str, Any], module: Module, device_args: Sequence[Sequence[Any]]
) -> list[Any]:
    return get_backend(name, **options).run(module, device_args)


def _run_copies(
    name: str, options: dict[str, Any], module: Module, args: Sequence[Any]
) -> list[Any]:
    backend = get_backend(name, **options)
    if isinstance(backend, HasCopies):
        return backend.run_copies(module, args)
    return backend.run(module, [args])


@dataclass
class IsolatedBackend:
    name: str
    profile: Profile
    inner: Backend
    options: dict[str, Any]
    timeout: float

    @staticmethod
    def of(name: str, timeout: float = 120, **options: Any) -> "IsolatedBackend":
        inner = get_backend(name, **options)
        return IsolatedBackend(name, inner.profile, inner, options, timeout)

    @property
    def device(self) -> str:
        return self.inner.device

    @property
    def traits(self) -> Traits:
        return replace(traits_of(self.inner), has_own_process=True, is_cheap_to_repeat=False)

    def require_available(self) -> None:
        self.inner.require_available()

    def run(self, module: Module, device_args: Sequence[Sequence[Any]]) -> list[Any]:
        return self._call(_run, module, device_args)

    def run_copies(self, module: Module, args: Sequence[Any]) -> list[Any]:
        return self._call(_run_copies, module, args)

    def _call(self, function: Callable[..., list[Any]], *given: Any) -> list[Any]:
        try:
            return _worker.call(function, (self.name, self.options, *given), self.timeout)
        except ExecutionError:
            _worker.stop()  # After some errors, CUDA fails every later call of the process.
            raise
