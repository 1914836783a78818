"""Bisects for the instruction with which a module starts to go wrong."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ...ir import HloError, Instruction, Module
from ...ref.interpreter import Interpreter
from ...ref.ops.control import chosen_branch
from ...ref.running import on_devices
from .runs import DeviceArgs
from .surgery import entry_values, prefix, with_entry

_MOST_TRIPS = 8


class Onset(NamedTuple):
    op: Instruction
    module: Module
    """The module, loop body or branch in whose entry `op` stands."""
    device_args: DeviceArgs
    inside: str = ""


def _inner_runs(found: Onset) -> Iterator[tuple[Module, DeviceArgs, str]]:
    """Yield the branch that the reference takes, or its loop's body for the first trips."""
    op, module = found.op, found.module
    values = entry_values(prefix(module, op), found.device_args)
    operands: list[Any] = [[own[x] for x in op.operands] for own in values]
    if op.opcode == "conditional":
        n = chosen_branch(op, operands[0][0])
        args = [[own[1 + n]] for own in operands]
        yield with_entry(module, op.branches[n]), args, f" in branch {n} of %{op.name}"
        return
    condition, body = (with_entry(module, op.attr(name)) for name in ("condition", "body"))
    for trip in range(_MOST_TRIPS):
        if not all(on_devices(condition, operands, Interpreter)):
            return
        yield body, operands, f" on trip {trip} of %{op.name}"
        operands = [[state] for state in on_devices(body, operands, Interpreter)]


def onset(
    module: Module, device_args: DeviceArgs, is_wrong: Callable[[Module, DeviceArgs], bool]
) -> Onset | None:
    """Return the instruction that ends the shortest leading part which `is_wrong`.

    The module must have no calls. The search goes on inside a loop or a branch that is wrong by
    itself. Nothing is found if no part is wrong, as when only the user's own run was.
    """
    ops = [op for op in module.entry.instructions if op.opcode != "parameter"]
    try:
        first = bisect_left(ops, True, key=lambda op: is_wrong(prefix(module, op), device_args))
    except HloError:
        return None
    if first == len(ops) or ops[first].opcode == "tuple":
        return None
    found = Onset(ops[first], module, device_args)
    if found.op.opcode in ("while", "conditional"):
        with suppress(HloError):
            for inner, args, where in _inner_runs(found):
                if is_wrong(inner, args) and (deeper := onset(inner, args, is_wrong)):
                    return deeper._replace(inside=deeper.inside + where)
    return found
