"""Steps for tuples, calls, branches and scans."""

from collections.abc import Sequence
from typing import Any

from ...ir import Builder, Instruction, Shape
from ...ir.ops import RULES
from ...ir.ops.elementwise import BINARY_KINDS
from ...ir.types import PRED, S32
from .choices import grouped
from .draft import Draft, generates
from .relatives import computed, partner

DEEPEST = 2


@grouped
def some_arguments(d: Draft, most: int = 2048) -> list[Instruction]:
    first = d.operand(most=most)
    arguments = [
        first,
        *(
            partner(d, first) if d.chance(0.6) else d.source(Shape(d.element(), d.dims(most=most)))
            for _ in range(d.integer(0, 2))
        ),
    ]
    return [computed(d, x) for x in arguments] if d.chance(0.5) else arguments


def _nested(d: Draft, values: Sequence[Instruction]) -> Instruction:
    split = d.integer(0, len(values))
    return (
        d.b.op("tuple", *values[:split], d.b.op("tuple", *values[split:]))
        if d.chance(0.3)
        else d.b.op("tuple", *values)
    )


@generates("tuple get-tuple-element opt-barrier domain add-dependency after-all")
def _wrapper(d: Draft, opcode: str) -> None:
    arguments = some_arguments(d)
    is_bare = len(arguments) == 1 and "tuple" not in opcode and d.usually(0.3)
    x = arguments[0] if is_bare else _nested(d, arguments)
    if opcode in ("add-dependency", "after-all"):
        earlier = [d.b.op("after-all")] if d.chance(0.7) else []
        x = d.b.op("add-dependency", x, d.b.op("after-all", *earlier))
    elif opcode == "domain":
        x = d.b.op(opcode, x, domain='{kind="sharding", entry={replicated}, exit={replicated}}')
    elif opcode == "opt-barrier":
        x = d.b.op(opcode, x)
    d.keep(x if is_bare else d.b.op("get-tuple-element", x, index=d.below(len(x.shape.elements))))


@generates("copy-start copy-done")
def _async_copy(d: Draft, _: str) -> None:
    d.keep(d.b.op("copy-done", d.b.op("copy-start", d.operand())))


@generates("call fusion async-start async-update async-done")
def _call(d: Draft, opcode: str) -> None:
    if d.depth >= DEEPEST:
        return
    arguments, inner = some_arguments(d), d.inner("callee", may_communicate=opcode == "call")
    inner.keep(*[inner.b.parameter(x.shape) for x in arguments])
    inner.steps((1, 2, 3))
    callee = inner.finish(inner.b.one_or_tuple(inner.pool[-d.integer(1, 2) :]))
    if opcode in ("call", "fusion"):
        how: Any = {"to_apply": callee} if opcode == "call" else {"calls": callee, "kind": "kLoop"}
        d.keep_some(d.b.op(opcode, *arguments, **how))
        is_local = not any(RULES[op.opcode].family == "collective" for op in callee.walk())
        if opcode == "call" and is_local and d.chance(0.3):  # One callee, with two callers.
            d.keep_some(d.b.op(opcode, *[d.like(x.shape) for x in arguments], **how))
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
    value = b.op(d.pick(opcodes), first, b.op(d.pick(opcodes), second, first))
    if d.chance(0.3):
        branches = [Builder("branch") for _ in range(2)]
        for branch in branches:
            branch.op(d.pick(opcodes), *[branch.parameter(scalar)] * 2)
        b.op(
            "conditional",
            b.compare(first, "LT", second),
            value,
            second,
            branch_computations=[each.build() for each in branches],
        )
    d.keep(d.b.op(opcode, x, d.like(x.shape), dimensions=range(x.shape.rank), to_apply=b.build()))


@generates("conditional")
def _conditional(d: Draft, opcode: str) -> None:
    if d.depth >= DEEPEST:
        return
    count, agreed = d.pick([2, 2, 2, 1, 3, 4]), d.usually(0.6)
    element = PRED if count == 2 and d.usually(0.7) else S32
    selector = d.indices(Shape(element), count - 1) if agreed else d.like(Shape(element))
    arguments = [
        _nested(d, some_arguments(d)) if d.chance(0.4) else d.pick(some_arguments(d))
        for _ in range(count)
    ]
    arguments = arguments[:1] * count if d.chance(0.3) else arguments
    result = Shape.one_or_tuple(x.shape for x in some_arguments(d))
    result = arguments[0].shape if d.usually(0.4) else result
    branches = [d.body("branch", [x.shape], result, may_communicate=agreed) for x in arguments]
    named: Any = dict(zip(("true_computation", "false_computation"), branches, strict=False))
    named = named if element is PRED else {"branch_computations": branches}
    d.keep_some(d.b.op(opcode, selector, *arguments, **named))


@generates("scan")
def _scan(d: Draft, opcode: str) -> None:
    if d.depth >= DEEPEST:
        return
    step, carries = (
        d.dims(d.integer(0, 2), 16),
        [d.operand(most=64) for _ in range(d.integer(0, 2))],
    )
    axis, element = d.integer(0, len(step)), d.element()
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
