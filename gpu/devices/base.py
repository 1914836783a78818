"""The narrow interface between the runtime and a GPU, real or simulated."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...ir import ExecutionError, InputError, UnsupportedError

if TYPE_CHECKING:
    from .cluster import Cluster


Dim3 = tuple[int, int, int]


class OutOfMemoryError(ExecutionError):
    pass


@dataclass(frozen=True, eq=False)
class Binary:
    """Compiled kernels. The simulator runs the PTX, and a GPU the cubin."""

    ptx: str
    cubin: bytes = b""
    source: str = ""
    log: str = ""
    other_cubins: Mapping[str, bytes] = field(default_factory=dict)
    """The cubins for each other architecture, if a run has GPUs of several."""
    is_hand_written: bool = False
    """The simulator then excuses no read outside a buffer."""

    @cached_property
    def kernels(self) -> list[str]:
        return re.findall(r"\.entry\s+([\w$]+)", self.ptx)


@dataclass(unsafe_hash=True, slots=True)
class Span:
    """Some bytes of an allocation. It is never changed, but a frozen class is slow to make."""

    memory: Any
    offset: int
    size: int
    writable: bool = True

    def part(self, offset: int, size: int) -> "Span":
        return Span(self.memory, self.offset + offset, size, self.writable)

    def read_only(self) -> "Span":
        return replace(self, writable=False)


Memory = TypeVar("Memory")


@dataclass(frozen=True)
class TiledTensor(Generic[Memory]):
    """What `cuTensorMapEncodeTiled` makes a tensor map from. Dimensions go innermost first."""

    memory: Memory
    element_size: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides in bytes, without the innermost one."""
    box: tuple[int, ...]
    swizzle: int = 0
    """The span of the swizzle, in bytes."""
    element_type: str | None = None
    """A PTX type such as `f32`, which only a copy that reduces needs."""


Argument = Span | np.generic | tuple[Span | TiledTensor[Span], ...] | TiledTensor[Span]
"""A pointer, a value, a pointer to a table of pointers, or one or several tensor maps."""


Graph = Callable[[], None]
"""Queues again what was captured."""


class Queue(ABC):
    """The work that needs nothing from the host, and so can be captured in a graph."""

    @abstractmethod
    def copy(self, target: Span, source: Span) -> None: ...

    @abstractmethod
    def launch(
        self,
        binary: Binary,
        name: str,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[Argument],
        measure: bool = False,
        shared_bytes: int = 0,
    ) -> dict[str, float]:
        """Launch a kernel. With `measure`, return its time, or its counters on the simulator.

        Each block gets `shared_bytes` of dynamic shared memory.
        """

    def discard(self, span: Span) -> None:
        """A hint that the contents are about to be replaced."""
        return


class Device(Queue):
    """Work is queued in order, and `read` waits for it."""

    name: str
    arch: str
    is_simulated: bool

    @abstractmethod
    def allocate(self, size: int, symmetric: bool = False) -> Span:
        """Aligned to 256 bytes. Peers may address a `symmetric` allocation."""

    @abstractmethod
    def write(self, span: Span, data: NDArray[Any]) -> None: ...

    @abstractmethod
    def read(self, span: Span) -> NDArray[Any]:
        """The bytes, as a new array."""

    @abstractmethod
    def fill(self, span: Span, byte: int) -> None: ...

    @abstractmethod
    def address(self, span: Span) -> Hashable:
        """Equal for two spans if a graph that was captured with one would use the other."""

    @abstractmethod
    def capture(self, work: Callable[[Queue], None]) -> Graph:
        """Record what `work` queues, without running it."""

    @abstractmethod
    def cluster(self, count: int) -> "Cluster":
        """Return this many devices, the first of which is like this one."""

    def read_partial(self, span: Span) -> NDArray[Any]:
        """Read a span as a masked array. Only the simulator knows which bytes are unwritten."""
        return np.ma.array(self.read(span), mask=False)

    def activate(self, stream: Any = None) -> AbstractContextManager[Any]:
        """Make this the calling thread's device."""
        return nullcontext()

    def is_current(self) -> bool:
        """Whether this is already the calling thread's device."""
        return True

    def side_stream(self) -> AbstractContextManager[Any]:
        """Work queued inside follows what came before, but what follows need not wait for it."""
        return nullcontext()

    def join_side_stream(self) -> None:
        return None

    def synchronize(self) -> None:
        return None

    def await_callers_stream(self) -> None:
        """Wait for the work that the calling thread has queued on this GPU."""
        return

    def interrupt(self, span: Span) -> None:
        """Set these bytes now, from any thread, without waiting for queued work."""
        return

    def load(self, binary: Binary, name: str) -> None:
        """Get a kernel ready ahead of its first launch."""
        return

    def time(self, work: Callable[[], object]) -> float:
        """The milliseconds that the device takes over what `work` queues."""
        raise UnsupportedError(f"the {self.name} cannot measure time")

    def import_array(self, array: Any) -> tuple[Any, Any]:
        """A CuPy view of an array on a GPU, and its true type if the view holds only its bits."""
        raise InputError(f"{self.name} takes NumPy arrays, not arrays on a GPU")

    def describe_array(self, value: Any) -> str:
        """Return a key that is equal for two of the device's arrays that are the same view.

        The key is empty for any other value.
        """
        return ""

    def is_dense(self, array: Any) -> bool:
        """Say whether kernels can use an imported array where it lies."""
        raise NotImplementedError

    def span_of(self, array: Any) -> Span:
        """The memory of an array that is dense in some order."""
        raise NotImplementedError

    def adopt(self, array: Any, private: bool) -> Span:
        """The dense bytes of an imported array: its own, unless a copy is needed or `private`."""
        raise NotImplementedError

    def retain(self, arrays: object) -> None:
        """Keep these alive until the work that is queued now has ended."""
        return

    def export_array(
        self, span: Span, dtype: Any, dims: Sequence[int], strides: Sequence[int] | None = None
    ) -> Any:
        raise NotImplementedError
