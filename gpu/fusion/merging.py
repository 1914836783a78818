"""Merges kernels in order of the time that the cost model expects each merge to save."""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...ir import Instruction
from ..analysis.structure import graph_key
from ..analysis.tiling import FusionRegion, UnfitError
from ..options import Options
from ..schemes import schemes_for
from ..schemes.attention import AttentionScheme
from ..schemes.base import HEROES, Scheme
from ..schemes.cost import LAUNCH_SECONDS
from ..schemes.matmul import MatmulScheme
from .graph import KernelGraph, Node
from .log import FusionLog
from .recompute import family_of, recomputing

_MOST_MEMBERS, _MOST_DEPTH, _MOST_OUTPUTS = 400, 128, 16
_MOST_COPIES = 8
_MOST_NEIGHBOURS = 16
_MOST_SIBLINGS = 4
_LONGEST_CHAIN = 5
"""Kernels from one dot to the next."""
_WORTH_THE_MEMORY = 2
"""Attention that stores no scores is fused unless it would take this many times as long."""


def is_view(region: FusionRegion) -> bool:
    """The same bytes under other dimensions, which needs no kernel."""
    return len(region.outputs) == 1 and all(op.opcode == "reshape" for op in region.members)


@dataclass(frozen=True)
class _Move:
    """`merge` joins its nodes. `copy` recomputes the first in each of the others."""

    kind: str
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class _Outcome:
    name: str
    saving: float
    nodes: list[Node | None]
    """For a copy, what becomes of each old node."""


def _microseconds(seconds: float) -> str:
    return f"{abs(seconds) * 1e6:,.1f} us"


