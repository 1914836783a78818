"""Runs a module beside its shadow in f64, and puts every step that has an error on a tape."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...ir import Instruction, LimitError
from ...ir.values import flatten
from ...ref.numerics import convert, widest
from ..bounds.interval import is_inexact
from ..evidence.following import TrackingInterpreter, happens_once, is_shared, only_moves, values_of
from ..evidence.measures import norm
from ..process.progress import doing
from .evaluators import BackendEvaluator, WrittenEvaluator, as_operands
from .steps import Evaluation, Shadowed, gap, unmasked_error
from .tape import Tape


class Reading(NamedTuple):
    """An instruction's worst error, and how many steps from the arguments it arose."""

    error: float
    depth: int


def _distance(xs: Sequence[Any], ys: Sequence[Any]) -> float:
    pairs = zip(xs, ys, strict=True)
    return sum(norm(gap(x, y)) for x, y in pairs if x is not None and x.shape == y.shape)


@dataclass
class ShadowInterpreter(TrackingInterpreter):
    tapes: Sequence[Tape] = ()
    readings: dict[Instruction, Reading] = field(default_factory=dict)
    trip_errors: dict[Instruction, list[float]] = field(default_factory=dict)
    """The devices share this and `readings`."""
    keeps_excess: bool = False

    def _exactly(self, op: Instruction, leaves: Sequence[Any]) -> list[Any]:
        assert isinstance(self.evaluator, WrittenEvaluator)
        return self.evaluator.exactly(op, as_operands(op, leaves))

    def given(self, parameter: Instruction, array: Any) -> Shadowed:
        return Shadowed(array)

    def _recorded(
        self,
        op: Instruction,
        operands: Sequence[Shadowed],
        values: Sequence[Any],
        exact: Sequence[Any],
        truths: Sequence[Any],
        evaluate: Callable[..., Any] | None,
    ) -> list[Shadowed]:
        depth = max((x.depth for x in operands), default=0) + (not only_moves(op))
        results, error = [Shadowed(x, depth=depth) for x in values], 0.0
        for result, x, truth in zip(results, exact, truths, strict=True):
            if truth is None or not result.value.shape == x.shape == truth.shape:
                continue
            if gap(result.value, truth).any():
                result.shadow, result.error = truth, unmasked_error(result.value, truth)
                error = max(error, result.error)
        if any(x.shadow is not None for x in results):
            self.tapes[self.device].add(
                Evaluation(op, self.trips, operands, results, exact, evaluate)
            )
            self.readings[op] = max(self.readings.get(op, Reading(0, 0)), Reading(error, depth))
        return results

    def step(self, op: Instruction, operands: Sequence[Any]) -> list[Shadowed]:
        doing(f"running %{op.name} beside its shadow")
        leaves = flatten(tuple(operands))
        values = flatten(self.evaluator.apply(op, values_of(list(operands))))
        # What is done once cannot be done again in f64, so its error starts afresh.
        if op.opcode == "constant" or (happens_once(op) and "-done" not in op.opcode):
            return list(map(Shadowed, values))
        if "-done" in op.opcode:
            return [next((x for x in leaves if x.value is v), Shadowed(v)) for v in values]
        has_error = is_shared(op) or any(x.shadow is not None for x in leaves)
        may_round = not only_moves(op) and any(is_inexact(x.type) for x in op.shape.leaves())
        if not (has_error or may_round or isinstance(self.evaluator, BackendEvaluator)):
            return [Shadowed(x, depth=max((x.depth for x in leaves), default=0)) for x in values]
        exact = self._exactly(op, [x.value for x in leaves])
        truths = self._exactly(op, [x.truth for x in leaves]) if has_error else exact
        evaluate = None if is_shared(op) else partial(self._exactly, op)
        if not (self.keeps_excess and evaluate):
            return self._recorded(op, leaves, values, exact, truths, evaluate)
        return self._with_excess(op, leaves, values, exact, truths)

    def _with_excess(
        self, op: Instruction, leaves: Any, values: Any, exact: Any, truths: Any
    ) -> list[Shadowed]:
        """A backend returns a value rounded, but may hand it on as it was before."""
        evaluate, wide, finer = (
            partial(self._exactly, op),
            [x.unrounded or x for x in leaves],
            exact,
        )
        if wide != leaves:
            finer = evaluate([x.value for x in wide])
            if not only_moves(op) and _distance(values, finer) < _distance(values, exact):
                leaves, exact = wide, finer
        results = self._recorded(op, leaves, values, exact, truths, evaluate)
        element = op.shape.type
        if op.shape.is_array and element.is_float and element.bits < 32:
            leaves, exact = (wide, finer) if only_moves(op) else (leaves, exact)
            before = np.where(convert(exact[0], element) == values[0], exact[0], widest(values[0]))
            (results[0].unrounded,) = self._recorded(op, leaves, [before], exact, truths, evaluate)
        return results

    def run_trip(self, op: Instruction, state: Any) -> Any:
        """Note the worst error of what the trip changed, over all runs of the loop."""
        trip, after = self.trips[-1][1], super().run_trip(op, state)
        pairs = zip(flatten(after), flatten(state), strict=True)
        errors = self.trip_errors.setdefault(op, [])
        errors += [0.0] * (trip + 1 - len(errors))
        errors[trip] = max([errors[trip], *(x.error for x, old in pairs if x is not old)])
        return after

    def departure(self, op: Instruction, selector: Shadowed, operands: Sequence[Any]) -> Any:
        """Where the shadow would take another branch or trip, let it do so until the op ends."""
        if selector.shadow is not None and not is_shared(op):
            with suppress(LimitError):
                return selector, self._exactly(op, [x.truth for x in flatten(tuple(operands))])
        return None

    def rejoin(self, op: Instruction, result: Any, departure: Any) -> Any:
        leaves = flatten(result)
        values = exact = [x.value for x in leaves]
        if isinstance(self.evaluator, BackendEvaluator) and op in self.evaluator.returned:
            values = flatten(self.evaluator.returned[op])
        if not departure and not _distance(values, exact):
            return result
        selector, truths = departure or (Shadowed(None), [x.truth for x in leaves])

        def evaluate(given: Sequence[Any]) -> Sequence[Any]:
            return truths if departure and given[0] is selector.shadow else given[1:]

        operands = [selector, *leaves]
        return op.shape.nest(self._recorded(op, operands, values, exact, truths, evaluate))
