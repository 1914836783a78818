"""`tcgen05.mma`, by which one thread has its block, or a pair, multiply into tensor memory."""

from typing import NamedTuple

import numpy as np

from ..errors import PtxError, SanitizerError
from ..ptx.forms import DTYPES, PRED, U16, U32, U64, Form
from ..ptx.program import Address, OperandList, Statement
from .addressing import in_block
from .arithmetic.floats import Array
from .arithmetic.matrix_units import MatrixUnit, scale_count, scales_in
from .descriptors import DEPTH_BYTES, described_matrices
from .events import READ, START, WRITE, Arrival, Manner, WorkDone
from .mbarriers import DeferredArrival, mbarriers_at
from .operands import Step, address_reader, reader, readers
from .state import WARP, Threads
from .tensor_memory import LANES, STRIP, TensorMemory, allocation, transfer

_QUEUE = "tcgen05"
_READ = Manner(READ, moment=START, queue=_QUEUE, grouped_by=_QUEUE, is_pipelined=True)
_BYTE_FLOATS = {0: "e4m3", 1: "e5m2"}
_FACTOR_TYPES = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::i8": {0: "u8", 1: "s8"},
    "kind::f8f6f4": _BYTE_FLOATS,
    "kind::mxf8f6f4": _BYTE_FLOATS,
    "kind::mxf4": {1: "e2m1"},
    "kind::mxf4nvf4": {1: "e2m1"},
}
_STEPS_PER_COLUMN = 4
"""What one costs the simulator, in ordinary instructions."""


class _Product(NamedTuple):
    """What an instruction descriptor says. Each pair has an entry for `a` and one for `b`."""

    unit: MatrixUnit
    rows: int
    """The rows of the result that each block holds."""
    columns: int
    sign: int
    transposed_sizes: tuple[int, ...]
    scale_bytes: tuple[int, int]
    scale_type: str


def _described(statement: Statement, kind: str, blocks: int, descriptors: Array) -> _Product:
    bits = int(descriptors[0])
    types = [_FACTOR_TYPES[kind].get(bits >> shift & 7, "") for shift in (7, 10)]
    total = "f32" if "block_scale" in statement.parts else ("f16", "f32", "s32", "")[bits >> 4 & 3]
    if bits & (4 | 1 << 31) or not all(types) or (descriptors != bits).any():
        raise PtxError(f"the simulator does not implement the instruction descriptor {bits:#x}")
    rows, columns = (bits >> 24 & 31) * 16 // blocks, (bits >> 17 & 63) * 8
    if rows not in (64, 128) or not 0 < columns <= 256 or columns % (8 * blocks):
        raise SanitizerError(
            "bounds", f"tensor cores have no product of {rows * blocks} by {columns}"
        )
    unit = MatrixUnit(statement, total, types[0], types[1], saturates=bool(bits & 8))
    sizes = tuple(DTYPES[name].itemsize * (bits >> 15 + n & 1) for n, name in enumerate(types))
    return _Product(
        unit,
        rows,
        columns,
        (-1) ** (bits >> 13 & 3).bit_count(),
        sizes,
        (bits >> 29 & 3, bits >> 4 & 3),
        ("ue4m3", "ue8m0")[bits >> 23 & 1],
    )


def _manners(t: Threads, blocks: int) -> list[Manner]:
    """How an instruction reads in its own block, and then in the peer if it is for a pair."""
    if blocks == 2 and (t.cluster_size % 2 or (t.cluster_rank[t.running] % 2).any()):
        raise SanitizerError("launch", "work for a pair of blocks must come from the even one")
    return [_READ._replace(in_peer=bool(n)) for n in range(blocks)]


def _place(addresses: Array, strips: Array, count: int) -> tuple[Array, Array]:
    return (addresses >> 16)[:, None] + strips, (addresses & 0xFFFF)[:, None] + np.arange(count)


