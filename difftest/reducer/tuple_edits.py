"""Edits that take one element out of the tuples that an op takes or gives."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ...ir import Builder, Computation, Instruction, Module, Shape, VerifyError
from ...ir.builder import without_dead_code
from ...ir.module import ENTRY_ATTRIBUTES
from ...ir.rewrite import rewrite_module

Build = Callable[[Builder, Instruction], Instruction]


def _without_repacking(b: Builder, op: Instruction) -> Instruction | None:
    is_repacked = op.opcode == "get-tuple-element" and op.operands[0].opcode == "tuple"
    return b.element(op.operands[0], op.attr("index")) if is_repacked else None


def _replacing(module: Module, target: Instruction, build: Build) -> Module:
    module = rewrite_module(module, lambda b, op: build(b, op) if b.origin is target else None)
    return rewrite_module(module, _without_repacking, without_dead_code, ENTRY_ATTRIBUTES)


def _elements(b: Builder, x: Instruction) -> list[Instruction]:
    return [b.element(x, n) for n in range(len(x.shape.elements))]


def _narrowed(b: Builder, x: Instruction, index: int) -> Instruction:
    return b.op("tuple", *(e for n, e in enumerate(_elements(b, x)) if n != index))


def _restored(
    b: Builder, elements: Sequence[Instruction], index: int, missing: Instruction
) -> Instruction:
    return b.op("tuple", *elements[:index], missing, *elements[index:])


def _narrow_parameter(b: Builder, old: Computation, index: int) -> Instruction:
    """Rebuild the tuple that `old` takes from a smaller one. The missing element reads as zeros."""
    shapes = old.parameters[0].shape.elements
    kept = Shape.tuple_of(shape for n, shape in enumerate(shapes) if n != index)
    narrow = b.parameter(kept, old.parameters[0].name)
    return _restored(b, _elements(b, narrow), index, b.zeros(shapes[index]))


def _untouched(index: int, outer: Builder, loop: Instruction) -> Instruction:
    """The loop hands one element of its state on as it is."""
    old, b = loop.attr("body"), Builder(loop.attr("body").name)
    if old.root.opcode != "tuple" or old.root.operands[index].opcode == "get-tuple-element":
        raise VerifyError("there is nothing to leave out")
    state = b.parameter(loop.shape, old.parameters[0].name)
    results = list(b.inline(old, [state]).operands)
    results[index] = b.element(state, index)
    return outer.copy(loop, loop.operands, body=b.build(b.op("tuple", *results)))


def _not_carried(index: int, outer: Builder, loop: Instruction) -> Instruction:
    def adapted(old: Computation) -> Computation:
        b = Builder(old.name)
        root = b.inline(old, [_narrow_parameter(b, old, index)])
        return b.build(_narrowed(b, root, index) if root.shape.is_tuple else root)

    (start,), condition, body = loop.operands, loop.attr("condition"), loop.attr("body")
    smaller = outer.op(
        "while", _narrowed(outer, start, index), condition=adapted(condition), body=adapted(body)
    )
    return _restored(outer, _elements(outer, smaller), index, outer.element(start, index))


def _with_branches(
    b: Builder, op: Instruction, operands: Sequence[Instruction], branches: Sequence[Computation]
) -> Instruction:
    if "true_computation" not in op.attributes:
        return b.op("conditional", *operands, branch_computations=branches)
    true, false = branches
    return b.op("conditional", *operands, true_computation=true, false_computation=false)


def _not_returned(index: int, outer: Builder, choice: Instruction) -> Instruction:
    def adapted(old: Computation) -> Computation:
        b = Builder(old.name)
        return b.build(_narrowed(b, b.inline(old, [b.parameter(old.parameters[0].shape)]), index))

    smaller = _with_branches(outer, choice, choice.operands, list(map(adapted, choice.branches)))
    missing = outer.zeros(choice.shape.elements[index])
    return _restored(outer, _elements(outer, smaller), index, missing)


def _not_passed(arm: int, index: int, outer: Builder, choice: Instruction) -> Instruction:
    operands, branches = list(choice.operands), list(choice.branches)
    b = Builder(branches[arm].name)
    branches[arm] = b.build(b.inline(branches[arm], [_narrow_parameter(b, branches[arm], index)]))
    operands[1 + arm] = _narrowed(outer, operands[1 + arm], index)
    return _with_branches(outer, choice, operands, branches)


def _not_held(index: int, b: Builder, barrier: Instruction) -> Instruction:
    (x,) = barrier.operands
    smaller = b.op("opt-barrier", _narrowed(b, x, index))
    return _restored(b, _elements(b, smaller), index, b.element(x, index))


def _one_array_fewer(index: int, outer: Builder, op: Instruction) -> Instruction:
    """Drop one array of a variadic op. Its computation sees zeros in that array's place."""
    count, old = len(op.shape.elements), op.attr("to_apply")
    second = {"sort": index, "scatter": count + 1 + index}.get(op.opcode, count + index)
    unused = (2 * index, 2 * index + 1) if op.opcode == "sort" else (index, count + index)
    b = Builder(old.name)
    given = [
        b.zeros(p.shape) if n in unused else b.parameter(p.shape, p.name)
        for n, p in enumerate(old.parameters)
    ]
    root = b.inline(old, given)
    if root.shape.is_tuple:
        root = b.one_or_tuple([x for n, x in enumerate(_elements(b, root)) if n != index])
    operands = [x for n, x in enumerate(op.operands) if n not in (index, second)]
    smaller = outer.op(op.opcode, *operands, **{**op.attributes, "to_apply": b.build(root)})
    results = _elements(outer, smaller) or [smaller]
    return _restored(outer, results, index, outer.zeros(op.shape.elements[index]))


def _builds(op: Instruction) -> Iterator[Build]:
    results = range(len(op.shape.elements))
    if op.opcode == "while":
        yield from (partial(edit, n) for n in results for edit in (_not_carried, _untouched))
    elif op.opcode == "conditional":
        yield from (partial(_not_returned, n) for n in results if len(results) > 1)
        for arm, x in enumerate(op.operands[1:]):
            yield from (partial(_not_passed, arm, n) for n in range(len(x.shape.elements)))
    elif op.opcode == "opt-barrier" and len(results) > 1:
        yield from (partial(_not_held, n) for n in results)
    elif op.opcode in ("sort", "reduce", "reduce-window", "scatter") and len(results) > 1:
        yield from (partial(_one_array_fewer, n) for n in reversed(results))


def narrower_tuples(module: Module) -> Iterator[Callable[[], Module]]:
    ops = list(module.entry.walk())
    if any(op.opcode == "get-tuple-element" and op.operands[0].opcode == "tuple" for op in ops):
        yield partial(rewrite_module, module, _without_repacking, without_dead_code)
    for op in reversed(ops):
        yield from (partial(_replacing, module, op, build) for build in _builds(op))
