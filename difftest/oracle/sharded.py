"""Judges every device's part of a sharded module's result, replicas included."""

from dataclasses import dataclass
from typing import Any

from ...ir import Module
from ...ir.devices import is_sharded
from ...ir.manual import has_manual_region
from ...ref.interpreter import Interpreter
from ...ref.running import on_devices
from ..backends.base import Backend, HasCopies
from ..bounds import UndecidableError
from ..evidence.compare import same_bits
from ..transform.runs import DeviceArgs


@dataclass
class EveryCopy:
    """Wraps a backend to give a global result for each version of a part whose replicas differ."""

    inner: HasCopies

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        found: list[Any] = []
        for result in self.inner.run_copies(module, device_args[0]):
            found += [] if any(same_bits([result], [known]) for known in found) else [result]
        return found


def is_run_sharded(module: Module, device_args: DeviceArgs) -> bool:
    return len(device_args) == 1 and is_sharded(module)


def with_copies(backend: Backend, module: Module, device_args: DeviceArgs) -> Any:
    if is_run_sharded(module, device_args) and isinstance(backend, HasCopies):
        return EveryCopy(backend)
    return backend


def require_one_meaning(module: Module, device_args: DeviceArgs) -> None:
    """Reject a manual region whose replicas differ, since a compiler may take any one's result."""
    if len(device_args) == 1 and has_manual_region(module):
        first, *others = on_devices(module, [*device_args] * module.num_partitions, Interpreter)
        if not all(same_bits([first], [other]) for other in others):
            raise UndecidableError(
                "a manual region gives different values on devices that its sharding says hold "
                "copies, in the reference too"
            )
