"""Checks that no thread uses the registers of a `wgmma` before it has waited for it."""

from dataclasses import dataclass, field

from ..engine.arithmetic.floats import Array
from ..engine.events import RegistersHeld, WorkDone
from ..engine.state import Threads
from ..errors import SanitizerError
from ..ptx.program import Register, Statement


@dataclass
class _PendingProduct:
    threads: Array
    groups: Array
    statement: Statement
    held: RegistersHeld
    copies: set[Register] = field(default_factory=set)
    """Compilers move accumulators about before the wait, and the assembler undoes that."""


class HeldRegisters:
    def __init__(self, t: Threads) -> None:
        self._products: list[_PendingProduct] = []
        t.subscribe(RegistersHeld, self._hold)
        t.subscribe(WorkDone, self._free)

    def _hold(self, t: Threads, held: RegistersHeld) -> None:
        if not self._products:
            t.tracers.append(self._require_free)
        self._products.append(_PendingProduct(t.active, t.committed(held.queue), t.statement, held))

    def _free(self, t: Threads, done: WorkDone) -> None:
        for product in [x for x in self._products if x.held.queue == done.queue]:
            product.threads = product.threads & (product.groups >= done.groups)
        were_held, self._products = self._products, [x for x in self._products if x.threads.any()]
        if were_held and not self._products:
            t.tracers.remove(self._require_free)

    def _require_free(self, t: Threads, threads: Array) -> None:
        statement = t.statement
        targets, sources = set() if statement.name == "wgmma" else statement.written, statement.read
        for product in self._products:
            _, accumulators, factors = product.held
            reads = not (accumulators.isdisjoint(sources) and product.copies.isdisjoint(sources))
            writes = not (accumulators.isdisjoint(targets) and factors.isdisjoint(targets))
            if not (reads or writes or targets & product.copies):
                continue
            if not (both := threads & product.threads).any():
                continue
            if reads and statement.name == "mov":
                product.copies |= targets
            elif reads or writes:
                raise SanitizerError(
                    "race",
                    f"{t.describe(both.argmax())} {'reads' if reads else 'writes'} a register of "
                    f"the wgmma at line {product.statement.line}, which it has not waited for",
                )
            else:
                product.copies -= targets
