"""Runs a program again on GPU arrays that it has seen: one lookup and one graph launch.

Checking an array costs about as much as launching a graph, so it is done once for each array, and
what follows from a whole call's arguments once for each such call.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from ...ir import Shape
from ...ir.values import flatten
from ..devices.base import Device, Graph, OutOfMemoryError, Queue, Span
from . import arrays
from .executable import Executable
from .host import Host
from .replay import needs_no_host
from .runner import Runner
from .thunks import Buffer

_MOST_CALLS, _MOST_PLACEMENTS = 64, 8


class _Call(NamedTuple):
    """What follows from where a call's arguments lie."""

    fresh: list[Buffer]
    """What each run allocates, before its arena."""
    sizes: list[int]
    reused: list[int]
    """The donated arguments whose results have another type or layout."""
    exports: list[tuple[int, tuple[Any, ...]]]
    """The results that need new arrays: where each is among all those, and how it is viewed."""
    pick: Callable[[Sequence[Any]], Any]
    """Takes the arguments and then the exports, and gives the result."""
    graphs: dict[Hashable, Graph | None]
    """A graph for each placement of the fresh buffers and the arena."""


def suits(executable: Executable) -> bool:
    buffers = [*executable.arguments, *executable.results]
    return (
        bool(executable.arguments and executable.results and not executable.is_padded)
        and all(map(needs_no_host, executable.thunks))
        and all(buffer and buffer.size and buffer.storage is buffer for buffer in buffers)
    )


def _make_room(table: dict[Any, Any], most: int) -> None:
    if len(table) >= most:
        del table[next(iter(table))]


class SteadyRuns:
    """The fast path for an executable that `suits` it. It keeps no array alive."""

    def __init__(
        self, executable: Executable, device: Device, constants: Callable[[Device], Span]
    ) -> None:
        self._executable, self._device, self._constants = executable, device, constants
        self._is_flat = not any(shape.is_tuple for shape in executable.parameters)
        self._descriptions: dict[int, str] = {}
        """The descriptions of the live arrays that have been passed, by their ids."""
        self._watchers: dict[int, weakref.ref[Any]] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._lock = threading.Lock()

    def run(self, args: Sequence[Any], donate: bool) -> Any:
        """Run, or return None if the general path is needed, which also reports any error."""
        device, leaves = self._device, args if self._is_flat else self._leaves(args)
        call = self._calls.get((donate, *map(self._descriptions.get, map(id, leaves))))
        if not (call := call or self._find(args, leaves, donate)) or not device.is_current():
            return None
        try:
            spans = list(map(device.allocate, call.sizes))
        except OutOfMemoryError:
            return None
        placement = tuple(map(device.address, spans))
        graph = call.graphs.get(placement)
        try:
            (graph or self._prepare(call, leaves, spans, placement))()
        except RuntimeError:
            with device.activate():  # This context turns the error into one of hlocheck's.
                raise
        spans += [device.span_of(leaves[n]) for n in call.reused]
        export = device.export_array
        return call.pick([*leaves, *[export(spans[n], *view) for n, view in call.exports]])

    def _leaves(self, args: Sequence[Any]) -> list[Any]:
        """Return the arrays, or none at all unless they are nested as the parameters are."""

        def fits(value: Any, shapes: Sequence[Shape]) -> bool:
            if type(value) is not tuple or len(value) != len(shapes):
                return False
            return all(
                fits(x, s.elements) for x, s in zip(value, shapes, strict=True) if s.is_tuple
            )

        return flatten(args) if fits(args, self._executable.parameters) else []

    def _describe(self, array: Any) -> str | None:
        number = id(array)
        if number not in self._descriptions and (text := self._device.describe_array(array)):
            descriptions, watchers = self._descriptions, self._watchers
            watchers[number] = weakref.ref(
                array, lambda _: (descriptions.pop(number, None), watchers.pop(number, None))
            )
            descriptions[number] = text
        return self._descriptions.get(number)

    def _find(self, args: Sequence[Any], leaves: Sequence[Any], donate: bool) -> _Call | None:
        descriptions = list(map(self._descriptions.get, map(id, leaves)))
        while None in descriptions:
            n = descriptions.index(None)
            descriptions[n] = self._describe(leaves[n])
            if descriptions[n] is None:
                return None
        call = self._calls.get(key := (donate, *descriptions))
        if not call and leaves and (call := self._plan(args, donate)):
            with self._lock:
                _make_room(self._calls, _MOST_CALLS)
                self._calls[key] = call
        return call

    def _plan(self, args: Sequence[Any], donate: bool) -> _Call | None:
        executable, leaves = self._executable, arrays.checked(self._executable, self._device, args)
        shapes = Shape.tuple_of(executable.parameters).leaves()
        if not all(map(partial(arrays.is_usable_in_place, self._device), leaves, shapes)):
            return None
        private = arrays.private_buffers(executable, leaves, donate)
        places = {b: n for n, b in enumerate(executable.arguments) if b not in private}
        fresh = [buffer for buffer in executable.results if buffer and buffer not in places]
        reused, exports, order = [], [], []
        results = filter(None, executable.results)
        for buffer, shape in zip(results, executable.result.leaves(), strict=True):
            view, place = arrays.view_of(shape), places.get(buffer)
            if place is None:
                exports.append((fresh.index(buffer), view))
            elif arrays.view_of(shapes[place]) != view:
                reused.append(place)
                exports.append((len(fresh) + len(reused), view))
                place = None
            order.append(len(leaves) + len(exports) - 1 if place is None else place)
        result, pick = executable.result, itemgetter(*order)
        if result.is_tuple and (len(order) == 1 or any(x.is_tuple for x in result.elements)):
            pick = lambda values: result.nest(values[n] for n in order)  # noqa: E731
        sizes = [*(buffer.size for buffer in fresh), executable.temp_bytes]
        return _Call(fresh, sizes, reused, exports, pick, {})

    def _prepare(
        self, call: _Call, leaves: Sequence[Any], spans: list[Span], placement: Hashable
    ) -> Graph:
        executable, device = self._executable, self._device
        buffers = filter(None, executable.arguments)
        given = {buffer: device.span_of(x) for buffer, x in zip(buffers, leaves, strict=True)}
        own = dict(zip(call.fresh, spans, strict=False))
        runner = Runner(executable, device, given | own, spans[-1], self._constants(device), Host())

        def work(queue: Queue) -> None:
            for buffer in (buffer for buffer in own if buffer in given):
                queue.copy(own[buffer], given[buffer])
            runner.run_each(executable.thunks, queue)

        with self._lock:
            if placement in call.graphs:
                graph = call.graphs[placement] = device.capture(work)
                return graph
            _make_room(call.graphs, _MOST_PLACEMENTS)
            call.graphs[placement] = None
        return partial(work, device)  # It loads the kernels, and may be the only such run.
