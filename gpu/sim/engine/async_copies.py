"""`cp.async`, which copies from global to shared memory while its thread goes on.

A copy may land at any time before its thread waits for it. So its target holds nothing until the
wait, and it counts as a write both when it starts and when it is awaited.
"""

import numpy as np

from ..checks.conflicts import WRITE
from ..errors import PtxError, SanitizerError
from ..ptx.forms import PRED, U32, Form
from ..ptx.parser import Statement, integer_literal
from .access import fetch
from .arithmetic.floats import Array
from .operands import Reader, Step, address_reader, reader
from .state import PendingCopy, Threads

_BYTE = np.dtype(np.uint8)


def _read(t: Threads, addresses: Array, threads: Array, width: int) -> Array:
    return fetch(t, addresses, threads, _BYTE, width, "global")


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
    values = np.zeros((addresses.size, width), _BYTE)
    if whole.any():
        values[whole] = _read(t, addresses[whole], threads[whole], width)
    lanes, places = np.nonzero(np.arange(width) < np.where(whole, 0, sizes)[:, None])
    if lanes.size:
        values[lanes, places] = _read(t, addresses[lanes] + places, threads[lanes], 1)[:, 0]
    return values


def _source_size(statement: Statement, text: str, width: int) -> Reader:
    """The last operand is a count of bytes, or a predicate that says to read none."""
    register = statement.scope.find(text.lstrip("!"))
    if register and register[1] == 1:
        ignores = reader(statement.scope, text, PRED)
        return lambda t: np.where(ignores(t), 0, width)
    return reader(statement.scope, text, U32)


def _start(statement: Statement, form: Form) -> Step:
    operands = statement.operands
    level, width = form.take("ca cg"), integer_literal(operands[2])
    form.take("L2::64B L2::128B L2::256B")
    form.require("async", "shared::cta" if "shared::cta" in form.modifiers else "shared", "global")
    form.finish(types=0)
    if level is None or width not in ((16,) if level == "cg" else (4, 8, 16)):
        raise PtxError(f"{statement.opcode} cannot copy {width} bytes")
    targets_of, sources_of = (address_reader(statement.scope, text) for text in operands[:2])
    sizes_of = _source_size(statement, operands[-1], width)

    def step(t: Threads) -> None:
        threads = t.running
        values = _zero_filled(t, sources_of(t), threads, t.of_active(sizes_of(t)), width)
        for region, offsets, chosen in t.locate(targets_of(t), width, WRITE, values=values):
            region.require_space("shared")
            region.rows(_BYTE, width)[1][offsets // width] = False
            owners = threads[chosen]
            t.copies.append(
                PendingCopy(region, offsets, owners, t.committed("cp")[owners], values[chosen])
            )

    return step


def _land(t: Threads, copy: PendingCopy) -> None:
    width = copy.values.shape[1]
    (data, written), rows = copy.region.rows(_BYTE, width), copy.offsets // width
    # Threads may copy the same bytes to one place, and one's copy may have landed already.
    if (overwritten := written.take(rows, 0) & (data.take(rows, 0) != copy.values)).any():
        thread = t.describe(copy.threads[overwritten.any(1).argmax()])
        raise SanitizerError(
            "race", f"{copy.region.name} is written while a copy by {thread} is on its way there"
        )
    data[rows], written[rows] = copy.values, True
    t.record(copy.region, copy.offsets, width, copy.threads, WRITE, copy.values)


def _commit(t: Threads) -> None:
    t.commit("cp")


def _wait(t: Threads, groups_left: int) -> None:
    """Land the active threads' committed copies, but for those of their newest groups."""
    first_left = np.where(t.active, t.committed("cp") - groups_left, 0)
    copies, t.copies = t.copies, []
    for copy in copies:
        due = copy.groups < first_left[copy.threads]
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


def asynchronous_copy(statement: Statement) -> Step:
    if statement.opcode == "cp.async.commit_group":
        return _commit
    if statement.opcode == "cp.async.wait_all":
        return _wait_for_all
    if statement.opcode == "cp.async.wait_group":
        groups_left = integer_literal(statement.operands[0])
        return lambda t: _wait(t, groups_left)
    form = Form(statement.opcode)
    if not {"ca", "cg"} & set(form.modifiers):
        raise form.unknown()
    return _start(statement, form)
