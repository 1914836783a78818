"""What hunt.py runs in a process that imports a faulty copy of the sources."""

import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.campaign.trials import PACK, TrialSettings, run_trials
from hlocheck.difftest.evidence.policy import BOUNDS, QUICK
from hlocheck.difftest.generate.guidance import Guidance
from hlocheck.difftest.judging import judge
from hlocheck.difftest.process.workers import keep_freed_memory

DEVICES = (1, 1, 1, 4)
_SHARDED_DEVICES = (2, 4)
_STRIDE = PACK * len(DEVICES) // DEVICES.count(1)
"""The module numbers that one pack spans."""
_FAULTY = ("fail", "unsupported")


@dataclass
class Progress:
    """A campaign, up to the last pack in which nothing failed."""

    modules: int = 0
    seconds: float = 0.0
    guidance: Guidance = field(default_factory=Guidance)


def search(
    saved: Path, chosen: dict[str, Any], limit: float, excused: set[int], skips_a_pack: bool
) -> tuple[int, float, bytes | None]:
    """Goes on from the saved progress until a module fails. Gives its number, the seconds from the
    start, and its run. The caller does not import hlocheck, so that stays pickled."""
    keep_freed_memory()
    progress = pickle.loads(saved.read_bytes()) if saved.exists() else Progress()
    if skips_a_pack:
        print(f"the pack from module {progress.modules} is left out: it killed the process")
        progress.modules += _STRIDE
    devices = _SHARDED_DEVICES if chosen["sharded"] else DEVICES
    settings = TrialSettings(**chosen, devices=devices, options={"device": "simulator"})
    while progress.seconds < limit:
        saved.write_bytes(pickle.dumps(progress))
        started, numbers = time.process_time(), range(progress.modules, progress.modules + _STRIDE)
        trials = list(run_trials(settings, numbers, progress.guidance))
        seconds = progress.seconds + time.process_time() - started
        for trial in trials:
            if trial.verdict.verdict in _FAULTY and trial.number not in excused:
                return trial.number, seconds, pickle.dumps(trial.run)
        for trial in trials:
            progress.guidance.learn(trial.features, trial.verdict.verdict)
        progress.modules, progress.seconds = numbers.stop, seconds
    return progress.modules, progress.seconds, None


def failure(stored: bytes) -> str | None:
    run = pickle.loads(stored)
    # Most faults leave a module's kernels as they are.
    backend = get_backend("gpu", **{**run.options, "cache": True})
    verdict = judge(run.module, run.device_args, backend, BOUNDS).verdict
    if verdict:  # A campaign runs each program twice, and the first run may spoil the second.
        verdict = judge(run.module, run.device_args, backend, BOUNDS).verdict
    if verdict.verdict == "inconclusive":
        verdict = judge(run.module, run.device_args, backend, QUICK).verdict
    return verdict.failure or verdict.verdict if verdict.verdict in _FAULTY else None


def account(stored: bytes) -> str:
    """Steering depends on the faults, so the seed alone would not give this module again."""
    run = pickle.loads(stored)
    verdict = judge(run.module, run.device_args, get_backend("gpu", **run.options), QUICK).verdict
    return f"{verdict}\noptions: {run.options}\n{run.module}"
