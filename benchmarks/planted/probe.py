"""What hunt.py runs in a process that imports a faulty copy of the sources."""

import pickle
import sys
import time
from dataclasses import dataclass, field

from hlocheck import gpu
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.checking import quick_check
from hlocheck.difftest.generate.guidance import Guidance
from hlocheck.difftest.runs import Run
from hlocheck.difftest.trials import PACK, Settings, Trial, run_trials
from hlocheck.difftest.workers import keep_freed_memory

DEVICES = (1, 1, 1, 4)
_STRIDE = PACK * len(DEVICES) // DEVICES.count(1)
"""The module numbers that one pack spans."""
_FAULTY = ("fail", "unsupported")


@dataclass
class Progress:
    """A campaign, up to the last pack in which nothing failed."""

    seed: int
    modules: int = 0
    seconds: float = 0.0
    guidance: Guidance = field(default_factory=Guidance)
    excused: set[int] = field(default_factory=set)
    """Modules that fail, but for no one planted fault."""


def search(progress: Progress, limit: float) -> tuple[Progress, Trial | None, float]:
    """Goes on until a module fails. Also gives the seconds from the start to that failure."""
    settings = Settings(seed=progress.seed, devices=DEVICES, options={"device": "simulator"})
    while progress.seconds < limit:
        started, numbers = time.process_time(), range(progress.modules, progress.modules + _STRIDE)
        trials = list(run_trials(settings, numbers, progress.guidance))
        seconds = progress.seconds + time.process_time() - started
        for trial in trials:
            if trial.verdict.verdict in _FAULTY and trial.number not in progress.excused:
                return progress, trial, seconds
        for trial in trials:
            progress.guidance.learn(trial.features, trial.verdict.verdict)
        progress.modules, progress.seconds = numbers.stop, seconds
    return progress, None, progress.seconds


def failure(run: Run) -> str | None:
    verdict = quick_check(run.module, run.device_args, get_backend("gpu", **run.options))
    return verdict.failure or verdict.verdict if verdict.verdict in _FAULTY else None


def serve(folder: str) -> None:
    assert gpu.__file__.startswith(folder), "the faulty copy was not imported"
    keep_freed_memory()
    function, args = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*args), sys.stdout.buffer)
