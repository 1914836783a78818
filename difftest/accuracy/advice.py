"""Looks for a few instructions which, kept in a wider type, bring the error under a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...ir import Instruction, Module
from ...ir.values import flatten
from ...ref.running import on_devices
from ..bounds.interval import is_inexact, unit_roundoff
from ..evidence.following import TrackingInterpreter, happens_once, values_of
from ..process.progress import doing
from ..transform.runs import DeviceArgs
from .evaluators import WrittenEvaluator, wider
from .study import Study, studied

_MOST_KEPT, _MOST_ROUNDS = 24, 12
_ENOUGH = 0.9
"""Of the error, for one round."""
_LEAST_TARGET = 1e-4


def default_target(module: Module) -> float:
    """Four roundings of the module's coarsest type, with floats of 8 bits taken as storage."""
    types = {leaf.type for op in module.entry.walk() for leaf in op.shape.leaves()}
    units = [unit_roundoff(x) for x in types if is_inexact(x) and x.bits >= 16]
    return max([_LEAST_TARGET, *(4 * unit for unit in units)])


@dataclass
class _Held:
    value: Any


class _Trial(TrackingInterpreter):
    def given(self, parameter: Instruction, array: Any) -> _Held:
        return _Held(array)

    def step(self, op: Instruction, operands: Sequence[Any]) -> list[Any]:
        return list(map(_Held, flatten(self.evaluator.apply(op, values_of(list(operands))))))


def _can_widen(op: Instruction) -> bool:
    has_wider = any(wider(leaf.type) is not leaf.type for leaf in op.shape.leaves())
    return has_wider and not happens_once(op) and op.opcode not in ("while", "conditional")


def widening(
    module: Module, device_args: DeviceArgs, study: Study, target: float
) -> tuple[list[Instruction], float]:
    """The instructions, and the error that was measured with them. It may miss the target."""

    def error_with(ops: Sequence[Instruction]) -> float:
        doing(f"trying {len(ops)} instructions in a wider type")
        evaluator = partial(WrittenEvaluator, kept=frozenset(ops))
        results = on_devices(module, device_args, _Trial, evaluator_type=evaluator)
        return study.worst_error([flatten(values_of(x)) for x in results])

    kept: list[Instruction] = []
    latest, error = study, study.worst_error(study.results)
    best = [], error
    # Mending one trouble shows the next: a sum overflows where its terms no longer do.
    for _ in range(_MOST_ROUNDS):
        count, covered = len(kept), 0.0
        for op, share in latest.roundings():
            if covered < _ENOUGH and len(kept) < _MOST_KEPT and op not in kept and _can_widen(op):
                kept.append(op)
                covered += share
        if len(kept) == count:
            break
        error = error_with(kept)
        best = min(best, (list(kept), error), key=lambda tried: tried[1])
        if error <= target or len(kept) == _MOST_KEPT:
            break
        latest = studied(module, device_args, partial(WrittenEvaluator, kept=frozenset(kept)))
    kept, error = best
    for op in reversed(kept) if error <= target else ():
        rest = [x for x in kept if x is not op]
        if rest and (without := error_with(rest)) <= target:
            kept, error = rest, without
    return kept, error
