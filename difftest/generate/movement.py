"""Steps for static data movement."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ...ir import Instruction, Shape
from ...ir.shapes import Layout
from .choices import grouped
from .draft import Draft, ancestors, generates, produces
from .relatives import partner


def with_some_layout(d: Draft, shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(with_some_layout(d, element) for element in shape.elements)
    return replace(shape, layout=Layout(tuple(d.shuffled(range(shape.rank)))))


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return shape.with_dims((*shape.dims[:axis], size, *shape.dims[axis + 1 :]))


def divisor(d: Draft, size: int, most: int = 64) -> int:
    return d.pick([n for n in range(1, most + 1) if size % n == 0])


@grouped
def _refactored(d: Draft, size: int) -> list[int]:
    dims = []
    for _ in range(d.integer(0, 3)):
        dims.append(divisor(d, size))
        size //= dims[-1]
    return d.shuffled([*dims, size]) if dims or size != 1 else []


@grouped
def _regrouped(d: Draft, shape: Shape) -> list[int]:
    """Reshapes as programs do: adds or drops a unit dimension, merges two, or splits one."""
    dims, habit = list(shape.dims), d.pick(["unit", "merge", "split", "any"])
    axis = d.below(len(dims) or 1)
    if habit == "unit" and 1 in dims and d.chance(0.6):
        dims.remove(1)
    elif habit == "unit":
        dims.insert(d.integer(0, len(dims)), 1)
    elif habit == "merge" and axis:
        dims[axis - 1 : axis + 1] = [dims[axis - 1] * dims[axis]]
    elif habit == "split" and dims:
        factor = divisor(d, dims[axis])
        dims[axis : axis + 1] = d.shuffled([factor, dims[axis] // factor])
    else:
        dims = _refactored(d, shape.size)
    return dims


@generates("constant parameter")
def _fresh(d: Draft, _: str) -> None:
    d.keep(d.fresh(Shape(d.element(), d.dims())))


@generates("iota")
def _iota(d: Draft, _: str) -> None:
    x = d.recent(lambda s: s.rank > 0)
    dims = x.shape.dims if x else d.dims(d.integer(1, 3))
    d.keep(d.b.iota(d.element(), dims, d.below(len(dims))))


@produces("iota")
def _positions(d: Draft, _: str, shape: Shape) -> Instruction | None:
    return d.b.iota(shape.type, shape.dims, d.below(shape.rank)) if shape.dims else None


@generates("broadcast")
def _broadcast(d: Draft, _: str) -> None:
    x = d.operand(most=d.room(512))
    added = d.dims(d.pick([0, 1, 1, 1, 2]), d.room() // max(2, x.shape.size))
    sizes = [*x.shape.dims, *added]
    places = d.shuffled(range(len(sizes)))
    if d.usually(0.7 if added else 0.2):  # Else it also transposes.
        places[: x.shape.rank] = sorted(places[: x.shape.rank])
    dims = [sizes[places.index(axis)] for axis in range(len(sizes))]
    d.keep(d.b.op("broadcast", x, shape=x.shape.with_dims(dims), dimensions=places[: x.shape.rank]))


@produces("broadcast")
def _broadcast_result(d: Draft, _: str, shape: Shape) -> Instruction | None:
    if not shape.dims:
        return None
    axes = d.shuffled(range(shape.rank))[: d.below(shape.rank)]
    axes = sorted(axes) if d.usually(0.8) else axes
    return d.b.broadcast(d.source(shape.with_dims(shape.dims[n] for n in axes)), shape.dims, axes)


@generates("reshape")
def _reshape(d: Draft, _: str) -> None:
    x = d.operand()
    earlier = [y.shape.dims for y in ancestors(x) if y.shape.size == x.shape.size]
    earlier = [dims for dims in earlier if dims != x.shape.dims]
    dims = d.pick(earlier) if d.chance(0.4) and earlier else _regrouped(d, x.shape)
    d.keep(d.b.op("reshape", x, shape=x.shape.with_dims(dims)))


@produces("reshape")
def _reshaped(d: Draft, _: str, shape: Shape) -> Instruction:
    return d.b.reshape(d.source(shape.with_dims(_regrouped(d, shape))), shape.dims)


@generates("copy bitcast")
def _relayout(d: Draft, opcode: str) -> None:
    x = d.operand()
    x = d.b.op("copy", x, shape=with_some_layout(d, x.shape))
    if opcode == "bitcast":
        element = d.element(allowed=lambda t: t.bits == x.shape.type.bits and t.kind != "pred")
        element = element if element.bits == x.shape.type.bits > 1 else x.shape.type
        x = d.b.op(
            "bitcast",
            x,
            shape=with_some_layout(d, Shape(element, tuple(_refactored(d, x.shape.size)))),
        )
    d.keep(x)


def _permutation(d: Draft, rank: int) -> list[int]:
    order = d.shuffled(range(rank))
    return order[::-1] if order == sorted(order) and d.usually(0.9) else order


@generates("transpose")
def _transpose(d: Draft, _: str) -> None:
    x = d.operand(rank=2)
    d.keep(d.b.op("transpose", x, dimensions=_permutation(d, x.shape.rank)))


@produces("transpose")
def _transposed(d: Draft, _: str, shape: Shape) -> Instruction | None:
    if shape.rank < 2:
        return None
    order = _permutation(d, shape.rank)
    dims = [shape.dims[order.index(axis)] for axis in range(shape.rank)]
    return d.b.transpose(d.source(shape.with_dims(dims)), order)


def _reversed(d: Draft, x: Instruction) -> Instruction:
    axes = d.subset(range(x.shape.rank), 0.7)
    return d.b.op("reverse", x, dimensions=d.shuffled(axes))


@generates("reverse")
def _reverse(d: Draft, _: str) -> None:
    d.keep(_reversed(d, d.operand(rank=1)))


@generates("shuffle")
def _shuffle(d: Draft, opcode: str) -> None:
    x = d.operand(rank=1)
    axes = d.shuffled(range(x.shape.rank))[: d.integer(1, x.shape.rank)]
    shifts = [d.integer(-1 - x.shape.dims[axis], 1 + x.shape.dims[axis]) for axis in axes]
    d.keep(d.b.op(opcode, x, dimensions=axes, mode="rotate", shifts=shifts))


@produces("reverse")
def _reversal(d: Draft, _: str, shape: Shape) -> Instruction | None:
    return _reversed(d, d.source(shape)) if shape.dims else None


def seams(x: Instruction, axis: int) -> list[int]:
    """The ends of a dimension, and the places along it where the parts of `x` meet."""
    size, inner = x.shape.dims[axis], []
    if x.opcode == "pad":
        low, high, _ = x.attr("padding")[axis]
        inner = [low, size - high]
    elif x.opcode == "concatenate" and x.attr("dimensions") == (axis,):
        inner = list(itertools.accumulate(part.shape.dims[axis] for part in x.operands))
    return sorted({0, size, *(place for place in inner if 0 < place < size)})


@grouped
def _slice_range(d: Draft, x: Instruction, axis: int) -> tuple[int, int, int]:
    size, marks = x.shape.dims[axis], seams(x, axis)
    if d.usually(0.3 * (x.shape.rank > 1)):
        return 0, size, 1
    if d.chance(0.7) and len(marks) > 2:
        ends = [mark + d.pick([0, 0, 0, 1, -1]) for mark in d.shuffled(marks)[:2]]
    else:
        ends = [d.pick([end, d.integer(0, size)]) for end in (0, size)]
    start, limit = sorted(min(max(end, 0), size) for end in ends)
    if size and (d.chance(0.1) or (start == limit and not d.swarm.empty_arrays)):
        start = min(start, size - 1)
        limit = start + 1
    return start, limit, d.pick([1, 1, 1, 1, 2, 2, 3, 5])


@generates("slice")
def _slice(d: Draft, _: str) -> None:
    x = d.operand(rank=1)
    d.keep(d.b.op("slice", x, slice=[_slice_range(d, x, axis) for axis in range(x.shape.rank)]))


@produces("slice")
def _sliced(d: Draft, _: str, shape: Shape) -> Instruction | None:
    if not shape.dims:
        return None
    axis, start, stride = d.below(shape.rank), *d.pick([(0, 1), (1, 1), (1, 2)])
    limit = start + shape.dims[axis] * stride
    x = d.source(with_size(shape, axis, limit + d.integer(not start, 2)))
    ranges = [(start, limit, stride) if n == axis else (0, m, 1) for n, m in enumerate(shape.dims)]
    return d.b.op("slice", x, slice=ranges)


@grouped
def _padding_value(d: Draft, shape: Shape) -> Instruction:
    if d.usually(0.35) and not shape.type.name.endswith("fnu"):
        return d.b.constant(0, shape.type)
    return (d.splat if d.chance(0.5) else d.fresh)(shape.with_dims(()))


@grouped
def _edges(d: Draft, size: int, least: int, gaps: Sequence[int], share: float) -> tuple[int, ...]:
    if not d.chance(share):
        return 0, 0, 0
    low, high = (d.integer(least, 3) * d.usually(0.75) for _ in range(2))
    interior = d.pick(gaps)
    shortfall = (not d.swarm.empty_arrays) - (low + high + size + max(size - 1, 0) * interior)
    return low, high + max(0, shortfall), interior


@generates("pad")
def _pad(d: Draft, _: str) -> None:
    x = d.operand(rank=1, most=d.room(1024))
    least, gaps = d.pick([0, -3, -3]), d.pick([[0], [0], [0, 1, 1, 2]])
    with d.group():
        padding = [_edges(d, size, least, gaps, 1.5 / x.shape.rank) for size in x.shape.dims]
    again = x.opcode == "pad" and d.chance(0.6)
    value = x.operands[1] if again else _padding_value(d, x.shape)
    d.keep(d.b.op("pad", x, value, padding=padding))


@produces("pad")
def _padded(d: Draft, _: str, shape: Shape) -> Instruction | None:
    if not shape.dims or not shape.size:
        return None
    axis, interior = d.below(shape.rank), d.pick([0, 0, 0, 1])
    size = max(1, (shape.dims[axis] - d.integer(-1, 3)) // (interior + 1))
    low = d.integer(-1, 2)
    high = shape.dims[axis] - low - size - (size - 1) * interior
    padding = [(low, high, interior) if n == axis else (0, 0, 0) for n in range(shape.rank)]
    x = d.source(with_size(shape, axis, size))
    return d.b.op("pad", x, _padding_value(d, shape), padding=padding)


@grouped
def _pieces(d: Draft, x: Instruction, axis: int) -> list[Instruction]:
    """Cuts `x` along an axis, with some pieces overlapping, strided or out of order."""
    size = x.shape.dims[axis]
    cuts = sorted({0, size, *(d.integer(0, size) for _ in range(d.integer(1, 3)))})
    pieces = []
    for start, limit in itertools.pairwise(cuts):
        ranges = [(0, n, 1) for n in x.shape.dims]
        ranges[axis] = (max(0, start - d.chance(0.15)), limit, 1 + d.chance(0.2))
        pieces.append(d.b.op("slice", x, slice=ranges))
    return d.shuffled(pieces) if d.chance(0.4) else pieces


@generates("concatenate")
def _concatenate(d: Draft, _: str) -> None:
    x = d.operand(rank=1, most=d.room(1024))
    axis = d.below(x.shape.rank)
    if d.chance(0.2) and x.shape.dims[axis] > 1 and d.allows("slice"):
        d.keep(d.b.op("concatenate", *_pieces(d, x, axis), dimensions=[axis]))
        return
    with d.group():
        others = [
            partner(d, x)
            if d.chance(0.4)
            else d.like(with_size(x.shape, axis, d.size(min(8, x.shape.dims[axis] + 2))))
            for _ in range(d.pick([1, 1, 1, 1, 1, 0, 2, 2, 3]))
        ]
    parts = [x, *others] * (9 if x.shape.size < 64 and d.chance(0.05) else 1)
    d.keep(d.b.op("concatenate", *d.shuffled(parts), dimensions=[axis]))


@produces("concatenate")
def _joined(d: Draft, _: str, shape: Shape) -> Instruction | None:
    axes = [axis for axis, size in enumerate(shape.dims) if size > 1]
    if not axes:
        return None
    axis = d.pick(axes)
    first = d.integer(1, shape.dims[axis] - 1)
    parts = [with_size(shape, axis, size) for size in (first, shape.dims[axis] - first)]
    return d.b.op(
        "concatenate",
        *[d.splat(part) if d.chance(0.25) else d.source(part) for part in parts],
        dimensions=[axis],
    )
