"""The reference interpreter, carrying intervals in place of values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ...ir import Computation, Instruction
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.registry import registrar
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.numerics import Array, native, widest
from ...ref.ops.dynamic import common_extent
from ...ref.scalar import is_lanewise, lane_values
from ..transform.flows import Flows, flows_of
from .allowances import Allowance, granted
from .interval import BrokenPromiseError, Interval, UndecidableError, Value, join, of, simplest
from .pieces import in_pieces
from .profile import Profile
from .rewrites import SUMS, Site
from .subnormals import FLUSHING, flushed, with_ties_to_zero

Rule = Callable[..., Any]
"""Takes the interpreter, the instruction and its operands' values."""

BOUNDS: dict[str, Rule] = {}
_SAME_EXTENT = ELEMENTWISE | {"map", "sort", "reduce", "reduce-window"}

bounds = registrar(BOUNDS)


def are_exact(*values: Any) -> bool:
    return not any(isinstance(leaf, Interval) for leaf in flatten(values))


def _require_equal_sizes(op: Instruction, operands: Sequence[Any]) -> None:
    """Require equal run-time sizes of the dynamic operands that have the same bounds."""
    sizes: dict[tuple[tuple[int, ...], int], int] = {}
    for x, value in zip(op.operands, operands, strict=True):
        for axis in x.shape.dynamic:
            if sizes.setdefault((x.shape.dims, axis), value.shape[axis]) != value.shape[axis]:
                raise BrokenPromiseError(f"the dynamic sizes of %{op.name}'s operands disagree")


def _require_declared_sizes(op: Instruction, result: Any) -> None:
    """XLA takes a dimension for static if it is declared so, or is a slice of one element."""
    for axis, bound in enumerate(op.shape.dims):
        is_dynamic = axis in op.shape.dynamic and not (op.opcode == "slice" and bound == 1)
        if not is_dynamic and result.shape[axis] != bound:
            raise BrokenPromiseError(
                f"dimension {axis} of %{op.name} is static, but its size is {result.shape[axis]}"
            )


@dataclass
class IntervalInterpreter(Interpreter):
    profile: Profile = field(default_factory=Profile)
    most_updates: dict[Instruction, int] = field(default_factory=dict, init=False)
    """For each scatter that may absorb an addend, the most updates that it makes to one place."""
    exact_sums: dict[Instruction, float] = field(default_factory=dict, init=False)
    """The greatest Σ|terms| that each product has summed without rounding."""

    @cached_property
    def flows(self) -> Flows:
        return flows_of(self.module, simplified=True)

    @cached_property
    def plain(self) -> Interpreter:
        return Interpreter(self.module, self.device, self.rendezvous)

    @property
    def outward(self) -> bool:
        return not self.profile.rounds_each_op

    @cached_property
    def _widening(self) -> list[Allowance]:
        return [allowance for allowance in granted(self.profile) if allowance.widen]

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        return in_pieces(op, operands, self._apply)

    def decide(self, op: Instruction, selector: Any, operands: Sequence[Any]) -> Any:
        if isinstance(selector, Interval):
            raise UndecidableError(f"the number of trips of %{op.name} depends on rounding")
        return selector

    def _with_room(self, op: Instruction, rules: Any, result: Interval, *given: Interval) -> Any:
        if result.type.is_complex:
            parts = zip(result.parts, *(x.parts for x in given), strict=True)
            real, imag = (self._with_room(op, rules, *part) for part in parts)
            return join(real, imag, result.type)
        site = Site(self.flows, op, given, self.most_updates, self.exact_sums, self.profile)
        for widen in rules:
            result = widen(site, result)
        return result

    def _apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        if not self.profile.defines_dynamic_padding and op.opcode in _SAME_EXTENT:
            _require_equal_sizes(op, operands)
        flushes = self.profile.flushes_subnormals and op.opcode in FLUSHING
        operands = flushed(tuple(operands)) if flushes else operands
        result = BOUNDS[op.opcode](self, op, *operands)
        rules = [a.widen for a in self._widening if op.opcode in a.opcodes and a.widen]
        if rules and (op.shape.type.is_float or (op.shape.type.is_complex and op.opcode in SUMS)):
            given = common_extent(op, operands) if op.opcode in ELEMENTWISE else operands
            result = self._with_room(op, rules, of(result), *map(of, given))
        result = with_ties_to_zero(op, operands, flushed(result, True)) if flushes else result
        if not self.profile.defines_dynamic_padding and any(x.shape.dynamic for x in op.operands):
            _require_declared_sizes(op, result)
        return simplest(result) if isinstance(result, Interval) else result

    def exact(self, op: Instruction, *operands: Any) -> Any:
        """Return what the reference gives for plain arrays."""
        return self.plain.apply(op, operands)

    def moved(
        self,
        op: Instruction,
        operands: Sequence[Any],
        count: int | None = None,
        always: bool = False,
    ) -> Any:
        """Apply an op that only moves its first `count` operands to their bounds."""
        if not always and are_exact(*operands):
            return self.exact(op, *operands)
        data, rest = operands[:count], operands[len(operands[:count]) :]
        planes = [[None] * 3 if x is None else of(x).planes for x in data]
        results = [flatten(self.exact(op, *(x[n] for x in planes), *rest)) for n in range(3)]
        leaves = []
        for shape, low, high, nan in zip(op.shape.leaves(), *results, strict=True):
            if not shape.is_array:
                leaves.append(None)
                continue
            # Where the op fills in zeros, they have the declared type and not the plane's.
            ends = map(
                widest if shape.type.is_float or shape.type.is_complex else native, (low, high)
            )
            leaves.append(
                simplest(Interval(shape.type, next(ends), next(ends), np.asarray(native(nan) == 1)))
            )
        return op.shape.nest(leaves)

    def lanes(self, computation: Computation, arguments: Sequence[Value]) -> list[Interval]:
        """Apply a scalar computation to each element of arrays that broadcast together."""
        dims = np.broadcast_shapes(*(x.shape for x in arguments))

        def spread(plane: Array) -> Array:
            return np.broadcast_to(plane, dims)

        if is_lanewise(computation):
            return [
                of(x).map(spread)
                for x in flatten(lane_values(self.apply, computation, arguments)[computation.root])
            ]
        wide = [of(x).map(spread) for x in arguments]
        rows = [
            flatten(self.call(computation, [simplest(x[at]) for x in wide]))
            for at in np.ndindex(dims)
        ]
        results = []
        for n, shape in enumerate(computation.root.shape.leaves()):
            empty = of(np.zeros(0, shape.type.dtype)).planes
            planes = (
                np.array([of(row[n]).planes[k] for row in rows], empty[k].dtype).reshape(dims)
                for k in range(3)
            )
            results.append(Interval(shape.type, *planes))
        return results
