"""Cuts an entry computation into modules that run one after another."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...ir import Builder, Instruction, Module
from ...ir.demands import last_uses
from .surgery import with_entry


class Segment(NamedTuple):
    module: Module
    taken: list[Instruction]
    """The values of the whole that are its parameters."""
    given: list[Instruction]
    """Those in the tuple that it returns."""
    dead: list[Instruction]
    """Those from before it that no later segment takes."""


def segments(module: Module, weight: Callable[[Instruction], int], most: int) -> Iterator[Segment]:
    """Each has instructions of about `most` weight."""
    entry, ops, dying, load = module.entry, [], set(), 0
    for op, dead in zip(entry.instructions, last_uses(entry), strict=True):
        if op.opcode != "parameter":
            if load and load + weight(op) > most:
                yield _segment(module, ops, dying)
                ops, dying, load = [], set(), 0
            ops.append(op)
            load += weight(op)
        dying.update(dead)
    yield _segment(module, ops, dying)


def _segment(module: Module, ops: list[Instruction], dying: set[Instruction]) -> Segment:
    own = set(ops)
    taken = list(dict.fromkeys(x for op in ops for x in op.operands if x not in own))
    b = Builder(module.entry.name)
    copies = {x: b.parameter(x.shape, x.name) for x in taken}
    for op in ops:
        copies[op] = b.copy(op, [copies[x] for x in op.operands])
    given = [op for op in ops if op not in dying]
    entry = b.build(b.op("tuple", *(copies[op] for op in given)))
    return Segment(with_entry(module, entry), taken, given, list(dying - own))
