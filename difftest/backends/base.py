"""What hlocheck asks of an executor."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from ...ir import ExecutionError, Instruction, Module
from ..bounds import Profile

DeviceArgs = Sequence[Sequence[Any]]
"""One list of arguments for each device."""


class Backend(Protocol):
    """What `check` needs of an executor. It raises UnsupportedError for what it cannot do."""

    @property
    def name(self) -> str: ...

    @property
    def profile(self) -> Profile:
        """What it is allowed to do with floating point."""
        ...

    @property
    def device(self) -> str:
        """What it runs on, for reports."""
        ...

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        """One result for each list of arguments."""
        ...

    def require_available(self) -> None:
        """Raise if it cannot run anything here, or if its options are bad."""
        ...


@runtime_checkable
class HasPasses(Protocol):
    """A backend that also has these gets its faults traced to a pass."""

    def passes(self, module: Module, device_args: DeviceArgs) -> list[str]:
        """What could be left out of this module's compilation."""
        ...

    def without(self, passes: Sequence[str]) -> Backend: ...


@runtime_checkable
class HasKernels(Protocol):
    """A backend that also has this gets each kernel judged on its actual inputs."""

    def run_observed(
        self,
        module: Module,
        device_args: DeviceArgs,
        observe: Callable[[Instruction, list[Any], Any], None],
    ) -> list[Any]:
        """As `run`. Calls `observe` with each kernel as a fusion, its operands and its result."""
        ...


class HangError(ExecutionError):
    """A backend did not answer in time."""

    failure = "hang"


def split_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, names.split(",") if isinstance(names, str) else names))
