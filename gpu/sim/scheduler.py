"""Control flow: groups of threads part at branches, and meet again at barriers and shuffles."""

from collections.abc import Iterator

import numpy as np

from .decode import Decoded, decode, warp_bits
from .errors import PtxError, SanitizerError
from .floats import Array
from .ptx import Function
from .state import WARP, Threads

_MAX_CALL_DEPTH = 32


class Execution:
    """One run of a function. The group with the lowest program counter goes first."""

    def __init__(self, t: Threads, function: Function, mask: Array, depth: int = 0) -> None:
        self.t, self.function, self.depth = t, function, depth
        self.ready: dict[int, Array] = {0: mask}
        self.at_barrier: dict[int, Array] = {}
        self.at_warp_op: dict[int, Array] = {}
        self.pc = 0

    def run(self) -> Iterator[None]:
        """Yields whenever threads spin on memory that somebody else must write."""
        try:
            while self.ready or self._wake():
                self.pc = min(self.ready)
                yield from self._run_group(self.ready.pop(self.pc))
        except PtxError as error:
            raise PtxError(f"{error}, at {self._place()}") from None
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise PtxError(f"the operands do not fit ({error!r}), at {self._place()}") from error
        except SanitizerError as error:
            # A race is found at the next barrier, not at either of its accesses.
            place = self.function.name if error.check == "race" else self._place()
            raise SanitizerError(error.check, f"{error.message}, in {place}") from None

    def _place(self) -> str:
        return f"{self.function.name} at `{self.function.statements[self.pc]}`"

    @staticmethod
    def _queue(groups: dict[int, Array], pc: int, mask: Array) -> None:
        if mask.any():
            groups[pc] = groups[pc] | mask if pc in groups else mask

    def _run_group(self, mask: Array) -> Iterator[None]:
        t, function, known = self.t, self.function, self.function.decoded
        alone = not (self.ready or self.at_barrier or self.at_warp_op or self.depth)
        t.activate(mask, alone)
        rejoin, size = min(self.ready, default=-1), int(np.count_nonzero(mask))
        while self.pc != rejoin:
            decoded = known.get(self.pc) or decode(function, self.pc)
            t.steps += 1
            t.launch.counters.thread_instructions += size
            if decoded.control is None and decoded.guard is None:
                decoded.step(t)
                self.pc += 1
                continue
            taken = mask if decoded.guard is None else mask & decoded.guard(t)
            count = size if taken is mask else np.count_nonzero(taken)
            if count == 0:
                self.pc += 1
            elif decoded.control in (None, "call") or (
                decoded.control == "warp"
                and count == size
                and (alone or self._is_whole_warps(mask))
            ):
                t.activate(taken, alone and count == size)
                if decoded.control == "call":
                    yield from self._call(taken, *decoded.target)
                else:
                    decoded.step(t)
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
        elif decoded.control == "trap":
            raise SanitizerError("trap", f"{t.describe(taken.argmax())} trapped")
        elif decoded.control == "return":
            if not self.depth:
                t.alive = t.alive & ~taken
        elif self.depth and decoded.control == "barrier":
            raise PtxError("the simulator does not implement barriers in called functions")
        else:
            self._queue(
                self.at_barrier if decoded.control == "barrier" else self.at_warp_op, self.pc, taken
            )

    def _wake(self) -> bool:
        """Nothing is ready: run the warp ops whose members have all come, or pass a barrier."""
        t = self.t
        for self.pc, mask in list(self.at_warp_op.items()):  # noqa: B020
            decoded = self.function.decoded[self.pc]
            t.activate(mask, alone=False)
            absent = mask & (decoded.target(t) & warp_bits(t.alive & ~mask) != 0)
            held = mask & np.repeat(absent.reshape(-1, WARP).any(1), WARP)
            if (mask & ~held).any():
                t.activate(mask & ~held, alone=False)
                decoded.step(t)
                del self.at_warp_op[self.pc]
                self._queue(self.at_warp_op, self.pc, held)
                self._queue(self.ready, self.pc + 1, mask & ~held)
        if self.at_warp_op and not self.ready:
            self.pc, mask = next(iter(self.at_warp_op.items()))
            raise SanitizerError(
                "barrier", f"{t.describe(mask.argmax())} waits for lanes that never come"
            )
        if self.at_barrier and not self.ready:
            places = sum(
                m.reshape(-1, t.block_size).any(1).astype(int) for m in self.at_barrier.values()
            )
            if np.max(places) > 1:
                block = t.blocks[np.argmax(places) * t.block_size]
                raise SanitizerError(
                    "barrier", f"the threads of block {block} wait at different barriers"
                )
            t.synchronize()
            self.ready, self.at_barrier = {pc + 1: mask for pc, mask in self.at_barrier.items()}, {}
        return bool(self.ready)

    def _call(
        self, mask: Array, name: str, arguments: list[str], results: list[str]
    ) -> Iterator[None]:
        t = self.t
        callee = t.launch.module.functions.get(name)
        if callee is None or self.depth >= _MAX_CALL_DEPTH:
            raise PtxError(f"cannot call {name}")
        registers, parameters = t.registers, t.parameters
        t.registers = {}
        t.parameters = {
            p.name: parameters[a] for p, a in zip(callee.parameters, arguments, strict=True)
        }
        yield from Execution(t, callee, mask, self.depth + 1).run()
        for result, own in zip(callee.results, results, strict=True):
            parameters[own] = t.parameters[result.name]
        t.registers, t.parameters = registers, parameters
