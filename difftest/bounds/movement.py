"""Moving elements moves their bounds."""

from typing import Any

from ...ir import Instruction
from .elementwise import reinterpreted
from .interval import BrokenPromiseError, Value, computed
from .observer import Observer, bounds


@bounds("constant broadcast reshape transpose reverse pad concatenate")
def _move(run: Observer, op: Instruction, *operands: Value) -> Any:
    return run.moved(op, operands)


@bounds("slice")
def _slice(run: Observer, op: Instruction, x: Value) -> Value:
    result = run.moved(op, [x])
    # To XLA a slice of one element is static.
    is_missing = (1, 0) in zip(op.shape.dims, result.shape, strict=True)
    if is_missing and not run.profile.defines_dynamic_padding:
        raise BrokenPromiseError(f"%{op.name} takes an element that its dynamic operand lacks")
    return result


@bounds("iota")
def _iota(run: Observer, op: Instruction) -> Value:
    return computed(run.exact(op))


@bounds("copy")
def _copy(_: Observer, __: Instruction, value: Any) -> Any:
    return value


@bounds("bitcast")
def _bitcast(run: Observer, op: Instruction, x: Value) -> Value:
    return (
        run.moved(op, [x])
        if op.shape.type is op.operands[0].shape.type
        else reinterpreted(run, op, x)
    )