def _scale_words(t: Threads, addresses: Array, rows: int, manner: Manner) -> Array:
    """Each 32 rows have a column, whose lanes are repeated in every quarter of tensor memory."""
    place = _place(addresses, np.arange(0, WARP, STRIP), -(-rows // WARP))
    words = t.own(TensorMemory).read(t, t.running, *place, manner)
    return words.reshape(addresses.size, -1)[:, :rows]


def _multiply(statement: Statement, form: Form, blocks: int) -> Step:
    kind, (target, left, right, descriptor, *rest) = form.one_of(_FACTOR_TYPES), statement.operands
    count = scale_count(form, kind) if "mx" in kind else 0
    scales_of = [address_reader(rest.pop(0)) for _ in "ab" if count]
    form.take([f"collector::a::{use}" for use in ("fill", "use", "lastuse", "discard")])
    form.finish(types=0)
    masks = readers(rest.pop(0), U32) if isinstance(rest[0], OperandList) else []
    (adds,), is_in_memory = rest, isinstance(left, Address)
    a_of, b_of = address_reader(left) if is_in_memory else reader(left, U64), reader(right, U64)
    targets_of, descriptors_of, adds_of = (
        address_reader(target),
        reader(descriptor, U32),
        reader(adds, PRED),
    )

    def step(t: Threads) -> None:
        unit, rows, columns, sign, sizes, bytes_, scale_type = _described(
            statement, kind, blocks, t.of_active(descriptors_of(t))
        )
        # With 64 rows, a lone block uses half of each quarter of the lanes. A block of a pair
        # uses them all, and has the second half of the columns in its last 64.
        folds = LANES // rows if blocks == 2 else 1
        strips = np.arange(0, LANES, STRIP * LANES // (rows * folds))
        if any(t.of_active(mask(t)).any() for mask in masks) or (scales_of and rows < LANES):
            raise PtxError("the simulator does not implement disabled lanes, or scales for 64 rows")
        manners = _manners(t, blocks)
        t.steps += _STEPS_PER_COLUMN * columns
        memory, threads, adding = t.own(TensorMemory), t.running, t.of_active(adds_of(t))
        parts = (
            described_matrices(t, t.of_active(b_of(t)), threads, columns // blocks, sizes[1], x)
            for x in manners
        )
        b, (lanes, places) = (
            np.concatenate(list(parts), 1),
            _place(targets_of(t), strips, columns // folds),
        )
        for manner in manners:
            if is_in_memory:
                place = _place(a_of(t), strips[: rows // STRIP], DEPTH_BYTES // 4)
                a = memory.read(t, threads, *place, manner).swapaxes(1, 2).copy()
            else:
                a = described_matrices(t, t.of_active(a_of(t)), threads, rows, sizes[0], manner)
            words = np.zeros((threads.size, columns // folds, folds * rows), U32)
            if adding.any():
                words[adding] = memory.read(
                    t, threads[adding], lanes[adding], places[adding], manner
                )
            before = (
                words.reshape(threads.size, -1, folds, rows)
                .transpose(0, 3, 2, 1)
                .reshape(-1, rows, columns)
            )
            scales = [
                scales_in(_scale_words(t, read(t), side, manner), byte, count, scale_type)
                for read, side, byte in zip(scales_of, (rows, columns), bytes_, strict=False)
            ]
            after = unit.multiply(a, b, before.astype(unit.sums), sign, scales).astype(U32)
            words = after.reshape(threads.size, rows, folds, -1).transpose(0, 3, 2, 1)
            memory.write(t, threads, lanes, places, words, manner._replace(kind=WRITE))

    return step


def _copy(statement: Statement, form: Form, blocks: int) -> Step:
    """`tcgen05.cp` copies from shared memory, in the same pipeline as the products."""
    rows, bits = map(int, form.one_of("128x256b 128x128b 32x128b")[:-1].split("x"))
    form.require(*["warpx4"] * (rows < LANES))
    form.finish(types=0)
    targets_of, sources_of = (
        address_reader(statement.operands[0]),
        reader(statement.operands[1], U64),
    )

    def step(t: Threads) -> None:
        place = _place(targets_of(t), np.arange(0, LANES, STRIP), bits // 32)
        for manner in _manners(t, blocks):
            words = described_matrices(
                t, t.of_active(sources_of(t)), t.running, rows, 0, manner, bits // 8
            )
            words = np.tile(words.swapaxes(1, 2), LANES // rows)
            t.own(TensorMemory).write(t, t.running, *place, words, manner._replace(kind=WRITE))

    return step


def _finish(t: Threads, arrival: DeferredArrival) -> None:
    t.emit(WorkDone(_QUEUE, arrival.limits_by_thread(t), arrival.queue))
    t.emit(Arrival(arrival.barrier, None, arrival.blocks, arrival.queue))


def _commit(statement: Statement, form: Form) -> Step:
    """An mbarrier gets an arrival when all of the thread's earlier products have ended."""
    form.require("mbarrier::arrive::one")
    form.take("shared::cluster")
    masks_of = reader(statement.operands[1], U16) if form.take("multicast::cluster") else None
    form.finish()
    addresses_of = address_reader(statement.operands[0])

    def step(t: Threads) -> None:
        t.commit(_QUEUE)
        addresses, issuers = addresses_of(t), t.running
        if masks_of:
            rows, ranks = np.nonzero(t.of_active(masks_of(t))[:, None] >> np.arange(16) & 1)
            addresses, issuers = in_block(t, addresses[rows], ranks), issuers[rows]
        for barrier, chosen, blocks in mbarriers_at(t, addresses, issuers):
            threads = issuers[chosen]
            t.emit(Arrival(barrier, threads, blocks))
            arrivals = DeferredArrival(
                barrier, threads, blocks, t.committed(_QUEUE)[threads], None, _finish
            )
            warps = threads % (t.cluster_size * t.block_size) // WARP
            for warp in np.unique(warps).tolist():  # Each warp's products end in their own order.
                arrivals.part(warps == warp)._replace(queue=(_QUEUE, warp)).post(t)

    return step


def tcgen05_instruction(statement: Statement) -> Step:
    form = Form(statement.opcode)
    action = form.one_of(
        "mma cp commit ld st wait::ld wait::st alloc dealloc relinquish_alloc_permit"
    )
    if action in ("ld", "st"):
        return transfer(statement, form, action == "ld")
    if action.startswith("wait"):
        return lambda t: t.emit(WorkDone(action, t.active))
    if "alloc" in action:
        return allocation(statement, form, action)
    blocks = int(form.one_of("cta_group::1 cta_group::2")[-1])
    if action == "commit":
        return _commit(statement, form)
    return (_multiply if action == "mma" else _copy)(statement, form, blocks)
