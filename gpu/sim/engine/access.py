"""Loads, stores and atomics."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks.atomic_seeds import Seed, seed_kind
from ..checks.conflicts import AT_ONCE, ATOMIC, READ, WRITE
from ..checks.stray_reads import Stray
from ..errors import PtxError, SanitizerError
from ..ptx.forms import HELD_AS_BITS, SHARED, U8, Form
from ..ptx.parser import Statement
from .arithmetic.floats import Array
from .arithmetic.operations import operation
from .memory import MemoryRegion
from .operands import Step, address_reader, elements, reader, split_address, writer
from .state import Threads, by_region

_HINTS = frozenset(
    """nc ca cg cs lu cv wb wt cta cluster gpu sys weak L2::64B L2::128B L2::256B L1::no_allocate
    L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last""".split()
)
_UNSET_BITS = 0x5A
"""What a word that is filled bit by bit starts with, so that bits left out give a wrong result."""


def _modifiers(form: Form, count: int) -> tuple[str | None, str | None]:
    """The space, if it names one, and the ordering."""
    while form.take(_HINTS):
        pass
    if count > 1:
        form.require(f"v{count}")
    space = form.take(f"global local const param param::entry param::func {SHARED}")
    ordering = form.take("volatile relaxed acquire release acq_rel")
    form.finish()
    if form.dtype.itemsize * count not in (1, 2, 4, 8, 16):
        raise form.unknown()
    return space and space.partition(":")[0], ordering


def _unwritten(region: MemoryRegion, offsets: Array, written: Array) -> tuple[Array, Array]:
    """Which bytes of each row are, and their places. A word may hang over the end of its buffer."""
    places = offsets[:, None] + np.arange(written.shape[1]) - region.start
    places = places % region.stride if region.stride else places
    return ~written & (places < region.size), places


def _unwritten_error(
    t: Threads, region: MemoryRegion, missing: Array, places: Array, threads: Array
) -> SanitizerError:
    lane, column = np.argwhere(missing)[0]
    message = (
        f"{t.describe(threads[lane])} reads byte {places[lane, column]} of {region.name}, "
        "which nothing has written"
    )
    if any(copy.region is region for copy in t.copies):
        message += " (or a cp.async that has not been waited for)"
    return SanitizerError("uninitialised", message, t.statement.place)


def _read_unwritten(
    t: Threads, region: MemoryRegion, offsets: Array, written: Array, threads: Array, values: Array
) -> None:
    missing, places = _unwritten(region, offsets, written)
    if missing.any():

        def error() -> SanitizerError:
            return _unwritten_error(t, region, missing, places, threads)

        if t.launch.strays is None:
            raise error()
        kind = Stray.UNSET_GLOBAL if region.space == "global" else Stray.UNSET_SCRATCH
        values.view(U8)[missing] = t.launch.strays.garbage(kind, error)


def _fetch_astray(
    t: Threads, addresses: Array, threads: Array, width: int, error: SanitizerError
) -> Array:
    """Bytes outside the buffer that a load aims at are garbage."""
    assert t.launch.strays
    values = np.empty((addresses.size, width), U8)
    for chosen, part, low, _ in by_region(addresses):
        region, users, found = t.region_at(low), threads[chosen], values[chosen]
        if region is None or (part % width).any():
            raise error
        places = (part - region.base - region.start)[:, None] + np.arange(width)
        inside = (places >= 0) & (places < region.size)
        for kind, rows in (
            (Stray.OVERHANG, inside[:, 0] & ~inside[:, -1]),
            (Stray.OUTSIDE, ~inside[:, 0]),
        ):
            if rows.any():
                message = (
                    f"{t.describe(users[rows.argmax()])} reads {width} bytes at offset "
                    f"{places[rows.argmax(), 0]} of {region.name}, which has {region.size}"
                )
                found[rows] = t.launch.strays.garbage(
                    kind, lambda m=message: SanitizerError("bounds", m, t.statement.place)
                )
        whole = inside[:, 0] & inside[:, -1]
        if whole.any():
            found[whole] = fetch(t, part[whole], users[whole], U8, width)
        rows, columns = np.nonzero(inside & ~whole[:, None])
        if rows.size:
            found[rows, columns] = fetch(t, part[rows] + columns, users[rows], U8, 1)[:, 0]
        values[chosen] = found
    return values


def fetch(
    t: Threads,
    addresses: Array,
    threads: Array,
    dtype: np.dtype[Any],
    count: int,
    space: str | None = None,
    moment: int = AT_ONCE,
    ordering: str | None = None,
) -> Array:
    """A row of `count` elements from each address."""
    width, values = dtype.itemsize * count, None
    try:
        places = list(t.locate(addresses, width, READ, bool(ordering), threads, moment=moment))
    except SanitizerError as error:
        if t.launch.strays is None or error.check != "bounds" or moment != AT_ONCE:
            raise
        return _fetch_astray(t, addresses, threads, width, error).view(dtype)
    if ordering:
        watched = [region for region, _, _ in places if region.watched]
        accesses = [t.log.pop()._replace(kind=ATOMIC) for _ in watched]
        # Flags that peers set are ordered by the history, not by barriers.
        t.log += [a for a in accesses if not (a.region.allocation.history and t.clock)]
    for region, offsets, chosen in places:
        if space and region.space != space:
            region.require_space(space)
        _track_peers(t, region, offsets, width, False, ordering)
        (data, written), rows = region.rows(dtype, count), offsets // width
        found = data.take(rows, 0)
        if not region.is_filled and np.count_nonzero(flags := written.take(rows, 0)) < flags.size:
            if ordering == "insertion":
                fresh = _unwritten(region, offsets, flags)[0]
                found.view(U8)[fresh] = _UNSET_BITS
                data[rows], written[rows] = found, flags | fresh
            else:
                _read_unwritten(t, region, offsets, flags, threads[chosen], found)
        if len(places) == 1:
            return found
        values = np.empty((addresses.size, count), dtype) if values is None else values
        values[chosen] = found
    assert values is not None
    return values


def _track_peers(
    t: Threads, region: MemoryRegion, offsets: Array, width: int, writes: bool, ordering: str | None
) -> None:
    history = region.allocation.history
    if history and t.clock:
        if ordering is None:
            history.record(t.clock, offsets, width, writes, region.name)
        elif ordering == "release":
            history.release(t.clock, offsets)
        elif ordering == "acquire":
            history.acquire(t.clock, offsets)


def load(statement: Statement) -> Step:
    form, (targets, address) = Form(statement.opcode), statement.operands
    writers = [writer(statement.scope, name) for name in elements(targets)]
    dtype, count = form.dtype, len(writers)
    width = dtype.itemsize * count
    (space, ordering), (name, offset) = _modifiers(form, count), split_address(address)
    if space == "param" and not statement.scope.find(name):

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

    polls = bool(ordering)
    if count == 1 and (seed := seed_kind(statement)):
        ordering = "insertion" if seed is Seed.INSERTION else ordering or "relaxed"

    def step(t: Threads) -> None:
        values = t.spread(
            fetch(t, addresses_of(t), t.running, dtype, count, space, AT_ONCE, ordering)
        )
        t.polled |= polls
        for column, write in enumerate(writers):
            write(t, values[:, column])

    return step


def store(statement: Statement) -> Step:
    form, (address, sources) = Form(statement.opcode), statement.operands
    readers = [reader(statement.scope, name, form.dtype) for name in elements(sources)]
    dtype, count = form.dtype, len(readers)
    width = dtype.itemsize * count
    space, ordering = _modifiers(form, count)
    if space == "param":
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
            addresses_of(t), width, ATOMIC if ordering else WRITE, values=values
        ):
            if space and region.space != space:
                region.require_space(space)
            if ordering and region.allocation.history and t.clock:
                t.log.pop()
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


def _update(form: Form, kind: str, region: MemoryRegion) -> Callable[[Array, Array], Array]:
    name = form.types[0]
    if name in HELD_AS_BITS:
        return operation(f"{kind}.{name}").compute
    if (kind, name) == ("add", "f32"):
        return operation("add.ftz.f32" if region.space == "global" else "add.f32").compute
    return _UPDATES[kind]


def atomic(statement: Statement) -> Step:
    form, operands, scope = Form(statement.opcode), statement.operands, statement.scope
    targets = elements(operands.pop(0)) if form.name == "atom" else []
    writers, kind = [writer(scope, name) for name in targets], form.one_of([*_UPDATES, "cas"])
    dtype, count = form.dtype, len(elements(operands[1]))
    if form.types[0] in HELD_AS_BITS:
        form.require("noftz")
    space, _ = _modifiers(form, count)
    is_float = dtype.kind == "f" or form.types[0] in HELD_AS_BITS
    if len(operands) != 2 + (kind == "cas") or (is_float and kind != "add"):
        raise form.unknown()
    addresses_of = address_reader(scope, operands[0])
    readers = [[reader(scope, name, dtype) for name in elements(text)] for text in operands[1:]]

    def step(t: Threads) -> None:
        arguments = [np.stack([t.of_active(read(t)) for read in vector], 1) for vector in readers]
        seen, width = np.empty_like(arguments[0]), dtype.itemsize * count
        for region, offsets, chosen in t.locate(addresses_of(t), width, ATOMIC, whole_word=True):
            if space:
                region.require_space(space)
            (data, written), rows = region.rows(dtype, count), offsets // width
            if not (flags := written.take(rows, 0)).all():
                missing, places = _unwritten(region, offsets, flags)
                if missing.any():
                    raise _unwritten_error(t, region, missing, places, t.running[chosen])
            for n in range(count):
                given = [argument[chosen, n] for argument in arguments]
                seen[chosen, n] = (
                    _compare_and_swap(data[:, n], rows, *given)
                    if kind == "cas"
                    else _in_turn(data[:, n], rows, given[0], _update(form, kind, region))
                )
        for write, column in zip(writers, t.spread(seen).T, strict=False):
            write(t, column)

    return step
