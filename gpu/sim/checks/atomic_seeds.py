"""Finds the plain loads that only give an atomic update its first guess.

Compilers load a word before a compare-and-swap loop, or to skip an atomic maximum that would change
nothing. A stale value does no harm there, provided that it goes nowhere else.
"""

from enum import Enum, auto

from ..engine.operands import split_address
from ..ptx.parser import Statement

_FORGIVING = frozenset(["cas", "max", "min"])
_BITWISE = frozenset("and or xor not shl shr shf bfe bfi prmt lop3 mov selp setp".split())
_MEMORY = frozenset("ld st red atom cp call ldmatrix stmatrix mbarrier wgmma".split())


class Seed(Enum):
    UPDATE = auto()
    INSERTION = auto()
    """The loop only puts bits into the word, so it may start from a word that holds nothing."""


def _is_update_of(statement: Statement, address: tuple[str, int]) -> bool:
    name, *modifiers = statement.opcode.split(".")
    return (
        not _FORGIVING.isdisjoint(modifiers)
        and split_address(statement.operands[name == "atom"]) == address
    )


def seed_kind(load: Statement) -> Seed | None:
    function = load.function
    if not function.atomics:
        return None
    target, address = load.operands[0], split_address(load.operands[1])
    updates = [s for s in function.atomics if _is_update_of(s, address)]
    if not updates:
        return None
    derived, users, found = load.scope.registers_in(target), set(), True
    others = [
        (s, s.scope.registers_in(first), s.scope.registers_in(" ".join(rest)))
        for s in function.statements
        if s is not load and s.operands
        for first, *rest in [s.operands]
    ]
    while found:
        found = False
        for statement, targets, sources in others:
            if statement.position in users or derived.isdisjoint(sources):
                continue
            if statement.opcode.partition(".")[0] in _MEMORY and statement not in updates:
                return None
            users.add(statement.position)
            derived, found = derived | targets, True
    only_bits = all(
        s.opcode.partition(".")[0] in _BITWISE or s.opcode[:5] in ("cvt.u", "cvt.s")
        for s, _, _ in others
        if s.position in users and s not in updates
    )
    inserts = only_bits and all(".cas" in s.opcode for s in updates)
    if inserts:
        function.insertions.update(s.position for s in (load, *updates))
    return Seed.INSERTION if inserts else Seed.UPDATE
