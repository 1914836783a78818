"""`cp.async`, which copies from global to shared memory while its thread goes on.

A copy may land at any time before its thread waits for it. So its target holds nothing until the
wait, and it counts as a write both when it starts and when it is awaited.
"""

from collections.abc import Callable

import numpy as np

from ..errors import PtxError, SanitizerError
from ..ptx.forms import PRED, U8, U32, Form
from ..ptx.program import Negated, Operand, Register, Statement
from .access import unhinted
from .addressing import fetch, touch, write_cells
from .arithmetic.floats import Array
from .events import ISSUE, LANDING, READ, WRITE, Arrival, Manner
from .mbarriers import DeferredArrival, mbarriers_at
from .operands import Reader, Step, address_reader, integer, reader
from .state import PendingCopy, Threads

_SOURCE = Manner(READ, "global")
_ISSUE, _LANDING = (Manner(WRITE, "shared", moment=moment) for moment in (ISSUE, LANDING))


def _read(t: Threads, addresses: Array, threads: Array, width: int) -> Array:
    return fetch(t, addresses, threads, U8, width, _SOURCE)


def _zero_filled(t: Threads, addresses: Array, threads: Array, sizes: Array, width: int) -> Array:
    """Each thread's first `sizes` bytes, then zeros. No other byte is touched."""
    whole = sizes == width
    if whole.all():
        return _read(t, addresses, threads, width)
    if (sizes > width).any():
        thread = t.describe(threads[sizes.argmax()])
        raise SanitizerError("bounds", f"{thread} copies {sizes.max()} bytes into {width}")
    if (misaligned := (sizes > 0) & (addresses % width != 0)).any():
        thread = t.describe(threads[misaligned.argmax()])
        raise SanitizerError("alignment", f"{thread} copies from no multiple of {width} bytes")
    values = np.zeros((addresses.size, width), U8)
    if whole.any():
        values[whole] = _read(t, addresses[whole], threads[whole], width)
    lanes, places = np.nonzero(np.arange(width) < np.where(whole, 0, sizes)[:, None])
    if lanes.size:
        values[lanes, places] = _read(t, addresses[lanes] + places, threads[lanes], 1)[:, 0]
    return values


def _source_size(operand: Operand, width: int) -> Reader:
    """The operand is a count of bytes, or a predicate that says to read none."""
    if isinstance(operand, Negated) or (isinstance(operand, Register) and operand.width == 1):
        ignores = reader(operand, PRED)
        return lambda t: np.where(ignores(t), 0, width)
    return reader(operand, U32)


def _start(statement: Statement, form: Form) -> Step:
    operands = unhinted(statement)
    level, width = form.take("ca cg"), integer(operands[2])
    form.take("L2::64B L2::128B L2::256B")
    form.take("L2::cache_hint")
    form.require("async", "shared::cta" if "shared::cta" in form.modifiers else "shared", "global")
    form.finish(types=0)
    if level is None or width not in ((16,) if level == "cg" else (4, 8, 16)):
        raise PtxError(f"{statement.opcode} cannot copy {width} bytes")
    targets_of, sources_of = map(address_reader, operands[:2])
    sizes_of = _source_size(operands[-1], width)

    def step(t: Threads) -> None:
        threads = t.running
        values = _zero_filled(t, sources_of(t), threads, t.of_active(sizes_of(t)), width)
        for access in touch(t, targets_of(t), threads, width, _ISSUE, values):
            t.copies.append(PendingCopy(access, t.committed("cp")[access.threads], t.steps))

    return step


def _land(t: Threads, copy: PendingCopy) -> None:
    t.emit(copy.access._replace(manner=_LANDING))
    write_cells(copy.access)


def _commit(t: Threads) -> None:
    t.commit("cp")


def _wait(t: Threads, groups_left: int) -> None:
    """Land the active threads' committed copies, but for those of their newest groups."""
    first_left = np.where(t.active, t.committed("cp") - groups_left, 0)
    _land_all(t, lambda copy: copy.groups < first_left[copy.access.threads])


def _land_all(t: Threads, is_due: Callable[[PendingCopy], Array]) -> None:
    copies, t.copies = t.copies, []
    for copy in copies:
        due = is_due(copy)
        if due.all():
            _land(t, copy)
        elif due.any():
            _land(t, copy.part(due))
            t.copies.append(copy.part(~due))
        else:
            t.copies.append(copy)


def _wait_for_all(t: Threads) -> None:
    _commit(t)
    _wait(t, 0)


def _arrive_when_done(statement: Statement, form: Form) -> Step:
    form.require("async", "mbarrier", "arrive")
    form.take("shared shared::cta")
    is_counted, addresses_of = form.take("noinc"), address_reader(*statement.operands)
    form.finish()

    def finish(t: Threads, arrival: DeferredArrival) -> None:
        limits = arrival.limits_by_thread(t)
        _land_all(t, lambda copy: copy.step < limits[copy.access.threads])
        t.emit(Arrival(arrival.barrier, arrival.threads, arrival.blocks))

    def step(t: Threads) -> None:
        for barrier, chosen, blocks in mbarriers_at(t, addresses_of(t), t.running):
            np.add.at(barrier.pending, blocks, int(not is_counted))
            threads = t.running[chosen]
            DeferredArrival(
                barrier, threads, blocks, np.full(threads.size, t.steps), "cp", finish
            ).post(t)

    return step


def asynchronous_copy(statement: Statement) -> Step:
    if statement.opcode == "cp.async.commit_group":
        return _commit
    if statement.opcode == "cp.async.wait_all":
        return _wait_for_all
    if statement.opcode == "cp.async.wait_group":
        groups_left = integer(statement.operands[0])
        return lambda t: _wait(t, groups_left)
    form = Form(statement.opcode)
    if "mbarrier" in statement.parts:
        return _arrive_when_done(statement, form)
    if not {"ca", "cg"} & set(form.modifiers):
        raise form.unknown()
    return _start(statement, form)
