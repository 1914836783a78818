"""Collectives. Every device sends all three planes, so that all make the same exchanges."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ref.interpreter import EVALUATORS
from ...ref.numerics import Array
from ...ref.ops.collective import as_declared, meet, share
from ...ref.ops.reduction import UFUNCS
from .interval import Interval, UndecidableError, Value, of, simplest
from .observer import BOUNDS, Observer, are_exact, bounds
from .reduction import any_order
from .sums import combined, monoids_of

BOUNDS.update(
    (opcode, EVALUATORS[opcode])
    for opcode in "replica-id partition-id send send-done recv recv-done".split()
)


@bounds(
    "all-gather all-gather-start all-to-all collective-broadcast "
    "collective-permute collective-permute-start"
)
def _move(run: Observer, op: Instruction, *operands: Value) -> Any:
    return run.moved(op, operands, always=True)


@bounds("ragged-all-to-all")
def _ragged(run: Observer, op: Instruction, *operands: Value) -> Any:
    if not are_exact(*operands[2:]):
        raise UndecidableError(f"the offsets of %{op.name} depend on rounding")
    return run.moved(op, operands, 2, always=True)


def _fold(opcode: str, terms: Sequence[Array]) -> Array:
    return np.asarray(UFUNCS[opcode].reduce(terms[0], -1, terms[0].dtype, initial=None))


@bounds("all-reduce all-reduce-start reduce-scatter")
def _all_reduce(run: Observer, op: Instruction, *operands: Value) -> Any:
    """Each step may round to the element type, as NCCL's do."""
    (rank, columns), reducer, results = meet(run, op, operands), op.attr("to_apply"), []
    for column in columns:
        planes = zip(*(of(x).planes for x in column), strict=True)
        rows = Interval(of(column[0]).type, *(np.stack(plane, -1) for plane in planes))
        if op.opcode == "reduce-scatter":
            rows = rows.map(lambda plane: share(op, plane, plane.shape[-1], rank))
        if monoids := monoids_of(reducer):
            results.append(combined(monoids[0][0], _fold, [rows], rows.type, run.profile))
        else:
            results += any_order(run, reducer, [], [rows], np.ones(rows.shape, bool))
    return as_declared(op, list(map(simplest, results)))
