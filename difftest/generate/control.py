"""Steps for tuples, calls, loops and branches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Shape
from ...ir.ops.elementwise import BINARY_KINDS
from ...ir.types import PRED, S32
from .draft import INTEGER, Draft, generates

_DEEPEST = 2


def _arguments(d: Draft, most: int = 2048) -> list[Instruction]:
    return [d.operand(most=most) for _ in range(d.random.randint(1, 3))]


def _nested(d: Draft, values: Sequence[Instruction]) -> Instruction:
    split = d.random.randint(0, len(values))
    return (
        d.b.op("tuple", *values[:split], d.b.op("tuple", *values[split:]))
        if d.chance(0.3)
        else d.b.op("tuple", *values)
    )


@generates("tuple get-tuple-element opt-barrier domain add-dependency after-all")
def _wrapper(d: Draft, opcode: str) -> None:
    packed = _nested(d, _arguments(d))
    if opcode in ("add-dependency", "after-all"):
        packed = d.b.op("add-dependency", packed, d.b.op("after-all", d.b.op("after-all")))
    elif opcode == "domain":
        packed = d.b.op(
            opcode, packed, domain='{kind="sharding", entry={replicated}, exit={replicated}}'
        )
    elif opcode == "opt-barrier":
        packed = d.b.op(opcode, packed)
    d.keep(
        d.b.op("get-tuple-element", packed, index=d.random.randrange(len(packed.shape.elements)))
    )


@generates("copy-start copy-done")
def _async_copy(d: Draft, _: str) -> None:
    d.keep(d.b.op("copy-done", d.b.op("copy-start", d.operand())))


@generates("call fusion async-start async-update async-done")
def _call(d: Draft, opcode: str) -> None:
    if d.depth >= _DEEPEST:
        return
    arguments, inner = _arguments(d), d.inner("callee", may_communicate=opcode == "call")
    inner.keep(*[inner.b.parameter(x.shape) for x in arguments])
    for _ in range(d.random.randint(1, 3)):
        inner.step()
    callee = inner.b.build(inner.b.one_or_tuple(inner.pool[-d.random.randint(1, 2) :]))
    if opcode in ("call", "fusion"):
        how: Any = {"to_apply": callee} if opcode == "call" else {"calls": callee, "kind": "kLoop"}
        d.keep(d.b.op(opcode, *arguments, **how))
        return
    pending = d.b.op("async-start", *arguments, calls=callee)
    d.keep(d.b.op("async-done", d.b.op(opcode, pending) if opcode == "async-update" else pending))


@generates("map")
def _map(d: Draft, opcode: str) -> None:
    x, b = d.operand(most=64), Builder("mapped")
    scalar = x.shape.with_dims(())
    first, second = b.parameter(scalar), b.parameter(scalar)
    opcodes = [
        o
        for o, kinds in BINARY_KINDS.items()
        if scalar.type.kind in kinds.split() and o != "complex"
    ]
    value = b.op(d.random.choice(opcodes), first, b.op(d.random.choice(opcodes), second, first))
    if d.chance(0.3):
        branches = [Builder("branch") for _ in range(2)]
        for branch in branches:
            branch.op(d.random.choice(opcodes), *[branch.parameter(scalar)] * 2)
        b.op(
            "conditional",
            b.compare(first, "LT", second),
            value,
            second,
            branch_computations=[each.build() for each in branches],
        )
    d.keep(d.b.op(opcode, x, d.like(x.shape), dimensions=range(x.shape.rank), to_apply=b.build()))


@generates("while")
def _while(d: Draft, opcode: str) -> None:
    if d.depth >= _DEEPEST:
        return
    element = d.element(INTEGER, lambda t: t.bits >= 8)
    trips, stride, start = (
        d.random.choice([0, 1, 2, 2, 3, 4]),
        d.random.choice([1, 1, 2, 3, -1, -2]),
        d.random.randint(20, 30),
    )
    direction = ("L" if stride > 0 else "G") + d.random.choice("TE")
    limit = start + trips * stride - (np.sign(stride) if direction[1] == "E" else 0)
    state = d.b.op("tuple", d.given([np.array(start, element.dtype)]), *_arguments(d, 1024))
    condition = Builder("condition")
    condition.compare(
        condition.element(condition.parameter(state.shape), 0),
        direction,
        condition.constant(limit, element),
    )
    body = d.inner("body")
    counter, *carried = body.b.leaves(body.b.parameter(state.shape))
    body.keep(counter, *carried)
    results = body.outcome([x.shape for x in carried])
    for n, x in enumerate(carried):  # Values that stay or change places are where buffers go wrong.
        if d.chance(0.3):
            results[n] = d.random.choice([other for other in carried if other.shape == x.shape])
    advanced = body.b.op(
        "add" if stride > 0 else "subtract", counter, body.b.constant(abs(stride), element)
    )
    d.keep(
        d.b.op(
            opcode,
            state,
            condition=condition.build(),
            body=body.b.build(body.b.op("tuple", advanced, *results)),
        )
    )


@generates("conditional")
def _conditional(d: Draft, opcode: str) -> None:
    if d.depth >= _DEEPEST:
        return
    count, agreed = d.random.choice([2, 2, 1, 3]), d.chance(0.6)
    element = PRED if count == 2 and d.chance(0.7) else S32
    selector = (
        d.given([np.array(d.random.randint(-1, count)).astype(element.dtype)])
        if agreed
        else d.like(Shape(element))
    )
    arguments = [
        _nested(d, _arguments(d)) if d.chance(0.5) else d.operand(most=2048) for _ in range(count)
    ]
    result = Shape.one_or_tuple(x.shape for x in _arguments(d))
    branches = [d.body("branch", [x.shape], result, may_communicate=agreed) for x in arguments]
    named: Any = dict(zip(("true_computation", "false_computation"), branches, strict=False))
    named = named if element is PRED else {"branch_computations": branches}
    d.keep(d.b.op(opcode, selector, *arguments, **named))


@generates("scan")
def _scan(d: Draft, opcode: str) -> None:
    if d.depth >= _DEEPEST:
        return
    step, carries = (
        d.dims(d.random.randint(0, 2), 16),
        [d.operand(most=64) for _ in range(d.random.randint(0, 2))],
    )
    axis, element = d.random.randint(0, len(step)), d.element()
    x = d.like(Shape(element, (*step[:axis], d.size(4), *step[axis:])))
    shapes = [Shape(element, step), *(carry.shape for carry in carries)]
    body = d.body("step", shapes, Shape.one_or_tuple(shapes), may_communicate=False)
    d.keep(
        d.b.op(
            opcode,
            x,
            *carries,
            dimensions=[axis],
            num_carries=len(carries),
            is_reverse=d.chance(0.4),
            to_apply=body,
        )
    )
