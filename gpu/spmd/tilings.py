"""Which part of an array each device holds. No mesh is needed, so any order of devices will do."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from ...ir import Shape
from ...ir.sharding import Kind, Sharding


class Split(NamedTuple):
    """A dimension cut into tiles of one size. Those at the end may hold padding, of any value."""

    parts: int = 1
    places: tuple[int, ...] = ()
    """Each device's tile."""

    @staticmethod
    def of(places: Iterable[int]) -> "Split":
        places = tuple(places)
        return Split(max(places) + 1, places) if any(places) else WHOLE

    def place(self, device: int) -> int:
        return self.places[device] if self.places else 0

    def tile(self, size: int) -> int:
        return -(-size // self.parts)

    def major(self, parts: int) -> "Split":
        return Split.of(place // (self.parts // parts) for place in self.places)

    def minor(self, parts: int) -> "Split":
        return Split.of(place % parts for place in self.places)

    def then(self, minor: "Split") -> "Split":
        """Cut each tile further."""
        if WHOLE in (self, minor):
            return minor if self == WHOLE else self
        pairs = zip(self.places, minor.places, strict=True)
        return Split(self.parts * minor.parts, tuple(a * minor.parts + b for a, b in pairs))

    def refines(self, coarse: "Split") -> bool:
        return self == coarse or (
            self.parts % coarse.parts == 0 and self.major(coarse.parts) == coarse
        )

    def majors(self) -> list["Split"]:
        """Return all the splits that this one refines, the finest first."""
        return [self.major(n) for n in range(self.parts, 0, -1) if self.parts % n == 0]


WHOLE = Split()
Tiling = tuple[Split, ...]
"""A split for each dimension."""


def whole(rank: int) -> Tiling:
    return (WHOLE,) * rank


def with_split(tiling: Tiling, axis: int, split: Split) -> Tiling:
    return (*tiling[:axis], split, *tiling[axis + 1 :])


def joint(splits: Iterable[Split]) -> Split:
    return reduce(Split.then, splits, WHOLE)


@lru_cache(4096)
def are_independent(splits: Tiling) -> bool:
    """Say whether each combination of tiles is on equally many devices."""
    together = joint(splits)
    counts = Counter(together.places or [0])
    return len(counts) == together.parts and len(set(counts.values())) == 1


def copies(splits: Iterable[Split], devices: int) -> Split:
    """Tells apart the devices that hold the same tiles."""
    together, seen, places = joint(splits), Counter[int](), []
    for device in range(devices):
        places.append(seen[together.place(device)])
        seen[together.place(device)] += 1
    return Split.of(places)


def groups_along(split: Split, others: Sequence[Split], devices: int) -> list[list[int]]:
    """The sets of devices that differ only in `split`, each in the order of its tiles."""
    key, found = joint([*others, copies([*others, split], devices)]), defaultdict(list)
    for device in sorted(range(devices), key=split.place):
        found[key.place(device)].append(device)
    return sorted(found.values())


@lru_cache(4096)
def refined(tiling: Tiling, offered: Tiling) -> Tiling:
    """Add as much of the offered splits as fits with those of this tiling."""
    for axis, finest in enumerate(offered):
        for split in () if finest == tiling[axis] else finest.majors():
            if split.refines(tiling[axis]) and are_independent(with_split(tiling, axis, split)):
                tiling = with_split(tiling, axis, split)
                break
    return tiling


def local_shape(shape: Shape, tiling: Tiling) -> Shape:
    if tiling == whole(shape.rank):
        return shape
    return shape.with_dims(split.tile(size) for split, size in zip(tiling, shape.dims, strict=True))


def tiling_of(sharding: Sharding | None, shape: Shape) -> Tiling:
    """Convert a sharding. Every device holds all of a manual, single-device or dynamic array."""
    if not sharding or len(sharding.tiles) - len(sharding.trailing) != shape.rank:
        return whole(shape.rank)
    if not shape.dims or shape.dynamic:
        return whole(shape.rank)
    places = np.unravel_index(np.argsort(sharding.devices), sharding.tiles)
    return tuple(Split.of(row.tolist()) for row in places[: shape.rank])


def sharding_of(tiling: Tiling, devices: int) -> Sharding:
    if tiling == whole(len(tiling)):
        return Sharding()
    spare = copies(tiling, devices)
    splits = tiling if spare == WHOLE else (*tiling, spare)
    grid = np.argsort(joint(splits).places).reshape([split.parts for split in splits])
    return Sharding.tiled(grid, [Kind.REPLICATED] * (spare != WHOLE))
