"""Loads, stores and atomics."""

from collections.abc import Callable

import numpy as np

from . import floats
from .alu import HELD_AS_BITS, Form
from .errors import PtxError, SanitizerError
from .floats import Array
from .memory import Region
from .operands import Step, address_reader, elements, reader, split_address, writer
from .ptx import Statement
from .races import ATOMIC, READ, WRITE
from .state import Threads

_HINTS = "global shared shared::cta local const nc ca cg cs lu cv wb wt v2 v4 cta gpu sys weak"


def _ordering(form: Form) -> str | None:
    while form.take(_HINTS):
        pass
    ordering = form.take("volatile relaxed acquire release acq_rel")
    form.finish()
    return ordering


def require_written(
    t: Threads, region: Region, offsets: Array, written: Array, threads: Array
) -> None:
    if written.all():
        return
    # A word may hang over the end of its buffer.
    byte = (offsets[:, None] + np.arange(written.shape[1]) - region.start) % (
        region.stride or 1 << 62
    )
    missing = ~written & (byte < region.size)
    if missing.any():
        lane, column = np.argwhere(missing)[0]
        thread = t.describe(threads[lane])
        message = (
            f"{thread} reads byte {byte[lane, column]} of {region.name}, which nothing has written"
        )
        if any(copy.region is region for copy in t.copies):
            message += " (or a cp.async that has not been waited for)"
        raise SanitizerError("uninitialised", message)


def _track_peers(
    t: Threads, region: Region, offsets: Array, width: int, writes: bool, ordering: str | None
) -> None:
    history = region.allocation.history
    if history and t.clock:
        if ordering is None:
            history.record(t.clock, offsets, width, writes, region.name)
            return
        if region.watched:
            t.log.pop()  # Flags are ordered by the history, not by barriers.
        if ordering == "release":
            history.release(t.clock, offsets)
        elif ordering == "acquire":
            history.acquire(t.clock, offsets)


def load(statement: Statement) -> Step:
    form, (targets, address) = Form(statement.opcode), statement.operands
    writers = [writer(statement.scope, name) for name in elements(targets)]
    dtype, count = form.dtype, len(writers)
    width = dtype.itemsize * count
    is_parameter, ordering = form.take("param"), _ordering(form)
    if is_parameter:
        name, offset = split_address(address)

        def load_parameter(t: Threads) -> None:
            if name not in t.parameters or offset + width > t.parameters[name].shape[1]:
                raise PtxError(f"{address} is not a parameter that has been set")
            values = np.ascontiguousarray(t.parameters[name][:, offset : offset + width]).view(
                dtype
            )
            for column, write in enumerate(writers):
                write(t, values[:, column])

        return load_parameter
    addresses_of = address_reader(statement.scope, address)

    def step(t: Threads) -> None:
        addresses = addresses_of(t)
        values = np.empty((addresses.size, count), dtype)
        for region, offsets, chosen in t.locate(addresses, width, READ, whole_word=bool(ordering)):
            if ordering and region.watched and not region.allocation.history:
                t.log[-1] = t.log[-1]._replace(kind=ATOMIC)
            _track_peers(t, region, offsets, width, False, ordering)
            (data, written), rows = region.rows(dtype, count), offsets // width
            if not region.is_filled:
                require_written(t, region, offsets, written.take(rows, 0), t.running[chosen])
            values[chosen] = data.take(rows, 0)
        t.polled |= bool(ordering)
        values = t.spread(values)
        for column, write in enumerate(writers):
            write(t, values[:, column])

    return step


def store(statement: Statement) -> Step:
    form, (address, sources) = Form(statement.opcode), statement.operands
    readers = [reader(statement.scope, name, form.dtype) for name in elements(sources)]
    dtype, count = form.dtype, len(readers)
    width = dtype.itemsize * count
    is_parameter, ordering = form.take("param"), _ordering(form)
    if is_parameter:
        name, offset = split_address(address)

        def store_parameter(t: Threads) -> None:
            old = t.parameters.get(name, np.zeros((t.count, 0), np.uint8))
            new = np.pad(old, ((0, 0), (0, max(0, offset + width - old.shape[1]))))
            values = np.stack([t.of_active(read(t)) for read in readers], 1)
            new[t.active, offset : offset + width] = values.view(np.uint8)
            t.parameters[name] = new

        return store_parameter
    addresses_of = address_reader(statement.scope, address)

    def step(t: Threads) -> None:
        columns = [t.of_active(read(t)) for read in readers]
        values = np.stack(columns, 1) if count > 1 else columns[0][:, None]
        for region, offsets, chosen in t.locate(
            addresses_of(t), width, ATOMIC if ordering else WRITE
        ):
            _track_peers(t, region, offsets, width, True, ordering)
            (data, written), rows = region.rows(dtype, count), offsets // width
            data[rows], written[rows] = values[chosen], True

    return step


_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda _, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _in_turn(
    data: Array, rows: Array, values: Array, update: Callable[[Array, Array], Array]
) -> Array:
    """Apply every thread's update, one at a time per address. Returns what each saw."""
    seen, order = np.empty_like(values), np.argsort(rows, kind="stable")
    starts = np.flatnonzero(np.diff(rows[order], prepend=-1))
    ends = np.append(starts[1:], rows.size)
    while starts.size:
        turn = order[starts]
        seen[turn] = data[rows[turn]]
        data[rows[turn]] = update(seen[turn], values[turn])
        more = starts + 1 < ends
        starts, ends = starts[more] + 1, ends[more]
    return seen


def _compare_and_swap(data: Array, rows: Array, expected: Array, values: Array) -> Array:
    """Threads that would change nothing go first, then one that swaps, then the rest."""
    seen = data[rows]
    contenders = np.flatnonzero((seen == expected) & (values != expected))
    winners = contenders[np.unique(rows[contenders], return_index=True)[1]]
    data[rows[winners]] = values[winners]
    seen[contenders] = data[rows[contenders]]
    seen[winners] = expected[winners]
    return seen


def atomic(statement: Statement) -> Step:
    form, operands = Form(statement.opcode), statement.operands
    write = writer(statement.scope, operands.pop(0) if form.name == "atom" else "_")
    kind, dtype = form.take([*_UPDATES, "cas"]), form.dtype
    _ordering(form)
    if kind is None or HELD_AS_BITS.intersection(form.types):
        raise form.unknown()
    addresses_of = address_reader(statement.scope, operands[0])
    readers = [reader(statement.scope, name, dtype) for name in operands[1:]]

    def flushing_add(old: Array, new: Array) -> Array:
        return floats.flush(floats.flush(old) + floats.flush(new))

    def step(t: Threads) -> None:
        arguments = [t.of_active(read(t)) for read in readers]
        seen = np.empty_like(arguments[0])
        for region, offsets, chosen in t.locate(
            addresses_of(t), dtype.itemsize, ATOMIC, whole_word=True
        ):
            (data, written), rows = region.rows(dtype, 1), offsets // dtype.itemsize
            require_written(t, region, offsets, written.take(rows, 0), t.running[chosen])
            if kind == "cas":
                seen[chosen] = _compare_and_swap(
                    data[:, 0], rows, arguments[0][chosen], arguments[1][chosen]
                )
            else:
                flushes = kind == "add" and dtype == np.float32 and region.space == "global"
                update = flushing_add if flushes else _UPDATES[kind]
                seen[chosen] = _in_turn(data[:, 0], rows, arguments[0][chosen], update)
        write(t, t.spread(seen))

    return step
