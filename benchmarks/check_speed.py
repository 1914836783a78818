"""A campaign's whole check on the simulator, against XLA:CPU's compile and run of the same modules.

    OPENBLAS_NUM_THREADS=1 python benchmarks/check_speed.py [MODULES] [SEED]

Both sides are in CPU seconds of this process, with all its threads. Modules that XLA refuses or
gets wrong are left out of both.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

from hlocheck.difftest.backends import XlaBackend
from hlocheck.difftest.backends.runners import xla_runner
from hlocheck.difftest.checking import quick_check
from hlocheck.difftest.trials import BATCH, Settings, numbered_run, run_trials
from hlocheck.difftest.workers import keep_freed_memory


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def main(count: int = 320, seed: int = 0) -> None:
    keep_freed_memory()
    settings, xla = Settings(seed=seed, options={"device": "simulator"}), XlaBackend()
    totals = dict.fromkeys(["hlocheck", "hlocheck, one module to a compile", "XLA:CPU"], 0.0)
    modules = instructions = 0

    def check(*batches: list[int]) -> None:
        for numbers in batches:
            for trial in run_trials(settings, numbers):
                assert trial.verdict.verdict in ("pass", "inconclusive"), trial.verdict

    for first in range(0, count + BATCH, BATCH):
        runs = {n: numbered_run(settings, n) for n in range(first, first + BATCH)}
        # In a worker, since XLA aborts on some.
        runs = {n: r for n, r in runs.items() if quick_check(r.module, r.device_args, xla)}
        seconds = [
            _cpu_seconds(partial(check, list(runs))),
            _cpu_seconds(partial(check, *([n] for n in runs))),
            0.0,
        ]
        for run in runs.values():
            request = xla.request(run.module, run.device_args)
            xla_runner.to_stablehlo(
                request["hlo"]
            )  # The conversion is kept, and is not XLA's time.
            seconds[-1] += _cpu_seconds(partial(xla_runner.run, **request))
        if first:  # The first batch warms both up.
            modules += len(runs)
            instructions += sum(run.instructions for run in runs.values())
            totals = {name: totals[name] + s for name, s in zip(totals, seconds, strict=True)}
    print(f"{modules} modules of {instructions / modules:.0f} instructions on average")
    for name, total in totals.items():
        print(f"{name}: {1000 * total / modules:.0f} ms a module, {total / totals['XLA:CPU']:.2f}×")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
