"""Parameters, tuples, calls, loops, branches and asynchronous wrappers."""

from ..module import Computation, Instruction
from ..shapes import TOKEN_SHAPE, Shape
from ..types import PRED, S32, U32
from .rule import (
    RuleError,
    declared,
    require,
    require_axes,
    require_equal,
    require_signature,
    rule,
    same_dims,
    shapes_of,
    single_axis,
)


@rule("parameter", 0, "number")
def _parameter(op: Instruction) -> Shape:
    return declared(op)


@rule("tuple", (0, None), arrays_only=False)
def _tuple(op: Instruction) -> Shape:
    return Shape.tuple_of(shapes_of(op))


@rule("get-tuple-element", 1, "index", arrays_only=False)
def _get_tuple_element(op: Instruction) -> Shape:
    shape, index = op.operands[0].shape, op.attr("index")
    if not 0 <= index < len(shape.elements):
        raise RuleError(f"{shape} has no element {index}")
    return shape.elements[index]


@rule("opt-barrier domain", 1, optional="domain", arrays_only=False)
def _identity(op: Instruction) -> Shape:
    return op.operands[0].shape


@rule("after-all", (0, None), arrays_only=False)
def _after_all(_: Instruction) -> Shape:
    return TOKEN_SHAPE


@rule("add-dependency", 2, arrays_only=False)
def _add_dependency(op: Instruction) -> Shape:
    return op.operands[0].shape


def _called_with_operands(op: Instruction, callee: Computation) -> Shape:
    require_signature("callee", callee, shapes_of(op))
    return callee.root.shape


@rule("call", (0, None), "to_apply", "is_composite output_to_operand_aliasing", arrays_only=False)
def _call(op: Instruction) -> Shape:
    return _called_with_operands(op, op.attr("to_apply"))


@rule("fusion", (0, None), "calls kind", "output_to_operand_aliasing", arrays_only=False)
def _fusion(op: Instruction) -> Shape:
    return _called_with_operands(op, op.attr("calls"))


@rule("map", (1, None), "to_apply", "dimensions")
def _map(op: Instruction) -> Shape:
    shapes, callee = shapes_of(op), op.attr("to_apply")
    dims = same_dims(shapes)
    require(op.attr("dimensions") in ((), tuple(range(len(dims)))), "must map every dimension")
    require_signature("callee", callee, [Shape(shape.type) for shape in shapes])
    require(callee.root.shape.is_scalar, f"{callee.name} must return a scalar")
    return Shape(callee.root.shape.type, dims)


@rule("while", 1, "condition body", arrays_only=False)
def _while(op: Instruction) -> Shape:
    state = op.operands[0].shape
    require_signature("condition", op.attr("condition"), [state], Shape(PRED))
    require_signature("body", op.attr("body"), [state], state)
    return state


@rule(
    "conditional",
    (2, None),
    optional="true_computation false_computation branch_computations",
    arrays_only=False,
)
def _conditional(op: Instruction) -> Shape:
    selector, *arguments = shapes_of(op)
    require(op.branches and None not in op.branches, "needs its branch computations")
    require(selector in (Shape(PRED), Shape(S32)), f"selects by pred[] or s32[], not {selector}")
    require(selector.type is S32 or len(op.branches) == 2, "a predicate selects among two branches")
    require_equal("the number of branch operands", len(arguments), len(op.branches))
    result = op.branches[0].root.shape
    for branch, argument in zip(op.branches, arguments, strict=True):
        require_signature("branch", branch, [argument], result)
    return result


@rule("scan", (1, None), "dimensions num_carries to_apply", "is_reverse is_associative")
def _scan(op: Instruction) -> Shape:
    shapes, body = shapes_of(op), op.attr("to_apply")
    count = len(shapes) - op.attr("num_carries")
    require(1 <= count <= len(shapes), "num_carries must leave at least one input")
    inputs, carries = shapes[:count], shapes[count:]
    axis = single_axis(op, min(shape.rank for shape in inputs))
    length = inputs[0].dims[axis]
    require(all(s.dims[axis] == length for s in inputs), "inputs must have the same length")
    steps = [s.with_dims(s.dims[:axis] + s.dims[axis + 1 :]) for s in inputs]
    require_signature("body", body, steps + carries)
    results = list(body.root.shape.elements) if body.root.shape.is_tuple else [body.root.shape]
    outputs = results[: max(0, len(results) - len(carries))]
    require_equal("the body's last results", results[len(outputs) :], carries)
    for output in outputs:
        require(output.is_array, "the body's outputs must be arrays")
        require_axes("dimensions", [axis], output.rank + 1)
    stacked = [s.with_dims((*s.dims[:axis], length, *s.dims[axis:])) for s in outputs] + carries
    return Shape.tuple_of(stacked) if body.root.shape.is_tuple else stacked[0]


_ASYNC = "calls async_execution_thread output_to_operand_aliasing"


@rule("async-start", (0, None), "calls", _ASYNC, arrays_only=False)
def _async_start(op: Instruction) -> Shape:
    result = _called_with_operands(op, op.attr("calls"))
    return Shape.tuple_of([Shape.tuple_of(shapes_of(op)), result, *op.shape.elements[2:]])


def started_by(op: Instruction, *opcodes: str) -> Shape:
    """Return the shape of the operand of a `-done` op, which must come from its `-start`."""
    start = op.operands[0]
    # In a pipelined loop, the state arrives by way of other ops.
    passed_on = start.opcode in ("parameter", "get-tuple-element")
    require(start.opcode in opcodes or passed_on, f"its operand must be {' or '.join(opcodes)}")
    return start.shape


def pending_element(op: Instruction, index: int, *opcodes: str) -> Shape:
    pending = started_by(op, *opcodes)
    require(len(pending.elements) >= 2, f"{pending} is not the state of {opcodes[0]}")
    return pending.elements[index]


@rule("async-update", 1, optional=_ASYNC, arrays_only=False)
def _async_update(op: Instruction) -> Shape:
    return started_by(op, "async-start", "async-update")


@rule("async-done", 1, optional=_ASYNC, arrays_only=False)
def _async_done(op: Instruction) -> Shape:
    return pending_element(op, 1, "async-start", "async-update")


@rule("copy-start", 1, optional="cross_program_prefetch_index", arrays_only=False)
def _copy_start(op: Instruction) -> Shape:
    return Shape.tuple_of([*shapes_of(op) * 2, Shape(U32)])


@rule("copy-done", 1, arrays_only=False)
def _copy_done(op: Instruction) -> Shape:
    return pending_element(op, 0, "copy-start")
