"""The tasks, other than triage, that the coordinator gives to a worker."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir import parse
from ..backends import get_backend
from ..findings.records import failure_of, verdict_of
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
    """By module number, the messages of the refusals that are only tallied."""


def _still_runs(settings: Settings) -> bool:
    """After some errors, CUDA fails every later call of the process."""
    trivial = Run(parse("x = f32[] constant(1)\ny = negate(x)"), [[]], settings.options)
    return verdict_of(trivial, settings.backend).failure != "crash"


def check_batch(
    settings: Settings, numbers: Sequence[int], guidance: Guidance, seconds: float
) -> Checked:
    """Checks the numbered modules, and stops early if the seconds run out."""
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
    """Describes the device that this worker has, or raises an error if the backend cannot run."""
    backend = get_backend(settings.backend, **settings.options)
    backend.require_available()
    return backend.device


def module_text(settings: Settings, number: int, guidance: Guidance) -> str:
    return str(numbered_run(settings, number, guidance).module)
