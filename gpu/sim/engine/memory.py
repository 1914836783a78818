"""Device memory, and the regions through which a launch sees it."""

from dataclasses import dataclass, field

import numpy as np

from ..errors import SanitizerError
from .arithmetic.floats import Array

GLOBAL_SHIFT, STATIC_SHIFT = 40, 24
"""An address is a region's number, shifted by one of these, plus an offset. The gaps keep a stray
pointer from landing in another region, and variables' addresses fit in 32 bits."""
MOST_IN_CLUSTER = 16
"""In a cluster, a shared address has its block's rank in place of a region's number."""


class Allocation:
    def __init__(self, size: int, shared_with_peers: bool = False) -> None:
        padded = -(-max(size, 1) // 256) * 256
        self.size = size
        self.data = np.zeros(padded, np.uint8)
        self.written = np.zeros(padded, bool)
        self.shared_with_peers = shared_with_peers


@dataclass(frozen=True)
class Pointer:
    """A kernel argument. The kernel may touch these bytes of the allocation and no others."""

    allocation: Allocation
    offset: int
    size: int
    writable: bool = True

    def __post_init__(self) -> None:
        if min(self.offset, self.size) < 0 or self.offset + self.size > self.allocation.size:
            span = f"bytes {self.offset} to {self.offset + self.size}"
            raise SanitizerError(
                "bounds", f"{span} are outside an allocation of {self.allocation.size}"
            )

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    def write(self, data: Array) -> None:
        self.allocation.data[self.span] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        self.allocation.written[self.span] = True

    def read(self) -> Array:
        written = self.allocation.written[self.span]
        if not written.all():
            raise SanitizerError(
                "uninitialised",
                f"byte {written.argmin()} of {self.size} is read back but was never written",
            )
        return self.allocation.data[self.span].copy()

    def copy_from(self, source: "Pointer") -> None:
        self.allocation.data[self.span] = source.allocation.data[source.span]
        self.allocation.written[self.span] = source.allocation.written[source.span]

    def forget(self) -> None:
        """Mark the bytes as holding nothing, so that stale data cannot pass for a result."""
        self.allocation.written[self.span] = False


@dataclass(frozen=True)
class PointerTable:
    """A kernel argument that points to an array of pointers."""

    pointers: tuple[Pointer, ...]


@dataclass(eq=False)
class MemoryRegion:
    """An argument's buffer or a variable. A variable has a copy for each block or thread."""

    name: str
    space: str
    """As in PTX, but `global` is for arguments only: the module's own variables are `static`."""
    allocation: Allocation
    base: int
    """The address of the allocation's first byte."""
    start: int
    size: int
    writable: bool
    stride: int = 0
    watched: bool = False
    """Whether this launch can write these bytes, so that races are possible."""
    is_filled: bool = False
    _views: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def cells(self, width: int) -> tuple[Array, Array]:
        """The data and the written flags, both in opaque cells of `width` bytes."""
        if width not in self._views:
            memory, cell = self.allocation, np.dtype(f"V{width}")
            self._views[width] = memory.data.view(cell), memory.written.view(cell)
        return self._views[width]

    def places(self, offsets: Array) -> Array:
        """Turns offsets in the allocation into offsets in one copy of the region."""
        return offsets % self.stride if self.stride else offsets - self.start
