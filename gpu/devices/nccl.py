"""What NCCL can do, and its communicator through CuPy."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...ir.types import ElementType
from .base import Span
from .cluster import Cluster, Communicator

DATA_TYPES = {
    "s8": 0,
    "u8": 1,
    "s32": 2,
    "u32": 3,
    "s64": 4,
    "u64": 5,
    "f16": 6,
    "f32": 7,
    "f64": 8,
    "bf16": 9,
}
REDUCTIONS = {"add": 0, "multiply": 1, "maximum": 2, "minimum": 3}
"""The values of ncclDataType_t and ncclRedOp_t."""

SEND_RECV_VERSION = 2700
_BF16_VERSION = 21000


def can_reduce(version: int, element: ElementType, opcode: str) -> bool:
    """NCCL does not promise that a float maximum or minimum keeps a NaN, so those are left out."""
    if element.name not in DATA_TYPES or opcode not in REDUCTIONS:
        return False
    if element.is_float and opcode in ("maximum", "minimum"):
        return False
    return version >= (_BF16_VERSION if element.name == "bf16" else SEND_RECV_VERSION)


def library() -> Any:
    return importlib.import_module("cupy.cuda.nccl")


def installed_version() -> int:
    """0 if there is none."""
    try:
        return library().get_version() if library().available else 0
    except (ImportError, RuntimeError, OSError):
        return 0


def address(span: Span) -> int:
    return span.memory.ptr + span.offset


class NcclCommunicator(Communicator):
    """Counts are size_t all the way down. Data that is only moved goes as bytes."""

    def __init__(self, handle: Any, device: Any, rank: int, size: int) -> None:
        self._handle, self._device, self.rank, self.size = handle, device, rank, size

    @classmethod
    def connect(cls, cluster: Cluster, members: tuple[int, ...]) -> Sequence[Communicator]:
        devices: list[Any] = [cluster.devices[member] for member in members]
        handles = library().NcclCommunicator.initAll([device.ordinal for device in devices])
        return [
            cls(handles[rank], device, rank, len(members)) for rank, device in enumerate(devices)
        ]

    @property
    def _stream(self) -> int:
        return self._device.stream.ptr

    def _reduce(
        self, call: Any, source: Span, target: Span, element: ElementType, opcode: str
    ) -> None:
        count = target.size // element.dtype.itemsize
        call(
            address(source),
            address(target),
            count,
            DATA_TYPES[element.name],
            REDUCTIONS[opcode],
            self._stream,
        )

    def all_reduce(self, source: Span, target: Span, element: ElementType, opcode: str) -> None:
        self._reduce(self._handle.allReduce, source, target, element, opcode)

    def reduce_scatter(self, source: Span, target: Span, element: ElementType, opcode: str) -> None:
        self._reduce(self._handle.reduceScatter, source, target, element, opcode)

    def all_gather(self, source: Span, target: Span) -> None:
        self._handle.allGather(
            address(source), address(target), source.size, DATA_TYPES["u8"], self._stream
        )

    def broadcast(self, source: Span, target: Span, root: int) -> None:
        self._handle.broadcast(
            address(source), address(target), source.size, DATA_TYPES["u8"], root, self._stream
        )

    def send(self, span: Span, peer: int) -> None:
        self._handle.send(address(span), span.size, DATA_TYPES["u8"], peer, self._stream)

    def recv(self, span: Span, peer: int) -> None:
        self._handle.recv(address(span), span.size, DATA_TYPES["u8"], peer, self._stream)

    @contextmanager
    def group(self) -> Iterator[None]:
        library().groupStart()
        try:
            yield
        finally:
            library().groupEnd()

    def abort(self) -> None:
        self._handle.abort()
