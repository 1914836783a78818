"""Puts a check's figures into its verdict, and says what a reader must know of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ir import HloError
from ...ref.numerics import type_of
from ..bounds import Profile, UndecidableError
from ..bounds.allowances import needed
from ..bounds.interval import is_inexact
from ..evidence.compare import mismatches_in
from ..evidence.freedoms import freedoms
from ..evidence.measures import error_of
from ..evidence.nonfinite import NonFinite, non_finite_origins
from ..oracle.check import Check, Leaf
from ..oracle.verdict import Output, Verdict
from .culprit import first_non_finite

_MOST_NAMED = 3


def listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {rest:,} more" * (rest > 0)


def _reason(check: Check, leaf: Leaf) -> tuple[str, str]:
    """Why there is no evidence, as a keyword and in words that end with what to try."""
    expected, support = check.expected, leaf.support
    gap = support and support.gap
    step = f"{check.describe(gap.op)}{gap.inside}" if gap else ""
    if leaf.is_newly_non_finite:
        return "not finite", (
            "the bounds allow for what is not finite here, but the reference has none of it; "
            "try --strict, or inputs of a smaller range"
        )
    if gap and gap.kind == "wrong":
        return "wrong copy", (
            f"a copy of the module that returns every value goes wrong at {step}, though this "
            "result does not show it; try a module that ends there"
        )
    if support and gap and gap.kind == "beyond rounding":
        return "beyond rounding", (
            f"{step} is off by {support.error:.1e}, where honest rounding stays under "
            f"{support.resolution:.1e}; only the worst case allows that. Look for a lower "
            "precision or lost terms there; try small whole numbers, on which sums are exact, or "
            "accept it with --rtol"
        )
    if not gap and expected.policy.thorough:
        free = freedoms(expected.inlined, expected.device_args, expected.profile)
        op = free[leaf.device % len(free)][leaf.number]
        step = check.describe(op) if op else ""
    if step:
        return "unspecified", (
            f"{step} has more than one right result on these inputs, and the reference took "
            "another; try inputs that avoid it, or a module that ends before it"
        )
    lack = (
        "gave another result"
        if support
        else f"could not be judged{': ' * bool(expected.lacks_room)}{expected.lacks_room}"
    )
    copy = f"A copy that returns every value {lack}"
    if leaf.fit.error > 4 * leaf.noise > 0:
        return "beyond rounding", (
            f"it is {leaf.fit.error / leaf.noise:,.0f} times as far from the reference as honest "
            f"rounding takes it. {copy}. Try --strict, or other inputs"
        )
    moves = f"moves it by {leaf.noise:.1e}" if 0 < leaf.noise < 1 else "can change it"
    return "ill-conditioned", (
        f"rounding alone {moves}, or flips a choice that it depends on. {copy}. Try inputs that "
        "are better conditioned, a part of the module, or --rtol; `hlocheck numerics` shows where "
        "accuracy is lost"
    )


def _outputs(check: Check, verdict: Verdict, lines: list[str]) -> tuple[Output, ...]:
    expected, outputs = check.expected, {}
    shapes, reasons = expected.module.entry.root.shape.leaves(), defaultdict(list)
    for leaf in check.leaves:
        name, reason = expected.names[leaf.number], None
        if leaf.is_open:
            reason, words = _reason(check, leaf) if not verdict.failure else ("not judged", "")
            reasons[words].append(name)
        outcome = "fail" if leaf.is_wrong else "pass" if leaf.evidence else "inconclusive"
        evidence = None if leaf.is_wrong else leaf.evidence
        output = Output(name, str(shapes[leaf.number]), outcome, *leaf.fit[1:], evidence, reason)
        outputs[leaf.number] = min(output, outputs.get(leaf.number, output), key=lambda x: x.rank)
    told = [f"{listed(names)}: {words}" for words, names in reasons.items() if words]
    lines += told[:_MOST_NAMED]
    return tuple(outputs.values())


def _non_finite(check: Check) -> Iterator[str]:
    expected, made = check.expected, defaultdict(list)
    leaves = [x for x in check.leaves if NonFinite.of(x.actual)]
    if new := [leaf for leaf in leaves if leaf.is_newly_non_finite]:
        op = first_non_finite(check)
        yield (
            f"{expected.names[new[0].number]} holds {NonFinite.of(new[0].actual)} that the "
            f"reference does not{f'; that arises at {check.describe(op)}' if op else ''}"
        )
    if shared := [leaf for leaf in leaves if NonFinite.of(leaf.reference)]:
        origins = non_finite_origins(expected.inlined, expected.device_args)
        for leaf in shared:
            if op := origins[leaf.device % len(origins)][leaf.number]:
                made[op].append(leaf)
    for op, own in list(made.items())[:_MOST_NAMED]:
        yield (
            f"{listed([expected.names[leaf.number] for leaf in own])}: "
            f"{NonFinite.of(own[0].reference)} from finite values, in the reference too; "
            f"that arises at {check.describe(op)}"
        )


def _remarks(check: Check) -> Iterator[str]:
    names, passed = check.expected.names, [leaf for leaf in check.leaves if leaf.evidence]
    if residue := [names[leaf.number] for leaf in passed if leaf.is_residue]:
        yield f"{listed(residue)}: only rounding residue, so measured against the size of the terms"
    stepped = (leaf for leaf in passed if leaf.evidence in ("steps", "rounding"))
    errors = {
        names[x.number]: e
        for x in stepped
        if (e := error_of(x.actual, x.reference)) > x.fit.resolution and not x.is_residue
    }
    if errors:
        yield (
            f"{listed(list(errors))}: up to {max(errors.values()):.1e} from the reference, though "
            "every step is right; the module amplifies rounding, or leaves a choice"
        )
    if zeros := [names[x.number] for x in passed if x.actual.size > 1 and _is_zero(x)]:
        yield f"{listed(zeros)}: all zero on these inputs, which says little of what computes it"


def _is_zero(leaf: Leaf) -> bool:
    return is_inexact(type_of(leaf.reference)) and not leaf.is_residue and not leaf.reference.any()


def _allowances(check: Check) -> tuple[str, ...]:
    expected, results = check.expected, check.results or []

    def fits(profile: Profile) -> bool:
        try:
            bounds = expected.intervals(profile)
        except (UndecidableError, HloError):
            return True
        return not mismatches_in(bounds * (len(results) // len(bounds)), results)

    known, differs = check.notes.allowances, any(x.evidence != "equal" for x in check.leaves)
    is_worth_asking = differs and not (expected.doubt or expected.is_large)
    found = needed(expected.profile, fits, known) if is_worth_asking else known
    return tuple(allowance.name for allowance in found)


def _unjudged(check: Check, verdict: Verdict) -> Verdict:
    """The module has no one meaning on these inputs, so the backend's result was not looked at."""
    expected = check.expected
    pairs = zip(expected.names, expected.module.entry.root.shape.leaves(), strict=True)
    outputs = tuple(
        Output(name, str(shape), "inconclusive", 0.0, 1.0, reason="unspecified")
        for name, shape in pairs
        if shape.is_array
    )
    text = f"{listed([x.name for x in outputs])}: {verdict.message}; try other inputs"
    return replace(verdict, outputs=outputs, message=text)


def explained(check: Check, verdict: Verdict) -> Verdict:
    expected, lines = check.expected, [verdict.message]
    if check.results is None or verdict.failure not in (None, "wrong result"):
        return _unjudged(check, verdict) if verdict.verdict == "inconclusive" else verdict
    if verdict.failure and verdict.tier == "intervals" and expected.policy.thorough:
        check.weigh()
    outputs = _outputs(check, verdict, lines)
    sizes = [leaf.size for leaf in expected.module.entry.root.shape.leaves() if leaf.is_array]
    held = (x.verdict != "inconclusive" for x in outputs)
    tight = sum(size for size, is_held in zip(sizes, held, strict=False) if is_held)
    verdict = replace(
        verdict, outputs=outputs, tight_fraction=tight / sum(sizes) if sum(sizes) else 1.0
    )
    if expected.policy.thorough:
        lines += [*_non_finite(check), *_remarks(check)]
        if not (verdict.failure or expected.policy.has_tolerance):
            verdict = replace(verdict, allowances=_allowances(check))
    return replace(verdict, message="\n".join(filter(None, lines)))
