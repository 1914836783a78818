"""Walks computations, one instruction at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..ir import Computation, ExecutionError, Instruction, Module
from ..ir.demands import last_uses
from ..ir.limiting import Limits, current_limits
from ..ir.registry import registrar
from .rendezvous import Rendezvous

Evaluator = Callable[..., Any]
"""Takes the interpreter, the instruction and its operands' values."""

EVALUATORS: dict[str, Evaluator] = {}

Trips = tuple[tuple[str, int], ...]
"""The name of each enclosing loop with its trip, counted from 0. The outermost comes first."""

evaluates = registrar(EVALUATORS)


_last_uses: WeakKeyDictionary[Computation, list[list[Instruction]]] = WeakKeyDictionary()


def _dying_values(computation: Computation) -> list[list[Instruction]]:
    if computation not in _last_uses:
        _last_uses[computation] = last_uses(computation)
    return _last_uses[computation]


@dataclass
class Interpreter:
    """One device's run. A value is an array, a tuple of values, or None for a token.

    A subclass changes what instructions give by overriding `apply`. It takes part in loops and
    conditionals through the methods after `apply`, which `ops/control.py` calls.
    """

    module: Module
    device: int = 0
    rendezvous: Rendezvous = field(default_factory=lambda: Rendezvous(1, 1))
    infeed: deque[Any] = field(default_factory=deque)
    outfeed: list[Any] = field(default_factory=list)
    observe: Callable[[Instruction, Any], None] | None = None
    seed: int = 0
    limits: Limits = field(default_factory=current_limits)
    loop_starts: dict[Instruction, float] = field(default_factory=dict)
    writable: set[int] = field(default_factory=set)
    """The ids of the arrays that nothing but their next update will read."""
    rng_state: int = 0
    """The 128-bit counter behind rng-get-and-update-state and rng."""
    trips: Trips = ()
    """The loop trips that the run is now in."""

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

    def arrays_in(self, value: Any) -> Any:
        """Return the plain arrays of a value, in a subclass whose values carry more than that."""
        return value

    def decide(self, op: Instruction, selector: Any, operands: Sequence[Any]) -> Any:
        """Return the plain scalar that steers a loop or a conditional with these operands."""
        return self.arrays_in(selector)

    def loop_continues(self, op: Instruction, state: Any) -> bool:
        """Say whether the loop makes the trip that `trips` names."""
        return bool(self.decide(op, self.call(op.attr("condition"), [state]), [state]))

    def run_trip(self, op: Instruction, state: Any) -> Any:
        """Return the loop's state after the trip that `trips` names."""
        return self.call(op.attr("body"), [state])

    def run_branch(self, op: Instruction, number: int, argument: Any) -> Any:
        """Return the result of the branch that a conditional has chosen."""
        return self.call(op.branches[number], [argument])
