"""Takes an array from one tiling to another, by slices, all-to-alls, a permute and all-gathers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ...ir import Instruction, Shape
from ..lower.expanders import move_axis
from .exchange import Exchange
from .halos import fetched
from .tilings import (
    WHOLE,
    Split,
    Tiling,
    copies,
    joint,
    local_shape,
    refined,
    with_split,
)


def _dealt(spare: Split, counts: Sequence[int]) -> Iterator[Split]:
    for count in counts:
        yield spare.major(count)
        spare = spare.minor(spare.parts // count)


class Moving:
    """An array on its way."""

    def __init__(self, ex: Exchange, x: Instruction, dims: Sequence[int], tiling: Tiling) -> None:
        self.ex, self.x, self.dims, self.tiling = ex, x, dims, tiling

    def _refit(self, axis: int, length: int) -> None:
        """Where a size does not divide, two tiles of a fine split are not one of a coarse one."""
        if length != self.x.shape.dims[axis]:
            starts = [n * length for n in range(self.tiling[axis].parts)]
            self.x = fetched(self.ex, self.x, self.tiling, axis, self.dims[axis], starts, length)

    def _ready_to_cut(self, axis: int, minor: Split) -> int:
        tile = self.tiling[axis].then(minor).tile(self.dims[axis])
        self._refit(axis, tile * minor.parts)
        self.tiling = with_split(self.tiling, axis, self.tiling[axis].then(minor))
        return tile

    def _loosened(self, axis: int, parts: int) -> Split:
        split = self.tiling[axis]
        self.tiling = with_split(self.tiling, axis, split.major(split.parts // parts))
        return split.minor(parts)

    def cut(self, axis: int, minor: Split) -> None:
        tile = self._ready_to_cut(axis, minor)
        self.x = self.ex.window(self.x, axis, minor, range(0, tile * minor.parts, tile), tile)

    def gather(self, axis: int, parts: int) -> None:
        minor = self._loosened(axis, parts)
        self.x = self.ex.all_gather(self.x, axis, minor, self.tiling)
        self._refit(axis, self.tiling[axis].tile(self.dims[axis]))

    def turn(self, source: int, target: int, parts: int) -> None:
        """Gathers one dimension and cuts another."""
        b, minor, others = self.ex.b, self.tiling[source].minor(parts), self.tiling
        tile = self._ready_to_cut(target, minor)
        self._loosened(source, parts)
        others, dims = with_split(others, source, self.tiling[source]), list(self.x.shape.dims)
        apart = b.reshape(self.x, [*dims[:target], parts, tile, *dims[target + 1 :]])
        mixed = self.ex.all_to_all(apart, target, minor, others)
        dims[source], dims[target] = dims[source] * parts, tile
        self.x = b.reshape(move_axis(b, mixed, target, source), dims)
        self._refit(source, self.tiling[source].tile(self.dims[source]))

    def permute(self, wanted: Tiling) -> None:
        has, wants = joint(self.tiling), joint(wanted)
        moving = [d for d in range(self.ex.devices) if has.place(d) != wants.place(d)]
        holders = defaultdict(list)
        for device in moving:
            holders[has.place(device)].append(device)
        pairs = [(holders[wants.place(device)].pop(0), device) for device in moving]
        if pairs:
            staying = [(d, d) for d in range(self.ex.devices) if d not in moving]
            self.x, self.tiling = self.ex.permute(self.x, pairs + staying), wanted

    def _step_towards(self, wanted: Tiling) -> None:
        tiling, axes = self.tiling, range(len(wanted))
        common = [math.gcd(a.parts, b.parts) for a, b in zip(tiling, wanted, strict=True)]
        extra = [split.parts // n for split, n in zip(tiling, common, strict=True)]
        lacking = [split.parts // n for split, n in zip(wanted, common, strict=True)]
        finer, spare = refined(tiling, wanted), copies(tiling, self.ex.devices)
        turns = [(a, b, n) for a in axes for b in axes if (n := math.gcd(extra[a], lacking[b])) > 1]
        fitting = [
            (a, b, n) for a, b, n in turns if wanted[b].refines(tiling[b].then(tiling[a].minor(n)))
        ]
        if finer != tiling:
            axis = next(axis for axis in axes if finer[axis] != tiling[axis])
            self.cut(axis, finer[axis].minor(finer[axis].parts // tiling[axis].parts))
        elif turns:
            self.turn(*(fitting or turns)[0])
        elif max(lacking) > 1:
            # With nothing to turn, each prime that is lacking must be among the copies.
            axis = lacking.index(max(lacking))
            self.cut(axis, spare.major(lacking[axis]))
        else:
            if not all(map(Split.refines, tiling, wanted)):
                minors = _dealt(copies(wanted, self.ex.devices), extra)
                self.permute(tuple(map(Split.then, wanted, minors)))
            for axis in (axis for axis in axes if extra[axis] > 1):
                self.gather(axis, extra[axis])

    def to(self, wanted: Tiling) -> Instruction:
        while self.tiling != wanted:
            self._step_towards(wanted)
        return self.x

    def total(self, opcode: str, partial: Split, wanted: Tiling) -> None:
        """Combines the terms of the devices that differ in `partial`. What is wanted cut by that
        same split is scattered among them."""
        for axis, split in enumerate(wanted):
            own, size = self.tiling[axis], self.dims[axis]
            for finer in (major for major in split.majors() if major.refines(own) and major != own):
                minor = finer.minor(finer.parts // own.parts)
                nests = own == WHOLE or finer.tile(size) * minor.parts == own.tile(size)
                if nests and (rest := _quotient(partial, minor)):
                    others, partial = (*self.tiling, rest), rest
                    self._ready_to_cut(axis, minor)
                    self.x = self.ex.reduce_scatter(self.x, opcode, axis, minor, others)
                    break
        self.x = self.ex.all_reduce(self.x, opcode, partial, self.tiling)


def _quotient(split: Split, factor: Split) -> Split | None:
    """Return what is left of a split without another that it decides, or None if it does not."""
    pairs = sorted(set(zip(split.places, factor.places, strict=False)))
    if len(pairs) != split.parts:
        return None
    seen, ranks = Counter[int](), []
    for _, place in pairs:
        ranks.append(seen[place])
        seen[place] += 1
    return Split.of(ranks[place] for place in split.places)


def resharded(
    ex: Exchange, x: Instruction, shape: Shape, tiling: Tiling, wanted: Tiling
) -> Instruction:
    if tiling != wanted and not shape.size:
        return ex.b.full(0, local_shape(shape, wanted))
    return Moving(ex, x, shape.dims, tiling).to(wanted)
