"""Gives each dot that reads attention's scores a kernel that computes them again.

A backward pass reads the forward pass's weights, and their gradient, in three dots. Computing those
afresh in each costs more products, but nothing of their size is ever stored.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...ir import Instruction
from ..analysis.tiling import UnfitError
from ..schemes.attention import AttentionScheme
from ..schemes.base import HEROES
from ..schemes.matmul import MatmulScheme
from .graph import KernelGraph, Node, Nodes

_MOST_NODES = 48

MakeKernel = Callable[[int, Sequence[Node], Sequence[Instruction]], Node]
"""Makes a kernel from a rank, the nodes whose ops it may use, and its outputs, or raises
`UnfitError`."""


@dataclass
class ScoreFamily:
    """The kernels around one array of scores."""

    scores: Nodes = field(default_factory=dict)
    """The nodes that give only arrays of the size of the scores."""
    summaries: Nodes = field(default_factory=dict)
    """The nodes that reduce such arrays."""
    sinks: Nodes = field(default_factory=dict)
    """The nodes that multiply such an array with something else."""


def _multiplies(node: Node, arrays: Iterable[Instruction]) -> bool:
    """Say whether a factor of the node's product comes from one of these nodes."""
    reached = set(arrays)
    for op in node.region.members:
        if not reached.isdisjoint(op.operands):
            if op.opcode == "dot":
                return True
            reached.add(op)
    return False


def family_of(graph: KernelGraph, first: Node) -> ScoreFamily | None:
    """Find the kernels around some scores, or return None if others need the scores stored."""
    assert isinstance(first.scheme, MatmulScheme)
    size, family, pending = first.scheme.epilogue.product.op.shape.size, ScoreFamily(), [first]

    def gives_scores(node: Node) -> bool:
        is_whole = all(op.shape.is_array and op.shape.size == size for op in node.outputs)
        return is_whole and node.seconds is not None and not node.region.having(*HEROES - {"dot"})

    while pending:
        if (node := pending.pop()) in family.scores or node in family.sinks:
            continue
        is_root = graph.computation.root in node.outputs
        if is_root or not gives_scores(node) or len(family.scores) > _MOST_NODES:
            return None
        family.scores[node] = None
        for user in node.users:
            if user.seconds is None:
                return None
            if _multiplies(user, node.outputs):
                family.sinks[user] = None
            elif gives_scores(user):
                pending.append(user)
            else:
                family.summaries[user] = None
        readers = (node, *family.summaries, *family.sinks)
        pending += [
            producer
            for reader in readers
            for producer in reader.needs
            if isinstance(producer.scheme, MatmulScheme)
            and gives_scores(producer)
            and not _multiplies(reader, producer.outputs)
        ]
    is_clear = family.sinks.keys().isdisjoint({*family.scores, *family.summaries})
    return family if is_clear and len(family.sinks) > 1 else None


def _taken_in(
    graph: KernelGraph, family: ScoreFamily, sink: Node, free: Nodes
) -> list[Node] | None:
    """The free summaries that a sink waits for, and the small kernels between them and it."""
    earlier = [node for node in free if node.rank < sink.rank]
    if (window := graph.window([*earlier, sink])) is None:
        return None
    inside, ancestors, pending = {*earlier, *window[0]}, dict[Node, None](), [sink]
    while pending:
        found = [node for node in pending.pop().needs if node in inside and node not in ancestors]
        ancestors |= dict.fromkeys(found)
        pending += found
    taken = dict.fromkeys(node for node in earlier if node in ancestors)
    for node in sorted(ancestors, key=lambda node: node.rank):
        if any(other in taken for other in node.needs):
            taken[node] = None
    own = [node for node in taken if node not in family.scores]
    is_small = (n in free or (n.seconds is not None and not n.region.having("dot")) for n in own)
    return own if all(is_small) else None


def recomputing(
    graph: KernelGraph, family: ScoreFamily, make_kernel: MakeKernel
) -> tuple[list[Node], list[Node]] | None:
    """The old nodes, and those that would take their place: one for each sink.

    A summary goes with the first sink that sweeps along the same axis. The others read it.
    """
    free, waiting = dict(family.summaries), sorted(family.sinks, key=lambda node: node.rank)
    old, new = [*family.scores], []
    while waiting:
        for sink in waiting:
            taken = _taken_in(graph, family, sink, free)
            if taken is None or any(node in old for node in taken):
                continue
            own = [*taken, sink]
            outputs = [op for node in own for op in node.outputs if graph.needed_outside(own, op)]
            try:
                kernel = make_kernel(sink.rank, [*family.scores, *own], outputs)
            except UnfitError:
                continue
            if isinstance(kernel.scheme, AttentionScheme):
                old, new = old + own, [*new, kernel]
                free = {node: None for node in free if node not in taken}
                waiting.remove(sink)
                break
        else:
            return None
    return None if free else (old, new)
