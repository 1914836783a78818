"""Cuts a step down to a few of its ops, so that one op can shrink out of a motif or a loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from ...ir import Builder, Instruction, Shape
from ...ir.ops import RULES
from ..transform.surgery import is_in_flight

WHOLE_STEP = 256
"""This is more ops than any step has."""


def _is_given(op: Instruction) -> bool:
    is_unwrapped = op.opcode == "get-tuple-element" and op.operands[0].opcode == "parameter"
    return is_unwrapped or op.opcode in ("parameter", "constant")


def _is_plain(shape: Shape) -> bool:
    return shape.is_array and not shape.dynamic


def _in_order(ops: Sequence[Instruction]) -> Iterator[tuple[Instruction, Sequence[Instruction]]]:
    """Lists each op that could end a step, callees first, with the ops of its computation."""
    for op in ops:
        for callee in op.called:
            yield from _in_order(callee.instructions)
        leaves = op.shape.leaves()
        if leaves and all(map(_is_plain, leaves)) and not (is_in_flight(op) or _is_given(op)):
            yield op, ops


def part_of(added: Sequence[Instruction], end: int, length: int) -> list[Instruction] | None:
    """Keeps at most `length` ops, up to the one at `end`. None stands for the whole step."""
    if min(end, length) == WHOLE_STEP or min(end, length) >= len(order := list(_in_order(added))):
        return None
    inside = (x for op in added for x in (op, *(y for c in op.called for y in c.walk())))
    if any(RULES[op.opcode].family == "collective" for op in inside):
        return None  # They depend on each other, and on operands that the devices agree on.
    order = order[:end]
    return [op for op, beside in order if beside is order[-1][1]][-length:]


def copied(
    b: Builder,
    part: Sequence[Instruction],
    outside: Mapping[Instruction, Callable[[], Instruction]],
    fresh: Callable[[Shape], Instruction],
) -> list[Instruction]:
    """Adds the part, and returns its last values.

    An array from neither the part nor `outside` becomes an input. An array that was given outright
    keeps its value, since an op may depend on it.
    """

    def stand_in(shape: Shape) -> Instruction:
        return b.pack(shape, map(fresh, shape.leaves()))

    def is_cut_off(op: Instruction) -> bool:
        return op not in part and op not in outside and all(map(_is_plain, op.shape.leaves()))

    @cache
    def copy(op: Instruction) -> Instruction:
        if op in outside:
            return outside[op]()
        is_known = _is_given(op) and all(x in outside for x in op.operands)
        if op.opcode == "parameter" or (_is_plain(op.shape) and not is_known and op not in part):
            return stand_in(op.shape)
        if op.opcode == "get-tuple-element" and not is_known and is_cut_off(op.operands[0]):
            return b.copy(op, [stand_in(op.operands[0].shape)])
        return b.copy(op, list(map(copy, op.operands)))

    # All of them, so that whatever a shorter part has, a longer one has too.
    used = {x for op in part for x in op.operands}
    return [copy(op) for op in part if op not in used]
