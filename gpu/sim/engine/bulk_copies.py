"""`cp.async.bulk`: the tensor memory accelerator's copies between global and shared memory."""

from collections.abc import Callable

import numpy as np

from ..errors import PtxError, SanitizerError
from ..ptx.forms import DTYPES, SHARED, U8, U32, Form
from ..ptx.program import Address, Operand, Statement
from .addressing import fetch, put
from .arithmetic.floats import Array
from .barriers import mbarriers_at
from .events import READ, START, WRITE, Manner, WorkDone
from .memory import TensorMap, swizzled
from .operands import Step, address_reader, integer, reader
from .state import Threads

_CHUNK = 16
_STORE_SOURCE = Manner(READ, "shared", moment=START, queue="bulk reads", grouped_by="bulk")
_STORE_TARGET = _STORE_SOURCE._replace(kind=WRITE, space="global", queue="bulk writes")

Pieces = tuple[Array, Array, Array, int]
"""For each active thread, a row of shared addresses, one of global addresses and one that says
which of those are in the tensor; then the bytes in a piece."""


def _require_aligned(t: Threads, values: Array, alignment: int, what: str) -> None:
    if (wrong := values % alignment != 0).any():
        thread = t.describe(t.running[wrong.argmax()])
        raise SanitizerError("alignment", f"{what} of {thread} is no multiple of {alignment} bytes")


def _box(t: Threads, tensor: TensorMap, base: int, shared: Array, corners: list[Array]) -> Pieces:
    size = tensor.element_size
    _require_aligned(t, shared, 128, "the address in shared memory")
    _require_aligned(t, corners[0] * size, _CHUNK, "the innermost coordinate")
    width = size if tensor.dims[0] * size % _CHUNK else _CHUNK
    steps = [np.arange(0, tensor.box[0], width // size), *map(np.arange, tensor.box[1:])]
    places = [axis.ravel() for axis in np.meshgrid(*steps[::-1], indexing="ij")][::-1]
    indices = [corner[:, None] + place for corner, place in zip(corners, places, strict=True)]
    inside = np.logical_and.reduce(
        [(index >= 0) & (index < dim) for index, dim in zip(indices, tensor.dims, strict=True)]
    )
    far = base + sum(i * stride for i, stride in zip(indices, (size, *tensor.strides), strict=True))
    near = swizzled(shared[:, None] + width * np.arange(places[0].size), tensor.swizzle)
    return near, np.asarray(far), inside, width


def _tensor_pieces(
    near: Operand, far: Operand, rank: int, loads: bool
) -> Callable[[Threads], Pieces]:
    shared_of, maps_of = address_reader(near), address_reader(far)
    assert isinstance(far, Address)
    corner = [reader(coordinate, DTYPES["s32"]) for coordinate in far.coordinates]

    def pieces(t: Threads) -> Pieces:
        maps = maps_of(t)
        if (maps != maps[0]).any():
            raise PtxError("the simulator does not implement a choice between tensor maps")
        tensor, base = t.tensor_map_at(int(maps[0]))
        if not rank == len(corner) == len(tensor.dims):
            raise SanitizerError("bounds", f"the tensor map has {len(tensor.dims)} dimensions")
        corners = [t.of_active(read(t)).astype(np.int64) for read in corner]
        if not loads and np.min(corners) < 0:
            raise SanitizerError("bounds", "a store starts at a negative coordinate")
        return _box(t, tensor, base, shared_of(t), corners)

    return pieces


def _plain_pieces(near: Operand, far: Operand, size: Operand) -> Callable[[Threads], Pieces]:
    shared_of, global_of, sizes_of = address_reader(near), address_reader(far), reader(size, U32)

    def pieces(t: Threads) -> Pieces:
        sizes = t.of_active(sizes_of(t))
        _require_aligned(t, sizes, _CHUNK, "the size")
        if not 0 < sizes.max() < 1 << 18:
            raise SanitizerError("bounds", f"a bulk copy cannot be of {sizes.max()} bytes")
        steps = np.arange(0, sizes.max(), _CHUNK)
        inside = steps < sizes[:, None]
        near = np.where(inside, shared_of(t)[:, None] + steps, -1)
        return near, global_of(t)[:, None] + steps, inside, _CHUNK

    return pieces


def _owners(t: Threads, like: Array) -> Array:
    return np.broadcast_to(t.running[:, None], like.shape)


def _load(pieces_of: Callable[[Threads], Pieces], address: Operand) -> Step:
    barriers_of = address_reader(address)

    def step(t: Threads) -> None:
        near, far, inside, width = pieces_of(t)
        threads, values = _owners(t, near), np.zeros((*near.shape, width), U8)
        for barrier, chosen in mbarriers_at(t, barriers_of(t)):
            reads, writes = inside & chosen[:, None], (near >= 0) & chosen[:, None]
            source = Manner(READ, "global", moment=START, queue=barrier)
            if reads.any():
                values[reads] = fetch(t, far[reads], threads[reads], U8, width, source)
            # Nothing may look before it has waited, so the bytes can go there at once.
            target = source._replace(kind=WRITE, space="shared")
            put(t, near[writes], threads[writes], values[writes], target)
            np.add.at(barrier.copied, t.local_block[t.running], writes.sum(1) * width)

    return step


def _store(pieces_of: Callable[[Threads], Pieces]) -> Step:
    def step(t: Threads) -> None:
        near, far, inside, width = pieces_of(t)
        if inside.any():
            threads = _owners(t, near)[inside]
            values = fetch(t, near[inside], threads, U8, width, _STORE_SOURCE)
            put(t, far[inside], threads, values, _STORE_TARGET)

    return step


def _wait(queues: list[str], groups_left: int) -> Step:
    def step(t: Threads) -> None:
        for queue in queues:
            t.emit(WorkDone(queue, np.where(t.active, t.committed("bulk") - groups_left, 0)))

    return step


def bulk_copy(statement: Statement) -> Step:
    form, operands = Form(statement.opcode), statement.operands
    form.require("async", "bulk")
    if form.take("commit_group"):
        form.finish(types=0)
        return lambda t: t.commit("bulk")
    if form.take("wait_group"):
        queues = ["bulk reads"] if form.take("read") else ["bulk reads", "bulk writes"]
        form.finish(types=0)
        return _wait(queues, integer(operands[0]))
    rank = form.take("tensor") and int(form.one_of("1d 2d 3d 4d 5d")[0])
    target, source = form.one_of(f"global {SHARED}"), form.one_of(f"global {SHARED}")
    loads = source == "global"
    form.require("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    form.take("tile")
    hints = bool(form.take("L2::cache_hint"))
    form.finish(types=0)
    if loads == (target == "global") or len(operands) != 2 + (not rank) + loads + hints:
        raise form.unknown()
    near, far = operands[:2] if loads else operands[1::-1]
    pieces_of = (
        _tensor_pieces(near, far, rank, loads) if rank else _plain_pieces(near, far, operands[2])
    )
    return _load(pieces_of, operands[2 if rank else 3]) if loads else _store(pieces_of)
