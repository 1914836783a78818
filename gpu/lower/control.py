"""Scan as a loop, and the tuples and control flow that appear inside scalar computations."""

from typing import Any

from ...ir import Builder, Instruction
from ...ir.types import PRED, S32
from ...ir.values import flatten
from ..analysis.indexing import Indices
from ..codegen.elements import Elements, emits, unsupported
from .expanders import apply, compare, window_at, write_at


@emits("tuple")
def _tuple(e: Elements, op: Instruction, index: Indices) -> Any:
    return tuple(e.at(x, index) for x in op.operands)


@emits("get-tuple-element")
def _get_tuple_element(e: Elements, op: Instruction, index: Indices) -> Any:
    return e.at(op.operands[0], index)[op.attr("index")]


@emits("map")
def _map(e: Elements, op: Instruction, index: Indices) -> Any:
    return e.call(op.attr("to_apply"), [e.at(x, index) for x in op.operands])


def _scalar_variables(e: Elements, op: Instruction) -> list[str]:
    if not all(leaf.is_scalar for x in (op, *op.operands) for leaf in x.shape.leaves()):
        raise unsupported(op, "inside a reducer or a map, it can carry only scalars")
    return e.variables([leaf.type for leaf in op.shape.leaves()])


@emits("while")
def _scalar_while(e: Elements, op: Instruction, _: Indices) -> Any:
    state = _scalar_variables(e, op)
    e.code.assign(state, flatten(e.at(op.operands[0])))
    with e.code.block("while (true)"):
        now = op.shape.nest(e.current(state))
        e.code.line(f"if (!{e.call(op.attr('condition'), [now])}) break;")
        e.code.assign(state, flatten(e.call(op.attr("body"), [now])))
    return op.shape.nest(state)


@emits("conditional")
def _scalar_conditional(e: Elements, op: Instruction, _: Indices) -> Any:
    results, selector = _scalar_variables(e, op), e.at(op.operands[0])
    last = len(op.branches) - 1
    chosen = (
        f"!{selector}" if op.operands[0].shape.type is PRED else f"min(u32({selector}), {last}u)"
    )
    for n, (branch, argument) in enumerate(zip(op.branches, op.operands[1:], strict=True)):
        with e.code.when(f"u32({chosen}) == {n}"):
            e.code.assign(results, flatten(e.call(branch, [e.at(argument)])))
    return op.shape.nest(results)


def scan_as_loop(b: Builder, op: Instruction) -> Instruction:
    (axis,), count = op.attr("dimensions"), len(op.operands) - op.attr("num_carries")
    length, shapes = op.operands[0].shape.dims[axis], op.shape.leaves()
    stacked = len(shapes) - op.attr("num_carries")
    results = [*(b.full(0, shape) for shape in shapes[:stacked]), *op.operands[count:]]
    if length == 0:
        return b.pack(op.shape, results)
    state = b.op("tuple", b.constant(0, S32), *op.operands[:count], *results)
    condition = Builder("scan_condition")
    compare(condition, condition.element(condition.parameter(state.shape), 0), "LT", length)
    body = Builder("scan_body")
    trip, *values = body.leaves(body.parameter(state.shape))
    inputs, outputs, carries = (
        values[:count],
        values[count : count + stacked],
        values[count + stacked :],
    )
    position = apply(body, "subtract", length - 1, trip) if op.attr("is_reverse") else trip
    step = op.attr("to_apply")
    slices = [
        body.reshape(window_at(body, x, axis, position, 1), p.shape.dims)
        for x, p in zip(inputs, step.parameters, strict=False)
    ]
    stepped = body.leaves(body.inline(step, slices + carries))
    for n, output in enumerate(outputs):
        one = stepped[n].shape
        stepped[n] = write_at(
            body,
            output,
            body.reshape(stepped[n], (*one.dims[:axis], 1, *one.dims[axis:])),
            axis,
            position,
        )
    body.op("tuple", apply(body, "add", trip, 1), *inputs, *stepped)
    final = b.op("while", state, condition=condition.build(), body=body.build())
    return b.pack(op.shape, b.leaves(final)[1 + count :])
