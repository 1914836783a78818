"""Named barriers, which count the warps of a block, and the barrier of a cluster."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..errors import SanitizerError
from ..ptx.forms import PRED, U32, Form
from ..ptx.program import Immediate, Statement
from .arithmetic.floats import Array
from .events import Arrival, Passage, PhaseEnd
from .operands import Step, reader, writer
from .state import WARP, Threads

_NAMED_BARRIERS = 16


class Wait(NamedTuple):
    attempt: Callable[[Threads], Array]
    """Lets through those of the active threads that need wait no longer, and gives their mask."""
    explain: Callable[[Threads], str]
    """What the first active thread waits for."""
    time_out: Step | None = None


class _NamedBarrier:
    def __init__(self, t: Threads) -> None:
        self.arrived, self.expected = np.zeros((2, t.block_count), int)
        """Both count threads, in whole warps. A barrier that expects 0 is for the whole block."""
        self.waiting, self.votes = np.zeros((2, t.count), bool)
        self.tally = np.zeros((2, t.count), int)
        """For each thread, how many came to its last barrier, and how many of them voted true."""

    def arrive(self, t: Threads, threads: Array, expected: Array, waits: bool) -> None:
        first = np.unique(threads // WARP, return_index=True)[1]
        blocks, expected = t.local_block[threads[first]], expected[first]
        np.add.at(self.arrived, blocks, WARP)
        if (
            wrong := (expected > 0) & (self.arrived[blocks] > expected) | (expected % WARP != 0)
        ).any():
            n = wrong.argmax()
            raise SanitizerError(
                "barrier", f"{self.arrived[blocks[n]]} threads come to a barrier for {expected[n]}"
            )
        t.emit(Arrival(self, threads[first], blocks))
        self.waiting[threads], self.expected[blocks] = waits, expected
        self.advance(t)

    def advance(self, t: Threads) -> None:
        expected = self.expected
        if not expected.all():
            living = WARP * t.alive.reshape(t.block_count, -1, WARP).any(2).sum(1)
            expected = np.where(expected, expected, living)
        if (complete := (self.arrived == expected) & (self.arrived > 0)).any():
            freed = np.flatnonzero(self.waiting & complete[t.local_block])
            t.emit(PhaseEnd(self, complete, forgets=True))
            t.emit(Passage(self, freed))
            blocks = t.local_block[freed]
            self.tally[:, freed] = [
                np.bincount(blocks, x)[blocks] for x in (None, self.votes[freed])
            ]
            self.waiting[freed], self.arrived[complete] = False, 0


_TALLIES: dict[str, Callable[[Array, Array], Array]] = {
    "popc": lambda _, true: true.astype(U32),
    "and": lambda came, true: true == came,
    "or": lambda _, true: true > 0,
}


def named_barrier(statement: Statement, action: str) -> tuple[Step, Wait | None]:
    """The action is `sync`, `arrive`, or the operation of a `bar.red`."""
    operands, tally = list(statement.operands), _TALLIES.get(action)
    write, vote_of = (
        (writer(operands.pop(0)), reader(operands.pop(), PRED)) if tally else (None, None)
    )
    number_of, count_of = (reader(operand, U32) for operand in (*operands, Immediate(0))[:2])

    def each(t: Threads) -> Iterator[tuple[_NamedBarrier, Array]]:
        numbers = t.of_active(number_of(t))
        for number in np.unique(numbers).tolist():
            if number >= _NAMED_BARRIERS:
                raise SanitizerError("barrier", f"a block has no barrier {number}")
            barrier = t.named_barriers[number] = t.named_barriers.get(number) or _NamedBarrier(t)
            yield barrier, numbers == number

    def step(t: Threads) -> None:
        for barrier, chosen in each(t):
            threads = t.running[chosen]
            if vote_of:
                barrier.votes[threads] = t.of_active(vote_of(t))[chosen]
            barrier.arrive(t, threads, t.of_active(count_of(t))[chosen], action != "arrive")

    def attempt(t: Threads) -> Array:
        passed, tallies = np.zeros(t.count, bool), np.zeros((2, t.count), int)
        for barrier, chosen in each(t):
            threads = t.running[chosen]
            if barrier.waiting[threads].any():  # The warps that it lacks may have exited since.
                barrier.advance(t)
            passed[threads], tallies[:, threads] = (
                ~barrier.waiting[threads],
                barrier.tally[:, threads],
            )
        if write and tally:
            t.activate(passed, alone=False)
            write(t, tally(*tallies))
        return passed

    def explain(t: Threads) -> str:
        count = t.of_active(count_of(t))[0] or "all"
        return f"{count} threads at barrier {t.of_active(number_of(t))[0]}"

    return step, None if action == "arrive" else Wait(attempt, explain)


class _ClusterBarrier:
    def __init__(self, t: Threads) -> None:
        self.arrived, self.free = np.zeros((2, t.count), bool)

    def arrive(self, t: Threads) -> None:
        if (again := t.active & (self.arrived | self.free)).any():
            thread = t.describe(again.argmax())
            raise SanitizerError(
                "barrier", f"{thread} arrives at the cluster's barrier twice with no wait"
            )
        self.arrived |= t.active
        firsts = t.local_block[t.running] - t.cluster_rank[t.running]
        blocks = (firsts[:, None] + np.arange(t.cluster_size)).ravel()
        t.emit(Arrival(self, np.repeat(t.running, t.cluster_size), blocks))

    def attempt(self, t: Threads) -> Array:
        by_cluster = (self.arrived | ~t.alive).reshape(-1, t.cluster_size * t.block_size)
        if (done := np.repeat(by_cluster.all(1), t.cluster_size)).any():
            t.emit(PhaseEnd(self, done))
            self.free |= self.arrived & done[t.local_block]
            self.arrived &= ~self.free
        passed = t.active & self.free
        t.emit(Passage(self, np.flatnonzero(passed)))
        self.free &= ~passed
        return passed


def cluster_barrier(statement: Statement) -> Step | Wait:
    """A relaxed arrival also counts as a release, since kernels pair it with a fence."""
    form = Form(statement.opcode)
    action = form.one_of("arrive wait")
    form.require("cluster")
    form.take("release relaxed" if action == "arrive" else "acquire")
    form.take("aligned")
    form.finish(types=0)
    if action == "arrive":
        return lambda t: t.own(_ClusterBarrier).arrive(t)
    return Wait(lambda t: t.own(_ClusterBarrier).attempt(t), lambda _: "the rest of its cluster")
