"""Propagates symbolic positions and tiles through the ops of a fusion.

A kernel's threads range over a few named axes. A position is a row-major offset into an array, as
an expression of those axes.
"""

import math
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from ...ir import Computation, Instruction
from . import products  # noqa: F401 - registers the maps of dots and convolutions
from .indexing import LONGEST_TEXT, ZERO, Index, Indices, delinearize, linearize, placed
from .maps import Read, keeps_position, mirrored, reads_of


class UnfitError(Exception):
    """Some ops cannot be one kernel of a certain kind. The message says why."""


def axis(name: str, extent: int) -> Index:
    """Indices compare by their text, so the extent is part of the name."""
    return Index.symbol(f"{name}_{extent}", 0, extent - 1)


def size_of(op: Instruction) -> int:
    """Count the op's elements. For a variadic op, count those of one result."""
    return op.shape.leaves()[0].size


@dataclass(frozen=True, eq=False)
class FusionRegion:
    """The ops that one kernel computes, operands first, and those whose values it stores."""

    members: tuple[Instruction, ...]
    outputs: tuple[Instruction, ...]

    @staticmethod
    def of_fusion(fusion: Computation) -> "FusionRegion":
        root = fusion.root
        members = (op for op in fusion.instructions if op.opcode not in ("parameter", "tuple"))
        return FusionRegion(tuple(members), root.operands if root.opcode == "tuple" else (root,))

    @cached_property
    def inside(self) -> frozenset[Instruction]:
        return frozenset(self.members)

    @cached_property
    def inputs(self) -> tuple[Instruction, ...]:
        operands = (x for op in self.members for x in op.operands if x not in self.inside)
        return tuple(dict.fromkeys(operands))

    def having(self, *opcodes: str) -> list[Instruction]:
        return [op for op in self.members if op.opcode in opcodes]

    def levels(self, steps: Collection[Instruction]) -> dict[Instruction, int]:
        """Return, for each op, the most `steps` on any path that ends at it, itself included."""
        levels = dict.fromkeys(self.inputs, 0)
        for op in self.members:
            levels[op] = max((levels[x] for x in op.operands), default=0) + (op in steps)
        return levels

    @cached_property
    def bijections(self) -> Mapping[Instruction, list[tuple[Instruction, Instruction]]]:
        """The (user, operand) edges at each op along which elements correspond one to one."""
        edges = defaultdict(list)
        for op in self.members:
            if keeps_position(op) or op.opcode in ("transpose", "reverse"):
                for x in op.operands:
                    if x.shape.size == op.shape.size:
                        edges[op].append((op, x))
                        edges[x].append((op, x))
        return edges


class Visit(NamedTuple):
    """One place in a kernel's code where an op is computed, or an input loaded."""

    op: Instruction
    position: Index
    scope: int = 0
    """Tells apart the branches and loops that it may be in; 0 if there is none."""
    trips: float = 1
    """How often it is passed for each point: more in a loop, and less in a branch."""


class _Free:
    """Symbols for one application of a map, under names that `position` does not use."""

    def __init__(self, position: Index) -> None:
        self.position, self.trips = position, 1
        self.stem = f"{zlib.crc32(position.text.encode()):x}"
        self.offsets: list[Read] = []

    def step(self, *sizes: int) -> Index:
        self.trips = math.prod(sizes)
        return axis(f"step{self.stem}", self.trips)

    def start(self, read: Read, limit: int) -> Index:
        self.offsets.append(read)
        name = f"start{self.stem}_{len(self.offsets)}_{limit}"
        return Index.unknown(name, limit, read.position)


def _shortened(position: Index) -> Index:
    if len(position.text) <= LONGEST_TEXT:
        return position
    source = sum((Index.symbol(name, 0, n - 1) for name, n in position.symbols().items()), ZERO)
    name = f"long{zlib.crc32(position.text.encode()):x}"
    return Index.unknown(name, position.high - position.low, source) + position.low


@dataclass
class Tracer:
    """Follows a region's maps from some of its ops down to its inputs. It remembers where it
    has been, as the emitted code does."""

    region: FusionRegion
    stops: Collection[Instruction] = ()
    """Ops whose values the kernel supplies by other means."""
    seen: set[Visit] = field(default_factory=set)
    reused: set[Visit] = field(default_factory=set)
    """What one call needed that an earlier call had computed."""

    def trace(self, starts: Iterable[tuple[Instruction, Index]]) -> list[Visit]:
        region, found = self.region, dict[Visit, None]()
        most = 4 * (len(region.members) + len(region.inputs)) + 1024
        pending = [Visit(op, position) for op, position in starts]
        while pending:
            visit = pending.pop()
            if visit in self.seen:
                if visit not in found:
                    self.reused.add(visit)
                continue
            self.seen.add(visit)
            found[visit] = None
            if len(found) > most:
                raise UnfitError("its ops would be computed at too many places")
            if visit.op in region.inside and visit.op not in self.stops:
                pending += self._operands(visit)
        return list(found)

    def _operands(self, visit: Visit) -> list[Visit]:
        op, position, scope, trips = visit
        if keeps_position(op):
            return [Visit(x, position if x.shape.dims else ZERO, scope, trips) for x in op.operands]
        free = _Free(position)
        reads = reads_of(op, delinearize(position, op.shape.leaves()[0].dims), free)
        visits = [
            Visit(read.operand, _shortened(read.position), scope, trips) for read in free.offsets
        ]
        for n, read in enumerate(reads):
            repeats = free.trips if read.operand.shape.dims else 1
            share = math.prod(_share_inside(index, size) for index, size in read.guards)
            inner = hash((len(self.seen), n)) if share < 1 or repeats > 1 else scope
            times = trips * repeats * share
            visits.append(Visit(read.operand, _shortened(read.position), inner, times))
        return visits


