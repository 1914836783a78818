"""Edits to a module's entry computation, for blame and for shrinking."""

from collections.abc import Sequence
from typing import Any

from ..ir import Builder, Computation, Instruction, Module, Shape
from ..ir.module import ENTRY_ATTRIBUTES
from ..ir.rewrite import rewrite_module
from ..ref.interpreter import Interpreter
from ..ref.running import on_devices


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


def entry_values(
    module: Module, device_args: Sequence[Sequence[Any]]
) -> list[dict[Instruction, Any]]:
    """For each device, the reference's value of every instruction of the entry."""
    instructions = module.entry.instructions
    results = on_devices(returning(module, instructions), device_args, Interpreter)
    return [dict(zip(instructions, values, strict=True)) for values in results]
