"""Bounds for data movement, which moves the elements' bounds with them."""

from typing import Any

from ...ir import Instruction
from .elementwise import reinterpreted
from .interpreter import IntervalInterpreter, bounds
from .interval import Value, computed


@bounds("constant broadcast reshape transpose reverse shuffle slice pad concatenate")
def _move(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Any:
    return run.moved(op, operands)


@bounds("iota")
def _iota(run: IntervalInterpreter, op: Instruction) -> Value:
    return computed(run.exact(op))


@bounds("copy")
def _copy(_: IntervalInterpreter, __: Instruction, value: Any) -> Any:
    return value


@bounds("bitcast")
def _bitcast(run: IntervalInterpreter, op: Instruction, x: Value) -> Value:
    return (
        run.moved(op, [x])
        if op.shape.type is op.operands[0].shape.type
        else reinterpreted(run, op, x)
    )
