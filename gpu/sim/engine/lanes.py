"""Instructions through which the lanes of a warp exchange values."""

from collections.abc import Callable

import numpy as np

from ..errors import PtxError
from ..ptx.forms import F32, PRED, U32, Form
from ..ptx.program import Statement
from .arithmetic.floats import Array, with_hardware_nans
from .arithmetic.reals import extreme
from .events import WarpBarrier
from .operands import Reader, Step, reader, writer, writers
from .state import WARP, Threads

_POISON = 0xDEADBEEF
"""What a shuffle reads from a thread that takes no part in it."""


def _everywhere(t: Threads, value: Array) -> Array:
    return np.broadcast_to(value, (t.count,))


def _of_warp(t: Threads, value: Array) -> Array:
    """For each thread, a row with the values of all its warp's lanes."""
    return np.repeat(_everywhere(t, value).reshape(-1, WARP), WARP, 0)


def _shuffle(statement: Statement, form: Form) -> Step:
    mode, (targets, *sources, _) = form.one_of("up down bfly idx"), statement.operands
    writes = writers(targets)
    value_of, delta_of, limits_of = (reader(source, U32) for source in sources)

    def step(t: Threads) -> None:
        lane, delta, limits = (
            t.rank % WARP,
            (delta_of(t) & 31).astype(int),
            limits_of(t).astype(int),
        )
        segment = limits >> 8 & 31
        limit = lane & segment | limits & 31 & ~segment
        if mode in ("up", "down"):
            source = lane - delta if mode == "up" else lane + delta
        else:
            source = lane ^ delta if mode == "bfly" else lane & segment | delta & ~segment
        valid = source >= limit if mode == "up" else source <= limit
        thread = np.where(valid, t.numbers - lane + source, t.numbers)
        value = np.where(t.active[thread], _everywhere(t, value_of(t))[thread], np.uint32(_POISON))
        for write, result in zip(writes, (value, valid), strict=False):
            write(t, result)

    return step


def warp_bits(flags: Array) -> Array:
    """For each thread, its warp's flags as a 32-bit mask."""
    return np.repeat(np.packbits(flags, bitorder="little").view(U32), WARP)


def _vote(statement: Statement, form: Form) -> Step:
    mode, (target, source, members) = form.one_of("all any uni ballot"), statement.operands
    write = writer(target)
    flag_of, members_of = reader(source, PRED), reader(members, U32)

    def step(t: Threads) -> None:
        present = warp_bits(t.active) & members_of(t)
        ballot = warp_bits(t.active & flag_of(t)) & present
        results = {"all": ballot == present, "any": ballot != 0, "ballot": ballot}
        write(t, results.get(mode, results["all"] | ~results["any"]))

    return step


def warp_barrier(members_of: Reader) -> Step:
    def step(t: Threads) -> None:
        if (t.active & (warp_bits(t.alive) & ~members_of(t) != 0)).any():
            raise PtxError("the simulator does not implement a barrier for a part of a warp")
        t.emit(WarpBarrier())

    return step


def _members(t: Threads, members_of: Reader) -> Array:
    """For each thread, which lanes of its warp take part with it."""
    present = _everywhere(t, warp_bits(t.active) & members_of(t))
    return present[:, None] >> np.arange(WARP, dtype=U32) & 1 == 1


def _elect(statement: Statement, form: Form) -> Step:
    targets, members = statement.operands
    write_lane, write_flag = writers(targets)
    members_of = reader(members, U32)

    def step(t: Threads) -> None:
        present = warp_bits(t.active) & members_of(t)
        lowest = np.bitwise_count(~present & present - 1).astype(U32)
        write_lane(t, lowest)
        write_flag(t, t.rank % WARP == lowest)

    return step


_REDUCERS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _reduce_floats(statement: Statement, choose: Callable[..., Array]) -> Step:
    target, source, members = statement.operands
    write, value_of, members_of = writer(target), reader(source, F32), reader(members, U32)

    def step(t: Threads) -> None:
        own = _everywhere(t, value_of(t))
        if t.lanes is None and (members_of(t) == 0xFFFFFFFF).all():
            values = own.reshape(-1, WARP)
        else:  # A thread's own value stands in for those of the lanes that take no part.
            values = np.where(_members(t, members_of), _of_warp(t, own), own[:, None])
        while values.shape[1] > 1:
            values = choose(*np.split(values, 2, 1))
        write(t, with_hardware_nans(np.repeat(values, t.count // len(values))))

    return step


def _match(statement: Statement, form: Form) -> Step:
    (targets, source, members), mode = statement.operands, form.one_of("any all")
    writes, value_of, members_of = (
        writers(targets),
        reader(source, form.dtype),
        reader(members, U32),
    )

    def step(t: Threads) -> None:
        own, present = _everywhere(t, value_of(t)), warp_bits(t.active) & members_of(t)
        equal = np.packbits(_of_warp(t, own) == own[:, None], bitorder="little").view(U32) & present
        results = (equal,) if mode == "any" else (present * (equal == present), equal == present)
        for write, result in zip(writes, results, strict=False):
            write(t, result)

    return step


def active_mask(statement: Statement) -> Step:
    (write,) = writers(*statement.operands)
    return lambda t: write(t, warp_bits(t.active))


def _reduce(statement: Statement, form: Form) -> Step:
    target, source, members = statement.operands
    kind, dtype = form.one_of(_REDUCERS), form.dtype
    if dtype == F32 and kind in ("min", "max"):
        return _reduce_floats(statement, extreme(form, kind))
    if form.types[0] not in ("s32", "u32", "b32"):
        raise form.unknown()
    write, value_of = writer(target), reader(source, dtype)
    members_of, limits = reader(members, U32), np.iinfo(dtype)
    start = {"min": limits.max, "max": limits.min, "and": limits.max}.get(kind, 0)

    def step(t: Threads) -> None:
        values = _of_warp(t, value_of(t))
        chosen = _members(t, members_of)
        write(t, _REDUCERS[kind].reduce(values, 1, dtype, where=chosen, initial=start))

    return step


AMONG_MEMBERS = {
    "shfl": _shuffle,
    "vote": _vote,
    "elect": _elect,
    "redux": _reduce,
    "match": _match,
}
