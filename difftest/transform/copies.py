"""Copies of a module that return its inner values, so that each can be looked at."""

from collections.abc import Callable, Sequence
from typing import Any

from ...ir import Instruction, Module
from .runs import DeviceArgs
from .surgery import is_in_flight, returning


def is_observable(op: Instruction) -> bool:
    """Say whether the op computes a value of its own that a copy can return."""
    is_pending = is_in_flight(op) or op.opcode in ("send", "recv")
    return not is_pending and op.opcode not in ("parameter", "tuple", "get-tuple-element")


class ShowingCopy:
    """A copy that returns inner values.

    Every run uses one module object, so it is compiled once.
    """

    def __init__(self, module: Module, shown: Sequence[Instruction]) -> None:
        self.shown, self.module = shown, returning(module, shown)

    def values(
        self, run: Callable[[Module, DeviceArgs], Any], device_args: DeviceArgs
    ) -> list[dict[Instruction, Any]] | None:
        """Return each device's values, or None if `run` does not give one for each instruction."""
        results = run(self.module, device_args) if self.shown else [()] * len(device_args)
        if not isinstance(results, list) or any(len(x) != len(self.shown) for x in results):
            return None
        return [dict(zip(self.shown, values, strict=True)) for values in results]
