"""A computation as a graph of kernels, which stays acyclic and in order as they merge."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...ir import Computation, Instruction
from ..analysis.predicates import is_ordered, updated_in_place
from ..analysis.tiling import FusionRegion
from ..schemes.base import Scheme
from .grouping import is_kernel_op

_MOST_SEARCHED = 512
"""Kernels further apart than this stay apart, which keeps fusion linear."""

Nodes = dict["Node", None]
"""A set whose order is the same in every run."""


@dataclass(eq=False)
class Node:
    """A launch, or an instruction that is not a kernel. Ranks rise along every edge."""

    rank: int
    outputs: tuple[Instruction, ...]
    regions: tuple[FusionRegion, ...] = ()
    """Several if they run side by side."""
    scheme: Scheme | None = None
    seconds: float | None = None
    """The modelled time, or None if the node cannot be merged."""
    needs: Nodes = field(default_factory=dict)
    users: Nodes = field(default_factory=dict)
    is_alive: bool = True

    @property
    def region(self) -> FusionRegion:
        return self.regions[0]

    @property
    def inputs(self) -> Iterable[Instruction]:
        if not self.regions:
            return self.outputs[0].operands
        return [x for region in self.regions for x in region.inputs]


class KernelGraph:
    def __init__(self, computation: Computation, regions: Sequence[FusionRegion]) -> None:
        self.computation = computation
        self.order = {op: n for n, op in enumerate(computation.instructions)}
        self.nodes: Nodes = {}
        self.producers: dict[Instruction, Node] = {}
        self.readers: dict[Instruction, Nodes] = defaultdict(dict)
        rooted, last_ordered = {region.outputs[0]: region for region in regions}, None
        for op, rank in self.order.items():
            if op not in rooted and op.opcode != "constant" and is_kernel_op(op):
                continue
            node = Node(rank, (op,), (rooted[op],) if op in rooted else ())
            # Whatever reads an array before it is updated in place must stay before.
            earlier = [r for x in updated_in_place(op) for r in self.readers[x]]
            if not node.regions and is_ordered(op):
                earlier, last_ordered = [*filter(None, [last_ordered])], node
            self.add(node, earlier)

    def add(self, node: Node, needs: Iterable[Node] = (), users: Iterable[Node] = ()) -> None:
        self.nodes[node] = None
        self.producers |= dict.fromkeys(node.outputs, node)
        for x in node.inputs:
            self.readers[x][node] = None
        for other in (*needs, *(self.producers[x] for x in node.inputs)):
            node.needs[other] = other.users[node] = None
        for other in (*users, *(r for op in node.outputs for r in self.readers[op])):
            node.users[other] = other.needs[node] = None

    def remove(self, node: Node) -> None:
        node.is_alive = False
        del self.nodes[node]
        for x in node.inputs:
            self.readers[x].pop(node, None)
        for other in node.needs:
            del other.users[node]
        for other in node.users:
            del other.needs[node]

    def replace(self, old: Sequence[Node], new: Node) -> None:
        """The new node keeps the old ones' order with respect to all others."""
        needs = [other for node in old for other in node.needs if other not in old]
        users = [other for node in old for other in node.users if other not in old]
        for node in old:
            self.remove(node)
        self.add(new, needs, users)

    def exchange(self, old: Sequence[Node], new: Sequence[Node]) -> None:
        """Replace nodes that only their data orders.

        The new ones must give all that others read.
        """
        for node in old:
            self.remove(node)
        for node in new:
            self.producers |= dict.fromkeys(node.outputs, node)
        for node in new:
            self.add(node)
        order = self.in_order()
        assert len(order) == len(self.nodes)
        for rank, node in enumerate(order):
            node.rank = rank

    def needed_outside(self, nodes: Sequence[Node], op: Instruction) -> bool:
        return op is self.computation.root or any(r not in nodes for r in self.readers[op])

    def region_of(
        self, sources: Iterable[FusionRegion], outputs: Iterable[Instruction]
    ) -> FusionRegion:
        """The ops of `sources` that `outputs` need."""
        outputs = sorted(outputs, key=self.order.__getitem__)
        pool = {op for region in sources for op in region.members}
        wanted, members = set(outputs), []
        for op in sorted(pool, key=self.order.__getitem__, reverse=True):
            if op in wanted:
                members.append(op)
                wanted.update(op.operands)
        return FusionRegion(tuple(members[::-1]), tuple(outputs))

    def window(self, nodes: Sequence[Node]) -> tuple[Nodes, Nodes] | None:
        """Among the ranks that `nodes` span, the others that come before one of them, and
        those that come after one. None if there are too many."""
        low, high = min(node.rank for node in nodes), max(node.rank for node in nodes)

        def reached(edges: Callable[[Node], Nodes]) -> Nodes | None:
            found, pending, steps = dict[Node, None](), list(nodes), 0
            while pending:
                neighbours = edges(pending.pop())
                steps += 1 + len(neighbours) // 16
                if steps > _MOST_SEARCHED:
                    return None
                for other in neighbours:
                    if low < other.rank < high and other not in found and other not in nodes:
                        found[other] = None
                        pending.append(other)
            return found

        before, after = reached(lambda node: node.needs), reached(lambda node: node.users)
        return None if before is None or after is None else (before, after)

    def merge(self, old: Sequence[Node], new: Node, before: Nodes, after: Nodes) -> None:
        """Deals the window's ranks out afresh, as in Pearce and Kelly's topological sort."""
        ranks = sorted(node.rank for node in (*old, *before, *after))
        first, last = (sorted(nodes, key=lambda node: node.rank) for nodes in (before, after))
        for node, rank in zip([*first, new], ranks, strict=False):
            node.rank = rank
        for node, rank in zip(reversed(last), reversed(ranks), strict=False):
            node.rank = rank
        self.replace(old, new)

    def in_order(self) -> list[Node]:
        """Operands first, and otherwise by rank."""
        number = {node: n for n, node in enumerate(self.nodes)}
        blocked = {node: len(node.needs) for node in self.nodes}
        ready = sorted((node.rank, number[node], node) for node in self.nodes if not node.needs)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[2])
            for user in order[-1].users:
                blocked[user] -= 1
                if not blocked[user]:
                    heapq.heappush(ready, (user.rank, number[user], user))
        return order
