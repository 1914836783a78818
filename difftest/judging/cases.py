"""Runs the cases of a corpus on a backend, and asks the judge about those that miss their check."""

import queue
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path
from pickle import dumps, loads
from typing import Any

from ...corpus.case import Case
from ...corpus.runner import Outcome, run_case
from ...ir import HloError
from ...ir.limiting import Limits, current_limits, limits
from ...ir.readers.portable import nested_result
from ..backends import get_backend
from ..backends.base import Backend
from ..backends.observed import recording_backend
from ..bounds.profile import XLA_GPU, Profile
from ..evidence.policy import Blame, Policy
from ..process.supervisor import WorkerLostError
from ..process.workers import Worker
from . import judge

_POLICY = Policy(repeat=1, blame=Blame.NONE)


def _verdict(case: Case, results: Sequence[Any], profile: Profile, copies: Backend | None) -> str:
    module, device_args = case.module, case.device_args
    recording = recording_backend(module, device_args, list(results), profile, "", copies=copies)
    return judge(module, device_args, recording, _POLICY).verdict.verdict


def objection(backend: Backend, case: Case, results: Sequence[Any]) -> str:
    """Say why rounding does not explain that these results miss the case, if it does not.

    The judge goes by the reference, and cases also test the reference. So the expected values
    are judged too, with the allowances of whichever compiler may have made them.
    """
    try:
        found = _verdict(case, results, backend.profile, backend)
        if found != "pass":
            return f"the verdict on this result is {found}"
        expected = [nested_result(case.module.entry.root.shape, list(x)) for x in case.expected]
        found = _verdict(case, expected, XLA_GPU, None)
    except HloError as error:
        return f"the result cannot be judged: {error.message}"
    if found != "pass":
        return f"the result agrees with the reference, but the expected values get {found}"
    return ""


def run_judged(backend: Backend, opcodes: frozenset[str], case: tuple[str, Path]) -> Outcome | None:
    return run_case(backend.run, opcodes, case, partial(objection, backend))


@lru_cache(1)
def _backend(recipe: bytes) -> Backend:
    name, options = loads(recipe)
    return get_backend(name, **options)


def _in_worker(recipe: bytes, in_force: Limits, *given: Any) -> Outcome | None:
    with limits(**asdict(in_force)):
        return run_judged(_backend(recipe), *given)


def run_in_workers(
    cases: Mapping[str, Path],
    backend: str,
    options: Mapping[str, Any],
    *,
    jobs: int,
    timeout: float,
    opcodes: frozenset[str] = frozenset(),
) -> Generator[Outcome, None, None]:
    """Yield the outcomes in order. A case that crashes its worker or times out fails alone."""
    shared = dumps((backend, dict(options))), current_limits(), opcodes
    workers = [Worker() for _ in range(max(1, min(jobs, len(cases))))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(case: tuple[str, Path]) -> Outcome | None:
        worker = idle.get()
        try:
            return worker.call(_in_worker, (*shared, case), timeout)
        except WorkerLostError as error:
            hint = "; raise it with --timeout" * (error.failure == "hang")
            return Outcome(case[0], "fail", error.message + hint)
        finally:
            idle.put(worker)

    pool, futures = ThreadPoolExecutor(len(workers)), []
    try:
        futures += [pool.submit(run, case) for case in cases.items()]
        yield from filter(None, (future.result() for future in futures))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        # A thread may be about to start its process, so once is not always enough.
        while busy := [future for future in futures if not future.done()]:
            for worker in workers:
                worker.interrupt()
            wait(busy, timeout=0.1)
        for worker in workers:
            worker.stop()
