"""Checks a module that comes without arguments, on made-up ones that cover it.

The first draw has to give evidence for the result. Each later draw can fail the module or cast
doubt on it, and what it covers counts only if its own check passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...ir import ExecutionError, Module, limits
from ..backends.base import Backend, traits_of
from ..evidence.policy import Blame, Effort, Policy
from ..evidence.room import require_room
from ..inputs.arguments import default_devices
from ..inputs.ledger import Draw, Ledger
from ..inputs.recurrence import Recurrence
from ..inputs.search import DrawSearch
from ..oracle.check import Check
from ..oracle.verdict import Output, Verdict
from ..process.progress import doing
from ..transform.runs import DeviceArgs
from ..transform.sources import describe
from .checking import concluded, prepared, same_signature

_ROUNDS, _CHEAP_ROUNDS = 3, 16
"""Rounds of extreme draws for a small module, and the same on a backend whose runs are cheap."""
_MARGIN, _MARGIN_WITH_REPEATS = 1.5, 16
"""An unproved array is clearly off at this multiple of its resolution. Among many draws, an honest
backend now and then just misses a proof."""
_SPARE_WORK = 0.05
"""Draws that coverage does not need get two thorough checks at most, within this much work."""
_MOST_NAMED = 5


def _some(items: Sequence[str], separator: str) -> str:
    rest = len(items) - _MOST_NAMED
    return separator.join([*items[:_MOST_NAMED], *[f"and {rest:,} more"] * (rest > 0)])


def _unreached(ledger: Ledger) -> tuple[str, ...]:
    found = (x for x in ledger.unreached() if not x.is_excused)
    return tuple(dict.fromkeys(f"{describe(x.module, x.op)}, {x.lack}" for x in found))


def _complaint(ledger: Ledger, names: Sequence[str]) -> str:
    """Say what the draws left unexercised, if anything."""
    lines = []
    if lifeless := [names[n] for n in ledger.lifeless()]:
        lines.append(
            f"the made-up inputs gave nothing but a constant, zeros, NaNs or infinities in "
            f"{_some(lifeless, ', ')}, which is no evidence"
        )
    if unreached := _unreached(ledger):
        lines.append(f"no made-up input reached this code: {_some(unreached, '; ')}")
    return "; ".join([*lines, "try real inputs, with --inputs"]) if lines else ""


def _with_coverage(verdict: Verdict, ledger: Ledger, names: Sequence[str]) -> Verdict:
    if guards := list(dict.fromkeys(f"%{x.op.name}" for x in ledger.unreached() if x.is_excused)):
        note = f"no draw tripped these guards, which may be out of reach: {_some(guards, ', ')}"
        verdict = verdict.with_notes(note)
    if not (complaint := _complaint(ledger, names)):
        return verdict
    unreached = _unreached(ledger)
    affected = {names[n] for n in ledger.affected_results()}
    outputs = tuple(
        replace(x, verdict="inconclusive", evidence=None, reason="unexercised")
        if x.name in affected and x.verdict == "pass"
        else x
        for x in verdict.outputs
    )
    message = "\n".join(filter(None, [complaint, verdict.message]))
    facts = {"outputs": outputs, "message": message, "unreached": unreached}
    return replace(verdict, verdict="inconclusive", **facts)


def _is_clearly_off(output: Output, draw: Draw | None) -> bool:
    if output.verdict != "inconclusive" or output.reason in ("ill-conditioned", "unspecified"):
        return False
    may_overflow = bool(draw and draw.may_overflow)
    if output.reason == "not finite":
        return not may_overflow
    margin = _MARGIN_WITH_REPEATS if draw and draw.has_repeats else _MARGIN
    is_far = output.error > margin * output.resolution
    return output.reason == "wrong copy" or (is_far and not (may_overflow and output.error >= 1))


def is_off(verdict: Verdict, draw: Draw | None) -> bool:
    """Say whether an inconclusive result differs from the reference with no explanation.

    `draw` is None for arguments that the user gave.
    """
    return any(_is_clearly_off(output, draw) for output in verdict.outputs)


def _without_false_alarm(verdict: Verdict, draw: Draw) -> Verdict:
    """Where a NaN may be honest, let only a sound bound fail a draw that the user did not give."""
    is_unsound = verdict.failure == "wrong result" and verdict.tier in ("finiteness", "statistical")
    if is_unsound and draw.may_overflow:
        return Verdict("inconclusive", verdict.backend, verdict.device)
    return verdict


def telling_draws(module: Module, seed: int, devices: int | None) -> tuple[list[Draw], str]:
    """Return draws that cover a module, the best first, and what they leave unexercised."""
    require_room(module, devices or default_devices(module))
    search = DrawSearch(module, seed, devices)
    search.ledger.credit(first := search.first())
    draws, first.coverage.results = [first], []
    for draw in search.others(rounds=1):
        search.ledger.credit(draw)
        draws.append(draw)
        draw.coverage.results = []
    count = len(module.entry.root.shape.leaves())
    return draws, _complaint(
        search.ledger, [f"result{f' {n}' * (count > 1)}" for n in range(count)]
    )


def telling_inputs(module: Module, seed: int, devices: int | None) -> tuple[list[DeviceArgs], str]:
    """Return the arguments of `telling_draws`, and what they leave unexercised."""
    draws, complaint = telling_draws(module, seed, devices)
    return [draw.device_args for draw in draws], complaint


@dataclass
class _Checker:
    """Checks one module on one backend, for any draw."""

    module: Module
    backend: Backend
    policy: Policy
    against: Module | None
    names: Sequence[str]
    is_large: bool = False
    results: Sequence[Any] = ()
    """What the backend gave for the latest draw."""
    _spare_work: float = _SPARE_WORK
    _ahead: tuple[DeviceArgs, Check] | None = None

    def _prepared(self, device_args: DeviceArgs, policy: Policy) -> Check:
        return prepared(self.module, device_args, self.backend, policy, self.against, self.names)

    def run_ahead(self, device_args: DeviceArgs) -> None:
        """Run the backend first, so that it refuses a large module before the long work."""
        check = self._prepared(device_args, self.policy)
        self.is_large, self.names = check.expected.is_large, check.expected.names
        if self.is_large and not check.expected.has_loop:
            check.run_ahead()
            self._ahead = device_args, check

    def check(self, draw: Draw, policy: Policy) -> Check:
        ahead, self._ahead = self._ahead, None
        is_ahead = ahead and ahead[0] is draw.device_args
        check = ahead[1] if ahead and is_ahead else self._prepared(draw.device_args, policy)
        check.expected.reference = draw.coverage.results
        return check

    def _later(self, draw: Draw, policy: Policy) -> Verdict:
        verdict = concluded(check := self.check(draw, policy))
        self.results = check.results or []
        return _without_false_alarm(verdict, draw)

    def later_verdict(self, draw: Draw, is_needed: bool) -> Verdict:
        """Most draws are settled by a quick check, and only the others get a thorough one."""
        policy = replace(self.policy, repeat=1, blame=Blame.BRIEF)
        # A large module's bounds are worked out only where they help, and only at full effort.
        effort = policy.effort if self.is_large else min(policy.effort, Effort.QUICK)
        if verdict := self._later(draw, replace(policy, effort=effort, blame=Blame.NONE)):
            return verdict  # A pass needs no explanation, which can cost more than the check.
        first, verdict = verdict, self._later(draw, replace(policy, effort=effort))
        verdict = first if first.failure and not verdict.failure else verdict
        if verdict.failure or is_off(verdict, draw):
            again = self._later(draw, self.policy if verdict.failure else policy)
            return verdict if verdict.failure and not again.failure else again
        if verdict.verdict != "inconclusive" or effort is policy.effort:
            return verdict
        if not is_needed and draw.coverage.work > self._spare_work:
            return verdict
        self._spare_work -= max(draw.coverage.work, _SPARE_WORK / 2)
        return self._later(draw, policy)


def check_made_up(
    module: Module,
    backend: Backend,
    policy: Policy,
    seed: int = 0,
    devices: int | None = None,
    against: Module | None = None,
    names: Sequence[str] = (),
) -> tuple[Verdict, DeviceArgs]:
    """Return the verdict, and the arguments that gave it."""
    meant = against or module
    require_room(meant, devices or default_devices(meant))
    checker = _Checker(module, backend, policy, against, names)
    search = DrawSearch(meant, seed, devices)
    doing("making up inputs")
    first = search.first(checker.run_ahead)
    verdict = concluded(checker.check(first, policy))
    if verdict.verdict in ("fail", "unsupported"):
        return verdict, first.device_args
    if meant is not module and same_signature(module, meant):
        search.also_cover(module, first)
    search.ledger.credit(first)
    del first

    # A tolerance suits values of ordinary size, so it gets only the draws that coverage needs.
    rounds = _CHEAP_ROUNDS if traits_of(backend).is_cheap_to_repeat else _ROUNDS
    doubt: tuple[Verdict, DeviceArgs] | None = None
    recurrence = Recurrence()
    for draw in search.others(0 if policy.has_tolerance else rounds, checker.is_large):
        doing(f"checking made-up inputs with {draw.description}")
        is_needed = bool(verdict) and not doubt and search.ledger.meets_a_need(draw)
        try:
            with limits(max_loop_trips=64 + 8 * draw.coverage.longest_loop):
                found = checker.later_verdict(draw, is_needed)
        except ExecutionError:
            continue
        results, checker.results = checker.results, ()
        if not (found or found.failure) and recurrence.is_seen_in(results, draw.coverage.results):
            note = (
                "the same elements differ on several made-up draws, which rounding does not explain"
            )
            doubt = doubt or (found.with_notes(note), draw.device_args)
        if found.failure or is_off(found, draw):
            note = (
                f"this is on made-up inputs with {draw.description}; ordinary ones do not show it"
            )
            if found.failure:
                return found.with_notes(note), draw.device_args
            doubt = found.with_notes(note), draw.device_args
        if found or doubt or not verdict:
            search.ledger.credit(draw)
        del draw, results
    verdict, device_args = doubt or (verdict, search.first_arguments())
    return _with_coverage(verdict, search.ledger, checker.names), device_args
