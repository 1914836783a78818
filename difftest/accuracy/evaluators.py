"""The ways to evaluate an instruction: in f64, as the module is written, and on a backend."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...ir import Builder, Computation, Instruction, Module, UnsupportedError
from ...ir.limiting import Limits, current_limits
from ...ir.types import F32, F64, ElementType, element_type
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.numerics import Array, convert, native, type_of, widest
from ...ref.ops.reduction import as_rows, cumulative_axis
from ...ref.precision import in_f64
from ...ref.running import on_devices
from ...ref.scalar import monoids
from ..backends.base import Backend
from ..bounds.interval import is_inexact
from ..bounds.subnormals import FLUSHING
from ..evidence.following import (
    InstructionEvaluator,
    TrackingInterpreter,
    crosses_region,
    happens_once,
    only_moves,
    values_of,
)
from ..transform.copies import ShowingCopy, is_observable
from ..transform.runs import DeviceArgs
from ..transform.surgery import with_entry
from .footprint import bytes_returned

_twins: WeakKeyDictionary[Module, dict[Instruction, Computation]] = WeakKeyDictionary()
"""Each instruction of a module by itself, in f64."""


def widened(value: Any) -> Any:
    if type(value) in (tuple, list):
        return tuple(map(widened, value))
    return widest(value) if value is not None and is_inexact(type_of(value)) else value


def as_operands(op: Instruction, leaves: Iterable[Any]) -> list[Any]:
    remaining = iter(leaves)
    return [x.shape.nest(remaining) for x in op.operands]


def wider(element: ElementType) -> ElementType:
    if element.is_complex:
        return element_type("c128")
    return element if not element.is_float else F32 if element.bits < 32 else F64


@dataclass
class F64Evaluator(InstructionEvaluator):
    """The base of evaluators that also need to know what an instruction gives in f64."""

    @cached_property
    def plain(self) -> Interpreter:
        return Interpreter(self.module, self.device, self.rendezvous)

    def exactly(self, op: Instruction, operands: Sequence[Any]) -> list[Any]:
        """Return the leaves of the result, with no rounding but that of f64."""
        given, plain = widened(list(operands)), self.plain
        if op.opcode == "reduce-precision":
            return list(given)
        if only_moves(op) or crosses_region(op):
            return flatten(plain.apply(op, given))
        twins = _twins.setdefault(self.module, {})
        if op not in twins:
            b = Builder()
            alone = b.build(b.copy(op, [b.parameter(x.shape) for x in op.operands]))
            twins[op] = in_f64(with_entry(self.module, alone)).entry
        return flatten(plain.call(twins[op], given))


def is_plain_sum(op: Instruction) -> bool:
    return op.opcode in ("reduce", "reduce-window") and monoids(op.attr("to_apply")) == ["add"]


def summed_in_order(
    op: Instruction, operands: Sequence[Any], backwards: bool = False, run: int | None = None
) -> Array | None:
    """Add a sum's terms one by one in their own type, where the reference would use f64.

    With `run`, a reduction adds that many terms at a time and then adds those totals. The result
    is None for an empty sum, and for a window that is not a running total.
    """
    x, init = operands
    if not x.size:
        return None
    if op.opcode == "reduce":
        rows = as_rows(x, op.attr("dimensions"))[..., :: -1 if backwards else 1]
        while run and (length := rows.shape[-1]) > run:
            rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -length % run)])
            rows = np.add.accumulate(rows.reshape(*rows.shape[:-1], -1, run), -1)[..., -1]
        return np.asarray(np.add.accumulate(rows, -1)[..., -1] + init)
    if running := cumulative_axis(x.shape, op.attr("window")):
        flipped = (running[0],) * running[1]
        return np.flip(np.add.accumulate(np.flip(x, flipped), running[0]), flipped) + init
    return None


def without_subnormals(value: Any) -> Any:
    """Flush a value to zero as hardware does, which leaves f16 and narrower types alone."""
    if isinstance(value, tuple):
        return tuple(map(without_subnormals, value))
    if value is None or type_of(value).name not in ("bf16", "f32", "f64"):
        return value
    x = native(value)
    is_tiny = (np.abs(x) < np.finfo(x.dtype).tiny) & (x != 0)
    return np.where(is_tiny, x * 0, x).astype(value.dtype) if is_tiny.any() else value


@dataclass
class WrittenEvaluator(F64Evaluator):
    """Every op rounds to its own type, but for those `kept` in a wider one.

    Such a value stays wide as it is moved about, and whatever uses it reads all its bits.
    """

    kept: frozenset[Instruction] = frozenset()
    narrow_sums: bool = True
    """A sum of floats of under 32 bits rounds to their type after each term."""
    flushes: bool = False

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        if self.flushes and op.opcode in FLUSHING:
            return without_subnormals(self._apply(op, without_subnormals(tuple(operands))))
        return self._apply(op, operands)

    def _apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        declared = [leaf.type for x in op.operands for leaf in x.shape.leaves()]
        pairs = zip(flatten(tuple(operands)), declared, strict=True) if self.kept else ()
        wide = [type_of(x) for x, own in pairs if x is not None and type_of(x) is not own]
        types = [leaf.type for leaf in op.shape.leaves()]
        if wide and happens_once(op):
            operands = as_operands(op, map(_converted, flatten(tuple(operands)), declared))
        elif wide or op in self.kept:
            if op in self.kept or only_moves(op):
                types = list(map(wider, types))
            return op.shape.nest(map(_converted, self.exactly(op, operands), types))
        is_narrow = self.narrow_sums and is_plain_sum(op) and types[0].is_float
        total = summed_in_order(op, operands) if is_narrow and types[0].bits < 32 else None
        return self.plain.apply(op, operands) if total is None else total


def _converted(x: Array | None, element: ElementType) -> Array | None:
    return x if x is None else convert(x, element)


@dataclass
class _Held:
    value: Any


class _EvaluatorRun(TrackingInterpreter):
    def given(self, parameter: Instruction, array: Any) -> _Held:
        return _Held(array)

    def step(self, op: Instruction, operands: Sequence[Any]) -> list[Any]:
        return list(map(_Held, flatten(self.evaluator.apply(op, values_of(list(operands))))))


def results_of(
    module: Module,
    device_args: DeviceArgs,
    evaluator_type: Callable[..., InstructionEvaluator],
    limits: Limits | None = None,
) -> list[list[Any]]:
    """Run a module with an evaluator, and return the leaves of each device's result."""
    options = {"evaluator_type": evaluator_type, "limits": limits or current_limits()}
    return [
        flatten(values_of(x)) for x in on_devices(module, device_args, _EvaluatorRun, **options)
    ]


