"""Bounds for dynamic slices, gather and scatter. An uncertain index makes its results unknown."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import Computation, Instruction
from ...ir.types import F32
from ...ref.numerics import Array
from ...ref.ops.indexing import rounds, scatter_places
from ...ref.ops.reduction import UFUNCS
from .interpreter import IntervalInterpreter, are_exact, bounds
from .interval import (
    BrokenPromiseError,
    Interval,
    UndecidableError,
    Value,
    hull,
    of,
    simplest,
    unknown,
    unless,
    where,
)
from .rewrites import regrouped_sum, takes_in_an_addend
from .sums import combined, monoids_of


@bounds("dynamic-slice gather")
def _read(run: IntervalInterpreter, op: Instruction, x: Value, *indices: Value) -> Value:
    if are_exact(*indices):
        return run.moved(op, [x, *indices], 1)
    lows, highs = ([of(i).planes[n] for i in indices] for n in range(2))
    numbers = np.arange(of(x).low.size).reshape(x.shape)
    # Clamping is monotonic, so if both ends read one place then everything between does.
    doubtful = run.exact(op, numbers, *lows) != run.exact(op, numbers, *highs)
    return unless(doubtful, of(run.moved(op, [x, *lows], 1)))


@bounds("dynamic-update-slice")
def _update(
    run: IntervalInterpreter, op: Instruction, x: Value, update: Value, *starts: Value
) -> Value:
    return (
        run.moved(op, [x, update, *starts], 2)
        if are_exact(*starts)
        else unknown(op.shape.type, x.shape)
    )


def _in_order(
    run: IntervalInterpreter,
    combiner: Computation,
    arrays: Sequence[Interval],
    places: Array,
    updates: Sequence[Interval],
    update_first: bool,
) -> list[Interval]:
    results = [x.map(np.array) for x in arrays]
    for chosen in rounds(places):
        old, new = (
            [simplest(x[places[chosen]]) for x in results],
            [simplest(x[chosen]) for x in updates],
        )
        for result, value in zip(
            results, run.lanes(combiner, new + old if update_first else old + new), strict=True
        ):
            for plane, values in zip(result.planes, value.planes, strict=True):
                plane[places[chosen]] = values
    return results


def scattered(
    run: IntervalInterpreter,
    combiner: Computation,
    arrays: Sequence[Interval],
    places: Array,
    updates: Sequence[Interval],
    update_first: bool = False,
) -> list[Interval]:
    """Bound flat arrays after their updates have been applied in any order."""
    counts = np.bincount(places, minlength=arrays[0].low.size)

    if monoids := monoids_of(combiner):

        def fold(opcode: str, terms: Sequence[Array]) -> Array:
            total = np.array(terms[0])
            UFUNCS[opcode].at(total, places, terms[1])
            return total

        # The atomic f32 add of a GPU drops subnormals.
        atomic = replace(run.profile, flushes_subnormals=True)
        folded = (
            combined(opcode, fold, [x, update], x.type, atomic if x.type is F32 else run.profile)
            for (opcode, _), x, update in zip(monoids, arrays, updates, strict=True)
        )
        return [where(counts > 0, new, old) for new, old in zip(folded, arrays, strict=True)]
    results = _in_order(run, combiner, arrays, places, updates, update_first)
    if counts.max(initial=0) <= 1:
        return results
    if (
        len(arrays) == 1 and combiner.root is combiner.parameters[not update_first]
    ):  # Any one of the updates may win.
        for chosen in rounds(places):
            (other,) = _in_order(
                run, combiner, results, places[chosen], [updates[0][chosen]], update_first
            )
            results = [hull(results[0], other)]
        return results
    backwards = _in_order(
        run, combiner, arrays, places[::-1], [x[::-1] for x in updates], update_first
    )
    return [unless(counts > 2, hull(a, b)) for a, b in zip(results, backwards, strict=True)]


@bounds("scatter")
def _scatter(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Any:
    count, dims = len(operands) // 2, operands[0].shape
    indices, updates = operands[count], list(map(of, operands[count + 1 :]))
    if isinstance(indices, Interval):
        if op.attr("unique_indices"):
            raise UndecidableError(
                f"the indices of %{op.name} depend on rounding, and may not be unique"
            )
        return op.shape.nest(unknown(leaf.type, dims) for leaf in op.shape.leaves())
    places, (order,) = scatter_places(
        op, dims, indices, [np.arange(updates[0].low.size).reshape(updates[0].shape)]
    )
    if op.attr("unique_indices") and np.unique(places).size < places.size:
        raise BrokenPromiseError(
            f"%{op.name} promises unique indices, but on these inputs they repeat"
        )
    arrays = [of(x).map(np.ravel) for x in operands[:count]]
    updates = [x.map(np.ravel)[order] for x in updates]
    results = scattered(run, op.attr("to_apply"), arrays, places, updates)
    if run.profile.rewrites_algebra and takes_in_an_addend(run.flows, op):
        counts = np.bincount(places, minlength=arrays[0].low.size)
        size = arrays[0].magnitude + np.bincount(places, updates[0].magnitude, counts.size)
        results = [regrouped_sum(results[0], size, counts)]
        run.most_updates[op] = max(run.most_updates.get(op, 0), int(counts.max(initial=0)))
    return op.shape.nest(simplest(x.map(lambda plane: plane.reshape(dims))) for x in results)
