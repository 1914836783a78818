"""Studies one failure in a worker: recognises it, or else confirms and reduces it."""

import contextlib
import itertools
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...ir import HloError, Instruction
from ...ir.types import F32, S32
from ..backends import get_backend
from ..evidence.policy import QUICK
from ..findings.causes import Cause, Instance
from ..findings.records import Evidence, failure_of, investigate, verdict_of
from ..findings.signatures import Signature
from ..findings.suspects import essential_ops, is_known_at_compile_time, kind_of, working_type
from ..generate.choices import Choices
from ..generate.mutation import NoMutantError
from ..judging import judge
from ..oracle.sharded import is_run_sharded
from ..oracle.verdict import Verdict
from ..process.workers import heartbeat
from ..reducer.predicates import symptom
from ..reducer.sharding_edits import has_whole_regions
from ..transform.extract import extract
from ..transform.retyping import retyped
from ..transform.runs import Run
from ..transform.shardings import unsharded
from ..transform.surgery import entry_values, without_calls
from .trials import Recipe

_MOST_EXCERPTS = 6
_MOST_RERUNS = 8
_MOST_SHRINKER_CALLS = 16
_MAY_BE_THE_MACHINE = ("crash", "hang", "unsupported")
"""A busy or short machine can cause these once. It cannot cause a wrong result."""


@dataclass(frozen=True)
class Suspect:
    number: int
    run: Run
    verdict: Verdict
    recipe: Recipe | None = None
    """The recipe is not stored, so it is None for a failure that was read back from disk."""

    @property
    def failure(self) -> str:
        return self.verdict.failure or self.verdict.verdict

    def signature(self, backend: str) -> Signature:
        return Signature.of(self.run.module, backend, self.failure, self.verdict)


@dataclass(frozen=True)
class Triaged:
    """The outcome of triage. If neither field is set, the failure did not happen again."""

    repeats: str | None = None
    """The name of a finding with the same cause."""
    evidence: Evidence | None = None


def _cone(root: Instruction, opcodes: Collection[str]) -> frozenset[Instruction]:
    """Returns the root and what leads to it through these opcodes or from constants."""
    inside, frontier = {root}, [root]
    while frontier:
        for x in frontier.pop().operands:
            wanted = x.opcode in opcodes or is_known_at_compile_time(x) or not x.shape.is_array
            if wanted and x.opcode != "parameter" and x not in inside:
                inside.add(x)
                frontier.append(x)
    return frozenset(inside)


def _likely_excerpts(suspect: Suspect, backend: str, known: Sequence[Cause]) -> list[Run]:
    """Cuts out the parts of a module that look like known faults, the likeliest first."""
    run = replace(suspect.run, module=without_calls(suspect.run.module))
    ops, cones = run.module.entry.instructions, {}
    for opcodes in dict.fromkeys(frozenset(e.finding.opcodes) for c in known for e in c.examples):
        cones |= {_cone(op, opcodes): op for op in ops if op.opcode in opcodes}
    blamed = [cone for cone in cones if any(op.name == suspect.verdict.culprit for op in cone)]
    values = entry_values(run.module, run.device_args) if cones else []
    ranked = []
    for cone in blamed or cones:
        module, inputs = extract(run.module, cone, cones[cone])
        excerpt = Run(module, [tuple(own[x] for x in inputs) for own in values], run.options)
        if not has_whole_regions(excerpt.module):
            continue
        signature = replace(suspect, run=excerpt).signature(backend)
        if ranks := [
            (example.signature.explains(signature, strictly=True), cause.count)
            for cause in known
            for example in cause.examples
            if example.signature.explains(signature)
        ]:
            ranked.append((max(ranks), -len(cone), len(ranked), excerpt))
    return [excerpt for *_, excerpt in sorted(ranked, reverse=True)[:_MOST_EXCERPTS]]


def _again(suspect: Suspect, run: Run, backend: str) -> Suspect | None:
    heartbeat()
    if suspect.verdict.tier == "intervals":
        verdict = verdict_of(run, backend)
    else:
        verdict = judge(
            run.module, run.device_args, get_backend(backend, **run.options), QUICK
        ).verdict
    return Suspect(suspect.number, run, verdict) if failure_of(verdict) == suspect.failure else None


def _failing_excerpt(suspect: Suspect, backend: str, known: Sequence[Cause]) -> Suspect | None:
    """Finds an excerpt that fails alike. That takes a run or two, and a reduction hundreds."""
    executor = get_backend(backend, **suspect.run.options)
    wanted = symptom(suspect.verdict, executor)
    try:
        for run in _likely_excerpts(suspect, backend, known):
            excerpt = _again(suspect, run, backend)
            if excerpt and symptom(excerpt.verdict, executor) == wanted:
                return excerpt
    except HloError:
        pass  # Some values, such as those of an op in flight, cannot be passed in.
    return None


