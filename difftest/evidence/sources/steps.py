"""Judges an array by a copy of the module in which each instruction's value can be seen.

The copy is compiled differently, so it speaks for an array only if it gives the same one.
"""

from dataclasses import replace

from ..observation import Observation, ResultArray
from ..outcomes import Outcome, Proved, Refuted, Unknown
from ..partitioned import Partitioned
from ..stepwise import Steps
from .rounding import by_rounding


def _is_of_another_module(run: Observation) -> bool:
    return run.subject is not run.expected.module and not isinstance(run.backend, Partitioned)


def _from_refuted_step(
    run: Observation, array: ResultArray, steps: Steps, step: Refuted
) -> Outcome:
    is_shown = array.is_like(steps.results)
    if _is_of_another_module(run):
        # Two right modules may differ at a step and make up for it at a later one.
        whole = by_rounding(run, array)
        is_far = isinstance(whole, Unknown) and whole.reason == "beyond rounding"
        return step if is_shown and is_far and step.tier == "stepwise" else Unknown()
    if is_shown and (step.tier == "stepwise" or run.expected.policy.thorough):
        return step
    return Unknown("wrong copy", is_adverse=True, op=step.op, inside=step.inside)


def _from_steps(run: Observation, array: ResultArray, steps: Steps | None) -> Outcome:
    if not steps:
        return Unknown()
    match outcome := steps.outcomes[array.number]:
        case Refuted():
            return _from_refuted_step(run, array, steps, outcome)
        case Unknown():
            return replace(
                outcome, is_adverse=outcome.is_adverse and not _is_of_another_module(run)
            )
    if array.is_newly_non_finite:  # Such a result is not right, however right each step may be.
        return Unknown("not finite")
    return outcome if array.equals(steps.results) else Unknown("ill-conditioned")


def by_steps(run: Observation, array: ResultArray) -> Outcome:
    """The copy returns every value, and a proof is sought for each."""
    return _from_steps(run, array, run.steps(seeks_proof=True))


def by_bounds_of_steps(run: Observation, array: ResultArray) -> Outcome:
    """Each step is only held to its sound bounds, which costs less and can only refute."""
    outcome = _from_steps(run, array, run.steps())
    is_refuted = isinstance(outcome, Unknown) and outcome.reason == "wrong copy"
    return outcome if is_refuted or isinstance(outcome, Refuted) else Unknown()


def by_sparse_steps(run: Observation, array: ResultArray) -> Outcome:
    """The copy returns only the values that a compiler stores anyway, such as those of dots.

    It is therefore fused as the module is, and often gives the same bits where the full copy
    does not. The instructions between two returned values are judged together.
    """
    if not run.steps(seeks_proof=True):
        return Unknown()
    outcome = _from_steps(run, array, run.steps(seeks_proof=True, is_sparse=True))
    return outcome if isinstance(outcome, Proved | Refuted) else Unknown()