def _share_inside(index: Index, size: int) -> float:
    """Return the share of the values in an index's range that pass a guard."""
    inside = min(index.high, size - 1) - max(index.low, 0) + 1
    return max(inside, 0) / (index.high - index.low + 1)


def require_only_at(
    visits: Iterable[Visit], positions: Mapping[Instruction, Index], what: str
) -> None:
    for visit in visits:
        if visit.op in positions and visit.position != positions[visit.op]:
            raise UnfitError(f"%{visit.op.name} is needed outside {what}")


def _across(user: Instruction, position: Index, forwards: bool) -> Index:
    """Carry a position over an edge of `FusionRegion.bijections`."""
    if keeps_position(user):
        return position
    dims, operand_dims = user.shape.dims, user.operands[0].shape.dims
    if user.opcode == "reverse":
        return linearize(mirrored(user, delinearize(position, dims)), dims)
    order = user.attr("dimensions")
    if forwards:
        index = delinearize(position, operand_dims)
        return linearize([index[n] for n in order], dims)
    return linearize(placed(len(dims), (order, delinearize(position, dims))), operand_dims)


def place(region: FusionRegion, seeds: Mapping[Instruction, Index]) -> dict[Instruction, Index]:
    """Spread positions from `seeds` to every op whose elements match theirs one to one. If the
    axes reach each element of a seed once, they reach each of such an op once."""
    places, pending = dict(seeds), deque(seeds)
    while pending:
        known = pending.popleft()
        for user, operand in region.bijections.get(known, ()):
            other = user if known is operand else operand
            if other not in places:
                position = _across(user, places[known], other is user)
                if len(position.text) <= LONGEST_TEXT:
                    places[other] = position
                    pending.append(other)
    return places


def stride_along(position: Index, along: Index) -> int:
    """Return how far the first step along an axis moves a position."""
    return position.evaluate({along.text: 1}) - position.evaluate({})


def linear_stride(position: Index, along: Index) -> int | None:
    """The same, if every step along the axis moves it equally far, and that is not 0."""
    stride = position.terms.get(next(iter(along.terms)), 0) if along.terms else 0
    return stride if stride and along.text not in (position - along * stride).symbols() else None


@lru_cache(4096)
def lane_stride(position: Index, along: Index, run: int) -> int | None:
    """Say how a position moves within aligned runs along an axis.

    The stride is 0 if the position stays put, 1 if it makes an aligned run too, and otherwise None.
    """
    if run == 1 or along.text not in position.symbols():
        return int(along.text in position.symbols())
    if (along.high + 1) % run:
        return None
    lane = axis("lane", run)
    moved = position.substitute({along: axis("run", (along.high + 1) // run) * run + lane})
    if lane.text not in moved.symbols():
        return 0
    first = moved - lane
    return 1 if first.is_multiple_of(run) and lane.text not in first.symbols() else None


def moves_in_runs(position: Index, along: Index, run: int) -> bool:
    return lane_stride(position, along, run) is not None


class Tile(NamedTuple):
    """The least box of evenly spaced elements that holds all that a block reads of an array.
    Its offsets are expressions of which block it is. Padding can take it past the edges."""

    offsets: Indices
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def __str__(self) -> str:
        sides = zip(self.sizes, self.strides, strict=True)
        return f"[{','.join(f'{n}' if step == 1 else f'{n} by {step}' for n, step in sides)}]"


def tile_of(position: Index, dims: Sequence[int], block: Mapping[Index, int]) -> Tile:
    """`block` gives a block's extent along some axes. It covers the whole of the others."""
    tiled = {a: n for a, n in block.items() if n <= a.high}
    numbers = {a: axis(f"{a}_tile", -(-(a.high + 1) // n)) for a, n in tiled.items()}
    if tiled:
        position = position.substitute(
            {a: numbers[a] * n + axis(f"{a}_in", n) for a, n in tiled.items()}
        )
    outer = {number.text for number in numbers.values()}
    offsets, sizes, strides = [], [], []
    for index in delinearize(position, dims):
        terms = index.terms.items()
        inner = Index(
            {
                a: c
                for a, c in terms
                if a.operator == "?" or not Index({a: 1}).symbols().keys() <= outer
            }
        )
        stride = math.gcd(*inner.terms.values()) or 1
        offsets.append(index - inner + inner.low)
        sizes.append((inner.high - inner.low) // stride + 1)
        strides.append(stride)
    return Tile(tuple(offsets), tuple(sizes), tuple(strides))


@lru_cache(4096)
def footprint(position: Index, dims: tuple[int, ...]) -> int:
    """Bound how many elements of an array a whole kernel reaches at this position."""
    return min(math.prod(tile_of(position, dims, {}).sizes), math.prod(position.symbols().values()))
