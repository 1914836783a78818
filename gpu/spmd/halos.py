"""Brings each device a range of one dimension, from whichever devices hold it."""

from collections.abc import Sequence
from typing import NamedTuple

from ...ir import Instruction
from ..lower.expanders import apply
from .exchange import Exchange
from .rules import Reach
from .tilings import Tiling, groups_along


class _Piece(NamedTuple):
    """A range that goes from one tile's device to another's."""

    source: int
    target: int
    low: int
    high: int


def _rounds(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    """In a permute each device sends once and receives once, and all send equally much."""
    rounds: list[list[_Piece]] = []
    for piece in sorted(pieces, key=lambda p: (p.target - p.source, p.target)):
        fitting = (
            others
            for others in rounds
            if all(p.source != piece.source and p.target != piece.target for p in others)
        )
        if (others := next(fitting, None)) is None:
            rounds.append([piece])
        else:
            others.append(piece)
    return rounds


def fetched(
    ex: Exchange,
    x: Instruction,
    tiling: Tiling,
    axis: int,
    size: int,
    starts: Sequence[int],
    length: int,
) -> Instruction:
    """`length` elements from each tile's start. What lies outside [0, size) holds anything."""
    split, held, tiles = tiling[axis], x.shape.dims[axis], range(tiling[axis].parts)
    pieces = [
        _Piece(n, target, max(start, n * held), min(start + length, (n + 1) * held, size))
        for target, start in enumerate(starts)
        for n in range(max(start // held, 0), min((start + length) // held + 1, split.parts))
        if n != target
    ]
    result = ex.window(x, axis, split, [starts[n] - n * held for n in tiles], length)
    groups = groups_along(split, tiling[:axis] + tiling[axis + 1 :], ex.devices)
    for together in _rounds([piece for piece in pieces if piece.low < piece.high]):
        firsts = {p.source: p.low - p.source * held for p in together}
        longest = max(p.high - p.low for p in together)
        sent = ex.window(x, axis, split, [firsts.get(n) for n in tiles], longest)
        got = ex.permute(sent, [(g[p.source], g[p.target]) for g in groups for p in together])
        spans = {p.target: (p.low - starts[p.target], p.high - starts[p.target]) for p in together}
        shifts = [-spans[n][0] if n in spans else None for n in tiles]
        arrived = ex.within(result.shape.dims, axis, split, [spans.get(n, (0, 0)) for n in tiles])
        result = ex.b.op("select", arrived, ex.window(got, axis, split, shifts, length), result)
    return result


def reached(reach: Reach, parts: int, trips: int) -> tuple[list[int], int]:
    """Return where each tile of a loop starts to read the dilated operand, and how much."""
    span = reach.stride * (trips - 1)
    starts = [reach.stride * n * trips + min(span, 0) + reach.low for n in range(parts)]
    return starts, abs(span) + reach.high - reach.low + 1


def with_halo(
    ex: Exchange,
    x: Instruction,
    tiling: Tiling,
    axis: int,
    size: int,
    reach: Reach,
    trips: int,
    fill: Instruction | None,
) -> Instruction:
    """Return all that this device's trips of a loop read, with explicit holes and padding."""
    b, split, step = ex.b, tiling[axis], reach.dilation
    starts, length = reached(reach, split.parts, trips)
    firsts = [start // step for start in starts]
    count = max((start + length - 1) // step - start // step + 1 for start in starts)
    x = fetched(ex, x, tiling, axis, size, firsts, count)
    if fill is None:
        return x
    if min(firsts) < 0 or max(firsts) + count > size:
        real = ex.within(x.shape.dims, axis, split, [(-first, size - first) for first in firsts])
        x = apply(b, "select", real, x, fill)
    if step == 1:
        return x
    holes = [(0, step - 1, step - 1) if d == axis else (0, 0, 0) for d in range(x.shape.rank)]
    dilated = b.op("pad", x, fill, padding=holes)
    return ex.window(dilated, axis, split, [start % step for start in starts], length)
