"""Reductions and pooling: the serial form for one element, and the expansions that lead to it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.builder import scalar_computation
from ...ir.types import F32, ElementType
from ..analysis import marks
from ..analysis.indexing import Index, Indices, delinearize, linearize
from ..analysis.maps import reduced_index, reduced_length, window_source
from ..analysis.monoids import combining_opcodes
from ..codegen.code import holds
from ..codegen.elements import Elements, emits, together
from ..codegen.scalars import is_narrow_float, working_type
from ..options import Options
from .expanders import apply, compare, expands, index_type, positions
from .indexing import flat_scatter


def _arrays(op: Instruction) -> tuple[Instruction, ...]:
    return op.operands[: len(op.operands) // 2]


def inits_of(e: Elements, op: Instruction) -> list[str]:
    return [e.at(init) for init in op.operands[len(op.operands) // 2 :]]


def reduced_elements(e: Elements, op: Instruction, output: Index, step: Index) -> list[str]:
    index = reduced_index(op, output, step)
    return [e.at(x, index) for x in _arrays(op)]


def reduced_lanes(op: Instruction, lanes: Sequence[tuple[Elements, Index, Index]]) -> list[Any]:
    """`reduced_elements` for each of several frames, outputs and steps."""
    indexed = [(e, reduced_index(op, output, step)) for e, output, step in lanes]
    return list(zip(*(together(x, indexed) for x in _arrays(op)), strict=True))


def _fold(
    e: Elements, op: Instruction, count: int, visit: Callable[[Index, Callable[..., None]], None]
) -> Any:
    totals = e.variables([x.shape.type for x in _arrays(op)], inits_of(e, op))

    def add(values: Sequence[str]) -> None:
        e.code.assign(totals, e.combine(op.attr("to_apply"), e.current(totals), values))

    with e.code.loop(count, unroll=count if count <= 4 else 1) as step:
        visit(step, add)
    return op.shape.nest(totals)


@emits("reduce")
def _reduce(e: Elements, op: Instruction, index: Indices) -> Any:
    output = linearize(index, op.shape.leaves()[0].dims)
    return _fold(
        e, op, reduced_length(op), lambda step, add: add(reduced_elements(e, op, output, step))
    )


@emits("reduce-window")
def _reduce_window(e: Elements, op: Instruction, index: Indices) -> Any:
    window = op.attr("window")
    sizes = [w.size for w in window]

    def visit(step: Index, add: Callable[..., None]) -> None:
        guards, source = window_source(
            window, index, delinearize(step, sizes), op.operands[0].shape.dims
        )
        with e.code.when(holds(guards)):
            add([e.at(x, source) for x in _arrays(op)])

    return _fold(e, op, math.prod(sizes), visit)


def monoid_reducer(opcodes: Sequence[str], types: Sequence[ElementType]) -> Computation:
    b = Builder("combine")
    left, right = ([b.parameter(Shape(element)) for element in types] for _ in range(2))
    return b.build(
        b.one_or_tuple([b.op(*parts) for parts in zip(opcodes, left, right, strict=True)])
    )


@expands("reduce reduce-window")
def _accumulate_in_f32(b: Builder, op: Instruction, _: Options) -> Instruction | None:
    opcodes, types = combining_opcodes(op.attr("to_apply")), [x.shape.type for x in _arrays(op)]
    if not opcodes or not any(map(is_narrow_float, types)):
        return None
    operands = [b.convert(x, working_type(x.shape.type)) for x in op.operands]
    reducer = monoid_reducer(opcodes, [working_type(element) for element in types])
    wide = b.op(op.opcode, *operands, **{**op.attributes, "to_apply": reducer})
    return b.one_or_tuple(
        [b.convert(x, element) for x, element in zip(b.leaves(wide), types, strict=True)]
    )


@expands("select-and-scatter")
def _select_and_scatter(b: Builder, op: Instruction, options: Options) -> Instruction:
    """Find each window's chosen position with a reduce-window, then scatter to it."""
    x, source, init = op.operands
    scalar, element = init.shape, index_type(x.shape.size)
    choose = Builder("choose")
    best, place, value, position = (choose.parameter(s) for s in [scalar, Shape(element)] * 2)
    # -1 marks the init value, which loses to any element on either side.
    preferred = apply(
        choose,
        "and",
        compare(choose, place, "GE", 0),
        choose.inline(op.attr("select"), [best, value]),
    )
    keep = apply(choose, "or", preferred, compare(choose, position, "LT", 0))
    choose.op(
        "tuple", choose.op("select", keep, best, value), choose.op("select", keep, place, position)
    )
    operands = x, positions(b, element, x.shape.dims), init, b.constant(-1, element)
    chosen = b.op(
        "reduce-window",
        *operands,
        window=op.attr("window"),
        to_apply=choose.build(),
        backend_config=marks.IN_ORDER,
    )
    combine = Builder("combine")
    old, new = combine.parameter(scalar), combine.parameter(scalar)
    combiner = combine.build(combine.inline(op.attr("scatter"), [new, old]))
    apart = all(w.stride > (w.size - 1) * w.window_dilation for w in op.attr("window"))
    start = b.broadcast(init, x.shape.dims)
    return flat_scatter(b, [start], b.element(chosen, 1), [source], combiner, apart, options)[0]