class Copies:
    """Runs copies of a module's computations, which return every value, on a backend."""

    def __init__(self, module: Module, device_args: DeviceArgs, backend: Backend) -> None:
        self.module, self.backend, self._copies = module, backend, {}
        self.has_one_device = len(device_args) == 1
        self.conditions = {op.attr("condition") for op in module.entry.walk()}
        self.of_entry = self.run(module.entry, device_args)

    @staticmethod
    def bytes_needed(module: Module, devices: int) -> int:
        """The values are held twice while they come in from the backend's process."""
        return 2 * devices * bytes_returned(module.entry, _is_returned)

    def run(self, computation: Computation, device_args: DeviceArgs) -> list[dict[Any, Any]]:
        if computation not in self._copies:
            own = self.module
            own = own if computation is own.entry else with_entry(own, computation)
            ops = list(filter(_is_returned, computation.instructions))
            self._copies[computation] = ShowingCopy(own, ops)
        results = self._copies[computation].values(self.backend.run, device_args)
        if results is None:
            raise UnsupportedError(f"{self.backend.name} does not return every value of a copy")
        for op, value in (pair for own in results for pair in own.items()):
            if [np.shape(x) for x in flatten(value)] != [leaf.dims for leaf in op.shape.leaves()]:
                raise UnsupportedError(f"{self.backend.name} gives %{op.name} in another shape")
        return results


def _is_returned(op: Instruction) -> bool:
    is_plain = all(leaf.is_array for leaf in op.shape.leaves()) and not op.shape.is_dynamic
    return is_plain and is_observable(op)


@dataclass
class BackendEvaluator(WrittenEvaluator):
    """Gives the values that a backend's copies return.

    With several devices, the reference computes the values inside loops and branches.
    """

    copies: Copies | None = None
    returned: dict[Instruction, Any] = field(default_factory=dict)

    def enter(self, computation: Computation, arguments: Sequence[Any]) -> None:
        assert self.copies
        if computation is self.module.entry:
            self.returned |= self.copies.of_entry[self.device]
        elif self.copies.has_one_device and computation not in self.copies.conditions:
            self.returned |= self.copies.run(computation, [arguments])[0]

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        if op in self.returned and not op.opcode.endswith("-done"):
            return self.returned[op]
        own = super().apply(op, operands)
        return self.returned.get(op, own)
