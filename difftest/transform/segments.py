"""Cuts an entry computation into modules that run one after another."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...ir import Instruction, Module
from ...ir.demands import last_uses
from .extract import extract


class Segment(NamedTuple):
    module: Module
    taken: list[Instruction]
    """The values of the whole computation that become this segment's parameters."""
    given: list[Instruction]
    """The values in the tuple that this segment returns."""
    dead: list[Instruction]
    """The earlier values that no later segment takes."""


def segments(module: Module, weight: Callable[[Instruction], int], most: int) -> Iterator[Segment]:
    """Cut the entry into segments whose instructions weigh about `most` in all."""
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
    given = [op for op in ops if op not in dying]
    return Segment(*extract(module, ops, given), given, list(dying.difference(ops)))
