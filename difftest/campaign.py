"""Checks many generated modules, in parallel."""

import itertools
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..ir import ExecutionError, Instruction
from ..ir.ops import RULES
from ..ir.ops.collective import HAS_GLOBAL_IDS
from .backends import get_backend
from .checking import check_replicated
from .findings import Finding, record
from .generate.plans import draw_options
from .generate.recipe import Scope, numbered_example
from .shrink import Run
from .workers import keep_freed_memory


@dataclass(frozen=True)
class Settings:
    backend: str = "gpu"
    seed: int = 0
    devices: tuple[int, ...] = (1,)
    """Modules take these counts in turn."""
    ops: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the backend. They override those that are drawn."""
    folder: Path = Path("findings")
    shrink_seconds: float = 60


@dataclass
class Report:
    verdicts: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    coverage: Counter[tuple[str, str]] = field(default_factory=Counter)
    """For each kind of thing and each such thing, the modules that had it."""
    seconds: float = 0.0
    interrupted: bool = False

    @property
    def modules(self) -> int:
        return self.verdicts.total()

    def add(self, other: "Report") -> None:
        self.verdicts += other.verdicts
        self.coverage += other.coverage
        self.findings += other.findings


def _group_mode(op: Instruction) -> str:
    if "channel_id" not in op.attributes:
        return "cross-replica"
    if op.opcode not in HAS_GLOBAL_IDS:
        return "cross-partition"
    return "flattened-ids" if op.attr("use_global_device_ids") else "cross-replica-and-partition"


def numbered_run(settings: Settings, number: int) -> Run:
    devices = settings.devices[number % len(settings.devices)]
    module, args = numbered_example(
        settings.seed, number, Scope(devices, settings.ops, settings.types)
    )
    drawn = (
        {**draw_options(random.Random(f"{settings.seed}/{number}/plan"), devices), "cache": False}
        if settings.backend == "gpu"
        else {}
    )
    return Run(module, [args] if devices == 1 else args, {**drawn, **settings.options})


def check_one(settings: Settings, number: int) -> Report:
    run = numbered_run(settings, number)
    backend = get_backend(settings.backend, **run.options)
    verdict, ops = (
        check_replicated(run.module, run.device_args, backend),
        list(run.module.entry.walk()),
    )
    seen = {("opcodes", op.opcode) for op in ops} | {
        ("types", op.shape.type.name) for op in ops if op.shape.is_array
    }
    seen |= {
        ("group_modes", _group_mode(op))
        for op in ops
        if RULES[op.opcode].family == "collective" and op.operands
    }
    seen |= {("strategies", name) for name in getattr(backend, "strategies", ())}
    report = Report(Counter([verdict.verdict]), coverage=Counter(seen))
    if verdict.verdict in (
        "fail",
        "unsupported",
    ):  # Every generated module is valid, so a refusal is a fault.
        report.findings.append(
            record(run, settings.backend, verdict, settings.folder, settings.shrink_seconds)
        )
    return report


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keep_freed_memory()


def _in_workers(settings: Settings, numbers: Iterator[int], jobs: int) -> Iterator[Report]:
    # The arrays are small, and the workers already fill the cores.
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
    pending: dict[Future[Report], int] = {}
    try:
        while True:
            for number in itertools.islice(numbers, jobs + 1 - len(pending)):
                pending[pool.submit(check_one, settings, number)] = number
            if not pending:
                return
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                yield future.result()
                del pending[future]
    except BrokenProcessPool:
        raise ExecutionError(
            f"a worker died on one of modules {sorted(pending.values())} of seed {settings.seed}"
        ) from None
    finally:
        for worker in multiprocessing.active_children() if pending else ():
            worker.terminate()
        pool.shutdown(cancel_futures=True)


def run_campaign(
    settings: Settings,
    examples: int | None,
    seconds: float | None,
    jobs: int = 1,
    progress: Callable[[Report], None] = lambda _: None,
) -> Report:
    """Stops at whichever limit comes first, or at Ctrl-C. Findings are on disk as soon as they
    are made.
    """
    for devices in settings.devices:
        Scope(devices, settings.ops, settings.types).validate()
    report, started = Report(), time.monotonic()
    numbers = itertools.takewhile(
        lambda n: n != examples and (seconds is None or time.monotonic() - started < seconds),
        itertools.count(),
    )
    try:
        for part in (
            _in_workers(settings, numbers, jobs)
            if jobs > 1
            else (check_one(settings, n) for n in numbers)
        ):
            report.add(part)
            report.seconds = time.monotonic() - started
            progress(report)
    except KeyboardInterrupt:
        report.interrupted = True
    return report
