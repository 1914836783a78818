"""Which loops of an op can be shared among devices, as its indexing map shows.

An op is a nest of loops: one for each dimension of its result, then those that it reduces over. A
split of each loop is its *work*. The map says which dimensions of the operands follow each loop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ...ir import Computation, Instruction, Shape, WindowDim
from ...ir.builder import has_effect
from ...ir.ops.indexing import GATHER_ATTRIBUTES, SCATTER_ATTRIBUTES
from ...ir.types import PRED, ElementType
from ..analysis import products
from ..analysis.indexing import ZERO, Index, delinearize, linearize
from ..analysis.maps import MAPS, MOVES, Read, keeps_position, reads_of
from ..analysis.monoids import monoid_opcodes
from .tilings import WHOLE, Split, Tiling, whole, with_split

PRODUCTS = ("dot", "convolution")
MADE_IN_PLACE = ("broadcast", "iota")
"""Any part of their result can be made on any device."""


class Reach(NamedTuple):
    """Trip `i` reads from `stride × i + low` to `stride × i + high` of the dilated dimension."""

    stride: int
    low: int
    high: int
    dilation: int


class Link(NamedTuple):
    """A dimension of an operand that follows a loop."""

    operand: int
    axis: int
    loop: int
    reach: Reach | None = None
    """It is None if trip `i` reads element `i`."""


@dataclass(frozen=True)
class LoopNest:
    operands: tuple[Shape, ...]
    sizes: tuple[int, ...]
    """The sizes of the loops."""
    rank: int
    """The loops past these are reduced over."""
    links: tuple[Link, ...]
    free: frozenset[int]
    """The loops that may be split."""
    regroups: bool = False
    """It is a reshape, so several dimensions may follow one loop, or one several."""

    def operand_tiling(self, n: int, work: Tiling) -> Tiling:
        dims = self.operands[n].dims
        tiling = self._unlinked(work, self.sizes, dims, "loop") if self.regroups else None
        tiling = tiling or whole(len(dims))
        for link in self.links:
            if link.operand == n:
                tiling = with_split(tiling, link.axis, work[link.loop])
        return tiling

    def work_of_operand(self, n: int, tiling: Tiling) -> Tiling:
        """The work that would leave as much as it can of this operand where it is."""
        dims = self.operands[n].dims
        work = self._unlinked(tiling, dims, self.sizes, "axis") if self.regroups else None
        work = work or whole(len(self.sizes))
        for link in self.links:
            if link.operand == n:
                work = with_split(work, link.loop, tiling[link.axis])
        return work

    def work_of_result(self, tiling: Tiling) -> Tiling:
        if self.regroups:
            return self.work_of_operand(0, self.operand_tiling(0, tiling))
        splits = (*tiling, *whole(len(self.sizes) - self.rank))
        return tuple(split if loop in self.free else WHOLE for loop, split in enumerate(splits))

    def _unlinked(
        self, tiling: Tiling, source: tuple[int, ...], target: tuple[int, ...], side: str
    ) -> Tiling:
        for link in self.links:
            tiling = with_split(tiling, getattr(link, side), WHOLE)
        return _reshaped(tiling, source, target)


def _exactly_reshaped(
    tiling: Tiling, source: tuple[int, ...], target: tuple[int, ...]
) -> Tiling | None:
    """Puts `tile × size + offset` through the map, and sees if that has the same form."""
    if any(size % split.parts for split, size in zip(tiling, source, strict=True)):
        return None
    index = [
        Index.symbol(f"tile{axis}", 0, split.parts - 1) * split.tile(size)
        + Index.symbol(f"offset{axis}", 0, split.tile(size) - 1)
        for axis, (split, size) in enumerate(zip(tiling, source, strict=True))
    ]
    devices = range(max(len(split.places) for split in tiling))
    tiles = [{f"tile{axis}": s.place(d) for axis, s in enumerate(tiling)} for d in devices]
    found = []
    for i, size in zip(delinearize(linearize(index, source), target), target, strict=True):
        kinds = {a: {name[0] for name in Index({a: 1}).symbols()} for a in i.terms}
        start = Index({atom: c for atom, c in i.terms.items() if kinds[atom] == {"t"}})
        length, starts = (i - start).high + 1, [start.evaluate(own) for own in tiles]
        split = Split.of(first // length for first in starts)
        is_mixed = any(len(kind) > 1 for kind in kinds.values())
        if is_mixed or split.parts * length != size or any(first % length for first in starts):
            return None
        found.append(split)
    return tuple(found)


@lru_cache(4096)
def _reshaped(tiling: Tiling, source: tuple[int, ...], target: tuple[int, ...]) -> Tiling:
    """Return as much of a tiling as survives a reshape with no data moving."""
    kept, found = whole(len(source)), whole(len(target))
    for axis, finest in enumerate(tiling):
        for split in finest.majors()[:-1]:
            if result := _exactly_reshaped(with_split(kept, axis, split), source, target):
                kept, found = with_split(kept, axis, split), result
                break
    return found


class _Loops:
    """The symbols that a map is applied to."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.offsets: list[Read] = []

    def new(self, size: int) -> Index:
        self.sizes.append(size)
        return Index.symbol(f"{len(self.sizes) - 1}", 0, size - 1)

    def step(self, *sizes: int) -> Index:
        return linearize([self.new(size) for size in sizes], sizes)

    def start(self, read: Read, limit: int) -> Index:
        self.offsets.append(read)
        return Index.unknown(f"start{len(self.offsets)}", limit, ZERO)


