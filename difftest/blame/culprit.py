"""Says which instruction, kernel and pass a wrong result is due to, or that it is only rounding."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ...ir import HloError, Instruction, Module
from ..backends import get_backend
from ..backends.base import DescribesKernels, HasPasses
from ..evidence.expectation import Expectation
from ..evidence.kernels import judge_kernels
from ..evidence.partitioned import first_departure
from ..evidence.policy import QUICK, Blame, Effort, Policy
from ..oracle.check import Check
from ..oracle.sharded import is_run_sharded
from ..oracle.verdict import Verdict
from ..transform.runs import Run
from ..transform.shardings import unsharded
from ..transform.sources import original, source_of, stack_of
from ..transform.surgery import is_computed, prefix, returning

_ONLY_TOGETHER = (
    "no instruction is wrong when each result is kept apart, so suspect a rewrite, fusion or "
    "buffer reuse"
)


def repeats_for(verdict: Verdict) -> int:
    """Enough runs to see again what took this verdict's runs to see once."""
    return 1 if verdict.runs == 1 else max(20, 4 * verdict.runs)


def _again(verdict: Verdict, policy: Policy) -> Policy:
    """The least effort that shows this failure."""
    is_plain = verdict.tier in ("intervals", "tolerance")
    return replace(
        policy, effort=Effort.QUICK if is_plain else policy.effort, repeat=repeats_for(verdict)
    )


def _naming(verdict: Verdict, check: Check, op: Instruction, message: str) -> Verdict:
    module = check.expected.inlined
    source, stack = source_of(module, op), stack_of(module, op)
    lines = [message, *(f"  in {frame}" for frame in stack)]
    return replace(verdict, culprit=op.name, source=source, stack=stack, message="\n".join(lines))


def _check_of(part: Module, check: Check, policy: Policy) -> Check:
    given = check.expected
    return Check(Expectation(part, given.device_args, given.profile, policy), check.backend)


def _first_prefix(
    check: Check, policy: Policy, test: Callable[[Check], bool]
) -> Instruction | None:
    """Bisect for the instruction with which a leading part of the module first meets a test."""
    flat = check.expected.inlined
    ops = [op for op in flat.entry.instructions if op.opcode != "parameter"]

    def is_wrong(last: Instruction) -> bool:
        return test(_check_of(prefix(flat, last), check, policy))

    try:
        first = bisect_left(ops[:-1], True, key=is_wrong)
    except HloError:
        return None
    return ops[first] if ops and ops[first].opcode != "tuple" else None


def _partner(check: Check, policy: Policy, last: Instruction) -> Instruction | None:
    """Bisect for a value that cures the part which ends at `last`, by being returned too."""
    part = prefix(check.expected.inlined, last)
    shown = part.entry.root.operands
    hidden = [op for op in part.entry.instructions[:-1] if is_computed(op) and op not in shown]

    def is_cured_by(values: list[Instruction]) -> bool:
        found = _check_of(returning(part, [*shown, *values]), check, policy).verdict()
        return found.verdict == "pass"

    with suppress(HloError):
        first = bisect_left(range(len(hidden)), True, key=lambda n: is_cured_by(hidden[: n + 1]))
        if hidden[first:] and is_cured_by([hidden[first]]) and not is_cured_by([]):
            return hidden[first]
    return None


def _has_new_non_finite(part: Check) -> bool:
    part.first_verdict()
    return any(x.is_newly_non_finite for x in part.leaves)


def first_non_finite(check: Check) -> Instruction | None:
    """Where the backend first makes a NaN or an infinity that the reference does not."""
    if check.subject is not check.expected.module or check.expected.is_large:
        return None
    op = _first_prefix(check, replace(check.expected.policy, repeat=1), _has_new_non_finite)
    return op and original(check.expected.module, op)


def _only_rounding(check: Check) -> str:
    """Empty unless the result differs from the reference's, and each step of it is right."""
    steps, expected = check.steps, check.expected
    if not steps or not steps.first_difference or any(x.gap for x in steps.supports):
        return ""
    op = original(expected.module, steps.first_difference)
    text = (
        f"it differs from the reference only by rounding; that first arises at {check.describe(op)}"
    )
    is_narrow = any(x.shape.type.is_float and x.shape.type.bits < 32 for x in (op, *op.operands))
    if is_narrow and not expected.profile.rounds_each_op:
        text += f"\n{check.backend.name} may keep excess precision; --strict forbids that"
    return text


