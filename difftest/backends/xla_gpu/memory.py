"""XLA's buffers, and how its arrays lie in them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....gpu.runtime.thunks import Buffer
from ....ir import Shape, UnsupportedError

Proto = Mapping[str, Any]
"""One of XLA's messages, without the fields that have their defaults."""

GARBAGE = 0x7B
"""The value given to unwritten bytes, such as a dynamic array's padding, when the host must read
them."""
_ALIGNMENT = 256


def _packed_bits(shape: Shape) -> int:
    details = shape.layout.details if shape.layout else ""
    if re.sub(r"[ES]\(\d+\)", "", details):
        raise UnsupportedError(f"the simulator cannot lay out an array as {shape.text()}")
    found = re.search(r"E\((\d+)\)", details)
    return int(found[1]) if found and int(found[1]) < 8 else 0


def to_bytes(array: Any, shape: Shape) -> Any:
    """Sub-byte elements are packed with the first in the low bits."""
    data = np.ascontiguousarray(np.transpose(array, shape.major_to_minor)).ravel().view(np.uint8)
    if bits := _packed_bits(shape):
        return np.packbits(np.unpackbits(data[:, None], 1, bits, "little"), bitorder="little")
    return data


def from_bytes(data: Any, shape: Shape) -> Any:
    if bits := _packed_bits(shape):
        rows = np.unpackbits(data, count=bits * shape.size, bitorder="little").reshape(-1, bits)
        data = np.packbits(rows, 1, "little").ravel()
    elif shape.type.bits < 8 and shape.type.name != "pred":
        data = data & (1 << shape.type.bits) - 1
    order = shape.major_to_minor
    stored = data[: shape.nbytes].view(shape.type.dtype).reshape([shape.dims[n] for n in order])
    return stored.transpose(np.argsort(order))


def byte_size(shape: Shape) -> int:
    bits = _packed_bits(shape)
    return -(-shape.size * bits // 8) if bits else shape.nbytes


class Arena:
    """Hands out the parts of one allocation."""

    def __init__(self, size: int = 0) -> None:
        self.size = size

    def take(self, size: int) -> int:
        start, self.size = self.size, self.size + size + -size % _ALIGNMENT
        return start

    def temporary(self, name: str, size: int) -> Buffer:
        return Buffer(name, size, offset=self.take(size))


def part(whole: Buffer, offset: int, size: int) -> Buffer:
    return Buffer(whole.name, size, home=whole, offset=offset)


def sliced(allocations: Sequence[Buffer], place: Proto) -> Buffer:
    """Return the buffer of a `BufferAllocationSliceProto`, with or without a shape around it."""
    while inner := {"slice", "shaped_slice"} & place.keys():
        place = place[inner.pop()]
    whole = allocations[place.get("buffer_allocation_index", 0)]
    return part(whole, place.get("offset", 0), place.get("size", 0))
