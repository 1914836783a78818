"""Steps for reductions, pooling and batch normalisation."""

from typing import Any

from ...ir import Builder, Instruction, WindowDim
from ...ir.ops.rule import windowed_dims
from .draft import INTEGER, REAL, Draft, generates
from .reducers import arg_extreme, init_for, monoid_for, reducer


def _reduction(d: Draft, opcode: str, x: Instruction, **attributes: Any) -> None:
    if x.shape.dims and not x.shape.type.is_complex and d.chance(0.15):
        labels = d.b.iota(d.element(INTEGER), x.shape.dims, d.random.randrange(x.shape.rank))
        operands = [x, labels, d.like(x.shape.with_dims(())), d.b.constant(0, labels.shape.type)]
        d.keep(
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
        *(
            d.like(x.shape.with_type(d.element()))
            for _ in range(d.random.choice([0, 0, 0, 0, 1, 2]))
        ),
    ]
    types = [array.shape.type for array in arrays]
    opcodes = [monoid_for(d, element) for element in types]
    inits = [init_for(d, *pair) for pair in zip(opcodes, types, strict=True)]
    d.keep(d.b.op(opcode, *arrays, *inits, to_apply=reducer(d, opcodes, types), **attributes))


@generates("reduce")
def _reduce(d: Draft, opcode: str) -> None:
    x = d.operand(rank=d.chance(0.95))
    axes = d.subset(range(x.shape.rank)) or d.shuffled(range(x.shape.rank))[: d.chance(0.9)]
    _reduction(d, opcode, x, dimensions=d.shuffled(axes))


def window_dim(d: Draft, extent: int, dilate: bool = True) -> WindowDim:
    size = d.random.randint(1, 3)
    pads = [d.random.choice([0, 0, 1, 2, -1]) for _ in range(2)]
    dilations = [d.random.choice([1, 1, 1, 2, 3]) if dilate else 1 for _ in range(2)]
    w = WindowDim(size, d.random.choice([1, 1, 2, 3]), pads[0], pads[1], dilations[0], dilations[1])
    while windowed_dims([extent], [w]) == [0] and not d.swarm.empty_arrays:
        w = w._replace(high=w.high + 1)
    return w


def _window(d: Draft, dims: tuple[int, ...], dilate: bool) -> list[WindowDim]:
    moving = d.shuffled(range(len(dims)))[: d.random.randint(1, 2)]
    return [
        window_dim(d, size, dilate) if axis in moving else WindowDim(1)
        for axis, size in enumerate(dims)
    ]


@generates("reduce-window")
def _reduce_window(d: Draft, opcode: str) -> None:
    x = d.operand(rank=1, most=1200)
    window, axis = _window(d, x.shape.dims, dilate=True), d.random.randrange(x.shape.rank)
    if (size := x.shape.dims[axis]) and d.chance(0.4):
        running = WindowDim(size, low=size - 1) if d.chance(0.6) else WindowDim(size, high=size - 1)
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
        d.random.choice(["GE", "GE", "LE", "GT"]),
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
    feature = d.random.randrange(x.shape.rank)
    first, second, third, fourth = (
        d.like(x.shape.with_dims([x.shape.dims[feature]])) for _ in range(4)
    )
    rest = {
        "batch-norm-training": lambda: [first, second],
        "batch-norm-inference": lambda: [first, second, third, d.b.op("abs", fourth)],
        "batch-norm-grad": lambda: [first, second, d.b.op("abs", third), d.like(x.shape)],
    }[opcode]()
    d.keep(
        d.b.op(opcode, x, *rest, epsilon=d.random.choice([1e-5, 0.001, 0.5]), feature_index=feature)
    )