def with_culprit(check: Check, verdict: Verdict, search: bool) -> Verdict:
    """With `search`, it goes on to kernels and to bisection where no one instruction is wrong."""
    module = check.expected.module
    if verdict.failure == "wrong result":
        check.notes.wants_evidence |= verdict.tier == "tolerance"
        if (steps := check.steps) and steps.culprit:
            op = original(module, steps.culprit)
            text = f"the first wrong instruction{steps.inside} is {check.describe(op)}"
            is_result = repr(op) == repr(module.entry.root) and verdict.mismatches
            verdict = replace(
                verdict,
                wrong_op=repr(op),
                mismatches=steps.mismatches + (() if is_result else verdict.mismatches),
            )
            return _naming(verdict, check, op, text)
        is_vouched_for = steps and check.shows(steps)
        if verdict.tier == "tolerance" and is_vouched_for and (text := _only_rounding(check)):
            return replace(verdict, message=text)
        if search and (kernels := check.kernels) and kernels.culprit:
            body = kernels.culprit.attr("calls")
            ops = [
                original(module, x)
                for x in body.instructions
                if x.opcode not in ("parameter", "tuple")
            ]
            names = ", ".join(dict.fromkeys(f"%{op.name}" for op in ops))
            text = f"the first wrong kernel computes {names}; it ends in {check.describe(ops[-1])}"
            verdict = replace(verdict, mismatches=kernels.mismatches + verdict.mismatches)
            return _naming(verdict, check, ops[-1], text)
        if check.subject is not module and (
            op := first_departure(check.expected, check.backend, check.subject)
        ):
            text = f"the modules first part at {check.describe(op)}"
            return _naming(verdict, check, original(module, op), text)
        if steps and check.subject is module:
            verdict = replace(verdict, message=_ONLY_TOGETHER)

    def fails_alike(part: Check) -> bool:
        return part.verdict().failure == verdict.failure

    again = _again(verdict, check.expected.policy)
    may_bisect = search and check.subject is module and verdict.failure != "hang"
    if may_bisect and (op := _first_prefix(check, again, fails_alike)):
        lines = [
            verdict.message,
            f"the module goes wrong as soon as it includes {check.describe(op)}",
        ]
        if verdict.failure == "wrong result" and (other := _partner(check, again, op)):
            verdict = replace(verdict, partner=original(module, other).name)
            lines.append(f"but not if it also returns {check.describe(other)}")
        return _naming(verdict, check, original(module, op), "\n".join(filter(None, lines)))
    return verdict


def _hiding_passes(check: Check, verdict: Verdict) -> tuple[str, ...]:
    backend, given = check.backend, check.expected
    if not isinstance(backend, HasPasses) or verdict.failure == "hang":
        return ()
    expected = Expectation(
        given.module, given.device_args, given.profile, _again(verdict, given.policy)
    )

    def is_right_without(*passes: str) -> bool:
        found = Check(expected, backend.without(passes), check.subject).verdict()
        return found.verdict in ("pass", "inconclusive")

    try:
        candidates = backend.passes(check.subject, given.device_args)
        # A fault that comes and goes would seem to be hidden by whatever was left out just then.
        if any(is_right_without() for _ in range(3)):
            return ()
        return tuple(
            name for name in candidates if is_right_without(name) and is_right_without(name)
        )
    except HloError:
        return ()


def _with_kernel(check: Check, verdict: Verdict) -> Verdict:
    backend = check.backend
    if verdict.failure != "wrong result" or not isinstance(backend, DescribesKernels):
        return verdict
    # Other modules have run since, and the backend describes only the last.
    given = check.expected
    kernels = judge_kernels(check.subject, given.device_args, backend, given.profile)
    if not kernels:
        return verdict
    text = "no kernel is seen to be wrong on its inputs: suspect a pass, a library or a buffer"
    if kernels.culprit:
        text = f"the first wrong {backend.describe_kernel(kernels.culprit)}"
    return replace(verdict, message="\n".join(filter(None, [verdict.message, text])))


def with_partitioner(check: Check, verdict: Verdict) -> Verdict:
    """Tries a sharded module that has failed again, without its shardings."""
    given = check.expected
    is_own = verdict.failure and check.subject is given.module
    if not (is_own and is_run_sharded(given.module, given.device_args)):
        return verdict
    lines = [verdict.message]
    if len(check.results or ()) > 1:
        lines.append("devices that should hold copies of one part of the result disagree")
    with suppress(HloError):
        whole = _check_of(unsharded(given.module), check, _again(verdict, given.policy))
        if whole.verdict().verdict in ("pass", "inconclusive") and whole.results:
            lines = [line for line in lines if line != _ONLY_TOGETHER]
            lines.append(
                "only the sharded form is wrong: suspect the partitioner or its collectives"
            )
            verdict = replace(verdict, only_sharded=True)
    return replace(verdict, message="\n".join(filter(None, lines)))


def blamed(check: Check, verdict: Verdict) -> Verdict:
    thorough = check.expected.policy.blame is Blame.FULL
    if verdict.verdict == "fail":
        verdict = with_culprit(check, verdict, search=thorough)
        verdict = _with_kernel(check, verdict) if thorough else verdict
        verdict = with_partitioner(check, verdict)
        is_fault = verdict.culprit or verdict.tier != "tolerance"
        if thorough and is_fault and verdict.runs == 1:
            return replace(verdict, passes=_hiding_passes(check, verdict))
        return verdict
    if verdict and thorough and verdict.tier != "tolerance" and check.is_worth_stepping:
        return replace(verdict, message=_only_rounding(check))
    return verdict


def guilty_passes(run: Run, backend: str, policy: Policy = QUICK) -> list[str]:
    """The passes of which any one, left out, hides this run's failure."""
    executor = get_backend(backend, **run.options)
    check = Check(Expectation(run.module, run.device_args, executor.profile, policy), executor)
    verdict = check.verdict()
    return list(_hiding_passes(check, verdict)) if verdict.failure else []
