"""Edits to a module's entry computation, for blame and for shrinking."""

from collections.abc import Sequence
from typing import Any

from ...ir import Builder, Computation, Instruction, Module, Shape
from ...ir.builder import without_dead_code
from ...ir.module import ENTRY_ATTRIBUTES
from ...ir.rewrite import rewrite_module
from ...ref.interpreter import Interpreter
from ...ref.running import on_devices


def with_entry(module: Module, entry: Computation) -> Module:
    return module.with_entry(entry, without=ENTRY_ATTRIBUTES)


def without_calls(module: Module) -> Module:
    def inline(b: Builder, op: Instruction) -> Instruction | None:
        return b.inline(op.called[0], op.operands) if op.opcode in ("call", "fusion") else None

    return rewrite_module(module, inline, without=["is_scheduled"])


def returning(module: Module, values: Sequence[Instruction]) -> Module:
    """The same entry, but that it returns a tuple of these of its values."""
    entry = module.entry
    name = max((op.name for op in entry.instructions), key=len) + ".all"
    root = Instruction(name, "tuple", Shape.tuple_of(op.shape for op in values), tuple(values))
    return with_entry(module, Computation(entry.name, (*entry.instructions, root), root))


def live_after(entry: Computation, last: Instruction) -> list[Instruction]:
    """What the instructions up to this one compute for the rest."""
    done = entry.instructions[: entry.instructions.index(last) + 1]
    rest = set(entry.instructions) - set(done)
    return [
        op
        for op in done
        if (op is entry.root or not rest.isdisjoint(entry.users[op]))
        and op.opcode not in ("parameter", "constant", "broadcast", "iota")
        and not op.opcode.endswith(("-start", "-update"))
    ] or [last]


def prefix(module: Module, last: Instruction) -> Module:
    """The entry, ending at this instruction. It takes the same arguments."""
    live = dict.fromkeys([*live_after(module.entry, last), last])
    entry = returning(module, list(live)).entry
    return with_entry(module, without_dead_code(entry, lambda _: False))


def entry_values(
    module: Module, device_args: Sequence[Sequence[Any]]
) -> list[dict[Instruction, Any]]:
    """For each device, the reference's value of every instruction of the entry."""
    instructions = module.entry.instructions
    results = on_devices(returning(module, instructions), device_args, Interpreter)
    return [dict(zip(instructions, values, strict=True)) for values in results]
