"""What a backend offers if it has several ways to compile one module, as an autotuner has."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from ...ir import Module
from .base import Backend, DeviceArgs


class Screening(NamedTuple):
    """Whether the compiler itself would notice that a choice is wrong, and so never make it."""

    is_rejected: bool
    reason: str


class Choice(NamedTuple):
    """One way in which a backend can compile a module."""

    name: str
    options: Mapping[str, Any]
    """What to add to the backend's options to force it."""
    backend: Backend
    screen: Callable[[], Screening]


@runtime_checkable
class HasAlternatives(Protocol):
    """A backend that also has these gets its other choices judged too, at thorough effort."""

    def choice(self, module: Module, device_args: DeviceArgs) -> Choice | None:
        """The one that `run` has just made. It is None if this module leaves no choice."""
        ...

    def alternatives(self, module: Module, device_args: DeviceArgs) -> Iterable[Choice]: ...
