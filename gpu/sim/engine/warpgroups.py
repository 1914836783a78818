"""`wgmma`, in which four warps multiply matrices from shared memory in the background."""

import math

import numpy as np

from ..errors import SanitizerError
from ..ptx.forms import DTYPES, PRED, U32, U64, Form
from ..ptx.program import OperandList, Statement, registers_in
from .arithmetic.floats import Array
from .arithmetic.matrix_units import MatrixUnit
from .descriptors import DEPTH_BYTES, described_matrices
from .events import READ, START, Arrival, Manner, Passage, PhaseEnd, RegistersHeld, WorkDone
from .operands import Reader, Step, integer, reader, readers, writers
from .state import WARP, Threads
from .tensor_cores import as_matrices, fragment_words, write_matrices

_GROUP, _ROWS = 4 * WARP, 64
_FACTORS = Manner(READ, "shared", moment=START, queue="wgmma", grouped_by="wgmma", team=_GROUP)
_STEPS_PER_COLUMN = 4
"""What one costs the simulator, in ordinary instructions."""


def _require_whole_groups(t: Threads) -> None:
    present = np.bincount(t.running - t.rank[t.running] % _GROUP)
    if (present % _GROUP).any():
        count = present[(present % _GROUP).argmax()]
        raise SanitizerError("barrier", f"only {count} threads of a warpgroup came")


def _shared_words(t: Threads, descriptor_of: Reader, rows: int, transposed: bool) -> Array:
    """Each warpgroup's matrix, as rows of eight words along the summed dimension."""
    descriptors = t.of_active(descriptor_of(t)).reshape(-1, _GROUP)
    if (descriptors != descriptors[:, :1]).any():
        raise SanitizerError("barrier", "the threads of a warpgroup give different descriptors")
    return described_matrices(
        t, descriptors[:, 0], t.running[::_GROUP], rows, 2 * transposed, _FACTORS
    )


def _multiply(statement: Statement, form: Form) -> Step:
    targets, left, right, adds, *numbers = statement.operands
    if len(form.types) != 3:
        raise form.unknown()
    total, a_type, b_type = form.types
    unit = MatrixUnit(
        statement, total, a_type, b_type, total == "s32" and bool(form.take("satfinite"))
    )
    writes = writers(targets)
    columns, in_registers = 8 * len(writes) // unit.sums.itemsize, isinstance(left, OperandList)
    form.require(f"m{_ROWS}n{columns}k{DEPTH_BYTES // DTYPES[form.types[1]].itemsize}")
    form.finish(types=3)
    settings = [integer(number) for number in numbers]
    scales = 0 if total == "s32" else 2
    layouts = (2 - in_registers) * (form.types[1] in ("f16", "bf16"))
    if len(settings) != scales + layouts or not set(settings[:scales]) <= {1, -1}:
        raise form.unknown()
    sign, (a_transposed, b_transposed) = (
        math.prod(settings[:scales]),
        [0, 0, *settings[scales:]][-2:],
    )
    a, b = readers(left, U32 if in_registers else U64), reader(right, U64)
    adds_of, totals = reader(adds, PRED), readers(targets, U32)
    held = RegistersHeld("wgmma", statement.written, registers_in(left if in_registers else None))

    def step(t: Threads) -> None:
        _require_whole_groups(t)
        if not t.committed("wgmma.fence")[t.running].all():
            raise SanitizerError("race", "a wgmma uses registers with no wgmma.fence before it")
        t.steps += _STEPS_PER_COLUMN * columns
        rows = (
            fragment_words(t, a, 2).reshape(-1, _ROWS, DEPTH_BYTES // 4)
            if in_registers
            else _shared_words(t, a[0], _ROWS, bool(a_transposed))
        )
        before = np.array([t.of_active(read(t)) for read in totals])
        before[:, ~t.of_active(adds_of(t))] = 0
        right = _shared_words(t, b, columns, bool(b_transposed))
        write_matrices(
            t, writes, unit.multiply(rows, right, as_matrices(before.view(unit.sums), _ROWS), sign)
        )
        t.emit(held)

    return step


def _wait(t: Threads, groups_left: int) -> None:
    first_left = np.where(t.active, t.committed("wgmma") - groups_left, 0)
    # One warp's wait ends the reads of all four, so one thread may then hand the memory back.
    for group in np.unique(t.rank[t.running] // _GROUP).tolist():
        members, agent = t.rank // _GROUP == group, ("warpgroup", group)
        t.emit(WorkDone("wgmma", first_left * members, agent))
        t.emit(Arrival(agent, None, np.arange(t.block_count), agent))
        t.emit(PhaseEnd(agent, np.ones(t.block_count, bool)))
        t.emit(Passage(agent, np.flatnonzero(t.active & members)))


def warpgroup_instruction(statement: Statement) -> Step:
    form = Form(statement.opcode)
    form.require("sync", "aligned")
    action = form.one_of("mma_async fence commit_group wait_group")
    if action == "mma_async":
        return _multiply(statement, form)
    form.finish(types=0)
    if action == "wait_group":
        groups_left = integer(statement.operands[0])
        return lambda t: _wait(t, groups_left)
    return lambda t: t.commit("wgmma.fence" if action == "fence" else "wgmma")
