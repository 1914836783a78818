"""Leaves out the tiles that a mask rules out, where that provably changes nothing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce

from ..analysis.indexing import Index
from ..codegen.code import Code
from ..schemes.masked_tiles import LiveTiles
from ..targets import WARP
from .pipeline import Stager, TileRun


@contextmanager
def live_first(
    code: Code,
    live: LiveTiles,
    values: Mapping[Index, Index],
    tiles: int,
    adds_nothing: Callable[[TileRun], list[str]],
    threads: int,
    votes_offset: int,
) -> Iterator[TileRun]:
    """Runs its body over the live tiles, and then over the rest, unless the conditions that
    `adds_nothing` gives for those hold in every thread."""

    def nested(function: str, indices: list[Index]) -> str:
        texts = [f"s64({index.substitute(values)})" for index in indices]
        return reduce(lambda a, b: f"{function}({a}, {b})", texts)

    first = code.index(f"min({nested('max', live.starts)}, {tiles}ll)", 0, tiles)
    count = code.index(f"max({nested('min', live.ends)} - {first}, 0ll)", 0, tiles)
    rest = TileRun(first + count, count * -1 + tiles)
    with code.loop(2) as is_rest:
        pairs = zip(rest, (first, count), strict=True)
        yield TileRun(*(code.index(f"{is_rest} ? {a} : {b}", 0, tiles) for a, b in pairs))
        code.line(f"if ({is_rest} || {count} == {tiles}) break;")
        if conditions := " && ".join(adds_nothing(rest)):
            vote = (
                f"holds_in_block<{threads // WARP}>({conditions}, dynamic_shared + {votes_offset})"
            )
            code.line(f"if ({vote}) break;")
        else:
            code.line("break;")


def are_finite(stager: Stager, run: TileRun, tiles: int) -> str:
    """Test whether this thread's part of some tiles is finite."""
    code, info = stager.e.code, stager.factor.engine.stored.finfo
    exponent = 0x8000 - (1 << info.nmant) if info.bits == 16 else 0
    holds = code.variable("bool", "true")
    with code.loop(run.length, unroll=2) as step:
        for vector in stager.vectors(run.tile(code, step, tiles)):
            code.line(f"{holds} &= all_finite<{exponent}>({vector});")
    return holds