class _Features:
    """Per-feature arithmetic for the batch-norm ops, in f32 or wider."""

    def __init__(self, b: Builder, op: Instruction) -> None:
        self.b, self.op, self.axis = b, op, op.attr("feature_index")
        self.element = working_type(op.operands[0].shape.type)
        self.operands = [b.convert(x, self.element) for x in op.operands]
        self.dims = op.operands[0].shape.dims
        self.others = [axis for axis in range(len(self.dims)) if axis != self.axis]

    def apply(self, opcode: str, x: Instruction, vector: Instruction) -> Instruction:
        return self.b.op(opcode, x, self.b.broadcast(vector, self.dims, [self.axis]))

    def total(self, x: Instruction) -> Instruction:
        zero, add = self.b.constant(0, self.element), scalar_computation("add", self.element)
        return self.b.op("reduce", x, zero, dimensions=self.others, to_apply=add)

    def mean(self, total: Instruction) -> Instruction:
        return apply(self.b, "divide", total, math.prod(self.dims[axis] for axis in self.others))

    def deviation(self, variance: Instruction) -> Instruction:
        epsilon = self.b.convert(self.b.constant(self.op.attr("epsilon"), F32), self.element)
        return self.b.op("sqrt", apply(self.b, "add", variance, epsilon))

    def normalized(self, mean: Instruction, variance: Instruction) -> Instruction:
        return self.apply(
            "divide", self.apply("subtract", self.operands[0], mean), self.deviation(variance)
        )

    def result(self, *values: Instruction) -> Instruction:
        return self.b.one_or_tuple(
            [self.b.convert(x, self.op.operands[0].shape.type) for x in values]
        )


@expands("batch-norm-inference batch-norm-training")
def _batch_norm(b: Builder, op: Instruction, _: Options) -> Instruction:
    f = _Features(b, op)
    x, scale, offset, *given = f.operands
    computed = []
    if not given:
        mean = f.mean(f.total(x))
        centred = f.apply("subtract", x, mean)
        computed = [mean, f.mean(f.total(b.op("multiply", centred, centred)))]
    return f.result(
        f.apply("add", f.apply("multiply", f.normalized(*given, *computed), scale), offset),
        *computed,
    )


@expands("batch-norm-grad")
def _batch_norm_grad(b: Builder, op: Instruction, _: Options) -> Instruction:
    f = _Features(b, op)
    scale, mean, variance, gradient = f.operands[1:]
    normalized = f.normalized(mean, variance)
    of_scale, of_offset = f.total(b.op("multiply", gradient, normalized)), f.total(gradient)
    centred = f.apply("subtract", gradient, f.mean(of_offset))
    inner = b.op("subtract", centred, f.apply("multiply", normalized, f.mean(of_scale)))
    return f.result(
        f.apply("multiply", inner, b.op("divide", scale, f.deviation(variance))),
        of_scale,
        of_offset,
    )
