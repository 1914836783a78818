"""Makes a module of some of a computation's instructions."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ...ir import Builder, Computation, Instruction, Module
from .shardings import parameter_for
from .surgery import with_entry

Edit = Callable[[Builder, Instruction, list[Instruction]], Instruction | None]
"""Takes an instruction and its new operands, and returns its replacement or None to copy it."""


class Extract(NamedTuple):
    module: Module
    inputs: list[Instruction]
    """The values of the original that have become its parameters, in their original order."""


def extract(
    module: Module,
    kept: Collection[Instruction],
    result: Instruction | Sequence[Instruction],
    *,
    computation: Computation | None = None,
    edit: Edit | None = None,
) -> Extract:
    """Return a module of the `kept` instructions of a computation, by default of the entry.

    Every other value that they read becomes a parameter. Several results make a tuple.
    """
    computation = computation or module.entry
    kept = {op for op in kept if op.opcode != "parameter"}
    results = [result] if isinstance(result, Instruction) else result
    read = {*results, *(x for op in kept for x in op.operands)}
    b, copies, inputs = Builder(computation.name), {}, []
    for op in computation.instructions:
        if op in kept:
            operands = [copies[x] for x in op.operands]
            copies[op] = (edit and edit(b, op, operands)) or b.copy(op, operands)
        elif op in read:
            copies[op] = parameter_for(b, op)
            inputs.append(op)
    is_single = isinstance(result, Instruction)
    root = copies[result] if is_single else b.op("tuple", *(copies[op] for op in results))
    return Extract(with_entry(module, b.build(root)), inputs)
