"""Bounds for collectives.

Every device sends its low ends, high ends and NaN flags, so that all make the same exchanges.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ref.interpreter import EVALUATORS
from ...ref.numerics import Array
from ...ref.ops.collective import as_declared, group_of, meet, meet_at_roots, share
from ...ref.ops.reduction import UFUNCS
from .interpreter import BOUNDS, IntervalInterpreter, are_exact, bounds
from .interval import Interval, UndecidableError, Value, of, simplest
from .reduction import any_order
from .sums import combined, monoids_of

BOUNDS.update(
    (opcode, EVALUATORS[opcode])
    for opcode in "replica-id partition-id send send-done recv recv-done".split()
)


@bounds("all-gather all-gather-start all-to-all collective-permute collective-permute-start")
def _move(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Any:
    return run.moved(op, operands, always=True)


@bounds("ragged-all-to-all")
def _ragged(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Any:
    if not are_exact(*operands[2:]):
        raise UndecidableError(f"the offsets of %{op.name} depend on rounding")
    return run.moved(op, operands, 2, always=True)


def _fold(opcode: str, terms: Sequence[Array]) -> Array:
    return np.asarray(UFUNCS[opcode].reduce(terms[0], -1, terms[0].dtype, initial=None))


def _reduced(
    run: IntervalInterpreter, op: Instruction, rank: int, column: Sequence[Value]
) -> Value:
    """Bound a reduction in which each step may round to the element type, as NCCL's do."""
    planes, reducer = zip(*(of(x).planes for x in column), strict=True), op.attr("to_apply")
    rows = Interval(of(column[0]).type, *(np.stack(plane, -1) for plane in planes))
    if op.opcode == "reduce-scatter":
        rows = rows.map(lambda plane: share(op, plane, plane.shape[-1], rank))
    if monoids := monoids_of(reducer):
        return simplest(combined(monoids[0][0], _fold, [rows], rows.type, run.profile))
    return simplest(any_order(run, reducer, [], [rows], np.ones(rows.shape, bool))[0])


@bounds("all-reduce all-reduce-start reduce-scatter")
def _all_reduce(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Any:
    rank, columns = meet(run, op, operands)
    return as_declared(op, [_reduced(run, op, rank, column) for column in columns])


@bounds("collective-broadcast collective-reduce")
def _rooted(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Any:
    if op.attr("has_dynamic_root") and not are_exact(operands[-1]):
        raise UndecidableError(f"the roots of %{op.name} depend on rounding")
    if op.opcode == "collective-broadcast" or not group_of(run, op):
        return run.moved(op, operands, len(op.shape.leaves()), always=True)
    rank, rooted = meet_at_roots(run, op, operands)
    return op.shape.nest(
        _reduced(run, op, rank, column) if rank == root else np.zeros_like(of(column[0]).sample)
        for root, column in rooted
    )
