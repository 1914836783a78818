"""Finds the loads whose value goes nowhere but into stores that follow at once.

Triton loads an element in every warp, works on it, and stores the result from one thread. The
others throw their copies away, so it does not matter what they read.
"""

from itertools import takewhile

from ..ptx.program import Function, Register, Statement, per_function, registers_in

_WITHIN_A_THREAD = frozenset(
    """mov cvt add sub mul mad fma div rem neg abs min max rcp sqrt rsqrt ex2 lg2 sin cos tanh
    copysign and or xor not shl shr shf bfe bfi prmt lop3 selp setp""".split()
)
_LEAVING = frozenset("bra brx bar barrier call ret exit".split())

FedStores = tuple[set[Statement], bool] | None


def _sources(s: Statement) -> tuple[set[Register], set[Register]]:
    """The registers that are only data, and those that decide anything else."""
    if s.name in ("st", "shfl"):
        others = s.operands[:1] if s.name == "st" else s.operands[2:]
        return registers_in(*s.operands[1:2]), registers_in(*others, s.guard)
    if s.name in _WITHIN_A_THREAD and "cc" not in s.parts:
        return s.read | registers_in(s.guard), set()
    return set(), registers_in(*s.operands[s.name == "ld" :], s.guard)


@per_function
def _uses(function: Function) -> list[tuple[set[Register], set[Register]]]:
    return [_sources(statement) for statement in function.statements]


@per_function
def _answers(_: Function) -> dict[Statement, FedStores]:
    return {}


def _follow(load: Statement) -> FedStores:
    function, uses, derived = load.function, _uses(load.function), set(load.written)
    later = function.statements[load.number + 1 :]
    run = [
        *takewhile(lambda s: s.number not in function.labelled and s.name not in _LEAVING, later)
    ]
    stores, untouched, is_shuffled = set(), set(), False
    for statement in run:
        data = uses[statement.number][0]
        untouched |= data - derived
        if derived.isdisjoint(data):
            continue
        if statement.name != "st":
            is_shuffled |= statement.name == "shfl"
            derived |= statement.written
        elif "global" in statement.parts:
            stores.add(statement)
        else:
            return None
    within = range(load.number + 1, load.number + 1 + len(run))
    is_confined = all(
        derived.isdisjoint(other) and (n in within or derived.isdisjoint(data))
        for n, (data, other) in enumerate(uses)
    )
    # A register that is read before it is written would carry the value round a loop.
    return (stores, is_shuffled) if is_confined and derived.isdisjoint(untouched) else None


def stores_fed_by(load: Statement) -> FedStores:
    """The stores of what a statement loads from global memory, and whether a shuffle may hand the
    value to another lane first. The result is None if the value may go anywhere else."""
    answers = _answers(load.function)
    if load not in answers:
        answers[load] = _follow(load) if load.opcode.startswith("ld.global") else None
    return answers[load]