class Merger:
    def __init__(self, graph: KernelGraph, options: Options, log: FusionLog) -> None:
        self.graph, self.options, self.log = graph, options, log
        self._queue: list[tuple[float, int, _Move, _Outcome | None]] = []
        self._count = itertools.count()
        self._priced: dict[Hashable, tuple[Scheme, float] | str] = {}
        for node in graph.nodes:
            if node.regions:
                with suppress(UnfitError):
                    self._price(node)

    def _price(self, node: Node) -> Node:
        if is_view(node.region):
            node.seconds = 0
        else:
            node.scheme, node.seconds = self._fastest(node.region)
        return node

    def _fastest(self, region: FusionRegion) -> tuple[Scheme, float]:
        """The scheme may be that of an earlier region with the same structure."""
        key = graph_key(region.inputs, region.members, region.outputs)
        if key not in self._priced or self.log.explains:  # A refusal names its region's ops.
            try:
                scheme = schemes_for(region, self.options)[0]
                self._priced[key] = scheme, scheme.work.seconds(self.options.machine)
            except UnfitError as error:
                self._priced[key] = str(error)
        if isinstance(known := self._priced[key], str):
            raise UnfitError(known)
        return known

    def _kernel(self, rank: int, sources: Sequence[Node], outputs: Sequence[Instruction]) -> Node:
        region = self.graph.region_of((node.region for node in sources), outputs)
        if not 0 < len(outputs) <= _MOST_OUTPUTS or len(region.members) > _MOST_MEMBERS:
            raise UnfitError("the kernel would be too large")
        if max(region.levels(region.inside).values()) > _MOST_DEPTH:
            raise UnfitError("the kernel's chain of ops would be too long")
        return self._price(Node(rank, region.outputs, (region,)))

    def _merged(self, nodes: Sequence[Node]) -> _Outcome:
        graph = self.graph
        if (window := graph.window(nodes)) is None:
            raise UnfitError("they are too far apart")
        if between := next((node for node in window[0] if node in window[1]), None):
            raise UnfitError(f"%{between.outputs[0].name} must run between them")
        outputs = [op for node in nodes for op in node.outputs if graph.needed_outside(nodes, op)]
        name = "multi-output-fusion" if len(outputs) > 1 else "priority-fusion"
        if not any(other in node.users for node in nodes for other in nodes):
            name = "sibling-fusion"
        for needed in (name, *["multi-output-fusion"] * (len(outputs) > 1)):
            if needed in self.options.disable:
                raise UnfitError(f"{needed} is disabled")
        merged = self._kernel(0, nodes, outputs)
        return _Outcome(name, _seconds(nodes) - _seconds([merged]), [merged])

    def _copied(self, producer: Node, *consumers: Node) -> _Outcome:
        everyone = (producer, *consumers)
        kept = [op for op in producer.outputs if self.graph.needed_outside(everyone, op)]
        nodes = [
            self._kernel(producer.rank, [producer], kept) if kept else None,
            *(self._kernel(node.rank, [producer, node], node.outputs) for node in consumers),
        ]
        return _Outcome("priority-fusion", _seconds(everyone) - _seconds(nodes), nodes)

    def _apply(self, move: _Move, outcome: _Outcome) -> None:
        graph, created = self.graph, [node for node in outcome.nodes if node]
        if move.kind == "copy":
            producer, *consumers = move.nodes
            for old, new in zip(consumers, outcome.nodes[1:], strict=True):
                assert new
                new.rank = old.rank
                graph.replace([old], new)
            graph.remove(producer)
            if remainder := outcome.nodes[0]:
                remainder.rank = producer.rank
                graph.add(remainder)
            reason = (
                f"recomputing it in {len(consumers)} kernels saves {_microseconds(outcome.saving)}"
            )
        else:
            window = graph.window(move.nodes)
            if window is None or any(node in window[1] for node in window[0]):
                return
            graph.merge(move.nodes, created[0], *window)
            reason = f"one kernel saves {_microseconds(outcome.saving)}"
            if outcome.saving < 0:
                reason = f"storing no scores is worth {_microseconds(outcome.saving)} more"
        self.log.passes.add(outcome.name)
        self.log.note_merge(
            [node.region for node in move.nodes], [n.region for n in created], reason
        )
        for node in created:
            self._propose_around(node)

    def _push(self, move: _Move, saving: float, outcome: _Outcome | None = None) -> None:
        heapq.heappush(self._queue, (-saving, next(self._count), move, outcome))

    def _propose(self, kind: str, nodes: Sequence[Node], saved_bytes: int) -> None:
        """Under a hopeful estimate. It is worked out only if it comes to the top."""
        if all(node.seconds is not None for node in nodes):
            saving = LAUNCH_SECONDS + saved_bytes / self.options.machine.memory_bandwidth
            self._push(_Move(kind, tuple(nodes)), saving)

    def _propose_copy(self, producer: Node) -> None:
        if producer.seconds is None or not 1 < len(producer.users) <= _MOST_COPIES + 1:
            return
        readers = {r: None for op in producer.outputs for r in self.graph.readers[op]}
        consumers = [node for node in readers if node.seconds is not None]
        is_free = len(readers) == len(producer.users) and not producer.region.having(*HEROES)
        if is_free and len(consumers) > 1:
            size = sum(op.shape.nbytes for op in producer.outputs)
            self._propose("copy", [producer, *consumers], size * (1 + len(consumers)))

    def _propose_edge(self, producer: Node, consumer: Node) -> None:
        shared = [x for x in consumer.inputs if x in producer.outputs]
        if shared and producer.regions and consumer.regions:
            both = [x for x in consumer.region.inputs if x in producer.region.inputs]
            self._propose(
                "merge", [producer, consumer], sum(x.shape.nbytes for x in shared * 2 + both)
            )

    def _propose_siblings(self, node: Node) -> None:
        shared: dict[Node, int] = {}
        for x in node.region.inputs:
            readers = itertools.islice(reversed(self.graph.readers[x]), _MOST_NEIGHBOURS)
            others = (
                r for r in readers if r is not node and r not in node.users and r not in node.needs
            )
            for other in others if x.shape.size > 1 else ():
                shared[other] = shared.get(other, 0) + x.shape.nbytes
        for other in heapq.nlargest(_MOST_SIBLINGS, shared, key=shared.__getitem__):
            self._propose("merge", [other, node], shared[other])

    def _propose_around(self, node: Node, is_new: bool = True) -> None:
        if node.seconds is None:
            return
        for producer in itertools.islice(node.needs, 4 * _MOST_NEIGHBOURS):
            self._propose_edge(producer, node)
            if is_new:
                self._propose_copy(producer)
        for consumer in itertools.islice(node.users, _MOST_NEIGHBOURS * is_new):
            self._propose_edge(node, consumer)
        self._propose_copy(node)
        if "sibling-fusion" not in self.options.disable:
            self._propose_siblings(node)

    def _drain(self) -> None:
        tried: set[tuple[str, frozenset[Node]]] = set()
        while self._queue:
            _, _, move, outcome = heapq.heappop(self._queue)
            if not all(node.is_alive for node in move.nodes):
                continue
            if outcome:
                self._apply(move, outcome)
            elif (key := (move.kind, frozenset(move.nodes))) not in tried:
                tried.add(key)
                with suppress(UnfitError):
                    is_copy = move.kind == "copy"
                    outcome = self._copied(*move.nodes) if is_copy else self._merged(move.nodes)
                    if outcome.saving > 0 or (outcome.saving == 0 and not is_copy):
                        self._push(move, outcome.saving, outcome)

    def _chains(self, first: Node) -> Iterator[list[Node]]:
        """A dot, a later one that reads something as large as its result, and all between."""
        assert isinstance(first.scheme, MatmulScheme)
        size, frontier = first.scheme.epilogue.product.op.shape.size, [first]
        for _ in range(_LONGEST_CHAIN):
            users = (user for node in frontier for user in node.users if user.seconds is not None)
            reached = list(dict.fromkeys(itertools.islice(users, _MOST_NEIGHBOURS)))
            frontier = [node for node in reached if not isinstance(node.scheme, MatmulScheme)]
            for last in reached:
                is_second = last not in frontier and any(x.shape.size >= size for x in last.inputs)
                if is_second and (window := self.graph.window([first, last])):
                    between = [node for node in window[0] if node in window[1]]
                    if all(node.seconds is not None for node in between):
                        yield [first, *between, last]

    def _fuse_chains(self, may_store_scores: bool) -> None:
        """Merge all of attention's kernels at once, since no two of them need gain from merging."""
        for first in list(self.graph.nodes):
            is_dot = first.is_alive and isinstance(first.scheme, MatmulScheme)
            for nodes in self._chains(first) if is_dot else ():
                try:
                    outcome = self._merged(nodes)
                except UnfitError:
                    continue
                scheme = outcome.nodes[0] and outcome.nodes[0].scheme
                if not isinstance(scheme, AttentionScheme):
                    continue
                stores_scores = bool(scheme.chain.score_outputs)
                is_softmax = bool(scheme.chain.rows) and not stores_scores
                allowance = (_WORTH_THE_MEMORY - 1) * _seconds(nodes) * is_softmax
                is_wanted = self.options.attention or outcome.saving + allowance > 0
                if is_wanted and (may_store_scores or is_softmax):
                    self._apply(_Move("merge", tuple(nodes)), outcome)
                    break

    def _recompute_scores(self) -> None:
        graph = self.graph
        for first in list(graph.nodes):
            if not (first.is_alive and isinstance(first.scheme, MatmulScheme)):
                continue
            # Scores are worth computing again only if they are larger than what they come from.
            _, rows, columns, depth = first.scheme.epilogue.product.sizes
            is_wanted = self.options.attention or rows * columns > depth * (rows + columns)
            family = is_wanted and family_of(graph, first)
            old, new = (family and recomputing(graph, family, self._kernel)) or ([], [])
            if new and (
                self.options.attention or _seconds(new) < _WORTH_THE_MEMORY * _seconds(old)
            ):
                graph.exchange(old, new)
                self.log.passes.add("recompute-fusion")
                reason = "each dot that reads the scores computes them again, so none is stored"
                self.log.note_merge([n.region for n in old], [n.region for n in new], reason)

    def run(self) -> None:
        if not {"recompute-fusion", "multi-output-fusion"}.intersection(self.options.disable):
            self._recompute_scores()
        self._fuse_chains(may_store_scores=False)
        for node in self.graph.nodes:
            self._propose_around(node, is_new=False)
        self._drain()
        self._fuse_chains(may_store_scores=True)
        self._drain()

    def why_apart(self, producer: Node, consumer: Node) -> str:
        if "priority-fusion" in self.options.disable or "fusion" in self.options.disable:
            return "fusion by priority is disabled"
        if not producer.regions:
            return f"a {producer.outputs[0].opcode} is not a kernel"
        try:
            for node in (producer, consumer):
                if node.seconds is None:
                    schemes_for(node.region, self.options)
            saving = self._merged([producer, consumer]).saving
        except UnfitError as error:
            return str(error)
        if saving > 0:
            return "the search, which is bounded, did not reach them"
        return f"one kernel would take {_microseconds(saving)} longer"


def _seconds(nodes: Sequence[Node | None]) -> float:
    return sum(node.seconds or 0 for node in nodes if node)
