"""Walks a run through its loops and branches, for those who keep something beside each array."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...ir import Computation, Instruction
from ...ir.builder import has_effect
from ...ir.manual import TO_GLOBAL, TO_LOCAL
from ...ir.ops import RULES
from ...ir.ops.external import PASS_THROUGH_TARGETS
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.loops import count_trip
from ...ref.ops.control import chosen_branch
from .step import communicates

_PLUMBING = frozenset(
    "tuple get-tuple-element opt-barrier domain add-dependency call fusion".split()
)
_MOVES = frozenset(
    """broadcast reshape copy transpose reverse shuffle slice pad concatenate dynamic-slice
    dynamic-update-slice gather select""".split()
)

Trips = tuple[tuple[str, int], ...]
"""Each loop's name with its trip, from 0, the outermost first."""


def only_moves(op: Instruction) -> bool:
    """The reference then takes arrays of any type in place of the floats."""
    is_reshape = op.opcode == "bitcast" and op.shape.type is op.operands[0].shape.type
    return op.opcode in _MOVES or is_reshape


def is_marker(op: Instruction) -> bool:
    return op.attr("custom_call_target") in PASS_THROUGH_TARGETS


def crosses_region(op: Instruction) -> bool:
    return op.attr("custom_call_target") in TO_LOCAL + TO_GLOBAL


def is_shared(op: Instruction) -> bool:
    """Devices meet in it, so each must evaluate it as often as the others."""
    return crosses_region(op) or communicates(op)


def happens_once(op: Instruction) -> bool:
    return has_effect(op) or RULES[op.opcode].family == "random" or "-done" in op.opcode


class InstructionEvaluator(Interpreter):
    """Says what each instruction gives. This one is the reference."""

    def enter(self, computation: Computation, arguments: Sequence[Any]) -> None:
        """Its instructions will now be asked for, in order."""


def values_of(operands: Any) -> Any:
    return tuple(map(values_of, operands)) if type(operands) in (tuple, list) else operands.value


@dataclass
class TrackingInterpreter(Interpreter):
    """Each leaf of a value is the subclass's own object, with the array as its `value`."""

    evaluator_type: Callable[..., InstructionEvaluator] = InstructionEvaluator
    trips: Trips = field(default=())

    @cached_property
    def evaluator(self) -> InstructionEvaluator:
        return self.evaluator_type(self.module, self.device, self.rendezvous)

    def given(self, parameter: Instruction, array: Any) -> Any:
        """A leaf of an argument."""
        raise NotImplementedError

    def step(self, op: Instruction, operands: Sequence[Any]) -> Sequence[Any]:
        """The leaves of the result."""
        raise NotImplementedError

    def departure(self, op: Instruction, selector: Any, operands: Sequence[Any]) -> Any:
        """Asked at each choice of a loop or a branch, until there is something to `rejoin`."""

    def rejoin(self, op: Instruction, result: Any, departure: Any) -> Any:
        return result

    def call(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        if computation is self.module.entry:
            arguments = [
                p.shape.nest(self.given(p, leaf) for leaf in flatten(x))
                for p, x in zip(computation.parameters, arguments, strict=True)
            ]
        self.evaluator.enter(computation, values_of(list(arguments)))
        return super().call(computation, arguments)

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        if op.opcode in _PLUMBING:
            return super().apply(op, operands)
        if is_marker(op):
            return op.shape.nest(flatten(tuple(operands)))
        if op.opcode == "while":
            return self._loop(op, operands[0])
        if op.opcode == "conditional":
            n, departure = (
                chosen_branch(op, operands[0].value),
                self.departure(op, operands[0], operands),
            )
            return self.rejoin(op, self.call(op.branches[n], [operands[1 + n]]), departure)
        return op.shape.nest(self.step(op, operands))

    def _loop(self, op: Instruction, state: Any) -> Any:
        outer, departure = self.trips, None
        for trip in itertools.count():
            self.trips = (*outer, (op.name, trip))
            goes_on = self.call(op.attr("condition"), [state])
            departure = departure or self.departure(op, goes_on, [state])
            if not goes_on.value:
                break
            count_trip(self, op, trip, values_of(state))
            state = self.call(op.attr("body"), [state])
        self.trips = outer
        return self.rejoin(op, state, departure)
