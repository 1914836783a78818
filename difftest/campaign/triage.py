"""A worker's study of one failure: is it a known fault, does it happen again, how small is it?"""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ...ir import Builder, HloError, Instruction
from ...ir.types import F32, S32
from ..backends import get_backend
from ..checking import quick_check
from ..findings import Evidence, failure_of, investigate, verdict_of
from ..retyping import retyped
from ..runs import Run
from ..surgery import entry_values, with_entry, without_calls
from ..verdict import Verdict
from ..workers import heartbeat
from .causes import Cause
from .signatures import Signature, essential_ops, is_known_at_compile_time, kind_of, working_type

_MOST_EXCERPTS = 8
_MOST_RERUNS = 8
_MAY_BE_THE_MACHINE = ("crash", "hang", "unsupported")
"""A busy or short machine can cause these once. It cannot cause a wrong result."""


@dataclass(frozen=True)
class Suspect:
    number: int
    run: Run
    verdict: Verdict

    @property
    def failure(self) -> str:
        return self.verdict.failure or self.verdict.verdict

    def signature(self, backend: str) -> Signature:
        return Signature.of(self.run.module, backend, self.failure, self.verdict.message)


@dataclass(frozen=True)
class Ruling:
    """With neither field, the failure did not happen again."""

    repeats: str | None = None
    """The name of a finding with the same cause."""
    evidence: Evidence | None = None


def _cone(root: Instruction, opcodes: Collection[str]) -> frozenset[Instruction]:
    """The root, and what leads to it through these opcodes or from constants."""
    inside, frontier = {root}, [root]
    while frontier:
        for x in frontier.pop().operands:
            wanted = x.opcode in opcodes or is_known_at_compile_time(x) or not x.shape.is_array
            if wanted and x.opcode != "parameter" and x not in inside:
                inside.add(x)
                frontier.append(x)
    return frozenset(inside)


def _excerpts(suspect: Suspect, causes: Sequence[Cause]) -> Iterator[Run]:
    """The parts of a module that look like known faults, each on its actual inputs."""
    run, module = suspect.run, without_calls(suspect.run.module)
    cones: dict[frozenset[Instruction], Instruction] = {}
    for example in (e for cause in causes for e in cause.examples):
        opcodes = {*example.finding.opcodes}
        for op in (op for op in module.entry.instructions if op.opcode in opcodes):
            cone = _cone(op, opcodes)
            if example.signature.opcodes <= {x.opcode for x in cone}:
                cones[cone] = op
    values = entry_values(module, run.device_args) if cones else []
    for cone in sorted(cones, key=lambda cone: cones[cone].name != suspect.verdict.culprit):
        b, copies, inputs = Builder(module.entry.name), {}, []
        for op in (op for op in module.entry.instructions if op in cone):
            for x in dict.fromkeys(x for x in op.operands if x not in copies):
                copies[x] = b.parameter(x.shape, x.name)
                inputs.append(x)
            copies[op] = b.copy(op, [copies[x] for x in op.operands])
        args = [tuple(own[x] for x in inputs) for own in values]
        yield replace(run, module=with_entry(module, b.build()), device_args=args)


def _again(suspect: Suspect, run: Run, backend: str) -> Suspect | None:
    heartbeat()
    if suspect.verdict.tier == "intervals":
        verdict = verdict_of(run, backend)
    else:
        verdict = quick_check(run.module, run.device_args, get_backend(backend, **run.options))
    return Suspect(suspect.number, run, verdict) if failure_of(verdict) == suspect.failure else None


def _failing_excerpt(suspect: Suspect, backend: str, known: Sequence[Cause]) -> Suspect | None:
    """This takes a run or two, where a reduction takes hundreds."""
    whole = suspect.signature(backend)
    likely = sorted((c for c in known if c.explains(whole)), key=lambda cause: -cause.count)
    try:
        for run in itertools.islice(_excerpts(suspect, likely), _MOST_EXCERPTS):
            if excerpt := _again(suspect, run, backend):
                return excerpt
    except HloError:
        pass  # Some values, such as those of an op in flight, cannot be passed in.
    return None


def _other_failing_types(suspect: Suspect, backend: str) -> list[str]:
    """Shows whether the fault depends on the sort of number, and so which findings share it."""
    ops = essential_ops(suspect.run.module)
    if not ops or suspect.failure == "hang" or suspect.signature(backend).complaint:
        return []
    old, found = working_type(ops[-1]), []
    for new in (new for new in (F32, S32) if kind_of(new) != kind_of(old)):
        with contextlib.suppress(HloError):
            if _again(suspect, retyped(suspect.run, old, new), backend):
                found.append(new.name)
    return found


def repeated_cause(signature: Signature, known: Sequence[Cause]) -> Cause | None:
    cause = next((c for c in known if c.explains(signature)), None)
    return cause if cause and not cause.wants_reduced(signature) else None


def triage(suspect: Suspect, backend: str, known: Sequence[Cause], seconds: float) -> Ruling:
    reruns = 0
    if excerpt := _failing_excerpt(suspect, backend, known):
        if cause := repeated_cause(excerpt.signature(backend), known):
            return Ruling(repeats=cause.finding.name)
        suspect = excerpt
    else:
        most = 1 if suspect.failure == "hang" else _MOST_RERUNS
        while reruns < most and not _again(suspect, suspect.run, backend):
            reruns += 1
        if reruns == most and suspect.failure in _MAY_BE_THE_MACHINE:
            return Ruling()
    evidence = investigate(suspect.run, backend, suspect.verdict, seconds)
    small = Run(evidence.case.module, evidence.case.device_args, evidence.finding.options)
    finding = replace(
        evidence.finding,
        also_fails_as=_other_failing_types(replace(suspect, run=small), backend),
        flaky=evidence.finding.flaky or reruns > 0,
    )
    return Ruling(evidence=replace(evidence, finding=finding))
