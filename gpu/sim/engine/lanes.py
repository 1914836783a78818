"""Instructions through which the lanes of a warp exchange values."""

import numpy as np

from ..errors import PtxError
from ..ptx.forms import PRED, U32, Form
from ..ptx.program import Statement
from .arithmetic.floats import Array
from .events import WarpBarrier
from .operands import Reader, Step, reader, writer, writers
from .state import WARP, Threads

_POISON = 0xDEADBEEF
"""What a shuffle reads from a thread that takes no part in it."""


def _everywhere(t: Threads, value: Array) -> Array:
    return np.broadcast_to(value, (t.count,))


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


def _reduce(statement: Statement, form: Form) -> Step:
    target, source, members = statement.operands
    kind, dtype = form.one_of(_REDUCERS), form.dtype
    if form.types[0] not in ("s32", "u32", "b32"):
        raise form.unknown()
    write, value_of = writer(target), reader(source, dtype)
    members_of, limits = reader(members, U32), np.iinfo(dtype)
    start = {"min": limits.max, "max": limits.min, "and": limits.max}.get(kind, 0)

    def step(t: Threads) -> None:
        values = np.repeat(_everywhere(t, value_of(t)).reshape(-1, WARP), WARP, 0)
        chosen = _members(t, members_of)
        write(t, _REDUCERS[kind].reduce(values, 1, dtype, where=chosen, initial=start))

    return step


AMONG_MEMBERS = {"shfl": _shuffle, "vote": _vote, "elect": _elect, "redux": _reduce}
