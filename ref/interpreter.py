"""Walks computations, one instruction at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..ir import Computation, ExecutionError, Instruction, Module
from ..ir.registry import registrar
from .rendezvous import Rendezvous

Evaluator = Callable[..., Any]
"""Takes the interpreter, the instruction and its operands' values."""

EVALUATORS: dict[str, Evaluator] = {}

MAX_LOOP_TRIPS = 1_000_000

evaluates = registrar(EVALUATORS)


_last_uses: WeakKeyDictionary[Computation, list[list[Instruction]]] = WeakKeyDictionary()


def _dying_values(computation: Computation) -> list[list[Instruction]]:
    """For each instruction, the values that nothing reads after it."""
    if computation not in _last_uses:
        needed, dying = {computation.root}, []
        for op in reversed(computation.instructions):
            dying.append([v for v in dict.fromkeys((op, *op.operands)) if v not in needed])
            needed.update(op.operands)
        _last_uses[computation] = dying[::-1]
    return _last_uses[computation]


@dataclass
class Interpreter:
    """One device's run. A value is an array, a tuple of values, or None for a token."""

    module: Module
    device: int = 0
    rendezvous: Rendezvous = field(default_factory=lambda: Rendezvous(1, 1))
    infeed: deque[Any] = field(default_factory=deque)
    outfeed: list[Any] = field(default_factory=list)
    observe: Callable[[Instruction, Any], None] | None = None
    seed: int = 0
    max_loop_trips: int = MAX_LOOP_TRIPS
    rng_state: int = 0
    """The 128-bit counter behind rng-get-and-update-state and rng."""

    def call(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        values = dict(zip(computation.parameters, arguments, strict=True))
        for op, dying in zip(computation.instructions, _dying_values(computation), strict=True):
            if op.opcode != "parameter":
                try:
                    values[op] = self.apply(op, [values[operand] for operand in op.operands])
                except MemoryError:
                    message = f"out of memory at %{op.name}, which needs {op.shape.nbytes:,} bytes"
                    raise ExecutionError(message, op.location) from None
            if self.observe:
                self.observe(op, values[op])
            for value in dying:
                del values[value]
        return values[computation.root]

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        result = EVALUATORS[op.opcode](self, op, *operands)
        return np.asarray(result) if isinstance(result, np.generic) else result
