"""A computation being generated. Steps repair their operands, so none is ever rejected."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.registry import registrar
from ...ir.types import TYPES, ElementType, element_type
from ...ref.numerics import Array
from .arrays import draw_array

StepFunction = Callable[["Draft", str], None]

GENERATORS: dict[str, StepFunction] = {}

MOST_ELEMENTS = 4096
_SMALL_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17)
_THRESHOLDS = (31, 32, 33, 64, 65, 100, 128, 257, 1024, 1025, 2048)
_LARGE_SIZES = (8193, 16384, 32769)
_FALLBACKS = {"pred": "pred", "signed": "s32", "unsigned": "u32", "float": "f32", "complex": "c64"}

ANY = "pred signed unsigned float complex"
REAL = "pred signed unsigned float"
INTEGER = "signed unsigned"

generates = registrar(GENERATORS)


@dataclass
class Swarm:
    """Choices for a whole module. Leaving things out lets the rest meet more often."""

    families: Sequence[Sequence[str]]
    types: Sequence[ElementType]
    special_values: bool
    empty_arrays: bool
    large_arrays: bool
    constant_share: float
    replicas: int = 1
    partitions: int = 1
    channels: int = 0

    @property
    def devices(self) -> int:
        return self.replicas * self.partitions


@dataclass
class Draft:
    swarm: Swarm
    random: random.Random
    b: Builder = field(default_factory=Builder)
    depth: int = 0
    may_communicate: bool = True
    pool: list[Instruction] = field(default_factory=list)
    """Static arrays that later steps may use."""
    extra_results: list[Instruction] = field(default_factory=list)
    inputs: list[list[Any]] = field(default_factory=list)
    """For each parameter of the entry, its value on each device."""

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def keep(self, *values: Instruction) -> None:
        self.pool += [
            leaf for value in values for leaf in self.b.leaves(value) if leaf.shape.is_array
        ]

    def step(self) -> None:
        opcode = self.random.choice(self.random.choice(self.swarm.families))
        GENERATORS[opcode](self, opcode)

    def element(
        self, kinds: str = ANY, allowed: Callable[[ElementType], bool] = lambda _: True
    ) -> ElementType:
        fitting = [t for t in self.swarm.types if t.kind in kinds.split() and allowed(t)]
        return self.random.choice(fitting or [TYPES[_FALLBACKS[self.random.choice(kinds.split())]]])

    def size(self, most: int = 17) -> int:
        if self.swarm.empty_arrays and self.chance(0.1):
            return 0
        sizes = _THRESHOLDS if most > 17 and self.chance(0.25) else _SMALL_SIZES
        return self.random.choice([n for n in sizes if n <= most] or [1])

    def dims(self, rank: int | None = None, most: int = MOST_ELEMENTS) -> tuple[int, ...]:
        rank = self.random.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4]) if rank is None else rank
        dims: list[int] = []
        if rank and most == MOST_ELEMENTS and self.swarm.large_arrays and self.chance(0.5):
            dims, most = [self.random.choice(_LARGE_SIZES)], 1 << 16
        while len(dims) < rank:
            dims.append(self.size(most // max(1, math.prod(dims))))
        return tuple(self.shuffled(dims))

    def shuffled(self, items: Any) -> list[Any]:
        return self.random.sample(list(items), len(items))

    def subset(self, items: Any, probability: float = 0.5) -> list[Any]:
        return [item for item in items if self.chance(probability)]

    def given(self, values: Sequence[Array]) -> Instruction:
        """An operand with these contents on each device, or on all if there is one value."""
        if (
            len(values) == 1
            and (self.depth or self.chance(self.swarm.constant_share))
            and values[0].size <= MOST_ELEMENTS
        ):
            return self.b.constant(values[0])
        if self.depth:  # Only the entry can have more parameters.
            return self.b.constant(values[0]) if len(values) == 1 else self._own_row(values)
        self.inputs.append(list(values) * (self.swarm.devices // len(values)))
        return self.b.parameter(Shape(element_type(values[0].dtype), values[0].shape))

    def _own_row(self, values: Sequence[Array]) -> Instruction:
        b, dims = self.b, values[0].shape
        width = b.constant(self.swarm.partitions, "u32")
        device = b.op("add", b.op("multiply", b.op("replica-id"), width), b.op("partition-id"))
        starts = [device, *[b.constant(0, "u32")] * len(dims)]
        return b.reshape(
            b.op("dynamic-slice", b.constant(values), *starts, dynamic_slice_sizes=[1, *dims]), dims
        )

    def fresh(self, shape: Shape) -> Instruction:
        if shape.dims and (self.chance(0.1) or (self.depth and shape.size > 256)):
            return self.b.broadcast(self.fresh(shape.with_dims(())), shape.dims)
        copies = 1 if self.depth or self.chance(self.swarm.constant_share) else self.swarm.devices
        return self.given(
            [draw_array(self.random, shape, self.swarm.special_values) for _ in range(copies)]
        )

    def recent(self, wanted: Callable[[Shape], bool] = lambda _: True) -> Instruction | None:
        """A value chosen by its distance from the end, so that deleting a step disturbs little."""
        candidates = [x for x in reversed(self.pool) if wanted(x.shape)]
        return (
            candidates[min(int(self.random.expovariate(0.7)), len(candidates) - 1)]
            if candidates
            else None
        )

    def operand(
        self,
        kinds: str = ANY,
        rank: int = 0,
        most: int = 1 << 16,
        allowed: Callable[[ElementType], bool] = lambda _: True,
    ) -> Instruction:
        """Some value of one of these kinds, with at least this rank and at most this many
        elements.
        """

        def has_type(shape: Shape) -> bool:
            return shape.type.kind in kinds.split() and allowed(shape.type)

        def has_dims(shape: Shape) -> bool:
            return rank <= shape.rank <= 5 and math.prod(max(n, 1) for n in shape.dims) <= most

        x = None if self.chance(0.15) else self.recent(lambda s: has_dims(s) and has_type(s))
        if x is None and self.chance(0.5):
            x = self.recent(has_dims)
        if x is None:
            dims = self.dims(
                self.random.randint(rank, rank + 2) if rank else None, min(most, MOST_ELEMENTS)
            )
            return self.fresh(Shape(self.element(kinds, allowed), dims))
        return x if has_type(x.shape) else self.b.convert(x, self.element(kinds, allowed))

    def like(self, shape: Shape) -> Instruction:
        """Some value of exactly this shape."""
        x = self.recent(lambda s: s == shape) if self.chance(0.6) else None
        x = x or (self.recent(lambda s: s.size > 0) if self.chance(0.4) else None)
        return self.fitted(x, shape) if x else self.fresh(shape)

    def fitted(self, x: Instruction, shape: Shape) -> Instruction:
        b, x = self.b, self.b.convert(x, shape.type)
        if x.shape.size == shape.size:
            return b.reshape(x, shape.dims)
        if x.shape.size == 0:
            return self.fresh(shape)
        flat, repeats = b.reshape(x, [x.shape.size]), -(-shape.size // x.shape.size)
        if repeats > 1:
            flat = b.reshape(
                b.broadcast(flat, [repeats, x.shape.size], [1]), [repeats * x.shape.size]
            )
        return b.reshape(b.slice(flat, 0, 0, shape.size), shape.dims)

    def inner(self, name: str, may_communicate: bool = True) -> "Draft":
        return Draft(
            self.swarm,
            self.random,
            Builder(name),
            self.depth + 1,
            self.may_communicate and may_communicate,
        )

    def body(
        self, name: str, parameters: Sequence[Shape], result: Shape, may_communicate: bool = True
    ) -> Computation:
        """A few steps from these parameters to a result of this shape."""
        inner = self.inner(name, may_communicate)
        inner.keep(*[inner.b.parameter(shape) for shape in parameters])
        return inner.b.build(inner.b.pack(result, inner.outcome(result.leaves())))

    def outcome(self, shapes: Sequence[Shape]) -> list[Instruction]:
        for _ in range(self.random.randint(0, 3)):
            self.step()
        last = self.pool[-len(shapes) :]
        return [
            self.fitted(last[n], s) if n < len(last) and self.chance(0.6) else self.like(s)
            for n, s in enumerate(shapes)
        ]
