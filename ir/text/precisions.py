"""Writes out the conversions that an op of mixed precision leaves implicit.

Some of XLA's passes, and TPU code throughout, let floats of different widths meet in one op.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..builder import Builder, scalar_computation
from ..module import Computation, Instruction
from ..ops.elementwise import ELEMENTWISE
from ..shapes import Shape
from ..types import F32, ElementType

_ONE_TYPE = (ELEMENTWISE - {"convert", "stochastic-convert", "complex"}) | frozenset(
    """copy broadcast reshape transpose reverse slice pad concatenate dynamic-slice
    dynamic-update-slice gather cholesky triangular-solve topk rng select-and-scatter
    batch-norm-inference batch-norm-training batch-norm-grad""".split()
)
_COMBINING = frozenset("all-reduce all-reduce-start reduce-scatter".split())
_TYPE_PER_RESULT = _COMBINING | frozenset(
    "reduce reduce-window scatter sort map all-gather all-to-all collective-permute".split()
)


def _widest(shapes: Sequence[Shape]) -> ElementType | None:
    """Return a float type that holds all of those among `shapes`."""
    floats = sorted({s.type for s in shapes if s.type.is_float}, key=lambda t: -t.bits)
    if len(floats) > 1 and floats[0].bits < 32:
        return F32
    return floats[0] if floats else None


def _in(element: ElementType | None, shape: Shape) -> Shape:
    return shape.with_type(element) if element and shape.type.is_float else shape


def _retyped(callee: Computation, parameters: list[Shape], results: list[Shape]) -> Computation:
    if [p.shape for p in callee.parameters] == parameters and callee.root.shape.leaves() == results:
        return callee
    b = Builder(f"{callee.name}.retyped")
    pairs = zip(parameters, callee.parameters, strict=True)
    root = b.inline(callee, [b.convert(b.parameter(new), old.shape.type) for new, old in pairs])
    leaves = zip(b.leaves(root), results, strict=True)
    return b.build(b.pack(root.shape, [b.convert(x, shape.type) for x, shape in leaves]))


def _lanes(op: Instruction) -> tuple[list[int], list[int], list[int]]:
    """Return which of the op's types each operand, callee's parameter and result has."""
    count, results = len(op.operands), len(op.shape.leaves())
    parameters = len(op.called[0].parameters) if op.called else 0
    if op.opcode in _ONE_TYPE:
        return [0] * count, [0] * parameters, [0] * results
    if op.opcode == "map":
        return [*range(count)], [*range(parameters)], [count]
    operands = [n % results for n in range(count)]
    if op.opcode == "scatter":
        operands = [*range(results), 0, *range(results)]
    pairs = [n // 2 if op.opcode == "sort" else n % results for n in range(parameters)]
    return operands, pairs, [*range(results)]


def may_mix_precisions(op: Instruction) -> bool:
    """Say whether the op might mix precisions. The test is quick, since every op takes it."""
    if op.opcode not in _ONE_TYPE and op.opcode not in _TYPE_PER_RESULT:
        return False
    if op.opcode in _COMBINING:
        return True
    types = {x.shape.type for x in op.operands}
    types.update(
        [leaf.type for leaf in op.shape.leaves()] if op.shape.elements else [op.shape.type]
    )
    if op.opcode in _TYPE_PER_RESULT or op.opcode == "select-and-scatter":
        types.update(
            x.shape.type for callee in op.called for x in (*callee.parameters, callee.root)
        )
    return len(types) > 1 and sum(t.is_float for t in types) > 1


def with_widest_operands(op: Instruction) -> Instruction:
    """Return a stand-in from which the unwritten shape of an op can be inferred."""
    is_single = op.opcode in ("reduce", "reduce-window") and len(op.operands) == 2
    if op.opcode not in _ONE_TYPE and not is_single:
        return op
    element = _widest([x.shape for x in op.operands])
    operands = (
        x if _in(element, x.shape) == x.shape else replace(x, shape=_in(element, x.shape))
        for x in op.operands
    )
    return replace(op, operands=tuple(operands))


def with_one_precision(b: Builder, op: Instruction) -> Instruction | None:
    """Rewrite an op to work in the widest of the types that meet in it."""
    given, results = [x.shape for x in op.operands], op.shape.leaves()
    inner = [x.shape for callee in op.called for x in (*callee.parameters, callee.root)]
    changes, reducer, scalar = {}, op.attr("to_apply"), Shape(given[0].type)
    if (
        op.opcode in _COMBINING
        and inner[0] != scalar
        and reducer.root.operands == reducer.parameters
    ):
        # Backends take only the kind of reduction from the reducer.
        plain = scalar_computation(reducer.root.opcode, scalar.type)
        op = replace(op, attributes={**op.attributes, "to_apply": plain})
        return with_one_precision(b, op) or b.copy(op, op.operands)
    operand_lanes, parameter_lanes, result_lanes = _lanes(op)
    members: dict[int, list[Shape]] = defaultdict(list)
    for lanes, shapes in (
        (operand_lanes, given),
        (parameter_lanes, inner),
        (result_lanes, results),
    ):
        for lane, shape in zip(lanes, shapes, strict=False):
            members[lane].append(shape)
    if op.opcode == "map":
        members[len(given)].append(inner[-1])
    types = {lane: _widest(shapes) for lane, shapes in members.items()}
    if all(
        _in(types[lane], shape) == shape for lane, shapes in members.items() for shape in shapes
    ):
        return None

    def retyped(lanes: Sequence[int], shapes: Sequence[Shape]) -> list[Shape]:
        return [_in(types[lane], shape) for lane, shape in zip(lanes, shapes, strict=False)]

    for name in ("to_apply", "select", "scatter"):
        if callee := op.attr(name):
            parameters = retyped(parameter_lanes, [p.shape for p in callee.parameters])
            changes[name] = _retyped(
                callee, parameters, retyped(result_lanes, callee.root.shape.leaves())
            )
    wide = retyped(result_lanes, results)
    operands = map(b.convert, op.operands, (s.type for s in retyped(operand_lanes, given)))
    value = b.copy(
        op, list(operands), Shape.tuple_of(wide) if op.shape.is_tuple else wide[0], **changes
    )
    if wide == results:
        return value
    return b.pack(op.shape, map(b.convert, b.leaves(value), (shape.type for shape in results)))
