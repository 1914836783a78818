"""Spreads tilings from the arrays that have one, forwards and backwards, until none changes."""

import heapq
from collections import defaultdict
from enum import IntEnum, auto

from .flow import Flow, FlowOp, Tensor
from .rules import LoopNest
from .tilings import Tiling, refined


class _Way(IntEnum):
    """Where tilings conflict the first to arrive wins, so the surest ways are taken first."""

    ALIKE = auto()
    """Between arrays of which neither is reduced or broadcast."""
    FORWARDS = auto()
    BACKWARDS = auto()
    SIDEWAYS = auto()
    """The tiling goes from one factor to the other, or from a small array to its broadcast."""


def _ways(task: FlowOp, rule: LoopNest) -> list[_Way]:
    if task.op and task.op.opcode == "broadcast":
        return [_Way.BACKWARDS, _Way.SIDEWAYS]
    return [_Way.ALIKE] if len(rule.sizes) == rule.rank else list(_Way)[1:]


def _spread(task: FlowOp, rule: LoopNest, way: _Way) -> list[Tensor]:
    """The arrays that it changes."""
    largest_first = sorted(enumerate(task.operands), key=lambda pair: -pair[1].shape.nbytes)
    of_results = [rule.work_of_result(x.tiling) for x in task.results]
    of_operands = [rule.work_of_operand(n, x.tiling) for n, x in largest_first]
    works = {_Way.FORWARDS: of_operands, _Way.BACKWARDS: of_results}.get(
        way, of_results + of_operands
    )
    offers: list[tuple[Tensor, Tiling]] = []
    for work in works:
        if way is not _Way.BACKWARDS:
            offers += [(x, work[: rule.rank]) for x in task.results]
        if way is not _Way.FORWARDS:
            offers += [(x, rule.operand_tiling(n, work)) for n, x in largest_first]
    changed = []
    for x, offered in offers:
        if not x.is_fixed and (tiling := refined(x.tiling, offered)) != x.tiling:
            x.tiling = tiling
            changed.append(x)
    return changed


def propagate(flow: Flow) -> None:
    tasks = [(task, task.rule) for task in flow.walk() if task.rule]
    visits: dict[Tensor, list[tuple[_Way, int]]] = defaultdict(list)
    for n, (task, rule) in enumerate(tasks):
        for x in (*task.operands, *task.results):
            visits[x] += [(way, n) for way in _ways(task, rule)]
    waiting = {visit for own in visits.values() for visit in own}
    queue = sorted(waiting)
    while queue:
        way, n = heapq.heappop(queue)
        waiting.remove((way, n))
        for visit in {v for x in _spread(*tasks[n], way) for v in visits[x]} - waiting:
            waiting.add(visit)
            heapq.heappush(queue, visit)
