"""An interpreter that keeps something beside each array, such as its value in f64."""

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
from ..transform.surgery import communicates

_PLUMBING = frozenset(
    "tuple get-tuple-element opt-barrier domain add-dependency call fusion".split()
)
_MOVES = frozenset(
    """broadcast reshape copy transpose reverse shuffle slice pad concatenate dynamic-slice
    dynamic-update-slice gather select""".split()
)


def only_moves(op: Instruction) -> bool:
    """Say whether the op only moves elements, so that it takes any type in place of its floats."""
    is_reshape = op.opcode == "bitcast" and op.shape.type is op.operands[0].shape.type
    return op.opcode in _MOVES or is_reshape


def is_marker(op: Instruction) -> bool:
    return op.attr("custom_call_target") in PASS_THROUGH_TARGETS


def crosses_region(op: Instruction) -> bool:
    return op.attr("custom_call_target") in TO_LOCAL + TO_GLOBAL


def is_shared(op: Instruction) -> bool:
    """Say whether devices meet in the op, so that all must evaluate it equally often."""
    return crosses_region(op) or communicates(op)


def happens_once(op: Instruction) -> bool:
    return has_effect(op) or RULES[op.opcode].family == "random" or "-done" in op.opcode


class InstructionEvaluator(Interpreter):
    """Gives a `TrackingInterpreter` the value of each instruction. This class is the reference."""

    def enter(self, computation: Computation, arguments: Sequence[Any]) -> None:
        """Prepare for a computation, whose instructions will now be asked for in order."""


def values_of(operands: Any) -> Any:
    return tuple(map(values_of, operands)) if type(operands) in (tuple, list) else operands.value


@dataclass
class TrackingInterpreter(Interpreter):
    """Each leaf of a value is the subclass's own object, with the array as its `value`."""

    evaluator_type: Callable[..., InstructionEvaluator] = InstructionEvaluator
    _departures: list[Any] = field(default_factory=list)
    """One entry for each loop and conditional that the run is inside."""

    @cached_property
    def evaluator(self) -> InstructionEvaluator:
        return self.evaluator_type(self.module, self.device, self.rendezvous)

    def given(self, parameter: Instruction, array: Any) -> Any:
        """Return the leaf that stands for one array of an argument."""
        raise NotImplementedError

    def step(self, op: Instruction, operands: Sequence[Any]) -> Sequence[Any]:
        """Return the leaves of the result of an instruction that is not control flow."""
        raise NotImplementedError

    def departure(self, op: Instruction, selector: Any, operands: Sequence[Any]) -> Any:
        """Note a choice of a loop or a conditional. `rejoin` gets the first note that is made."""

    def rejoin(self, op: Instruction, result: Any, departure: Any) -> Any:
        """Return the result of a loop or a conditional that has just ended."""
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
        if op.opcode in ("while", "conditional"):
            self._departures.append(None)
            result = super().apply(op, operands)
            return self.rejoin(op, result, self._departures.pop())
        return op.shape.nest(self.step(op, operands))

    def arrays_in(self, value: Any) -> Any:
        return values_of(value)

    def decide(self, op: Instruction, selector: Any, operands: Sequence[Any]) -> Any:
        self._departures[-1] = self._departures[-1] or self.departure(op, selector, operands)
        return selector.value
