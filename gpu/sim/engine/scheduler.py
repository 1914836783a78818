"""Control flow: groups of threads part at branches, and meet again at barriers and shuffles."""

from collections.abc import Iterator

import numpy as np

from ..errors import PtxError, PtxPlace, SanitizerError
from ..ptx.program import Function
from .arithmetic.floats import Array
from .decode import Decoded, decode, decodings
from .events import BlockBarrier
from .lanes import warp_bits
from .state import WARP, Threads

_MOST_TIME_OUTS = 20
"""Waits that fail in a row, with nothing else left to run, before the block counts as stuck."""


class Execution:
    """One run of a function. The group with the lowest program counter goes first."""

    def __init__(
        self, t: Threads, function: Function, mask: Array, callers: tuple[Function, ...] = ()
    ) -> None:
        self.t, self.function, self.callers = t, function, callers
        self.decoded = decodings(function)[t.cluster_size > 1]
        self.ready: dict[int, Array] = {0: mask}
        self.at_barrier: dict[int, Array] = {}
        self.at_warp_op: dict[int, Array] = {}
        self.waiting: dict[int, Array] = {}
        self.pc = self.time_outs = 0

    def run(self) -> Iterator[None]:
        """Yields whenever threads spin on memory that somebody else must write."""
        try:
            while self.ready or self._wake():
                self.pc = min(self.ready)
                yield from self._run_group(self.ready.pop(self.pc))
        except PtxError as error:
            raise PtxError(f"{error}, in {self._place()}") from None
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise PtxError(f"the operands do not fit ({error!r}), in {self._place()}") from error
        except SanitizerError as error:
            place = error.place or self._place()
            raise SanitizerError(error.check, error.message, place, error.touches) from None

    def _place(self) -> PtxPlace:
        return self.function.statements[self.pc].place

    @staticmethod
    def _queue(groups: dict[int, Array], pc: int, mask: Array) -> None:
        if np.count_nonzero(mask):
            groups[pc] = groups[pc] | mask if pc in groups else mask

    def _run_group(self, mask: Array) -> Iterator[None]:
        t, statements, known = self.t, self.function.statements, self.decoded
        alone = not (
            self.ready or self.at_barrier or self.at_warp_op or self.waiting or self.callers
        )
        t.activate(mask, alone)
        rejoin, size = min(self.ready, default=-1), int(np.count_nonzero(mask))
        while self.pc != rejoin:
            decoded = known.get(self.pc) or known.setdefault(
                self.pc, decode(statements[self.pc], t.cluster_size > 1)
            )
            t.steps += 1
            t.statement = statements[self.pc]
            t.thread_instructions += size
            if decoded.control is None and decoded.guard is None and not t.tracers:
                decoded.step(t)
                self.pc += 1
                continue
            taken = mask if decoded.guard is None else mask & decoded.guard(t)
            count = size if taken is mask else np.count_nonzero(taken)
            for trace in t.tracers:
                trace(t, taken)
            if count == 0:
                self.pc += 1
            elif (
                decoded.control in (None, "call")
                or (
                    decoded.control == "warp"
                    and count == size
                    and not decoded.wait
                    and (alone or self._is_whole_warps(mask))
                )
                or (decoded.control == "warpgroup" and count == size and alone)
            ):
                if count != size:
                    t.activate(taken, alone=False)
                if decoded.control == "call":
                    yield from self._call(taken, *decoded.target)
                else:
                    decoded.step(t)
                if count != size or decoded.control == "call":
                    t.activate(mask, alone)
                self.pc += 1
            else:
                if decoded.control == "branch" and decoded.target <= self.pc:
                    yield from self._loop_back()
                if decoded.control == "branch" and count == size and not self.ready:
                    self.pc = decoded.target
                    continue
                self._queue(self.ready, self.pc + 1, mask & ~taken)
                self._divert(decoded, taken)
                return
        self._queue(self.ready, self.pc, mask)

    @staticmethod
    def _is_whole_warps(mask: Array) -> bool:
        lanes = np.packbits(mask).view(np.int32)
        return bool(((lanes == 0) | (lanes == -1)).all())

    def _loop_back(self) -> Iterator[None]:
        self.t.launch.budget.require_open_ended(self.t.work)
        if self.t.steps > self.t.launch.max_steps:
            raise SanitizerError(
                "hang", f"still looping after {self.t.launch.max_steps:,} instructions"
            )
        if self.t.polled:
            self.t.polled = False
            yield

    def _divert(self, decoded: Decoded, taken: Array) -> None:
        t = self.t
        if decoded.control == "branch":
            self._queue(self.ready, decoded.target, taken)
        elif decoded.control == "switch":
            indices = np.broadcast_to(decoded.step(t), taken.shape)
            if (wild := taken & (indices >= len(decoded.target))).any():
                raise SanitizerError("trap", f"{t.describe(wild.argmax())} jumps past the table")
            t.launch.budget.require_open_ended(t.work)
            for index in np.unique(indices[taken]).tolist():
                self._queue(self.ready, decoded.target[index], taken & (indices == index))
        elif decoded.control == "trap":
            raise SanitizerError("trap", f"{t.describe(taken.argmax())} trapped")
        elif decoded.control == "return":
            if not self.callers:
                t.alive = t.alive & ~taken
        elif self.callers and (decoded.control == "barrier" or decoded.wait):
            raise PtxError("the simulator does not implement barriers in called functions")
        else:
            groups = {"barrier": self.at_barrier, "wait": self.waiting}
            self._queue(groups.get(decoded.control or "", self.at_warp_op), self.pc, taken)

    def _each(self, groups: dict[int, Array]) -> Iterator[tuple[Decoded, Array]]:
        """Takes the groups out, and makes each in turn the active one."""
        for self.pc, mask in sorted(groups.items()):
            del groups[self.pc]
            self.t.statement = self.function.statements[self.pc]
            self.t.activate(mask, alone=False)
            yield self.decoded[self.pc], mask

    def _held(self, decoded: Decoded, mask: Array) -> Array:
        """The threads whose partners in a warp's or a warpgroup's instruction have not all come."""
        t = self.t
        if decoded.control == "warp":
            absent = mask & (decoded.target(t) & warp_bits(t.alive & ~mask) != 0)
            return mask & np.repeat(absent.reshape(-1, WARP).any(1), WARP)
        leaders = t.numbers - t.rank % (4 * WARP)
        return mask & (np.bincount(leaders, t.alive & ~mask)[leaders] > 0)

    def _wake(self) -> bool:
        """Nothing is ready: run what has all its members, end waits, or pass a barrier."""
        t = self.t
        for decoded, mask in self._each(self.at_warp_op):
            held = self._held(decoded, mask)
            if (mask & ~held).any():
                t.activate(mask & ~held, alone=False)
                decoded.step(t)
                groups, pc = (self.waiting, self.pc) if decoded.wait else (self.ready, self.pc + 1)
                self._queue(groups, pc, mask & ~held)
            self._queue(self.at_warp_op, self.pc, held)
        for decoded, mask in self._each(self.waiting):
            assert decoded.wait
            passed = decoded.wait.attempt(t)
            self.time_outs *= not passed.any()
            self._queue(self.ready, self.pc + 1, passed)
            self._queue(self.waiting, self.pc, mask & ~passed)
        if self.waiting and not self.ready:
            self._time_out()
        if self.at_warp_op and not self.ready:
            self.pc, mask = next(iter(self.at_warp_op.items()))
            raise SanitizerError(
                "barrier", f"{t.describe(mask.argmax())} waits for lanes that never come"
            )
        if self.at_barrier and not self.ready:
            self._pass_barrier()
        return bool(self.ready)

    def _time_out(self) -> None:
        """A wait for an mbarrier may fail, and its thread may then do something else."""
        t, stuck = self.t, None
        self.time_outs += 1
        for decoded, mask in self._each(self.waiting):
            assert decoded.wait
            stuck = stuck or (self.pc, t.describe(mask.argmax()), decoded.wait.explain(t))
            if decoded.wait.time_out and self.time_outs <= _MOST_TIME_OUTS:
                decoded.wait.time_out(t)
                self._queue(self.ready, self.pc + 1, mask)
            else:
                self._queue(self.waiting, self.pc, mask)
        if stuck and not self.ready:
            self.pc, thread, awaited = stuck
            raise SanitizerError("barrier", f"{thread} waits for ever for {awaited}")

    def _pass_barrier(self) -> None:
        t = self.t
        numbers = {pc: self.decoded[pc].step(t) for pc in self.at_barrier}
        if sum(number.size for number in numbers.values()) > 1:
            places = np.full(t.count, -1)
            for pc, mask in self.at_barrier.items():
                # Unless it is `.aligned`, threads may come to one barrier at different places.
                place = np.int64(pc + 1 << 32) * self.decoded[pc].target
                places = np.where(mask, numbers[pc] + place, places)
            rows = places.reshape(-1, t.block_size)
            if (apart := (rows >= 0) & (rows != rows.max(1, keepdims=True))).any():
                block = t.blocks[apart.argmax()]
                raise SanitizerError(
                    "barrier", f"the threads of block {block} wait at different barriers"
                )
        t.emit(BlockBarrier())
        self.time_outs = 0
        self.ready, self.at_barrier = {pc + 1: mask for pc, mask in self.at_barrier.items()}, {}

    def _call(
        self, mask: Array, name: str, arguments: list[str], results: list[str]
    ) -> Iterator[None]:
        t = self.t
        callee, callers = self.function.module.functions.get(name), (*self.callers, self.function)
        if callee is None and name == "vprintf":  # Nothing is printed.
            t.parameters |= dict.fromkeys(results, np.zeros((1, 4), np.uint8))
            return
        if callee is None:
            raise PtxError(f"cannot call {name}")
        if callee in callers:
            raise PtxError(f"the simulator does not implement recursion, as in {name}")
        registers, parameters = t.registers, t.parameters
        t.registers = {}
        t.parameters = {
            p.name: parameters[a] for p, a in zip(callee.parameters, arguments, strict=True)
        }
        yield from Execution(t, callee, mask, callers).run()
        for result, own in zip(callee.results, results, strict=True):
            parameters[own] = t.parameters[result.name]
        t.registers, t.parameters = registers, parameters
