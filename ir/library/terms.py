"""Arithmetic on instructions, written as on NumPy's arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..attributes import WindowDim
from ..builder import Builder, scalar_computation
from ..module import Instruction
from ..types import F32, S32, ElementType


@dataclass(frozen=True)
class Term:
    b: Builder
    op: Instruction

    @property
    def dims(self) -> tuple[int, ...]:
        return self.op.shape.dims

    @property
    def type(self) -> ElementType:
        return self.op.shape.type

    def apply(self, opcode: str, *others: "Term", **attributes: Any) -> "Term":
        return Term(self.b, self.b.op(opcode, self.op, *(x.op for x in others), **attributes))

    def like(self, value: Any) -> "Term":
        return value if isinstance(value, Term) else Term(self.b, self.b.constant(value, self.type))

    def each(self, opcode: str, *others: Any, **attributes: Any) -> "Term":
        """Apply an elementwise op, broadcasting numbers and dimensions of size 1."""
        terms = [self, *map(self.like, others)]
        dims = np.broadcast_shapes(*(x.dims for x in terms))
        first, *rest = (x.spread(dims) for x in terms)
        return first.apply(opcode, *rest, **attributes)

    def __add__(self, other: Any) -> "Term":
        return self.each("add", other)

    def __sub__(self, other: Any) -> "Term":
        return self.each("subtract", other)

    def __mul__(self, other: Any) -> "Term":
        is_one = not isinstance(other, Term) and other == 1
        return self if is_one else self.each("multiply", other)

    def __truediv__(self, other: Any) -> "Term":
        return self.each("divide", other)

    def test(self, direction: str, other: Any) -> "Term":
        return self.each("compare", other, direction=direction)

    def where(self, condition: "Term", other: Any) -> "Term":
        """Select this term where the condition holds, and `other` elsewhere."""
        return condition.each("select", self, self.like(other))

    def to(self, element: ElementType) -> "Term":
        return Term(self.b, self.b.convert(self.op, element))

    def widened(self) -> "Term":
        return self.to(F32) if self.type.is_float and self.type.bits < 32 else self

    def saturated(self, element: ElementType) -> "Term":
        """Convert as a library does, clamping to a type of a byte or less and rounding."""
        if element.bits > 8 or element is self.type:
            return self
        top = float(element.finfo.max) if element.is_float else element.limits[1]
        x = self.each("maximum", -top if element.is_float else element.limits[0]).each(
            "minimum", top
        )
        return x.apply("round-nearest-even") if x.type.is_float and element.is_integer else x

    def reshape(self, dims: Iterable[int]) -> "Term":
        return Term(self.b, self.b.reshape(self.op, dims))

    def transpose(self, order: Iterable[int]) -> "Term":
        return Term(self.b, self.b.transpose(self.op, order))

    def along(self, dims: Sequence[int], axes: Iterable[int]) -> "Term":
        """Broadcast to `dims`, of which these axes are the term's own."""
        return Term(self.b, self.b.broadcast(self.op, dims, axes))

    def spread(self, dims: Sequence[int]) -> "Term":
        own = (1,) * (len(dims) - len(self.dims)) + self.dims
        kept = [axis for axis, size in enumerate(own) if size == dims[axis]]
        return self.reshape(own[axis] for axis in kept).along(dims, kept)

    def position(self, axis: int) -> "Term":
        return Term(self.b, self.b.iota(S32, self.dims, axis))

    def reduced(self, opcode: str, axes: Iterable[int] | None = None) -> "Term":
        """Take a sum or a maximum, and keep its axes with size 1."""
        axes = list(range(len(self.dims)) if axes is None else axes)
        start = self.like(0 if opcode == "add" else -np.inf)
        total = self.apply(
            "reduce", start, dimensions=axes, to_apply=scalar_computation(opcode, self.type)
        )
        return total.reshape(1 if axis in axes else size for axis, size in enumerate(self.dims))

    def amax(self) -> "Term":
        return self.apply("abs").reduced("maximum")

    def running_sum(self, axis: int) -> "Term":
        window = [
            WindowDim(n, low=n - 1) if d == axis else WindowDim(1) for d, n in enumerate(self.dims)
        ]
        return self.apply(
            "reduce-window",
            self.like(0),
            window=window,
            to_apply=scalar_computation("add", self.type),
        )
