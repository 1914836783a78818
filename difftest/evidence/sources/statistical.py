"""Refutes an array that lies far beyond anything that rounding could do. This is not sound."""

from ..compare import far_mismatch
from ..noise import WORST_CASE_GAIN
from ..observation import Observation, ResultArray
from ..outcomes import Outcome, Proved, Refuted, Unknown


def _may_be_due_to_an_allowed_step(run: Observation, array: ResultArray) -> bool:
    steps = run.steps(seeks_proof=True)
    if not steps:
        return False
    outcome = steps.outcomes[array.number]
    is_unproved = not isinstance(outcome, Proved) and run.subject is run.expected.module
    return is_unproved or (isinstance(outcome, Proved) and array.equals(steps.results))


def by_statistics(run: Observation, array: ResultArray) -> Outcome:
    """The array is held to runs with eight times the honest error, and with every allowance."""
    expected = run.expected
    if _may_be_due_to_an_allowed_step(run, array):
        return Unknown()
    wrong = array.pick(expected.spreads(expected.profile, WORST_CASE_GAIN)).far_out(array.actual)
    if not wrong.any():
        return Unknown()
    if free := array.pick(expected.freedoms):
        return Unknown("unspecified", op=free)
    name = expected.names[array.number]
    return Refuted("statistical", (far_mismatch(name, array.actual, array.reference, wrong),))
