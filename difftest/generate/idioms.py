"""Motifs that array libraries emit for one line of a user's program."""

from ...ir import Builder, Shape, WindowDim
from ...ir.builder import scalar_computation
from ...ir.types import S32
from .draft import Draft, motif
from .indexing import index_type
from .reducers import init_for, monoid_for
from .relatives import partner
from .swarm import INTEGER, NUMBER, REAL
from .terms import MotifValue

_LONGEST_SEQUENCE = 1025


def _rows(d: Draft, count: int) -> MotifValue:
    """A column of row numbers, where negative ones count from the end."""
    shape = Shape(index_type(d), (d.size(40), 1))
    rows = MotifValue(d, d.indices(shape, max(0, count - 1)))
    return (rows + count).where(rows.test("LT", 0), rows) if d.chance(0.6) else rows


@motif("embedding segment-sum")
def _by_rows(d: Draft, name: str) -> None:
    table = MotifValue(d, d.operand(NUMBER, rank=1, most=d.room(1024)))
    if not table.shape.size or table.shape.size > 128 * table.dims[0]:
        return
    rows, rest = _rows(d, table.dims[0]), range(1, table.shape.rank)
    if name == "embedding":
        d.keep(
            d.b.op(
                "gather",
                table.op,
                rows.op,
                offset_dims=rest,
                collapsed_slice_dims=[0],
                start_index_map=[0],
                index_vector_dim=1,
                slice_sizes=[1, *table.dims[1:]],
            )
        )
        return
    opcode, element = d.pick(["add", "add", "maximum", "minimum"]), table.shape.type
    d.keep(
        d.b.op(
            "scatter",
            d.b.broadcast(init_for(d, opcode, element), table.dims) if d.chance(0.5) else table.op,
            rows.op,
            table.another([rows.dims[0], *table.dims[1:]]).op,
            update_window_dims=rest,
            inserted_window_dims=[0],
            scatter_dims_to_operand_dims=[0],
            index_vector_dim=1,
            to_apply=scalar_computation(opcode, element),
        )
    )


@motif("put-along-axis")
def _put_along_axis(d: Draft, _: str) -> None:
    """Scatters one element into each row, as the gradient of picking each row's label does."""
    x = MotifValue(d, d.operand(NUMBER, rank=1, most=d.room(1024)))
    if not x.shape.size:
        return
    axis, element = x.some_axis(), x.shape.type
    others = d.shuffled([n for n in range(x.shape.rank) if n != axis])
    rows, is_gradient = [x.dims[n] for n in others], d.chance(0.7)
    scattered = d.b.op(
        "scatter",
        d.splat(x.shape) if is_gradient else x.op,
        d.indices(Shape(index_type(d), (*rows, 1)), x.dims[axis] - 1),
        x.another(rows).op,
        update_window_dims=[],
        inserted_window_dims=[axis],
        scatter_dims_to_operand_dims=[axis],
        input_batching_dims=sorted(others),
        scatter_indices_batching_dims=[others.index(n) for n in sorted(others)],
        index_vector_dim=len(rows),
        to_apply=scalar_computation(monoid_for(d, element), element),
    )
    d.keep((x + x.of(scattered)).op if is_gradient else scattered)


@motif("running-total")
def _running_total(d: Draft, _: str) -> None:
    """A cumulative sum, maximum or the like, of a sequence that is long enough to split up."""
    length = d.long_size(_LONGEST_SEQUENCE)
    dims = d.shuffled([length, *d.dims(d.integer(0, 1), max(1, d.room(1024) // length))])
    x = d.like(Shape(d.element(REAL), tuple(dims)))
    running = WindowDim(length)._replace(**{d.pick(["low", "low", "high"]): length - 1})
    window = [running if n == dims.index(length) else WindowDim(1) for n in range(len(dims))]
    opcode = monoid_for(d, x.shape.type)
    init, combine = init_for(d, opcode, x.shape.type), scalar_computation(opcode, x.shape.type)
    d.keep(d.b.op("reduce-window", x, init, window=window, to_apply=combine))


@motif("floor-divide modulo")
def _floored(d: Draft, name: str) -> None:
    x = MotifValue(d, d.operand("signed"))
    y = x.of(d.splat(x.shape) if d.chance(0.6) else partner(d, x.op))
    rest = x.apply("remainder", y)
    differ = rest.test("LT", 0).test("NE", y.test("LT", 0)).apply("and", rest.test("NE", 0))
    truncated = rest if name == "modulo" else x / y
    d.keep((rest + y if name == "modulo" else truncated - 1).where(differ, truncated).op)


@motif("hash")
def _hash(d: Draft, _: str) -> None:
    """A round of a counter-based generator: add, rotate, mix."""
    x = MotifValue(d, d.operand(INTEGER, allowed=lambda t: t.bits >= 8))
    y, bits = x.another(), x.shape.type.bits
    turn = d.integer(0, bits)
    rotated = y.apply("shift-left", turn).apply("or", y.apply("shift-right-logical", bits - turn))
    d.keep((x + y).apply("xor", rotated).op)


@motif("triangle")
def _triangle(d: Draft, _: str) -> None:
    """A triangle or a diagonal of a matrix, and perhaps its sum."""
    x = MotifValue(d, d.operand(NUMBER, rank=2))
    rank = x.shape.rank
    rows = x.positions(S32, rank - 2) + d.pick([0, 0, 1, -1])
    kept = x.where(rows.test(d.pick(["GE", "LE", "EQ"]), x.positions(S32, rank - 1)), 0)
    d.keep((kept.reduced("add", kept.some_axis()) if d.chance(0.5) else kept).op)


@motif("roll difference")
def _shifted(d: Draft, name: str) -> None:
    x = MotifValue(d, d.operand(NUMBER, rank=1))
    axis = x.some_axis()
    size = x.dims[axis]
    cut = d.integer(0, size) if name == "roll" else min(1, size)
    head, tail = x.part(axis, 0, cut if name == "roll" else size - cut), x.part(axis, cut, size)
    d.keep((tail.joined(head, axis) if name == "roll" else tail - head).op)


@motif("top-by-sort")
def _top_by_sort(d: Draft, _: str) -> None:
    """Takes the first few indices of an argsort."""
    x = MotifValue(d, d.operand(REAL, rank=1, most=min(d.room(), 1 << 16)))
    axis, element, b = x.some_axis(), x.shape.type, Builder("before")
    arrays = [x.op, x.positions(S32, axis).op][: d.integer(1, 2)]
    left, right, *_rest = (b.parameter(Shape(a.shape.type)) for a in arrays for _ in range(2))
    order = {"type": "TOTALORDER"} if element.is_float and d.chance(0.6) else {}
    b.op("compare", left, right, direction=d.pick(["GT", "GT", "LT"]), **order)
    ranked = d.b.op("sort", *arrays, dimensions=[axis], is_stable=True, to_apply=b.build())
    limit = min(d.size(), x.dims[axis])
    start = min(limit, int(x.slips()))
    d.keep(*[d.b.slice(leaf, axis, start, limit) for leaf in d.b.leaves(ranked)])


@motif("variance")
def _variance(d: Draft, _: str) -> None:
    """Two reductions of one array."""
    x = MotifValue(d, d.operand(NUMBER, rank=1))
    axis = x.some_axis()
    mean, square = (y.reduced("add", axis) / (x.dims[axis] or 1) for y in (x, x * x))
    d.keep((square - mean * mean).op)
