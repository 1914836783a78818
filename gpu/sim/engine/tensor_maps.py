"""Tensor maps, which describe the tiled tensors of bulk copies.

A map is 128 opaque bytes in memory, so their layout here is the simulator's own.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import PtxError, SanitizerError
from ..ptx.forms import U8, U32, U64, Form
from ..ptx.program import Statement
from .addressing import fetch, put
from .arithmetic.floats import Array
from .events import READ, WRITE, Manner
from .memory import Pointer
from .operands import Step, address_reader, integer, reader
from .state import WARP, Threads

FIELDS: np.dtype[Any] = np.dtype(
    [
        # These have the names and the codes that `tensormap.replace` gives them.
        ("global_address", "i8"),
        ("global_stride", "i8", 4),
        *((name, "u4", 5) for name in ("global_dim", "box_dim", "element_stride")),
        *((name, "u4") for name in "rank elemtype swizzle_mode".split()),
        *((name, "u4") for name in "interleave_layout swizzle_atomicity fill_mode".split()),
        ("is_untyped", "u4"),
    ]
)
ELEMENT_TYPES = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16"]
SWIZZLES = (0, 32, 64, 128)


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument that describes a tiled tensor, as `cuTensorMapEncodeTiled` would make it.

    Dimensions are listed innermost first. `strides`, in bytes, leaves the innermost out.
    """

    pointer: Pointer
    element_size: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0
    """The span of the swizzle, in bytes."""
    element_type: str | None = None
    """A PTX type such as `f32`, which only a copy that reduces needs."""

    def __post_init__(self) -> None:
        row = self.box[0] * self.element_size if self.box else 0
        rules = {
            "have 1 to 5 dimensions": 0
            < len(self.dims)
            == len(self.box)
            == len(self.strides) + 1
            < 6,
            "have a box of 1 to 256 a side": all(0 < side <= 256 for side in self.box),
            "start, step and have box rows at multiples of 16 bytes": not any(
                n % 16 for n in (self.pointer.offset, row, *self.strides)
            ),
            "have box rows within its swizzle": self.swizzle in (0, 32, 64, 128)
            and row <= (self.swizzle or row),
        }
        for rule in (rule for rule, holds in rules.items() if not holds):
            raise SanitizerError("alignment", f"a tensor map must {rule}")

    def encoded(self, address: int) -> bytes:
        fields, rank = np.zeros((), FIELDS), len(self.dims)
        fields["global_address"], fields["global_stride"][: rank - 1] = address, self.strides
        fields["global_dim"][:rank], fields["box_dim"][:rank] = self.dims, self.box
        fields["element_stride"], fields["rank"] = 1, rank - 1
        fields["elemtype"] = ELEMENT_TYPES.index(self.element_type or f"u{8 * self.element_size}")
        fields["swizzle_mode"] = SWIZZLES.index(self.swizzle)
        fields["is_untyped"] = self.element_type is None
        return fields.tobytes()


def swizzled(addresses: Array, span: int) -> Array:
    """Each 128 bytes of shared memory permute their 16-byte parts, within spans of this size."""
    return addresses ^ (addresses >> 3 & span - 16) if span else addresses


def _chunks(addresses: Array, threads: Array) -> tuple[Array, Array]:
    if (addresses % 64).any():
        raise SanitizerError("alignment", "a tensor map must lie at a multiple of 64 bytes")
    steps = np.arange(0, FIELDS.itemsize, 16)
    return (addresses[:, None] + steps).ravel(), np.repeat(threads, steps.size)


def read_maps(t: Threads, addresses: Array, threads: Array) -> Array:
    """Gives a record of `FIELDS` for each address."""
    return fetch(t, *_chunks(addresses, threads), U8, 16, Manner(READ)).ravel().view(FIELDS)


def _replace(statement: Statement, form: Form) -> Step:
    (address, *index, value), name = statement.operands, form.one_of(FIELDS.names)
    form.require("tile", "b1024")
    space = form.take("global shared::cta")
    form.finish()
    fields: Any = FIELDS.fields
    field, offset = fields[name]
    if bool(index) != bool(field.shape) or any(integer(n) >= field.shape[0] for n in index):
        raise PtxError(f"a tensor map has no such {name}")
    dtype, addresses_of = U64 if field.base.itemsize == 8 else U32, address_reader(address)
    offset += sum(map(integer, index)) * dtype.itemsize
    read, manner = reader(value, dtype), Manner(WRITE, space and space.partition(":")[0])
    return lambda t: put(
        t, addresses_of(t) + offset, t.running, t.of_active(read(t))[:, None], manner
    )


def tensor_map_instruction(statement: Statement) -> Step:
    form = Form(statement.opcode)
    if form.one_of("replace cp_fenceproxy") == "replace":
        return _replace(statement, form)
    targets_of, sources_of = map(address_reader, statement.operands[:2])

    def copy(t: Threads) -> None:
        first = t.running % WARP == 0  # A warp makes one copy.
        maps = read_maps(t, sources_of(t)[first], t.running[first]).view(U8).reshape(-1, 16)
        put(t, *_chunks(targets_of(t)[first], t.running[first]), maps, Manner(WRITE, "global"))

    return copy
