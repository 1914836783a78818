"""Bounds for control flow.

An uncertain branch gives the hull of its choices, and an uncertain loop gives no bound at all.
"""

from functools import reduce
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ir.builder import has_effect
from ...ir.ops import RULES
from ...ir.ops.external import is_python_callback
from ...ir.values import flatten
from ...ref.interpreter import EVALUATORS
from .elementwise import intervals
from .interpreter import BOUNDS, IntervalInterpreter, bounds
from .interval import Interval, UndecidableError, Value, hull, of, simplest, unknown_value

BOUNDS.update(
    (opcode, EVALUATORS[opcode])
    for opcode in """tuple get-tuple-element opt-barrier domain add-dependency after-all call fusion
    async-start async-update async-done copy-start copy-done all-reduce-done all-gather-done
    collective-permute-done while""".split()
)


def _require_private(op: Instruction) -> None:
    if has_effect(op) or any(
        RULES[i.opcode].family == "collective" or is_python_callback(i)
        for c in op.called
        for i in c.walk()
    ):
        raise UndecidableError(f"whether %{op.name} runs its effects depends on rounding")


@bounds("map")
def _map(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Value:
    return run.lanes(op.attr("to_apply"), list(map(simplest, intervals(op, operands))))[0]


@bounds("conditional")
def _conditional(
    run: IntervalInterpreter, op: Instruction, selector: Value, *arguments: Any
) -> Any:
    if not isinstance(selector, Interval):
        return EVALUATORS["conditional"](run, op, selector, *arguments)
    _require_private(op)
    if op.shape.is_dynamic:
        return unknown_value(op.shape)
    outcomes = [
        flatten(run.call(branch, [x])) for branch, x in zip(op.branches, arguments, strict=True)
    ]
    return op.shape.nest(
        None if leaves[0] is None else simplest(reduce(hull, map(of, leaves)))
        for leaves in zip(*outcomes, strict=True)
    )


@bounds("scan")
def _scan(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Any:
    (axis,), count = op.attr("dimensions"), len(operands) - op.attr("num_carries")
    inputs, carries, length = (
        list(map(of, operands[:count])),
        list(operands[count:]),
        operands[0].shape[axis],
    )
    stacked = op.shape.leaves()[: len(op.shape.leaves()) - len(carries)]
    outputs = [of(np.zeros(shape.dims, shape.type.dtype)).map(np.array) for shape in stacked]
    for step in range(length)[:: -1 if op.attr("is_reverse") else 1]:
        at = (*[slice(None)] * axis, step, ...)
        results = flatten(
            run.call(op.attr("to_apply"), [simplest(x[at]) for x in inputs] + carries)
        )
        for output, result in zip(outputs, results, strict=False):
            for plane, values in zip(output.planes, of(result).planes, strict=True):
                plane[at] = values
        carries = results[len(outputs) :]
    return op.shape.nest([*map(simplest, outputs), *carries])
