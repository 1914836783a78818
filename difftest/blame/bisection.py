"""Finds where a module starts to go wrong, for a fault that no single step shows."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ...ir import HloError, Instruction, Module
from ...ref.interpreter import Interpreter
from ...ref.ops.control import chosen_branch
from ...ref.running import on_devices
from ..evidence.expectation import Expectation
from ..evidence.policy import Blame, Effort, Policy
from ..oracle.check import Check
from ..oracle.verdict import Verdict
from ..transform.runs import DeviceArgs
from ..transform.surgery import entry_values, is_computed, prefix, returning, with_entry

_MOST_TRIPS = 8


class Onset(NamedTuple):
    check: Check
    """It is of the module, or of the loop body or branch, in whose entry `op` stands."""
    op: Instruction
    inside: str = ""


def repeats_for(verdict: Verdict) -> int:
    """Return enough runs to see again what took this verdict's runs to see once."""
    return 1 if verdict.runs == 1 else max(20, 4 * verdict.runs)


def policy_to_repeat(verdict: Verdict, policy: Policy) -> Policy:
    """Return the least effort that shows this failure again."""
    effort = Effort.QUICK if verdict.tier in ("intervals", "tolerance") else policy.effort
    return replace(policy, effort=effort, blame=Blame.NONE, repeat=repeats_for(verdict))


def check_of(part: Module, whole: Check, policy: Policy, args: DeviceArgs = ()) -> Check:
    given = whole.expected
    return Check(Expectation(part, args or given.device_args, given.profile, policy), whole.backend)


def _inner_runs(check: Check, op: Instruction) -> Iterator[tuple[Module, DeviceArgs, str]]:
    """Yield the branch that the reference takes, or its loop's body for each trip."""
    flat = check.expected.inlined
    values = entry_values(prefix(flat, op), check.expected.device_args)
    operands: list[Any] = [[own[x] for x in op.operands] for own in values]
    if op.opcode == "conditional":
        n = chosen_branch(op, operands[0][0])
        args = [[own[1 + n]] for own in operands]
        yield with_entry(flat, op.branches[n]), args, f" in branch {n} of %{op.name}"
        return
    condition, body = (with_entry(flat, op.attr(name)) for name in ("condition", "body"))
    for trip in range(_MOST_TRIPS):
        if not all(on_devices(condition, operands, Interpreter)):
            return
        yield body, operands, f" on trip {trip} of %{op.name}"
        operands = [[state] for state in on_devices(body, operands, Interpreter)]


def onset(check: Check, policy: Policy, is_wrong: Callable[[Check], bool]) -> Onset | None:
    """Bisect for the instruction with which a leading part of the module first goes wrong.

    If that is a loop or a conditional whose inside goes wrong by itself, the search goes on there.
    """
    flat = check.expected.inlined
    ops = [op for op in flat.entry.instructions if op.opcode != "parameter"]

    def ends_wrong(last: Instruction) -> bool:
        return is_wrong(check_of(prefix(flat, last), check, policy))

    try:
        first = bisect_left(ops, True, key=ends_wrong)
    except HloError:
        return None
    if first == len(ops) or (op := ops[first]).opcode == "tuple":
        return None
    if op.opcode in ("while", "conditional"):
        with suppress(HloError):
            for module, args, where in _inner_runs(check, op):
                inner = check_of(module, check, policy, args)
                if is_wrong(inner) and (found := onset(inner, policy, is_wrong)):
                    return found._replace(inside=found.inside + where)
    return Onset(check, op)


def partner(found: Onset, policy: Policy) -> Instruction | None:
    """Bisect for a value that cures the wrong part by being returned too."""
    part = prefix(found.check.expected.inlined, found.op)
    shown = part.entry.root.operands
    hidden = [op for op in part.entry.instructions[:-1] if is_computed(op) and op not in shown]

    def is_cured_by(values: list[Instruction]) -> bool:
        return bool(check_of(returning(part, [*shown, *values]), found.check, policy).verdict())

    with suppress(HloError):
        first = bisect_left(range(len(hidden)), True, key=lambda n: is_cured_by(hidden[: n + 1]))
        if hidden[first:] and is_cured_by([hidden[first]]) and not is_cured_by([]):
            return hidden[first]
    return None


def first_non_finite(check: Check) -> Onset | None:
    """Return where the backend first makes a NaN or an infinity that the reference does not."""
    if check.subject is not check.expected.module or check.expected.is_large:
        return None

    def has_new_non_finite(part: Check) -> bool:
        part.verdict()
        return bool(part.run and any(x.is_newly_non_finite for x in part.run.arrays))

    policy = replace(check.expected.policy, effort=Effort.BOUNDS, blame=Blame.NONE, repeat=1)
    return onset(check, policy, has_new_non_finite)
