"""Orders the blocks of a launch by their releases and acquires in global memory.

An access comes before one of another block if its own block then releases, the other acquires what
was released, and that acquire comes before the second access. Inside a block, only a thread's own
order and barriers count. What a thread knows is a set of releases, held as the bits of an integer.
"""

from collections import defaultdict
from typing import NamedTuple

from ..engine.arithmetic.floats import Array
from ..engine.events import ATOMIC, READ, WRITE, Manner
from ..engine.memory import Allocation
from ..engine.state import WARP
from ..ptx.program import Function, JumpTargets, Statement, per_function, registers_in
from .atomic_seeds import is_guessed_update

_ACQUIRES, _RELEASES = {"acquire", "acq_rel", "sc"}, {"release", "acq_rel", "sc"}
_STRONG = frozenset("volatile relaxed acquire acq_rel".split())


@per_function
def polls(function: Function) -> set[Statement]:
    """The atomics and strong loads whose result is used. A block learns nothing from the others."""
    found = [
        s
        for s in function.statements
        if (s.name == "atom" or (s.name == "ld" and s.parts & _STRONG))
        and not any(part.startswith("shared") for part in s.parts)
        and not is_guessed_update(s)
    ]
    used = set().union(*(s.read | registers_in(s.guard) for s in function.statements if found))
    return {s for s in found if s.written & used}


@per_function
def can_acquire(kernel: Function) -> bool:
    functions = kernel, *kernel.callees
    has_fence = any(s.name in ("fence", "membar") for f in functions for s in f.statements)
    return any(has_fence or s.parts & _ACQUIRES for f in functions for s in polls(f))


@per_function
def may_spin(kernel: Function) -> bool:
    """Whether a block may loop until another one has done something."""
    return any(
        isinstance(target := s.operands[-1], JumpTargets)
        and min(target.numbers) <= poll.number <= s.number
        for function in (kernel, *kernel.callees)
        for poll in polls(function)
        for s in function.statements
        if s.name == "bra"
    )


class BatchLayout(NamedTuple):
    """For each thread of a batch: its block, the first block of its cluster, and its rank."""

    blocks: Array
    leaders: Array
    ranks: Array
    cluster_threads: int


class Instant(NamedTuple):
    """When some threads of a batch ran one instruction."""

    layout: BatchLayout
    number: int
    """It counts through the whole launch."""
    time: int
    last_barrier: int
    known: Array
    """The warps' clocks."""


_Step = tuple[Instant, int | None]
"""An instant and one of its threads. None stands for any thread of the block."""


def _precedes(first: _Step, second: _Step) -> bool:
    """Both steps are of one cluster."""
    (early, a), (late, b) = first, second
    if early.number >= late.number:
        return False
    if early.time <= late.last_barrier:
        return True
    if a is None or b is None:
        return False
    return a == b or late.known[b // WARP, a % late.layout.cluster_threads // WARP] >= early.time


class Signal(NamedTuple):
    """A fence, which has no memory, or an access to memory that may hold a flag."""

    instant: Instant
    threads: Array
    manner: Manner
    memory: Allocation | None = None
    offsets: Array | None = None
    is_poll: bool = False


class BlockOrder:
    """Replays the signals of a launch, and then says which steps are ordered."""

    def __init__(self, signals: list[Signal]) -> None:
        self._releases: dict[int, list[tuple[_Step, int]]] = defaultdict(list)
        self._acquires: dict[int, list[tuple[_Step, int]]] = defaultdict(list)
        self._count = 0
        self._flags: dict[tuple[Allocation | None, int], int] = {}
        self._fences: dict[int, list[Signal]] = defaultdict(list)
        self._unfenced: dict[int, dict[int, int]] = defaultdict(dict)
        """What relaxed reads have seen, which their thread's next fence acquires."""
        polled = {x.memory for x in signals if x.is_poll}
        for signal in signals:
            if signal.memory is None:
                self._fence(signal)
            elif signal.memory in polled and signal.offsets is not None:
                for thread, offset in zip(signal.threads, signal.offsets, strict=True):
                    self._access(signal, int(thread), (signal.memory, int(offset)))

    def _known(self, cluster: int, step: _Step) -> int:
        known = 0
        for acquire, releases in self._acquires[cluster]:
            if releases | known != known and _precedes(acquire, step):
                known |= releases
        return known

    def _acquire(self, instant: Instant, thread: int, releases: int) -> None:
        cluster = int(instant.layout.leaders[thread])
        if releases and releases & ~self._known(cluster, (instant, thread)):
            self._acquires[cluster].append(((instant, thread), releases))

    def _release(self, instant: Instant, thread: int) -> int:
        cluster, own = int(instant.layout.leaders[thread]), 1 << self._count
        self._count += 1
        self._releases[cluster].append(((instant, thread), own))
        return own | self._known(cluster, (instant._replace(number=instant.number + 1), thread))

    def _fence(self, fence: Signal) -> None:
        batch = id(fence.instant.layout)
        if fence.manner.scope not in ("gpu", "sys"):
            return
        if fence.manner.ordering in _RELEASES:
            self._fences[batch].append(fence)
        if fence.manner.ordering in _ACQUIRES:
            for thread in self._unfenced[batch].keys() & fence.threads.tolist():
                self._acquire(fence.instant, thread, self._unfenced[batch].pop(thread))

    def _access(self, signal: Signal, thread: int, place: tuple[Allocation, int]) -> None:
        instant, manner, batch = signal.instant, signal.manner, id(signal.instant.layout)
        is_strong = manner.kind == ATOMIC or manner.ordering is not None
        reaches_others = is_strong and manner.scope not in ("cta", "cluster")
        # An atomic update passes on the releases before it, and a store does not.
        seen = self._flags[place] = 0 if manner.kind == WRITE else self._flags.get(place, 0)
        if signal.is_poll and reaches_others:
            if manner.ordering in _ACQUIRES:
                self._acquire(instant, thread, seen)
            else:
                self._unfenced[batch][thread] = self._unfenced[batch].get(thread, 0) | seen
        if manner.kind != READ and reaches_others:
            fences = (x.instant for x in reversed(self._fences[batch]) if thread in x.threads)
            if released := instant if manner.ordering in _RELEASES else next(fences, None):
                self._flags[place] |= self._release(released, thread)

    def holds(self, first: tuple[Instant, int], second: tuple[Instant, int], whole: bool) -> bool:
        """With `whole`, it must hold for all the threads of the two blocks."""
        a, b = (int(instant.layout.leaders[thread]) for instant, thread in (first, second))
        early, late = ((x[0], None) if whole else x for x in (first, second))
        known = self._known(b, late)
        return any(known & own and _precedes(early, step) for step, own in self._releases[a])
