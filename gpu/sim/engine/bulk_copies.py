"""`cp.async.bulk`: the tensor memory accelerator's copies between global and shared memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks.conflicts import START, WRITE
from ..errors import PtxError, SanitizerError
from ..ptx.forms import DTYPES, SHARED, U8, U32, Form
from ..ptx.parser import Statement, integer_literal
from .access import fetch
from .arithmetic.floats import Array
from .barriers import mbarriers_at
from .memory import TensorMap, swizzled
from .operands import Step, address_reader, elements, reader
from .state import Threads

_CHUNK = 16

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
    statement: Statement, near: str, far: str, rank: int, loads: bool
) -> Callable[[Threads], Pieces]:
    scope, (address, _, coordinates) = statement.scope, far.strip("[]").partition(",")
    shared_of, maps_of = address_reader(scope, near), address_reader(scope, address)
    corner = [reader(scope, text, DTYPES["s32"]) for text in elements(coordinates.strip())]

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


def _plain_pieces(statement: Statement, near: str, far: str) -> Callable[[Threads], Pieces]:
    shared_of, global_of = (address_reader(statement.scope, text) for text in (near, far))
    sizes_of = reader(statement.scope, statement.operands[2], U32)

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


def _put(t: Threads, addresses: Array, threads: Array, values: Array, space: str) -> None:
    """Nothing may look before it has waited, so the bytes can go there at once."""
    width = values.shape[1]
    for region, offsets, chosen in t.locate(addresses, width, WRITE, threads=threads, moment=START):
        region.require_space(space)
        (data, written), rows = region.rows(U8, width), offsets // width
        data[rows], written[rows] = values[chosen], True


def _owners(t: Threads, like: Array) -> Array:
    return np.broadcast_to(t.running[:, None], like.shape)


def _load(statement: Statement, pieces_of: Callable[[Threads], Pieces], address: str) -> Step:
    barriers_of = address_reader(statement.scope, address)

    def step(t: Threads) -> None:
        near, far, inside, width = pieces_of(t)
        threads, values = _owners(t, near), np.zeros((*near.shape, width), U8)
        for barrier, chosen in mbarriers_at(t, barriers_of(t)):
            reads, writes = inside & chosen[:, None], (near >= 0) & chosen[:, None]
            with t.transfers(barrier):
                if reads.any():
                    values[reads] = fetch(t, far[reads], threads[reads], U8, width, "global", START)
                _put(t, near[writes], threads[writes], values[writes], "shared")
            np.add.at(barrier.copied, t.local_block[t.running], writes.sum(1) * width)

    return step


def _store(pieces_of: Callable[[Threads], Pieces]) -> Step:
    def step(t: Threads) -> None:
        near, far, inside, width = pieces_of(t)
        if inside.any():
            threads = _owners(t, near)[inside]
            with t.transfers("bulk reads", "bulk"):
                values = fetch(t, near[inside], threads, U8, width, "shared", START)
            with t.transfers("bulk writes", "bulk"):
                _put(t, far[inside], threads, values, "global")

    return step


def _wait(queues: list[str], groups_left: int) -> Step:
    def step(t: Threads) -> None:
        first_left = np.where(t.active, t.committed("bulk") - groups_left, 0)

        def is_due(transfer: Any) -> Array:
            return transfer.groups < first_left[transfer.access.threads]

        for queue in queues:
            t.finish_transfers(queue, is_due)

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
        return _wait(queues, integer_literal(operands[0]))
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
        _tensor_pieces(statement, near, far, rank, loads)
        if rank
        else _plain_pieces(statement, near, far)
    )
    return _load(statement, pieces_of, operands[2 if rank else 3]) if loads else _store(pieces_of)
