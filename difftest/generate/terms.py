"""Array expressions for motifs, with operators, and with the occasional slip.

A compiler that recognises a pattern must also leave its near misses alone. So in some modules an
op, a constant or an axis of a motif is not quite the usual one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import Instruction, Shape
from ...ir.builder import scalar_computation
from ...ir.types import ElementType
from ...ref.numerics import convert
from .draft import Draft
from .elementwise import DIRECTIONS
from .reducers import init_for
from .swarm import siblings


@dataclass(frozen=True)
class MotifValue:
    d: Draft
    op: Instruction

    @property
    def shape(self) -> Shape:
        return self.op.shape

    @property
    def dims(self) -> tuple[int, ...]:
        return self.op.shape.dims

    def slips(self) -> bool:
        return self.d.chance(self.d.swarm.slip_share)

    def of(self, op: Instruction) -> "MotifValue":
        return MotifValue(self.d, op)

    def another(self, dims: Sequence[int] | None = None) -> "MotifValue":
        """A new input of the same type."""
        return self.of(self.d.source(self.shape.with_dims(self.dims if dims is None else dims)))

    def lifted(self, value: "MotifValue | float") -> Instruction:
        if isinstance(value, MotifValue):
            return value.op
        if self.slips():
            return self.d.splat(self.shape)
        with np.errstate(all="ignore"):
            scalar = convert(np.array(value), self.shape.type)
        return self.d.b.broadcast(self.d.b.constant(scalar), self.dims)

    def apply(self, opcode: str, *others: "MotifValue | float") -> "MotifValue":
        operands = [self.op, *map(self.lifted, others)]
        if self.slips():
            if others and self.d.chance(0.5):
                operands.reverse()
            else:
                opcode = self.d.opcode(siblings(opcode, self.shape.type))
        return self.of(self.d.b.op(opcode, *operands))

    def __add__(self, other: "MotifValue | float") -> "MotifValue":
        return self.apply("add", other)

    def __sub__(self, other: "MotifValue | float") -> "MotifValue":
        return self.apply("subtract", other)

    def __mul__(self, other: "MotifValue | float") -> "MotifValue":
        return self.apply("multiply", other)

    def __truediv__(self, other: "MotifValue | float") -> "MotifValue":
        return self.apply("divide", other)

    def __matmul__(self, other: "MotifValue") -> "MotifValue":
        """Leading dimensions are batches if both have them."""
        batch = range(other.shape.rank - 2)
        return self.of(
            self.d.b.op(
                "dot",
                self.op,
                other.op,
                lhs_batch_dims=batch,
                rhs_batch_dims=batch,
                lhs_contracting_dims=[self.shape.rank - 1],
                rhs_contracting_dims=[len(batch)],
            )
        )

    def test(self, direction: str, other: "MotifValue | float") -> "MotifValue":
        direction = self.d.pick(DIRECTIONS) if self.slips() else direction
        return self.of(self.d.b.compare(self.op, direction, self.lifted(other)))

    def where(self, condition: "MotifValue", otherwise: "MotifValue | float") -> "MotifValue":
        choices = [self.op, self.lifted(otherwise)][:: -1 if self.slips() else 1]
        return self.of(self.d.b.op("select", condition.op, *choices))

    def to(self, element: ElementType) -> "MotifValue":
        return self.of(self.d.b.convert(self.op, element))

    def positions(self, element: ElementType, axis: int) -> "MotifValue":
        axis = self.d.below(self.shape.rank) if self.slips() else axis
        return self.of(self.d.b.iota(element, self.dims, axis))

    def part(self, axis: int, start: int, limit: int) -> "MotifValue":
        return self.of(self.d.b.slice(self.op, axis, start, limit))

    def joined(self, other: "MotifValue", axis: int) -> "MotifValue":
        return self.of(self.d.b.op("concatenate", self.op, other.op, dimensions=[axis]))

    def spread(self, dims: Sequence[int], axes: Sequence[int]) -> "MotifValue":
        """Broadcasts the value. A near miss lays it along other axes of the same sizes."""
        others = self.d.shuffled(range(len(dims)))[: len(axes)]
        if self.slips() and [dims[axis] for axis in others] == list(self.dims):
            axes = others
        return self.of(self.d.b.broadcast(self.op, dims, axes))

    def reduced(self, opcode: str, axis: int) -> "MotifValue":
        element = self.shape.type
        opcode = self.d.pick(["add", "maximum", "minimum"]) if self.slips() else opcode
        init, combine = init_for(self.d, opcode, element), scalar_computation(opcode, element)
        return self.of(self.d.b.op("reduce", self.op, init, dimensions=[axis], to_apply=combine))

    def across(self, opcode: str, axis: int) -> "MotifValue":
        """A reduction, broadcast back to where it came from."""
        kept = [n for n in range(self.shape.rank) if n != axis]
        return self.reduced(opcode, axis).spread(self.dims, kept)

    def along(self, axis: int) -> "MotifValue":
        """A new input that varies along one axis only, as a bias or a scale does."""
        return self.another([self.dims[axis]]).spread(self.dims, [axis])

    def some_axis(self) -> int:
        """Draws an axis, which is mostly the last."""
        rank = self.shape.rank
        return rank - 1 if self.d.usually(0.75) else self.d.below(rank)
