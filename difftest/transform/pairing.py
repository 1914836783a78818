"""Pairs the instructions of two computations by their structure. Names play no part.

A pair is only a guess at what stands for what. Whoever uses it must still compare the values.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from ...ir import Computation, Instruction

_ANNOTATIONS = frozenset(
    "metadata sharding frontend_attributes backend_config control-predecessors statistics".split()
)
_COMMUTATIVE = frozenset("add multiply maximum minimum and or xor".split())
_ROUNDS = 4


def _plain(value: Any) -> Hashable:
    if isinstance(value, Computation):
        return tuple(op.opcode for op in value.instructions if op.opcode != "parameter")
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


def _label(op: Instruction) -> Hashable:
    own = sorted((k, _plain(v)) for k, v in op.attributes.items() if k not in _ANNOTATIONS)
    return op.opcode, op.shape, tuple(own)


def _are_alike(x: Instruction, y: Instruction) -> bool:
    """Compare two instructions but not their sizes, since one may be a shard of the other."""
    mine, theirs = ([(leaf.type, leaf.rank) for leaf in op.shape.leaves()] for op in (x, y))
    return mine == theirs


class _Pairing:
    def __init__(self, first: Computation, second: Computation) -> None:
        self.first, self.second = first, second
        self.labels = {op: _label(op) for side in (first, second) for op in side.instructions}
        self.pairs = dict(zip(first.parameters, second.parameters, strict=False))

    def pair_equal_expressions(self) -> None:
        known: dict[Hashable, int] = {}
        numbers: dict[Instruction, int] = {}
        for op in (*self.second.instructions, *self.first.instructions):
            operands = [numbers[x] for x in op.operands]
            operands = sorted(operands) if op.opcode in _COMMUTATIVE else operands
            numbers[op] = known.setdefault((self.labels[op], *operands), len(known))
        theirs = {numbers[op]: op for op in self.second.instructions}
        self.pairs |= {
            op: theirs[n] for op in self.first.instructions if (n := numbers[op]) in theirs
        }

    def _likeness(self, ours: Iterable[Instruction], theirs: Iterable[Instruction]) -> int:
        pairs = zip(ours, theirs, strict=True)
        return sum(2 * (self.pairs.get(x) is y) + (x.opcode == y.opcode) for x, y in pairs)

    def pair_backwards(self, op: Instruction, other: Instruction, is_result: bool = False) -> None:
        """Pair these two, and then their operands for as long as the two sides look alike."""
        pending = [(op, other, is_result)]
        while pending:
            x, y, is_result = pending.pop()
            is_free = x not in self.pairs or (is_result and x.opcode != "parameter")
            if not (is_free and _are_alike(x, y)):
                continue
            self.pairs[x] = y
            if len(x.operands) != len(y.operands):
                continue
            orders = [y.operands, y.operands[::-1]][: 1 + (y.opcode in _COMMUTATIVE)]
            best = max(orders, key=lambda order: self._likeness(x.operands, order))
            pending += [
                (a, b, is_result and x.opcode == "tuple")
                for a, b in zip(x.operands, best, strict=True)
                if x.opcode == y.opcode or a.opcode == b.opcode
            ]

    def pair_forwards(self) -> None:
        """Pair an instruction with the one free user of its operands' counterparts."""
        taken = set(self.pairs.values())
        for op in self.first.instructions:
            operands = [self.pairs.get(x) for x in op.operands]
            if op in self.pairs or not operands or not operands[0] or not all(operands):
                continue
            users = self.second.users[operands[0]]
            free = [x for x in users if x not in taken and set(x.operands) == set(operands)]
            free = [x for x in free if x.opcode == op.opcode] or free
            if len(free) == 1 and _are_alike(op, free[0]):
                self.pairs[op] = free[0]
                taken.add(free[0])

    def pair_unique(self, key: Callable[[Instruction], Hashable]) -> None:
        """Pair two free instructions that have a key which no other free one has."""
        groups: dict[Hashable, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        taken = {*self.pairs, *self.pairs.values()}
        for n, side in enumerate((self.first, self.second)):
            for op in (op for op in side.instructions if op not in taken):
                groups[key(op)][n].append(op)
        for ours, theirs in groups.values():
            if len(ours) == len(theirs) == 1:
                self.pair_backwards(ours[0], theirs[0])


def paired(first: Computation, second: Computation) -> dict[Instruction, Instruction]:
    """Return, for as many instructions of `first` as it can, the one of `second` in its place."""
    if first is second:
        return {op: op for op in first.instructions}
    pairing = _Pairing(first, second)
    pairing.pair_equal_expressions()
    pairing.pair_backwards(first.root, second.root, is_result=True)
    for _ in range(_ROUNDS):
        pairing.pair_forwards()
        pairing.pair_unique(lambda op: (pairing.labels[op], str(op.attr("metadata"))))
        pairing.pair_unique(pairing.labels.__getitem__)
    return {op: pairing.pairs[op] for op in first.instructions if op in pairing.pairs}