def _size(run: Run) -> tuple[int, int]:
    return run.instructions, sum(op.shape.nbytes for op in run.module.entry.walk())


def _shrunk(suspect: Suspect, recipe: Recipe, backend: str, seconds: float) -> Suspect:
    """Shrinks with Hypothesis, which can simplify an op's operands. The reducer can only cut."""
    from ..generate.engine import shrink  # Hypothesis is slow to import.

    executor, best = get_backend(backend, **suspect.run.options), suspect
    wanted, calls = symptom(suspect.verdict, executor), itertools.count()
    deadline, opcode = time.monotonic() + seconds, _wrong_opcode(suspect)

    def draw(choices: Choices) -> Run | None:
        with contextlib.suppress(NoMutantError):
            return recipe.run_of(recipe.draw(choices), suspect.run.options)

    def still_fails(run: Run | None) -> bool:
        nonlocal best
        if not run or _size(run) >= _size(best.run):
            return bool(run) and run.fingerprint() == best.run.fingerprint()
        if opcode and all(op.opcode != opcode for op in run.module.entry.walk()):
            return False
        with contextlib.suppress(HloError):
            found = _again(suspect, run, backend)
            if found and symptom(found.verdict, executor) == wanted:
                best = found
        return best.run is run

    def may_go_on() -> bool:
        return next(calls) < _MOST_SHRINKER_CALLS and time.monotonic() < deadline

    shrink(draw, recipe.seed, still_fails, may_go_on)
    if best is suspect:
        return suspect
    # The module is judged again to get its blame.
    verdict = judge(best.run.module, best.run.device_args, executor, QUICK).verdict
    return replace(best, verdict=verdict) if symptom(verdict, executor) == wanted else suspect


def _wrong_opcode(suspect: Suspect) -> str | None:
    ops = suspect.run.module.entry.walk()
    return next((op.opcode for op in ops if repr(op) == suspect.verdict.wrong_op), None)


def _other_failing_types(suspect: Suspect, backend: str) -> list[str]:
    """Tries other kinds of number, to learn which findings may share the fault."""
    ops = essential_ops(suspect.run.module)
    if not ops or suspect.failure == "hang" or suspect.signature(backend).complaint:
        return []
    old, found = working_type(ops[-1]), []
    for new in (new for new in (F32, S32) if kind_of(new) != kind_of(old)):
        with contextlib.suppress(HloError):
            if _again(suspect, retyped(suspect.run, old, new), backend):
                found.append(new.name)
    return found


def repeated_finding(
    signature: Signature, known: Sequence[Cause], is_thrifty: bool = False
) -> Instance | None:
    return next(filter(None, (cause.repeated(signature, is_thrifty) for cause in known)), None)


def _without_needless_shardings(suspect: Suspect, backend: str) -> Suspect:
    """Drops the shardings if it fails without them, so that it matches unsharded findings."""
    run = suspect.run
    if suspect.verdict.only_sharded or not is_run_sharded(run.module, run.device_args):
        return suspect
    plain = _again(suspect, replace(run, module=unsharded(run.module)), backend)
    return plain or suspect


def triage(
    suspect: Suspect, backend: str, known: Sequence[Cause], seconds: float, is_thrifty: bool = False
) -> Triaged:
    """Spends up to `seconds` on a reduction. If it `is_thrifty`, no repeat is reduced."""
    reruns, suspect = 0, _without_needless_shardings(suspect, backend)
    if excerpt := _failing_excerpt(suspect, backend, known):
        if earlier := repeated_finding(excerpt.signature(backend), known, is_thrifty):
            return Triaged(repeats=earlier.finding.name)
        suspect = excerpt
    else:
        most = 1 if suspect.failure == "hang" else _MOST_RERUNS
        while reruns < most and not _again(suspect, suspect.run, backend):
            reruns += 1
        if reruns == most and suspect.failure in _MAY_BE_THE_MACHINE:
            return Triaged()
        signature = suspect.signature(backend)
        if signature.complaint and (earlier := repeated_finding(signature, known, is_thrifty)):
            return Triaged(repeats=earlier.finding.name)
    started = time.monotonic()
    if suspect.recipe and seconds and not reruns and suspect.failure != "hang":
        suspect = _shrunk(suspect, suspect.recipe, backend, seconds / 4)
    left = max(0, seconds - (time.monotonic() - started))
    evidence = investigate(suspect.run, backend, suspect.verdict, left)
    case = evidence.case
    small = replace(suspect, run=Run(case.module, case.device_args, evidence.finding.options))
    finding = replace(
        evidence.finding,
        also_fails_as=_other_failing_types(small, backend) if seconds else [],
        flaky=evidence.finding.flaky or reruns > 0,
    )
    return Triaged(evidence=replace(evidence, finding=finding))
