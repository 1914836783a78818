"""What a run exchanges with its caller."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir import ExecutionError, Instruction, Shape
from ...ir.values import checked_value, flatten
from ..devices.base import Device, Span

Observer = Callable[[Instruction, list[Any], Any], None]
"""Takes a fusion of the compiled module, the values of its operands, and its own."""


class RngState:
    """One device's 128-bit counter, which lasts from run to run."""

    def __init__(self) -> None:
        self._value, self._lock = 0, threading.Lock()

    def advance(self, delta: int) -> NDArray[np.uint64]:
        """Advance the counter, and return its two words as they were, the low one first."""
        with self._lock:
            before, self._value = self._value, (self._value + delta) % (1 << 128)
        return np.array(divmod(before, 1 << 64)[::-1], np.uint64)


def read_value(device: Device, spans: Sequence[Span], shape: Shape) -> Any:
    """Read a value from one span for each of the shape's arrays."""
    arrays = iter(map(device.read, spans))
    return shape.nest(
        next(arrays).view(leaf.type.dtype).reshape(leaf.dims) if leaf.is_array else None
        for leaf in shape.leaves()
    )


@dataclass
class Host:
    number: int = 0
    """The number of the device."""
    rng_state: RngState = field(default_factory=RngState)
    infeed: deque[Any] = field(default_factory=deque)
    outfeed: list[Any] = field(default_factory=list)
    profile: list[dict[str, Any]] | None = None
    observe: Observer | None = None

    def next_infeed(self, op: Instruction, shape: Shape) -> list[Any]:
        if not self.infeed:
            raise ExecutionError("a value is needed, but the infeed is empty")
        value = checked_value(self.infeed.popleft(), shape, f"the infeed for %{op.name}")
        return [leaf for leaf in flatten(value) if leaf is not None]
