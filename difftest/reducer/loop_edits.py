"""Edits to what a loop carries, for shrinking."""

from collections.abc import Callable

from ...ir import Builder, Computation, Instruction, Module, Shape, VerifyError
from ...ir.builder import without_dead_code
from ...ir.rewrite import rewrite_module


def _with_loop(
    module: Module, loop: Instruction, build: Callable[[Builder, Instruction], Instruction]
) -> Module:
    return rewrite_module(
        module, lambda b, op: build(b, op) if b.origin is loop else None, without_dead_code
    )


def carried_untouched(module: Module, loop: Instruction, index: int) -> Module:
    """The loop hands one element of its state on as it is."""

    def build(outer: Builder, op: Instruction) -> Instruction:
        old, b = op.attr("body"), Builder(op.attr("body").name)
        if old.root.opcode != "tuple" or old.root.operands[index].opcode == "get-tuple-element":
            raise VerifyError("there is nothing to leave out")
        state = b.parameter(op.shape, old.parameters[0].name)
        results = list(b.inline(old, [state]).operands)
        results[index] = b.element(state, index)
        return outer.copy(op, op.operands, body=without_dead_code(b.build(b.op("tuple", *results))))

    return _with_loop(module, loop, build)


def without_carried(module: Module, loop: Instruction, index: int) -> Module:
    """The loop no longer carries one element of its state. Inside, it reads as zeros."""
    shapes = loop.shape.elements
    kept = [n for n in range(len(shapes)) if n != index]
    if not shapes[index].is_array:
        raise VerifyError("only an array can be left out")

    def narrowed(b: Builder, state: Instruction) -> Instruction:
        return b.op("tuple", *(b.element(state, n) for n in kept))

    def restored(b: Builder, state: Instruction, missing: Instruction) -> Instruction:
        elements = [b.element(state, n) for n in range(len(kept))]
        return b.op("tuple", *elements[:index], missing, *elements[index:])

    def adapted(old: Computation) -> Computation:
        b = Builder(old.name)
        state = b.parameter(Shape.tuple_of(shapes[n] for n in kept), old.parameters[0].name)
        root = b.inline(old, [restored(b, state, b.full(0, shapes[index]))])
        return b.build(narrowed(b, root) if root.shape.is_tuple else root)

    def build(b: Builder, op: Instruction) -> Instruction:
        condition, body = adapted(op.attr("condition")), adapted(op.attr("body"))
        smaller = b.op("while", narrowed(b, op.operands[0]), condition=condition, body=body)
        return restored(b, smaller, b.element(op.operands[0], index))

    def without_repacking(b: Builder, op: Instruction) -> Instruction | None:
        is_repacked = op.opcode == "get-tuple-element" and op.operands[0].opcode == "tuple"
        return b.element(op.operands[0], op.attr("index")) if is_repacked else None

    return rewrite_module(_with_loop(module, loop, build), without_repacking, without_dead_code)
