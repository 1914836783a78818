"""Judges the other ways in which a backend could have compiled a module.

An autotuner picks kernels by timing them, so a user's run may have had any of its candidates. The
module passes only if every candidate passes that could be checked.
"""

from collections.abc import Callable
from dataclasses import replace

from ...ir import LimitError, Module
from ..backends.alternatives import Choice, HasAlternatives
from ..backends.base import Backend
from ..evidence.policy import Blame, Effort, Policy
from ..oracle.verdict import Verdict
from ..transform.runs import DeviceArgs

Judge = Callable[[Backend, Policy], Verdict]


def _listing(label: str, choices: list[Choice]) -> str:
    return f"{label}: {'; '.join(choice.name for choice in choices)}" if choices else ""


def _under(verdict: Verdict, choice: Choice, *lines: str) -> Verdict:
    flags = " ".join(f"-O {name}={str(value).lower()}" for name, value in choice.options.items())
    where = f"this arises under {choice.name}" + f" ({flags})" * bool(flags)
    verdict = replace(verdict, choice=choice.name, choice_options=choice.options)
    return verdict.with_notes(where, *lines)


def with_alternatives(
    verdict: Verdict,
    module: Module,
    device_args: DeviceArgs,
    backend: Backend,
    policy: Policy,
    judge: Judge,
) -> Verdict:
    """Give the worst verdict over the backend's choices. `verdict` is that of its own choice.

    `judge` judges the module on `device_args`, and looks at no alternatives.
    """
    if not (policy.thorough and device_args and isinstance(backend, HasAlternatives)):
        return verdict
    if not (own := backend.choice(module, device_args)):
        return verdict
    quick = replace(policy, effort=Effort.QUICK, blame=Blame.NONE)
    right, wrong, unchecked, remarks = [own] * bool(verdict), [], [], []
    worst, worst_choice, screening = verdict, own, None
    for choice in backend.alternatives(module, device_args):
        try:
            found = judge(choice.backend, quick)
            is_worse = found.failure or (worst and found.verdict == "inconclusive")
            if is_worse and not worst.failure:
                found = judge(choice.backend, policy)
        except LimitError:
            found = None
        if found is None or found.verdict == "unsupported":
            unchecked.append(choice)
        elif found:
            right.append(choice)
        elif found.failure and not worst.failure:
            if (screened := choice.screen()).is_rejected:
                remarks.append(f"{choice.name} is wrong, but no card runs it: {screened.reason}")
            else:
                worst, worst_choice, screening = found, choice, screened
        elif found.failure:
            wrong.append(choice)
        elif worst:
            worst, worst_choice = found, choice
    remarks.append(_listing("could not be checked", unchecked))
    if worst.failure:
        reason = (screening or worst_choice.screen()).reason
        lists = _listing("it also fails under", wrong), _listing("it passes under", right)
        return _under(worst, worst_choice, reason, *lists, *remarks)
    if worst is not verdict:
        return _under(worst, worst_choice, _listing("it passes under", right), *remarks)
    return verdict.with_notes(_listing("it also passes under", right[bool(verdict) :]), *remarks)
