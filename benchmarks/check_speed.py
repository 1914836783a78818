"""A campaign's whole check on the simulator, against XLA:CPU's compile and run of the same modules.

    OPENBLAS_NUM_THREADS=1 python benchmarks/check_speed.py [MODULES] [SEED]

Both sides are in CPU seconds of this process, with all its threads. Modules that XLA does not
pass are left out of both.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import mean
from unittest import mock

from hlocheck.difftest.backends import XlaBackend
from hlocheck.difftest.backends.runners import xla_runner
from hlocheck.difftest.campaign import trials
from hlocheck.difftest.campaign.state import BATCH
from hlocheck.difftest.campaign.trials import TrialSettings
from hlocheck.difftest.evidence.policy import QUICK
from hlocheck.difftest.judging import judge
from hlocheck.difftest.process.workers import keep_freed_memory
from hlocheck.difftest.transform.runs import Run


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _check(settings: TrialSettings, numbers: list[int]) -> None:
    for trial in trials.run_trials(settings, numbers):
        assert trial.verdict.verdict in ("pass", "inconclusive"), trial.verdict


def _batch(
    settings: TrialSettings, first: int, count: int = BATCH
) -> tuple[list[Run], dict[str, float]]:
    xla, seconds = XlaBackend(), {"XLA:CPU": 0.0}
    with mock.patch.object(trials, "SCOUTS", 0):
        runs = {n: trials.numbered_run(settings, n) for n in range(first, first + count)}
    # In a worker, since XLA aborts on some.
    runs = {n: r for n, r in runs.items() if judge(r.module, r.device_args, xla, QUICK).verdict}
    check = partial(_check, settings, list(runs))
    seconds["the check, as a campaign does it"] = _cpu_seconds(check)
    for run in runs.values():
        request = xla.request(run.module, run.device_args)
        xla_runner.to_stablehlo(request["hlo"])  # The conversion is kept, and is not XLA's time.
        seconds["XLA:CPU"] += _cpu_seconds(partial(xla_runner.run, **request))
    return list(runs.values()), seconds


def main(count: int = 160, seed: int = 0) -> None:
    keep_freed_memory()
    settings, runs, totals = (
        TrialSettings(seed=seed, options={"device": "simulator"}),
        [],
        Counter(),
    )
    _batch(settings, count, 2)  # Warms both up.
    for first in range(0, count, BATCH):
        timed, seconds = _batch(settings, first)
        runs += timed
        totals.update(seconds)
    print(f"{len(runs)} modules of {mean(run.instructions for run in runs):.0f} instructions")
    for name, total in totals.items():
        print(f"{name}: {1000 * total / len(runs):.0f} ms each, {total / totals['XLA:CPU']:.2f}×")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