def _loops_in(index: Index) -> set[int]:
    return set(map(int, index.symbols()))


def _is_affine(index: Index) -> bool:
    return all(atom.dividend is None for atom in index.terms)


def _reach(op: Instruction, read: Read, axis: int, loop: int) -> Reach | None:
    """A guard holds the index as it is before dilation is undone."""
    size, guards = (
        read.operand.shape.dims[axis],
        [g for g in read.guards if loop in _loops_in(g[0])],
    )
    index, extent = guards[0] if guards else (read.index[axis], size)
    if not _is_affine(index) or not (guards or op.opcode in MOVES):
        return None
    ((atom, stride),) = ((a, c) for a, c in index.terms.items() if a.text == str(loop))
    rest = Index({**index.terms, atom: 0}, index.constant)
    return Reach(stride, rest.low, rest.high, (extent - 1) // (size - 1) if size > 1 else 1)


def _whole_axes(op: Instruction) -> Sequence[int] | None:
    """Return the dimensions that an op with its own kernel, and so no map, needs whole."""
    rank = op.operands[0].shape.rank if op.operands else 0
    match op.opcode:
        case "sort":
            return op.attr("dimensions")
        case "topk":
            return [rank - 1]
        case "cholesky" | "triangular-solve":
            return [rank - 2, rank - 1]
        case "fft":
            return range(rank - len(op.attr("fft_length")), rank)
        case "select-and-scatter":
            return [axis for axis, w in enumerate(op.attr("window")) if w != WindowDim(1)]
    return None


def _reads(op: Instruction, loops: _Loops) -> list[Read]:
    index = tuple(map(loops.new, op.shape.leaves()[0].dims))
    if (axes := _whole_axes(op)) is None:
        return reads_of(op, index, loops) + loops.offsets
    index = tuple(ZERO if axis in axes else i for axis, i in enumerate(index))
    return [Read(x, index[: x.shape.rank]) for x in op.operands]


def _links(op: Instruction, read: Read, sizes: Sequence[int]) -> Iterator[Link]:
    n = op.operands.index(read.operand)
    for axis, (index, size) in enumerate(zip(read.index, read.operand.shape.dims, strict=True)):
        # Of a window and its positions, the longer loop is the one worth splitting.
        loop = max(sorted(_loops_in(index)), key=sizes.__getitem__, default=None)
        if loop is not None and index.text == str(loop) and size == sizes[loop]:
            yield Link(n, axis, loop)
        elif loop is not None and (reach := _reach(op, read, axis, loop)):
            needs_all = reach.high - reach.low >= (size - 1) * reach.dilation + 1
            yield from () if needs_all else [Link(n, axis, loop, reach)]


def combiner(reducer: Computation) -> list[str] | None:
    """The opcodes of a reducer, if it has identities. A complex 1 is none beside an infinity."""
    opcodes = monoid_opcodes(reducer)
    is_complex = any(p.shape.type.is_complex for p in reducer.parameters)
    return None if is_complex and opcodes and set(opcodes) != {"add"} else opcodes


def _can_reduce_in_parts(op: Instruction) -> bool:
    if op.opcode in PRODUCTS:  # A conversion to an integer would saturate each part by itself.
        summed = products.contraction_of(op).accumulator
        return op.shape.type.kind == summed.kind or summed.kind == "unsigned"
    return op.opcode == "reduce"


def _can_be_picked(element: ElementType) -> bool:
    """Say whether adding zeros to a value's bits gives the value back."""
    return element is PRED or (element.bits >= 8 and not element.is_complex)


def _from_map(op: Instruction) -> LoopNest:
    loops, links, stuck = _Loops(), dict[Link, None](), set[int]()
    reads, rank = _reads(op, loops), op.shape.leaves()[0].rank
    for read in reads:
        own = list(_links(op, read, loops.sizes))
        if op.opcode == "reduce-window" and not combiner(op.attr("to_apply")):
            own = [link for link in own if not link.reach]  # Nothing could stand for the padding.
        links |= dict.fromkeys(own)
        linked = {link.axis: link.loop for link in own}
        if op.opcode != "dynamic-update-slice":  # Each device finds its own part of an update.
            stuck.update(*(_loops_in(i) - {linked.get(a)} for a, i in enumerate(read.index)))
            stuck.update(*(_loops_in(i) - set(linked.values()) for i, _ in read.guards))
    if not _can_reduce_in_parts(op):
        stuck.update(range(rank, len(loops.sizes)))
    if op.opcode in ("gather", "dynamic-slice"):
        # To look up one element is to reduce over all, with the others masked.
        for axis, i in enumerate(reads[0].index):
            if not (i.is_known or i.symbols()):
                loops.new(op.operands[0].shape.dims[axis])
                links[Link(0, axis, len(loops.sizes) - 1)] = None
    free = set(range(rank)) if op.opcode in MADE_IN_PLACE else {x.loop for x in links} - stuck
    shapes = tuple(x.shape for x in op.operands)
    kept = tuple(link for link in links if link.loop in free)
    return LoopNest(shapes, tuple(loops.sizes), rank, kept, frozenset(free), op.opcode == "reshape")


def _of_scatter(op: Instruction) -> LoopNest:
    """A scatter is a gather run backwards, in which the updates are the gather's result."""
    count = len(op.operands) // 2
    x, indices, update = op.operands[0], op.operands[count], op.operands[-1]
    window = (update.shape.dims[axis] for axis in op.attr("update_window_dims"))
    dropped = op.attr("inserted_window_dims") + op.attr("input_batching_dims")
    attributes = {
        **dict(zip(GATHER_ATTRIBUTES, map(op.attr, SCATTER_ATTRIBUTES), strict=True)),
        "index_vector_dim": op.attr("index_vector_dim"),
        "slice_sizes": [1 if axis in dropped else next(window) for axis in range(x.shape.rank)],
    }
    gather = _from_map(Instruction(op.name, "gather", update.shape, (x, indices), attributes))
    rank, of_array = x.shape.rank, [link for link in gather.links if link.operand == 0]
    loops = {link.loop: link.axis for link in of_array if not link.reach}
    if count == 1 and combiner(op.attr("to_apply")):
        loops |= {n: rank + n for n in gather.free - {link.loop for link in of_array}}
    links = [Link(n, a, a) for n in range(count) for a in loops.values() if a < rank]
    links += [Link(count, a, loops[n]) for side, a, n, _ in gather.links if side and n in loops]
    for n in range(count + 1, len(op.operands)):
        links += [Link(n, axis, loops[axis]) for axis in range(gather.rank) if axis in loops]
    shapes, sizes = tuple(y.shape for y in op.operands), x.shape.dims + update.shape.dims
    return LoopNest(shapes, sizes, rank, tuple(links), frozenset(loops.values()))


def _only(rule: LoopNest, loops: frozenset[int]) -> LoopNest:
    return replace(rule, free=loops, links=tuple(x for x in rule.links if x.loop in loops))


def rule_of(op: Instruction) -> LoopNest | None:
    """Return the op's rule, or None if it must run whole on every device."""
    has_map = op.opcode in MOVES or op.opcode in MAPS or keeps_position(op)
    if not (has_map or op.opcode in ("iota", "scatter") or _whole_axes(op) is not None):
        return None
    shapes = [leaf for x in (op, *op.operands) for leaf in x.shape.leaves()]
    if any(not shape.is_array or shape.dynamic or not shape.size for shape in shapes):
        return None
    # A loop might never end on what a tile's padding holds.
    if has_effect(op) or any(x.opcode == "while" for callee in op.called for x in callee.walk()):
        return None
    if op.attr("sparsity_config") or op.attr("block_scaling_config"):
        return None
    # A map names operands by identity, and one may be given twice.
    op = replace(op, operands=tuple(Instruction("", "parameter", x.shape) for x in op.operands))
    if op.opcode == "scatter":
        return _of_scatter(op)
    rule = _from_map(op)
    if op.opcode in ("gather", "dynamic-slice") and not _can_be_picked(op.shape.type):
        return _only(rule, rule.free.intersection(range(rule.rank)))
    return rule


def identity_rule(shape: Shape) -> LoopNest:
    axes = range(shape.rank)
    links = tuple(Link(0, axis, axis) for axis in axes)
    return LoopNest((shape,), shape.dims, shape.rank, links, frozenset(axes))
