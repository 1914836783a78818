"""Looks for a few instructions which, kept in a wider type, bring the error under a target."""

from collections.abc import Callable, Sequence
from functools import partial

from ...ir import Instruction, Module
from ..bounds.interval import is_inexact, unit_roundoff
from ..evidence.following import happens_once
from ..process.progress import doing
from ..transform.runs import DeviceArgs
from .evaluators import WrittenEvaluator, results_of, wider
from .study import Study, studied

_MOST_KEPT, _MOST_ROUNDS = 24, 12
_ENOUGH = 0.9
"""Each round widens the instructions that cause this share of the error."""
_LEAST_TARGET = 1e-4


def default_target(module: Module) -> float:
    """Return four roundings of the module's coarsest type. Floats of 8 bits count as storage."""
    types = {leaf.type for op in module.entry.walk() for leaf in op.shape.leaves()}
    units = [unit_roundoff(x) for x in types if is_inexact(x) and x.bits >= 16]
    return max([_LEAST_TARGET, *(4 * unit for unit in units)])


def _can_widen(op: Instruction) -> bool:
    has_wider = any(wider(leaf.type) is not leaf.type for leaf in op.shape.leaves())
    return has_wider and not happens_once(op) and op.opcode not in ("while", "conditional")


def widening(
    module: Module,
    device_args: DeviceArgs,
    study: Study,
    target: float,
    model: Callable[..., WrittenEvaluator],
    tape_bytes: float,
) -> tuple[list[Instruction], float]:
    """Return the instructions to widen and the error measured with them, which may be too large.

    `study` must be of a run by `model`.
    """

    def error_with(ops: Sequence[Instruction]) -> float:
        doing(f"trying {len(ops)} instructions in a wider type")
        evaluator = partial(model, kept=frozenset(ops))
        return study.worst_error(results_of(module, device_args, evaluator))

    kept: list[Instruction] = []
    latest, error = study, study.worst_error(study.results)
    best = [], error
    # Fixing one problem reveals the next: a sum overflows where its terms no longer do.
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
        latest = studied(module, device_args, partial(model, kept=frozenset(kept)), tape_bytes)
    kept, error = best
    for op in reversed(kept) if error <= target else ():
        rest = [x for x in kept if x is not op]
        if rest and (without := error_with(rest)) <= target:
            kept, error = rest, without
    return kept, error
