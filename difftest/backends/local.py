"""hlocheck's own executors as backends. They run in this process."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ... import gpu, ref
from ...gpu.passes import OPTIONAL_PASSES
from ...ir import Module, parse
from ..bounds import Profile
from .base import split_names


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

    def passes(self, module: Module, device_args: Sequence[Sequence[Any]]) -> list[str]:
        return list(OPTIONAL_PASSES)

    def without(self, passes: Sequence[str]) -> "GpuBackend":
        disabled = (*split_names(self.options.get("disable", ())), *passes)
        return replace(self, options={**self.options, "disable": disabled}, strategies=set())
