"""Says which instruction, kernel and pass a wrong result is due to, or that it is only rounding."""

from dataclasses import replace

from ...ir import HloError, Instruction, Module
from ..backends import get_backend
from ..backends.base import HasPasses
from ..transform.runs import Run
from ..transform.surgery import prefix, without_calls
from .compare import differences, same_bits
from .expectation import Expectation
from .policy import QUICK, Policy
from .sources import describe, source_of
from .tiers import Hearing
from .verdict import ENOUGH_TIGHT, Verdict

_ONLY_TOGETHER = (
    "no instruction is wrong when each result is kept apart, so suspect a rewrite, fusion or "
    "buffer reuse"
)


def repeats_for(verdict: Verdict) -> int:
    """Enough runs to see again what took this verdict's runs to see once."""
    return 1 if verdict.runs == 1 else max(20, 4 * verdict.runs)


def _again(verdict: Verdict, policy: Policy) -> Policy:
    """The least effort that shows this failure."""
    thorough = policy.thorough and verdict.tier not in ("intervals", "tolerance")
    return replace(policy, thorough=thorough, repeat=repeats_for(verdict))


def _naming(verdict: Verdict, module: Module, op: Instruction, message: str) -> Verdict:
    return replace(verdict, culprit=op.name, source=source_of(module, op), message=message)


def _original(module: Module, op: Instruction) -> Instruction:
    """Copies and passes rename an instruction, but keep its place in the text."""
    ops = list(module.entry.walk())
    by_place = (x for x in ops if op.location and x.location == op.location)
    return next(by_place, None) or next((x for x in ops if x.name == op.name), op)


def _first_wrong_prefix(hearing: Hearing, verdict: Verdict) -> Instruction | None:
    """Bisect for the instruction that first makes a leading part of the module go wrong."""
    expected = hearing.expected
    flat, policy = without_calls(expected.module), _again(verdict, expected.policy)
    ops = [op for op in flat.entry.instructions if op.opcode != "parameter"]

    def is_wrong(count: int) -> bool:
        part = Expectation(
            prefix(flat, ops[count - 1]), expected.device_args, expected.profile, policy
        )
        return Hearing(part, hearing.backend).verdict().failure == verdict.failure

    right, wrong = 0, len(ops)
    while wrong - right > 1:
        middle = (right + wrong) // 2
        try:
            right, wrong = (right, middle) if is_wrong(middle) else (middle, wrong)
        except HloError:
            return None
    return ops[wrong - 1] if ops and ops[wrong - 1].opcode != "tuple" else None


def _only_rounding(hearing: Hearing) -> str:
    """Empty unless the result differs from the reference's, and each step of it is right."""
    steps, expected = hearing.steps, hearing.expected
    if not steps or steps.culprit or not steps.first_difference:
        return ""
    op = _original(expected.module, steps.first_difference)
    text = (
        f"{differences(hearing.results or [], expected.reference)}, only by rounding; "
        f"that first arises at {describe(expected.module, op)}"
    )
    is_narrow = any(x.shape.type.is_float and x.shape.type.bits < 32 for x in (op, *op.operands))
    if is_narrow and not expected.profile.rounds_each_op:
        text += f"\n{hearing.backend.name} may keep excess precision; --strict forbids that"
    return text


def with_culprit(hearing: Hearing, verdict: Verdict, search: bool) -> Verdict:
    """With `search`, it goes on to kernels and to bisection where no one instruction is wrong."""
    module = hearing.expected.module
    if verdict.failure == "wrong result":
        if (steps := hearing.steps) and steps.culprit:
            op = _original(module, steps.culprit)
            text = f"the first wrong instruction{steps.inside} is {describe(module, op)}"
            is_result = op is module.entry.root and verdict.mismatches
            verdict = replace(
                verdict,
                wrong_op=repr(op),
                mismatches=steps.mismatches + (() if is_result else verdict.mismatches),
            )
            return _naming(verdict, module, op, text)
        is_vouched_for = steps and hearing.shows(steps) and steps.tight_fraction >= ENOUGH_TIGHT
        if verdict.tier == "tolerance" and is_vouched_for and (text := _only_rounding(hearing)):
            return replace(verdict, message=text)
        if search and (kernels := hearing.kernels) and kernels.culprit:
            body = kernels.culprit.attr("calls")
            ops = [
                _original(module, x)
                for x in body.instructions
                if x.opcode not in ("parameter", "tuple")
            ]
            names = ", ".join(dict.fromkeys(f"%{op.name}" for op in ops))
            text = (
                f"the first wrong kernel computes {names}; it ends in {describe(module, ops[-1])}"
            )
            verdict = replace(verdict, mismatches=kernels.mismatches + verdict.mismatches)
            return _naming(verdict, module, ops[-1], text)
        if steps:
            verdict = replace(verdict, message=_ONLY_TOGETHER)
    may_bisect = search and hearing.subject is module and verdict.failure != "hang"
    if may_bisect and (op := _first_wrong_prefix(hearing, verdict)):
        op = _original(module, op)
        text = f"the module goes wrong as soon as it includes {describe(module, op)}"
        return _naming(verdict, module, op, "\n".join(filter(None, [verdict.message, text])))
    return verdict


def _hiding_passes(hearing: Hearing, verdict: Verdict) -> tuple[str, ...]:
    backend, given = hearing.backend, hearing.expected
    if not isinstance(backend, HasPasses) or verdict.failure == "hang":
        return ()
    expected = Expectation(
        given.module, given.device_args, given.profile, _again(verdict, given.policy)
    )

    def is_right_without(*passes: str) -> bool:
        found = Hearing(expected, backend.without(passes), hearing.subject).verdict()
        return found.verdict in ("pass", "inconclusive")

    try:
        candidates = backend.passes(hearing.subject, given.device_args)
        # A fault that comes and goes would seem to be hidden by whatever was left out just then.
        if any(is_right_without() for _ in range(3)):
            return ()
        return tuple(
            name for name in candidates if is_right_without(name) and is_right_without(name)
        )
    except HloError:
        return ()


def explained(hearing: Hearing) -> Verdict:
    verdict, thorough = hearing.verdict(), hearing.expected.policy.thorough
    if verdict.verdict == "fail":
        verdict = with_culprit(hearing, verdict, search=thorough)
        is_fault = verdict.culprit or verdict.tier != "tolerance"
        if thorough and is_fault and verdict.runs == 1:
            return replace(verdict, passes=_hiding_passes(hearing, verdict))
        return verdict
    if verdict and thorough and not same_bits(hearing.results or [], hearing.expected.reference):
        return replace(verdict, message=_only_rounding(hearing))
    return verdict


def guilty_passes(run: Run, backend: str, policy: Policy = QUICK) -> list[str]:
    """The passes of which any one, left out, hides this run's failure."""
    executor = get_backend(backend, **run.options)
    hearing = Hearing(Expectation(run.module, run.device_args, executor.profile, policy), executor)
    verdict = hearing.verdict()
    return list(_hiding_passes(hearing, verdict)) if verdict.failure else []
