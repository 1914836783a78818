"""Puts small independent kernels side by side in one launch."""

from collections import defaultdict
from collections.abc import Iterator

from ..schemes.cost import LAUNCH_SECONDS
from ..schemes.loop import LoopScheme
from ..schemes.rows import RowScheme
from ..schemes.transpose import TransposeScheme
from ..targets import STATIC_SHARED_BYTES
from .graph import KernelGraph, Node

_SMALL_SECONDS = 5 * LAUNCH_SECONDS
_MOST_PARTS, _MOST_MEMBERS = 16, 512
_MOST_THREADS = 512
"""The parts share one bound on their registers, which a larger block would tighten."""


def _is_small(node: Node) -> bool:
    if not isinstance(node.scheme, LoopScheme | RowScheme | TransposeScheme):
        return False
    work, seconds = node.scheme.work, node.seconds or 0
    return seconds <= _SMALL_SECONDS and work.threads <= _MOST_THREADS and work.registers <= 96


def _batches(nodes: list[Node]) -> Iterator[list[Node]]:
    batch: list[Node] = []
    for node in nodes:
        regions = [region for part in (*batch, node) for region in part.regions]
        shared = sum(part.scheme.work.shared_bytes for part in (*batch, node) if part.scheme)
        members = sum(len(region.members) for region in regions)
        if len(regions) > _MOST_PARTS or members > _MOST_MEMBERS or shared > STATIC_SHARED_BYTES:
            yield batch
            batch = []
        batch.append(node)
    yield batch


def _merge_level_by_level(graph: KernelGraph, from_the_end: bool) -> bool:
    """Launches equally far from the start, or from the end, cannot depend on each other."""
    levels: dict[Node, int] = {}
    alike: dict[int, list[Node]] = defaultdict(list)
    for node in graph.in_order()[:: -1 if from_the_end else 1]:
        others = node.users if from_the_end else node.needs
        levels[node] = max((levels[other] for other in others), default=0) + (
            node.seconds != 0 and bool(node.regions)
        )
        if _is_small(node):
            alike[levels[node]].append(node)
    batches = [batch for nodes in alike.values() for batch in _batches(nodes) if len(batch) > 1]
    for batch in batches:
        regions = tuple(region for node in batch for region in node.regions)
        outputs = tuple(op for node in batch for op in node.outputs)
        graph.replace(batch, Node(max(node.rank for node in batch), outputs, regions))
    return bool(batches)


def fuse_horizontally(graph: KernelGraph) -> bool:
    """Returns whether anything changed. Ranks no longer rise along every edge afterwards."""
    early = _merge_level_by_level(graph, from_the_end=False)
    return _merge_level_by_level(graph, from_the_end=True) or early
