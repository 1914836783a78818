"""A step that gives an array a dynamic dimension, takes it through some ops, and ends it."""

from dataclasses import replace

import numpy as np

from ...ir import Builder, Instruction, Shape, WindowDim
from ...ir.builder import scalar_computation
from ...ir.types import S32
from .choices import grouped
from .draft import Draft, generates
from .reducers import init_for, monoid_for
from .swarm import REAL


def _marked(shape: Shape, axis: int) -> Shape:
    return replace(shape, dynamic=frozenset([axis]))


@grouped
def _through_one_op(d: Draft, x: Instruction) -> Instruction:
    b, shape, (axis,) = d.b, x.shape, x.shape.dynamic
    scalar, bound = shape.with_dims(()), shape.dims[axis]

    def resized(size: int) -> Shape:
        return _marked(
            shape.with_dims(size if n == axis else extent for n, extent in enumerate(shape.dims)),
            axis,
        )

    choice = d.pick(
        "add transpose reverse concatenate pad slice reshape sort reduce-window".split()
    )
    if choice == "transpose":
        order = d.shuffled(range(shape.rank))
        return b.op(
            choice,
            x,
            dimensions=order,
            shape=_marked(shape.with_dims(shape.dims[n] for n in order), order.index(axis)),
        )
    if choice == "reverse":
        return b.op(choice, x, dimensions=d.subset(range(shape.rank), 0.8), shape=shape)
    if choice == "concatenate":
        return b.op(
            choice,
            *d.shuffled([x, x, d.like(shape.with_dims(resized(2).dims))]),
            dimensions=[axis],
            shape=resized(2 * bound + 2),
        )
    if choice == "pad":
        low, high, interior = (d.integer(0, 2) for _ in range(3))
        padding = [(low, high, interior) if n == axis else (0, 0, 0) for n in range(shape.rank)]
        return b.op(
            choice,
            x,
            d.like(scalar),
            padding=padding,
            shape=resized(low + high + bound + (bound - 1) * interior),
        )
    if choice == "slice" and bound > 4:
        ranges = [(1, size, 2) if n == axis else (0, size, 1) for n, size in enumerate(shape.dims)]
        return b.op(choice, x, slice=ranges, shape=resized(bound // 2))
    if choice == "reshape":
        return b.op(choice, x, shape=_marked(shape.with_dims([shape.size]), 0))
    if choice == "sort":
        less = Builder("less")
        less.op(
            "compare",
            less.parameter(scalar),
            less.parameter(scalar),
            direction="LT",
            **{"type": "TOTALORDER"} if scalar.type.is_float else {},
        )
        return b.op(
            choice,
            x,
            dimensions=[d.below(shape.rank)],
            to_apply=less.build(),
            is_stable=True,
            shape=shape,
        )
    if choice == "reduce-window":
        window = [WindowDim(2, 1, 1) if n == axis else WindowDim(1) for n in range(shape.rank)]
        return b.op(
            choice,
            x,
            init_for(d, "add", scalar.type),
            window=window,
            to_apply=scalar_computation("add", scalar.type),
            shape=shape,
        )
    return b.op("add", x, d.like(shape.with_dims(shape.dims)), shape=shape)


@generates("set-dimension-size get-dimension-size dynamic-reshape")
def _dynamic(d: Draft, opcode: str) -> None:
    b, element = d.b, d.element(REAL, lambda t: t.bits >= 8 and not t.name.endswith("fnu"))
    dims = tuple(d.up_to(6, range(2, 7)) for _ in range(d.integer(1, 3)))
    axis = d.below(len(dims))
    size = d.integer(0, dims[axis])
    x = b.op(
        "set-dimension-size",
        d.like(Shape(element, dims)),
        d.given([np.array(size, np.int32)]),
        dimensions=[axis],
    )
    if opcode == "dynamic-reshape":
        order = d.shuffled(range(len(dims)))
        sizes = [d.given([np.array(size if n == axis else dims[n], np.int32)]) for n in order]
        x = b.op(
            opcode,
            x,
            *sizes,
            shape=_marked(x.shape.with_dims(dims[n] for n in order), order.index(axis)),
        )
    for _ in range(d.integer(0, 2)):
        x = _through_one_op(d, x)
    (axis,) = x.shape.dynamic
    d.keep(b.op("get-dimension-size", x, dimensions=[axis]))
    ending = d.weighted({"size": 0, "reduce": 1, "dot": 1, "pad": 1, "result": 1})
    if ending == "reduce":
        combine = monoid_for(d, element)
        init = init_for(d, combine, element)
        computation = scalar_computation(combine, element)
        d.keep(b.op("reduce", x, init, dimensions=[axis], to_apply=computation))
    elif ending == "dot":
        other = d.like(Shape(element, (x.shape.dims[axis], 3)))
        d.keep(b.op("dot", x, other, lhs_contracting_dims=[axis], rhs_contracting_dims=[0]))
    elif ending == "result" and not d.depth:
        d.extra_results.append(x)
    elif ending != "size":
        static = Shape.tuple_of([x.shape.with_dims(x.shape.dims), *[Shape(S32)] * x.shape.rank])
        d.keep(b.op("custom-call", x, shape=static, custom_call_target="PadToStatic"))
