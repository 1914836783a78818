"""Replays stretches of launches as CUDA graphs, so that the host pays for one launch each.

A graph holds addresses, and each run allocates its buffers anew. But a memory pool soon hands out
the same addresses again, so graphs are kept by the addresses that they were captured with.
"""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ..devices.base import Graph
from .thunks import Copy, KernelLaunch, Thunk

_FEWEST_STEPS = 3
_MOST_PLACEMENTS = 8


class Stretch(NamedTuple):
    thunks: Sequence[Thunk]
    is_replayable: bool


def needs_no_host(thunk: Thunk) -> bool:
    if isinstance(thunk, KernelLaunch):  # The host writes any table of pointers.
        return not any(isinstance(argument, tuple) for argument in thunk.arguments)
    return isinstance(thunk, Copy)


def stretches(thunks: Sequence[Thunk]) -> list[Stretch]:
    groups = [(list(group), alone) for alone, group in itertools.groupby(thunks, needs_no_host)]
    return [Stretch(group, alone and len(group) >= _FEWEST_STEPS) for group, alone in groups]


class Graphs:
    """The graphs for one placement of an executable's buffers, which one run has at a time."""

    def __init__(self) -> None:
        self._by_first_thunk: dict[Thunk, Graph | None] = {}

    def find(self, stretch: Stretch, capture: Callable[[], Graph]) -> Graph | None:
        """Find a graph. A first run gets none, as it loads the kernels and may be the last."""
        first = stretch.thunks[0]
        if first not in self._by_first_thunk:
            self._by_first_thunk[first] = None
        elif self._by_first_thunk[first] is None:
            self._by_first_thunk[first] = capture()
        return self._by_first_thunk[first]


class GraphCache:
    """Keeps the graphs of the placements that were used last."""

    def __init__(self) -> None:
        self._placements: dict[Hashable, Graphs] = {}
        self._lock = threading.Lock()

    def at(self, addresses: Hashable) -> Graphs:
        with self._lock:
            graphs = self._placements[addresses] = self._placements.pop(addresses, None) or Graphs()
            if len(self._placements) > _MOST_PLACEMENTS:
                del self._placements[next(iter(self._placements))]
            return graphs
