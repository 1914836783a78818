"""Steps for reductions, pooling and batch normalisation."""

from typing import Any

from ...ir import Builder, Instruction, Shape, WindowDim
from ...ir.ops.rule import windowed_dims
from .choices import grouped
from .draft import Draft, generates, produces
from .reducers import arg_extreme, init_for, monoid_for, reducer
from .swarm import INTEGER, REAL

_LONGEST_SCAN = 2100


def _reduction(d: Draft, opcode: str, x: Instruction, **attributes: Any) -> None:
    if d.chance(0.15) and x.shape.dims and not x.shape.type.is_complex:
        labels = d.b.iota(d.element(INTEGER), x.shape.dims, d.below(x.shape.rank))
        operands = [x, labels, d.like(x.shape.with_dims(())), d.b.constant(0, labels.shape.type)]
        d.keep_some(
            d.b.op(
                opcode,
                *operands,
                to_apply=arg_extreme(d, x.shape.type, labels.shape.type),
                **attributes,
            )
        )
        return
    arrays = [
        x,
        *(d.like(x.shape.with_type(d.element())) for _ in range(d.pick([0] * 8 + [1, 1, 2]))),
    ]
    types = [array.shape.type for array in arrays]
    opcodes = [monoid_for(d, element) for element in types]
    inits = [init_for(d, *pair) for pair in zip(opcodes, types, strict=True)]
    combine = reducer(d, opcodes, types)
    if x.opcode in ("reduce", "reduce-window") and len(arrays) == 1 and d.chance(0.6):
        inits, combine = [x.operands[1]], x.attr("to_apply")  # The two could become one.
    d.keep_some(d.b.op(opcode, *arrays, *inits, to_apply=combine, **attributes))


@generates("reduce")
def _reduce(d: Draft, opcode: str) -> None:
    x = d.operand(rank=d.usually(0.95))
    with d.group():
        axes = d.subset(range(x.shape.rank)) or d.shuffled(range(x.shape.rank))[: d.usually(0.9)]
    _reduction(d, opcode, x, dimensions=d.shuffled(axes))


@produces("reduce")
def _reduced(d: Draft, opcode: str, shape: Shape) -> Instruction | None:
    if shape.size > 512:
        return None
    axis, combine = d.integer(0, shape.rank), monoid_for(d, shape.type)
    x = d.source(shape.with_dims((*shape.dims[:axis], d.size(8), *shape.dims[axis:])))
    init, computation = init_for(d, combine, shape.type), reducer(d, [combine], [shape.type])
    return d.b.op(opcode, x, init, dimensions=[axis], to_apply=computation)


@grouped
def window_dim(d: Draft, extent: int, dilate: bool = True, widest: int = 5) -> WindowDim:
    """A plain window with a few edge cases, since fast paths ask for the rest to be plain."""
    whole = min(max(extent, 1), widest)
    size = d.pick([1, 2, 2, 3, 3, whole, d.integer(1, whole)])
    w = WindowDim(size, d.pick([1, 1, 1, 2, 3, size]))
    if d.chance(0.25):
        w = w._replace(low=(size - 1) // 2, high=size // 2)
    elif d.chance(0.5):
        low, high = (d.pick([0, 1, 2, size, -1, -2]) for _ in range(2))
        w = w._replace(low=low, high=high)
    for name in d.subset(["base_dilation", "window_dilation"], 0.25 * dilate):
        w = w._replace(**{name: d.pick([2, 2, 3])})
    while windowed_dims([extent], [w]) == [0] and not d.swarm.empty_arrays:
        w = w._replace(high=w.high + 1)
    return w


@grouped
def _window(d: Draft, dims: tuple[int, ...], dilate: bool) -> list[WindowDim]:
    moving = d.shuffled(range(len(dims)))[: d.integer(1, 2)]
    return [
        window_dim(d, size, dilate, 40 if len(moving) == 1 else 5)
        if axis in moving
        else WindowDim(1)
        for axis, size in enumerate(dims)
    ]


@generates("reduce-window")
def _reduce_window(d: Draft, opcode: str) -> None:
    x = d.operand(rank=1, most=min(d.room(1200), 1 << 16))
    window, axis = _window(d, x.shape.dims, dilate=True), d.below(x.shape.rank)
    if d.chance(0.35) and 0 < (size := x.shape.dims[axis]) <= _LONGEST_SCAN:
        running = (
            WindowDim(size, low=size - 1) if d.usually(0.6) else WindowDim(size, high=size - 1)
        )
        if d.chance(0.35):  # Nearly a scan.
            name = d.pick(["size", "stride", "low", "high", "window_dilation"])
            running = running._replace(**{name: getattr(running, name) + 1})
        window = [running if n == axis else WindowDim(1) for n in range(x.shape.rank)]
    _reduction(d, opcode, x, window=window)


@generates("select-and-scatter")
def _select_and_scatter(d: Draft, opcode: str) -> None:
    x = d.operand(REAL, rank=1, most=1024)
    window, scalar, select = (
        _window(d, x.shape.dims, dilate=False),
        x.shape.with_dims(()),
        Builder("select"),
    )
    select.compare(
        select.parameter(scalar),
        d.pick(["GE", "GE", "LE", "GT", "LT"]),
        select.parameter(scalar),
    )
    source, combine = (
        d.like(x.shape.with_dims(windowed_dims(x.shape.dims, window))),
        monoid_for(d, scalar.type),
    )
    computations: dict[str, Any] = {
        "select": select.build(),
        "scatter": reducer(d, [combine], [scalar.type]),
    }
    d.keep(
        d.b.op(opcode, x, source, init_for(d, combine, scalar.type), window=window, **computations)
    )


@generates("batch-norm-inference batch-norm-training batch-norm-grad")
def _batch_norm(d: Draft, opcode: str) -> None:
    x = d.operand("float", rank=2, most=1024, allowed=lambda t: t.bits >= 16)
    feature = d.below(x.shape.rank)
    first, second, third, fourth = (
        d.like(x.shape.with_dims([x.shape.dims[feature]])) for _ in range(4)
    )
    rest = {
        "batch-norm-training": lambda: [first, second],
        "batch-norm-inference": lambda: [first, second, third, d.b.op("abs", fourth)],
        "batch-norm-grad": lambda: [first, second, d.b.op("abs", third), d.like(x.shape)],
    }[opcode]()
    epsilon = d.pick([1e-5, 0.001, 0.5])
    d.keep_some(d.b.op(opcode, x, *rest, epsilon=epsilon, feature_index=feature))
