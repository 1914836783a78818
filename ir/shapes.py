"""Shapes and layouts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .types import TOKEN, TUPLE, ElementType

UNBOUNDED = -1
"""The size of a dimension written `?`."""


@dataclass(frozen=True, slots=True)
class Layout:
    minor_to_major: tuple[int, ...]
    details: str = ""
    """What follows the colon (tiles, element size, memory space), uninterpreted."""

    def __str__(self) -> str:
        order = ",".join(map(str, self.minor_to_major))
        return f"{{{order}:{self.details}}}" if self.details else f"{{{order}}}"


class Totals(NamedTuple):
    """Counts over all the leaves of a shape."""

    depth: int
    leaves: int
    """An empty tuple counts as one."""
    nbytes: int
    is_dynamic: bool
    is_unbounded: bool


@dataclass(frozen=True, slots=True, repr=False)
class Shape:
    """An array, a tuple or a token. Equality ignores layouts and dynamic flags, as XLA's does."""

    type: ElementType
    dims: tuple[int, ...] = ()
    elements: tuple["Shape", ...] = ()
    layout: Layout | None = field(default=None, compare=False)
    dynamic: frozenset[int] = field(default=frozenset(), compare=False)
    """The dimensions whose entry in `dims` is only an upper bound."""
    is_buffer: bool = False
    _totals: Totals | None = field(default=None, init=False, compare=False)

    @staticmethod
    def tuple_of(elements: Iterable["Shape"]) -> "Shape":
        return Shape(TUPLE, (), tuple(elements))

    @staticmethod
    def one_or_tuple(elements: Iterable["Shape"]) -> "Shape":
        """Return a variadic op's result shape, which is a tuple unless it has one element."""
        shapes = tuple(elements)
        return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)

    @property
    def is_tuple(self) -> bool:
        return self.type is TUPLE

    @property
    def is_array(self) -> bool:
        return self.type.is_array

    @property
    def is_scalar(self) -> bool:
        return self.type.is_array and not self.dims

    @property
    def is_dynamic(self) -> bool:
        return self.totals.is_dynamic if self.elements else bool(self.dynamic)

    @property
    def totals(self) -> Totals:
        """The totals, cached so that each user of a tuple need not walk the whole of it."""
        if self._totals:
            return self._totals
        if self.is_tuple:
            parts = [element.totals for element in self.elements]
            totals = Totals(
                1 + max((part.depth for part in parts), default=0),
                sum(part.leaves for part in parts) or 1,
                sum(part.nbytes for part in parts),
                any(part.is_dynamic for part in parts),
                any(part.is_unbounded for part in parts),
            )
        else:
            nbytes = self.size * self.type.dtype.itemsize
            totals = Totals(0, 1, nbytes, bool(self.dynamic), UNBOUNDED in self.dims)
        object.__setattr__(self, "_totals", totals)
        return totals

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        """The bytes that NumPy needs for such a value. Sub-byte elements take a byte each."""
        return self.totals.nbytes

    @property
    def major_to_minor(self) -> tuple[int, ...]:
        return self.layout.minor_to_major[::-1] if self.layout else tuple(range(self.rank))

    def with_dims(self, dims: Iterable[int]) -> "Shape":
        return Shape(self.type, tuple(dims))

    def with_type(self, type: ElementType) -> "Shape":
        return Shape(type, self.dims, dynamic=self.dynamic)

    def leaves(self) -> list["Shape"]:
        if not self.is_tuple:
            return [self]
        return [leaf for element in self.elements for leaf in element.leaves()]

    def paths(self) -> list[tuple[int, ...]]:
        """The tuple indices that lead to each leaf."""
        if not self.is_tuple:
            return [()]
        return [(i, *path) for i, e in enumerate(self.elements) for path in e.paths()]

    def nest(self, leaves: Iterable[Any]) -> Any:
        """Arrange one value per leaf in tuples, nested as this shape is."""
        remaining: Iterator[Any] = iter(leaves)
        if self.is_tuple:
            return tuple([element.nest(remaining) for element in self.elements])
        return next(remaining)

    def text(self, layout: bool = True) -> str:
        if self.is_tuple:
            return f"({', '.join(e.text(layout) for e in self.elements)})"
        dims = ",".join(
            "?" if size == UNBOUNDED else f"<={size}" if d in self.dynamic else str(size)
            for d, size in enumerate(self.dims)
        )
        # XLA cannot read a scalar's empty layout.
        has_layout = layout and self.layout and (self.dims or self.layout.details)
        text = f"{self.type.name}[{dims}]{self.layout if has_layout else ''}"
        return f"b({text})" if self.is_buffer else text

    def __repr__(self) -> str:
        return self.text(layout=False)


TOKEN_SHAPE = Shape(TOKEN)
