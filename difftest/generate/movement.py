"""Steps for static data movement."""

from dataclasses import replace

from ...ir import Shape
from ...ir.shapes import Layout
from .draft import MOST_ELEMENTS, Draft, generates


def with_some_layout(d: Draft, shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(with_some_layout(d, element) for element in shape.elements)
    return replace(shape, layout=Layout(tuple(d.shuffled(range(shape.rank)))))


def _refactored(d: Draft, size: int) -> list[int]:
    dims = []
    for _ in range(d.random.randint(0, 3)):
        dims.append(d.random.choice([n for n in range(1, 65) if size % n == 0]))
        size //= dims[-1]
    return d.shuffled([*dims, size]) if dims or size != 1 else []


@generates("constant parameter")
def _fresh(d: Draft, _: str) -> None:
    d.keep(d.fresh(Shape(d.element(), d.dims())))


@generates("iota")
def _iota(d: Draft, _: str) -> None:
    dims = d.operand(rank=1).shape.dims
    d.keep(d.b.iota(d.element(), dims, d.random.randrange(len(dims))))


@generates("broadcast")
def _broadcast(d: Draft, _: str) -> None:
    x = d.operand(most=512)
    sizes = [*x.shape.dims, *d.dims(d.random.randint(0, 2), MOST_ELEMENTS // max(2, x.shape.size))]
    places = d.shuffled(range(len(sizes)))
    if d.chance(0.8):
        places[: x.shape.rank] = sorted(places[: x.shape.rank])
    dims = [sizes[places.index(axis)] for axis in range(len(sizes))]
    d.keep(d.b.op("broadcast", x, shape=x.shape.with_dims(dims), dimensions=places[: x.shape.rank]))


@generates("reshape")
def _reshape(d: Draft, _: str) -> None:
    x = d.operand()
    d.keep(d.b.op("reshape", x, shape=x.shape.with_dims(_refactored(d, x.shape.size))))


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


@generates("transpose")
def _transpose(d: Draft, _: str) -> None:
    x = d.operand(rank=2)
    d.keep(d.b.op("transpose", x, dimensions=d.shuffled(range(x.shape.rank))))


@generates("reverse")
def _reverse(d: Draft, _: str) -> None:
    x = d.operand(rank=1)
    d.keep(d.b.op("reverse", x, dimensions=d.subset(range(x.shape.rank), 0.7)))


@generates("slice")
def _slice(d: Draft, _: str) -> None:
    x, ranges = d.operand(rank=1), []
    for size in x.shape.dims:
        start = d.random.randint(0, max(0, size - 1)) // d.random.choice([1, 4, size + 1])
        limit = (
            size
            if d.chance(0.5)
            else d.random.randint(min(size, start + (not d.swarm.empty_arrays)), size)
        )
        ranges.append((start, limit, d.random.choice([1, 1, 1, 2, 3])))
    d.keep(d.b.op("slice", x, slice=ranges))


@generates("pad")
def _pad(d: Draft, _: str) -> None:
    x, padding = d.operand(rank=1, most=1024), []
    for size in x.shape.dims:
        low, high, interior = (
            d.random.randint(-3, 3),
            d.random.randint(-3, 3),
            d.random.choice([0, 0, 1, 2]),
        )
        shortfall = (not d.swarm.empty_arrays) - (low + high + size + max(size - 1, 0) * interior)
        padding.append(
            (low, high + max(0, shortfall), interior) if d.chance(1.5 / x.shape.rank) else (0, 0, 0)
        )
    d.keep(d.b.op("pad", x, d.like(x.shape.with_dims(())), padding=padding))


@generates("concatenate")
def _concatenate(d: Draft, _: str) -> None:
    x = d.operand(rank=1, most=1024)
    axis, dims = d.random.randrange(x.shape.rank), x.shape.dims
    others = [
        x
        if d.chance(0.3)
        else d.like(
            x.shape.with_dims((*dims[:axis], d.size(min(8, dims[axis] + 2)), *dims[axis + 1 :]))
        )
        for _ in range(d.random.choice([0, 1, 1, 1, 2, 3]))
    ]
    parts = [x, *others] * (9 if x.shape.size < 64 and d.chance(0.05) else 1)
    d.keep(d.b.op("concatenate", *d.shuffled(parts), dimensions=[axis]))
