"""What the coordinator asks of a worker, but for triage."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import parse
from ..backends import get_backend
from ..findings.records import Finding, failure_of, record, verdict_of
from ..findings.signatures import complaint_in
from ..generate.guidance import Guidance
from ..process.workers import abandon, heartbeat
from ..transform.runs import Run
from .settings import Settings
from .state import Feedback
from .triage import Suspect
from .trials import numbered_run, run_trials


@dataclass
class Checked:
    feedback: dict[int, Feedback] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)
    refusals: dict[int, str] = field(default_factory=dict)
    """Those that are not to be findings."""


def _still_runs(settings: Settings) -> bool:
    """After some errors, CUDA fails every later call of the process."""
    trivial = Run(parse("x = f32[] constant(1)\ny = negate(x)"), [[]], settings.options)
    return verdict_of(trivial, settings.backend).failure != "crash"


def check_batch(
    settings: Settings, numbers: Sequence[int], guidance: Guidance, seconds: float
) -> Checked:
    """Stops early if the seconds run out."""
    checked, deadline = Checked(), time.monotonic() + seconds
    for trial in run_trials(settings, numbers, guidance):
        heartbeat()
        checked.feedback[trial.number] = Feedback(trial.verdict.verdict, trial.features)
        failure = failure_of(trial.verdict)
        is_guarded = settings.traits.has_own_process
        if failure == "crash" and not is_guarded and not _still_runs(settings):
            abandon("the backend runs nothing since it crashed")
        if failure and settings.is_finding(failure):
            checked.suspects.append(Suspect(trial.number, trial.run, trial.verdict, trial.recipe))
        elif failure:
            said = trial.verdict.diagnostic
            checked.refusals[trial.number] = complaint_in(settings.backend, failure, said)
        if time.monotonic() > deadline:
            break
    return checked


def device_name(settings: Settings) -> str:
    """What the backend runs on where the workers are. Raises if it cannot run there."""
    backend = get_backend(settings.backend, **settings.options)
    backend.require_available()
    return backend.device


def module_text(settings: Settings, number: int, guidance: Guidance) -> str:
    return str(numbered_run(settings, number, guidance).module)


class CheckedOne(NamedTuple):
    verdict: str
    findings: list[Finding]


def check_one(settings: Settings, number: int) -> CheckedOne:
    """Check one module in this process, unsteered, and save it if it fails."""
    (trial,) = run_trials(settings, [number])
    if not failure_of(trial.verdict):
        return CheckedOne(trial.verdict.verdict, [])
    finding = record(
        trial.run, settings.backend, trial.verdict, settings.folder, settings.shrink_seconds
    )
    return CheckedOne(trial.verdict.verdict, [finding])
