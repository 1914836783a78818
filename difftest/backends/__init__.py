"""The executors that can be checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ... import gpu, ref
from ...ir import InputError, Module, parse
from ..bounds import Profile


class Backend(Protocol):
    """What `check` needs of an executor. It raises UnsupportedError for what it cannot do."""

    name: str
    profile: Profile

    @property
    def device(self) -> str:
        """What it runs on, for reports."""
        ...

    def run(self, module: Module, device_args: Sequence[Sequence[Any]]) -> list[Any]:
        """One result for each list of arguments."""
        ...

    def require_available(self) -> None:
        """Raise if it cannot run anything here, or if its options are bad."""
        ...


@dataclass
class ReferenceBackend:
    name: str = "ref"
    profile: Profile = field(default_factory=Profile)
    device: str = "NumPy"

    def run(self, module: Module, device_args: Sequence[Sequence[Any]]) -> list[Any]:
        return (
            [ref.run(module, *device_args[0])]
            if len(device_args) == 1
            else ref.run_replicated(module, device_args)
        )

    def require_available(self) -> None:
        return None


_SIMULATOR_SETTINGS = ("seed", "peer_access", "nccl_version")


@dataclass
class GpuBackend:
    """`options` are `gpu.compile`'s, and `simulator_seed` and the like for `gpu.Simulator`'s."""

    options: dict[str, Any] = field(default_factory=dict)
    name: str = "gpu"
    profile: Profile = field(default_factory=Profile)
    strategies: set[str] = field(default_factory=set)
    """The emitters and kinds of communication that its runs have used."""

    def _device(self) -> gpu.Device:
        given = self.options.get("device")
        device = given if isinstance(given, gpu.Device) else gpu.get_device(given)
        settings = {
            key: self.options[f"simulator_{key}"]
            for key in _SIMULATOR_SETTINGS
            if f"simulator_{key}" in self.options
        }
        return gpu.Simulator(**settings) if settings and device.is_simulated else device

    @property
    def device(self) -> str:
        return self._device().name

    def require_available(self) -> None:
        self.compile(parse("nothing = () tuple()"))

    def compile(self, module: Module) -> gpu.Program:
        own = {"device", *(f"simulator_{key}" for key in _SIMULATOR_SETTINGS)}
        return gpu.compile(
            module, self._device(), **{k: v for k, v in self.options.items() if k not in own}
        )

    def run(self, module: Module, device_args: Sequence[Sequence[Any]]) -> list[Any]:
        program = self.compile(module)
        results = (
            [program.run(*device_args[0])]
            if len(device_args) == 1
            else program.run_replicated(device_args)
        )
        self.strategies.update(program.strategies())
        return results


def get_backend(backend: str | Backend, **options: Any) -> Backend:
    if not isinstance(backend, str):
        return backend
    if options.pop("isolated", False):
        from .isolated import IsolatedBackend

        return IsolatedBackend.of(backend, **options)
    if backend == "gpu":
        return GpuBackend(options)
    if backend != "ref":
        raise InputError(f"unknown backend {backend!r}; there are gpu and ref")
    if options:
        raise InputError(f"the ref backend has no option {next(iter(options))!r}")
    return ReferenceBackend()
