"""Barriers for a part of a block: named barriers, which count warps, and mbarriers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..errors import SanitizerError
from ..ptx.forms import PRED, SHARED, U32, U64, Form
from ..ptx.program import Immediate, Statement
from .addressing import touch
from .arithmetic.floats import Array
from .events import ATOMIC, WRITE, Arrival, Manner, Passage, PhaseEnd, WorkDone
from .operands import Reader, Step, address_reader, reader, writer
from .state import WARP, Threads

_NAMED_BARRIERS, _MOST_PENDING = 16, (1 << 20) - 1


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


class Mbarrier:
    """The object at one address, in each block."""

    def __init__(self, t: Threads) -> None:
        self.expected, self.pending, self.bytes, self.phase = np.zeros((4, t.block_count), int)
        self.copied = np.zeros(t.block_count, int)
        """Bytes of the copies in flight. They land as late as they can, when a wait needs them."""

    def initialise(self, blocks: Array, counts: Array) -> None:
        if ((counts < 1) | (counts > _MOST_PENDING)).any():
            raise SanitizerError("barrier", f"an mbarrier cannot count {counts[0]} arrivals")
        self.expected[blocks] = self.pending[blocks] = counts
        self.bytes[blocks] = self.phase[blocks] = 0

    def arrive(self, t: Threads, threads: Array, counts: Array, releases: bool) -> None:
        np.subtract.at(self.pending, t.local_block[threads], counts)
        if (surplus := self.pending[t.local_block[threads]] < 0).any():
            thread = t.describe(threads[surplus.argmax()])
            raise SanitizerError("barrier", f"{thread} arrives at an mbarrier that expects no more")
        if releases:
            t.emit(Arrival(self, threads, t.local_block[threads]))
        self._advance(t)

    def _advance(self, t: Threads) -> None:
        done = (self.pending == 0) & (self.bytes == 0) & (self.expected > 0)
        t.emit(PhaseEnd(self, done))
        self.pending[done] = self.expected[done]
        self.phase += done

    def land(self, t: Threads, threads: Array) -> None:
        """Finish the copies that are all that these threads still wait for."""
        due = np.zeros(t.block_count, bool)
        due[t.local_block[threads]] = True
        due &= (self.pending == 0) & (self.copied > 0)
        if due.any():
            t.emit(WorkDone(self, np.where(due[t.local_block], np.inf, 0), self))
            t.emit(Arrival(self, None, np.flatnonzero(due), self))
            self.bytes[due] -= self.copied[due]
            self.copied[due] = 0
            self._advance(t)


def mbarriers_at(
    t: Threads, addresses: Array, kind: int = ATOMIC, is_new: bool = False
) -> Iterator[tuple[Mbarrier, Array]]:
    """Each mbarrier that the active threads name, and which of them do."""
    touch(t, addresses, t.running, 8, Manner(kind, "shared", is_opaque=True))
    for address in np.unique(addresses).tolist():
        barrier, chosen = t.mbarriers.get(address) or Mbarrier(t), addresses == address
        t.mbarriers[address], threads = barrier, t.running[chosen]
        if not is_new and (unset := barrier.expected[t.local_block[threads]] == 0).any():
            thread = t.describe(threads[unset.argmax()])
            raise SanitizerError("uninitialised", f"{thread} uses an mbarrier that has no init")
        yield barrier, chosen


def _wait(statement: Statement, by_parity: bool, acquires: bool) -> Wait:
    target, address, phase, *_ = statement.operands
    write, addresses_of = writer(target), address_reader(address)
    phase_of = reader(phase, U32 if by_parity else U64)

    def attempt(t: Threads) -> Array:
        phases, passed = t.of_active(phase_of(t)).astype(int), np.zeros(t.count, bool)
        for barrier, chosen in mbarriers_at(t, addresses_of(t)):
            threads = t.running[chosen]
            # Like hardware, this can tell only the current phase from the one before.
            is_over = (barrier.phase[t.local_block[threads]] ^ phases[chosen]) & 1 == 1
            barrier.land(t, threads[~is_over])
            is_over = (barrier.phase[t.local_block[threads]] ^ phases[chosen]) & 1 == 1
            passed[threads] = is_over
            if acquires:
                t.emit(Passage(barrier, threads[is_over]))
        write(t, passed)
        return passed

    def explain(t: Threads) -> str:
        barrier, block = t.mbarriers[int(addresses_of(t)[0])], t.local_block[t.running[0]]
        lacking = f"{barrier.pending[block]} arrivals and {barrier.bytes[block]} bytes"
        return f"an mbarrier that lacks {lacking}"

    return Wait(attempt, explain, lambda t: write(t, np.zeros(1, PRED)))


def _arrival(statement: Statement, form: Form, releases: bool) -> Step:
    target, address, *extra = statement.operands
    write, addresses_of = writer(target), address_reader(address)
    amounts: list[Reader] = [reader(amount, U32) for amount in (*extra, Immediate(1))]
    bytes_of = amounts.pop(0) if form.take("expect_tx") else reader(Immediate(0), U32)

    def step(t: Threads) -> None:
        phases = np.empty(t.running.size, U64)
        for barrier, chosen in mbarriers_at(t, addresses_of(t)):
            threads = t.running[chosen]
            phases[chosen] = barrier.phase[t.local_block[threads]]
            np.add.at(barrier.bytes, t.local_block[threads], t.of_active(bytes_of(t))[chosen])
            barrier.arrive(t, threads, t.of_active(amounts[0](t))[chosen], releases)
        write(t, t.spread(phases))

    return step


def _upkeep(statement: Statement, action: str) -> Step:
    address, amount = statement.operands + (Immediate(0),) * (action == "inval")
    addresses_of = address_reader(address)
    amount_of = reader(amount, U32)

    def step(t: Threads) -> None:
        kind = ATOMIC if action == "expect_tx" else WRITE
        for barrier, chosen in mbarriers_at(t, addresses_of(t), kind, is_new=action == "init"):
            blocks, amounts = t.local_block[t.running[chosen]], t.of_active(amount_of(t))[chosen]
            if action == "expect_tx":
                np.add.at(barrier.bytes, blocks, amounts)
            elif barrier.copied[blocks].any():
                raise SanitizerError("race", "an mbarrier is reset while a copy is still due at it")
            elif action == "init":
                barrier.initialise(blocks, amounts)
            else:
                barrier.expected[blocks] = 0

    return step


def mbarrier(statement: Statement) -> Step | Wait:
    form = Form(statement.opcode)
    action = form.one_of("init inval expect_tx arrive try_wait test_wait")
    orders = form.take("relaxed acquire release") != "relaxed"
    form.take(SHARED)
    form.take("cta cluster")
    if action == "arrive":
        found = _arrival(statement, form, orders)
    elif action.endswith("wait"):
        found = _wait(statement, bool(form.take("parity")), orders)
    else:
        found = _upkeep(statement, action)
    form.finish()
    return found
