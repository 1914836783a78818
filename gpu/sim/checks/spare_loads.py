"""Finds the loads whose value goes nowhere but into stores that follow at once.

Triton loads an element in every warp, works on it, and stores the result from one thread. The
others throw their copies away, so it does not matter what they read.
"""

from itertools import takewhile

from ..ptx.parser import Statement

_WITHIN_A_THREAD = frozenset(
    """mov cvt add sub mul mad fma div rem neg abs min max rcp sqrt rsqrt ex2 lg2 sin cos tanh
    copysign and or xor not shl shr shf bfe bfi prmt lop3 selp setp""".split()
)
_LEAVING = ("bra", "brx", "bar", "call", "ret", "exit")


def _straight_run(load: Statement) -> set[int]:
    """The positions of what follows the load, up to a label, a branch or a barrier."""
    statements = load.function.statements
    labels = {n for scope in {s.scope for s in statements} for n in scope.labels.values()}
    later = ((n, s) for n, s in enumerate(statements) if s.position > load.position)
    run = takewhile(lambda x: x[0] not in labels and not x[1].opcode.startswith(_LEAVING), later)
    return {s.position for _, s in run}


def stores_fed_by(load: Statement) -> tuple[set[int], bool] | None:
    """The positions of the stores of what it loads, and whether a shuffle may hand that to another
    lane first. None if it may go anywhere else."""
    derived, run, stores = load.scope.registers_in(load.operands[0]), _straight_run(load), set()

    def sources(s: Statement) -> tuple[set[str], set[str]]:
        """The registers that are only data, and those that decide anything else."""
        name, find = s.opcode.partition(".")[0], s.scope.registers_in
        first, rest, guard = " ".join(s.operands[:1]), " ".join(s.operands[1:]), s.guard or ""
        if name == "st":
            return find(rest), find(f"{first} {guard}")
        if name == "shfl":
            return find(s.operands[1]), find(" ".join([*s.operands[2:], guard]))
        if name in _WITHIN_A_THREAD and ".cc" not in s.opcode:
            return find(f"{rest} {guard}"), set()
        return set(), find(f"{rest if name == 'ld' else s.arguments} {guard}")

    uses = [(s, *sources(s)) for s in load.function.statements]
    untouched: set[str] = set()
    is_shuffled = False
    for statement, data, _ in (use for use in uses if use[0].position in run):
        untouched |= data - derived
        if derived.isdisjoint(data):
            continue
        if statement.opcode.startswith("st.global"):
            stores.add(statement.position)
        elif statement.opcode.startswith("st."):
            return None
        else:
            is_shuffled |= statement.opcode.startswith("shfl")
            derived |= statement.scope.registers_in(statement.operands[0])
    elsewhere = (other if s.position in run else other | data for s, data, other in uses)
    # A register that is read before it is written would carry the value round a loop.
    return (stores, is_shuffled) if derived.isdisjoint(untouched.union(*elsewhere)) else None
