"""Reduces a failure while keeping to that failure, however seldom it shows."""

import shlex
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from ...corpus.case import Case, save_case
from ...ir import InputError
from ...ir.values import flatten
from ..backends import ReferenceBackend, get_backend
from ..backends.base import Backend, traits_of
from ..evidence.policy import QUICK, Blame, Effort, Policy
from ..judging import judge
from ..oracle.verdict import Verdict
from ..process.crashes import complaint, manner_of_death, source_lines
from ..process.programs import run_program
from ..process.supervisor import WorkerLostError
from ..transform.runs import Run
from .edits import RESPELT
from .rescue import note_failing
from .search import LARGE, shrink

_TRIES_FOR_FLAKINESS = 3
_FIRST_TIERS = ("intervals", "tolerance")
_CONTAINERS = ("while", "scan", "conditional", "call", "fusion", "async-done")


def symptom(verdict: Verdict, backend: Backend) -> tuple[str | None, ...]:
    """Return the parts of a verdict that an edit must not change."""
    is_self_describing = verdict.failure in (None, "crash")
    said = verdict.diagnostic if is_self_describing else ""
    death = manner_of_death(verdict.signal, said)
    words = complaint(said, traits_of(backend).crash_patterns)
    return verdict.verdict, verdict.failure, words, str(source_lines(said, words)), death


class _SameFailure:
    def __init__(self, run: Run, backend: str | Backend, verdict: Verdict, policy: Policy) -> None:
        executor = get_backend(backend, **run.options)
        self.backend, self.symptom = backend, symptom(verdict, executor)
        effort = Effort.BOUNDS if verdict.tier in _FIRST_TIERS else Effort.THOROUGH
        self.policy = replace(policy, effort=effort, blame=Blame.NONE, repeat=1)
        # Without this, a module that has two faults may end up showing the other.
        opcode = next(
            (x.opcode for x in run.module.entry.walk() if repr(x) == verdict.wrong_op), None
        )
        self.opcodes = {opcode, RESPELT.get(opcode)} if opcode and opcode not in _CONTAINERS else ()
        is_cheap = traits_of(executor).is_cheap_to_repeat
        is_slow = verdict.failure == "hang" or run.elements > LARGE
        # After each death the backend has to start again.
        tries = 0 if is_slow else 8 if is_cheap and not verdict.signal else _TRIES_FOR_FLAKINESS
        if verdict.runs > 1 or not all(self(run) for _ in range(tries)):
            repeat = policy.repeat or max(100 if is_cheap else 10, 3 * verdict.runs)
            self.policy = replace(self.policy, repeat=repeat)

    def __call__(self, run: Run) -> bool:
        if self.opcodes and all(op.opcode not in self.opcodes for op in run.module.entry.walk()):
            return False
        executor = get_backend(self.backend, **run.options)
        verdict = judge(run.module, run.device_args, executor, self.policy).verdict
        if symptom(verdict, executor) != self.symptom:
            return False
        if verdict.tier in _FIRST_TIERS:  # From here on, keep to what needs no later tier.
            self.policy = replace(self.policy, effort=Effort.BOUNDS)
        return True


def reduce_failure(
    run: Run, backend: str | Backend, verdict: Verdict, seconds: float = 120, policy: Policy = QUICK
) -> Run:
    """Shrink a run that got this verdict."""
    run = replace(run, options={**run.options, **verdict.choice_options})
    note_failing(run)
    if seconds <= 0:
        return run
    started = time.monotonic()
    fails_alike = _SameFailure(run, backend, verdict, policy)
    return shrink(run, fails_alike, seconds - (time.monotonic() - started), verdict.culprit)


def as_case(run: Run) -> Case:
    results = ReferenceBackend().run(run.module, run.device_args)
    return Case(run.module, run.device_args, [flatten(result) for result in results])


class CommandTest:
    """A user's command, which fails on a case. `{}` stands for its module, `{inputs}` for its
    arrays; with neither, the module's path is added at the end.
    """

    def __init__(self, command: str, timeout: float, repeat: int) -> None:
        try:
            self.words = shlex.split(command)
        except ValueError as error:
            raise InputError(f"cannot read the command {command!r}: {error}") from None
        if not self.words:
            raise InputError("the command is empty")
        if not any("{}" in word or "{inputs}" in word for word in self.words):
            self.words.append("{}")
        self.timeout, self.repeat = timeout, repeat
        self.output = ""
        """What the latest run printed."""

    def _status(self, path: Path) -> int | str:
        inputs = str(path.with_suffix(".npz"))
        words = [word.replace("{inputs}", inputs).replace("{}", str(path)) for word in self.words]
        try:
            status, self.output = run_program(words, self.timeout)
        except WorkerLostError as error:
            status, self.output = error.failure, ""
        return status

    def failure(self, run: Run) -> int | str | None:
        """Return the first exit status that is not 0, or `hang` if the timeout passed."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "case.hlo")
            save_case(path, as_case(run))
            return next(filter(None, (self._status(path) for _ in range(self.repeat))), None)
