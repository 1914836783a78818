"""Orders a computation's instructions so that few bytes are live at once."""

from collections import Counter
from collections.abc import Sequence

from ...ir import Computation, Instruction
from ..analysis.predicates import is_ordered, updated_in_place

_VIEWS = frozenset(["tuple", "get-tuple-element", "reshape"])
_MOST_FOR_GREEDY = 3000
"""The greedy schedule's time grows with the square of the instructions."""


class _Dependencies:
    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.needs: dict[Instruction, list[Instruction]] = {}
        self.size: dict[Instruction, int] = {}
        self.reads: dict[Instruction, set[Instruction]] = {}
        """The instructions whose buffers each one uses, seen through views."""
        holders: dict[Instruction, set[Instruction]] = {}
        last_ordered: list[Instruction] = []
        for op in computation.instructions:
            self.needs[op] = list(dict.fromkeys(op.operands))
            if is_ordered(op):
                self.needs[op] += [x for x in last_ordered if x not in op.operands]
                last_ordered = [op]
            used = set().union(*(holders[x] for x in op.operands))
            is_view = op.opcode in _VIEWS
            holders[op], self.reads[op] = (used, set()) if is_view else ({op}, used)
            self.size[op] = (
                0 if is_view or op.opcode in ("parameter", "constant") else op.shape.nbytes
            )
        self.kept = holders[computation.root]
        for op in self.kept:  # Results are not temporary memory.
            self.size[op] = 0
        self.readers = Counter(x for read in self.reads.values() for x in read)

    def freed(self, op: Instruction, remaining: Counter[Instruction]) -> int:
        return sum(self.size[x] for x in self.reads[op] if remaining[x] == 1)

    def peak(self, order: Sequence[Instruction]) -> int:
        remaining, live, peak = self.readers.copy(), 0, 0
        for op in order:
            peak = max(peak, live + self.size[op])
            live += self.size[op] * bool(remaining[op]) - self.freed(op, remaining)
            remaining.subtract(self.reads[op])
        return peak

    def depth_first(self) -> list[Instruction]:
        """Each value is computed as late as possible, just before its first user."""
        order: dict[Instruction, None] = {}
        stack = [*reversed(self.computation.instructions), self.computation.root]
        while stack:
            pending = (
                [x for x in self.needs[stack[-1]] if x not in order]
                if stack[-1] not in order
                else []
            )
            if pending:
                stack += reversed(pending)
            else:
                order.setdefault(stack.pop())
        return list(order)

    def with_late_gathers(self, order: Sequence[Instruction]) -> list[Instruction]:
        """Each all-gather waits for what first needs it, so a gathered weight is held briefly."""
        moved = list(order)
        for op in reversed([op for op in order if op.opcode == "all-gather"]):
            first = moved.index(op)
            later = (n for n in range(first, len(moved)) if op in self.needs[moved[n]])
            moved.insert(next(later, first + 1) - 1, moved.pop(first))
        return moved

    def greedy(self) -> list[Instruction]:
        """Run what frees memory as soon as it is ready, and otherwise follow the written order."""
        position = {op: n for n, op in enumerate(self.computation.instructions)}
        users: dict[Instruction, list[Instruction]] = {op: [] for op in position}
        for op, needed in self.needs.items():
            for x in needed:
                users[x].append(op)
        blocked = {op: len(needed) for op, needed in self.needs.items()}
        ready, remaining, order = (
            {op for op, count in blocked.items() if not count},
            self.readers.copy(),
            [],
        )

        def rank(op: Instruction) -> tuple[bool, int, int]:
            # An update in place should wait for the other readers of what it overwrites.
            updates = op.opcode == "fusion" and updated_in_place(op.attr("calls").root)
            early = bool(updates) and any(
                remaining[x] > 1 for x in self.reads[op] if x.shape == op.shape
            )
            return early, min(self.size[op] - self.freed(op, remaining), 1), position[op]

        while ready:
            order.append(op := min(ready, key=rank))
            ready.remove(op)
            remaining.subtract(self.reads[op])
            for user in users[op]:
                blocked[user] -= 1
                if not blocked[user]:
                    ready.add(user)
        return order


def schedule(computation: Computation) -> Sequence[Instruction]:
    graph = _Dependencies(computation)
    orders = [computation.instructions, graph.depth_first()]
    if len(computation.instructions) <= _MOST_FOR_GREEDY:
        orders.insert(0, graph.greedy())
    return min(map(graph.with_late_gathers, orders), key=graph.peak)
