"""A computation being generated. Steps repair their operands, so each one is valid."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.builder import without_dead_code
from ...ir.registry import registrar
from ...ir.types import TYPES, ElementType, element_type
from ...ref.numerics import Array
from .arrays import draw_array, draw_edges, draw_indices, draw_notable
from .features import features_of
from .swarm import ANY, MOST_ELEMENTS, Swarm

StepFunction = Callable[["Draft", str], None]
Redraw = Callable[[random.Random], Array]

GENERATORS: dict[str, StepFunction] = {}
MOTIFS: dict[str, StepFunction] = {}
PRODUCERS: dict[str, Callable[["Draft", str, Shape], Instruction | None]] = {}
"""Each works backwards, from a wanted shape to an op that gives it, if there is one."""

generates, motif, produces = registrar(GENERATORS), registrar(MOTIFS), registrar(PRODUCERS)

_TINY_SIZES = (1, 1, 1, 2, 2, 3)
_SMALL_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17)
_THRESHOLDS = (31, 32, 33, 48, 64, 65, 100, 128, 129, 256, 257, 1024, 1025, 2048)
_LARGE_SIZES = (1025, 4096, 4097, 8192, 8193, 16385, 32768, 32769, 65537, 1 << 20, (1 << 21) + 1)
_FALLBACKS = {"pred": "pred", "signed": "s32", "unsigned": "u32", "float": "f32", "complex": "c64"}
_FIRST_STEP, _OVERRUN = 48, 16
"""Instructions by which a step may exceed the budget."""
_EDGE_VALUES = 64
_ATTEMPTS = 8
_CHOOSY_ATTEMPTS = 2


class Input(NamedTuple):
    values: Sequence[Array]
    """One for each device, or one for all."""
    redraw: Redraw | None
    """Gives another value, if the module stays valid with any such."""
    is_wrapped: bool
    """Whether it is passed in a tuple."""


class Sketch(Builder):
    """A builder whose latest instructions can be taken back."""

    def rewind(self, length: int) -> None:
        for op in self.instructions[length:]:
            self._names.discard(op.name)
            self._parameters -= op.opcode == "parameter"
        del self.instructions[length:]


def _with_callees(ops: Sequence[Instruction]) -> list[Instruction]:
    return [*ops, *(inner for op in ops for callee in op.called for inner in callee.walk())]


def ancestors(x: Instruction, depth: int = 3) -> Iterator[Instruction]:
    """The static arrays from which `x` is made, in at most this many ops."""
    for operand in x.operands[:3] if depth else ():
        if operand.shape.is_array and not operand.shape.dynamic:
            yield operand
            yield from ancestors(operand, depth - 1)


@dataclass
class Draft:
    swarm: Swarm
    random: random.Random
    b: Sketch = field(default_factory=Sketch)
    depth: int = 0
    may_communicate: bool = True
    pool: list[Instruction] = field(default_factory=list)
    """Static arrays that later steps may use."""
    extra_results: list[Instruction] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    """One for each parameter of the entry."""
    taken: list[str] = field(default_factory=list)
    """The opcode or motif of each step."""
    counter: Instruction | None = None
    """In the body of a loop, what counts its trips."""

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def shuffled(self, items: Any) -> list[Any]:
        return self.random.sample(list(items), len(items))

    def subset(self, items: Any, probability: float = 0.5) -> list[Any]:
        return [item for item in items if self.chance(probability)]

    def allows(self, opcode: str) -> bool:
        """Whether a habit may bring in this opcode beside those that the steps are about."""
        return not self.swarm.scope.ops or opcode in self.swarm.scope.ops

    def keep(self, *values: Instruction) -> None:
        self.pool += [
            leaf for value in values for leaf in self.b.leaves(value) if leaf.shape.is_array
        ]

    def keep_some(self, value: Instruction) -> None:
        """Results that nothing uses invite a compiler to prune the op that makes them."""
        leaves = self.shuffled(self.b.leaves(value))
        self.keep(*leaves[: self.random.randint(1, len(leaves)) if self.chance(0.4) else None])

    def _next_step(self) -> str:
        families = self.swarm.families
        if self.taken and self.chance(0.12):
            return self.taken[-1]
        if self.taken and self.chance(0.25):
            families = [family for family in families if self.taken[-1] in family] or families
        return self.random.choice(self.random.choice(families))

    def _is_welcome(self, added: Sequence[Instruction], choosy: bool) -> bool:
        """Whether a step keeps to the limits, and to what the backend can do."""
        guidance, limit = self.swarm.guidance, self.swarm.scope.max_elements
        ops = _with_callees(added)
        # The first step may be a whole motif or loop, and a body gets a part of the budget.
        budget = self.swarm.budget // (1 + self.depth) + (_OVERRUN if self.taken else _FIRST_STEP)
        if len(_with_callees(self.b.instructions)) > budget:
            return False
        if any(leaf.size > limit for op in ops for leaf in op.shape.leaves()):
            return False
        features = features_of(ops) if guidance.modules else ()
        if any(map(guidance.avoids, features)):
            return False
        return not (choosy and features) or any(map(guidance.is_rare, features))

    def step(self) -> None:
        """Add an op or a motif. One that brings nothing rare is sometimes drawn again."""
        growing = (self.pool, self.extra_results, self.inputs)
        length, lengths = len(self.b.instructions), [len(items) for items in growing]
        if self.taken and len(_with_callees(self.b.instructions)) >= self.swarm.budget:
            return
        choosy = self.chance(0.5)
        for attempt in range(_ATTEMPTS):
            name = self._next_step()
            (GENERATORS.get(name) or MOTIFS[name])(self, name)
            added = self.b.instructions[length:]
            if added and self._is_welcome(added, choosy and attempt < _CHOOSY_ATTEMPTS):
                self.taken.append(name)
                return
            self.b.rewind(length)
            for items, kept in zip(growing, lengths, strict=True):
                del items[kept:]

    def element(
        self, kinds: str = ANY, allowed: Callable[[ElementType], bool] = lambda _: True
    ) -> ElementType:
        named = [TYPES[name] for name in sorted(self.swarm.scope.types or ())]
        for types in (self.swarm.types, named):
            if fitting := [t for t in types if t.kind in kinds.split() and allowed(t)]:
                return self.random.choice(fitting)
        return TYPES[_FALLBACKS[self.random.choice(kinds.split())]]

    def any_element(self, names: Sequence[str]) -> ElementType:
        """One of these types, whether or not the swarm has it."""
        wanted = self.swarm.scope.types or names
        return TYPES[self.random.choice([name for name in names if name in wanted] or names[:1])]

    def size(self, most: int = 17) -> int:
        swarm = self.swarm
        if swarm.empty_arrays and self.chance(0.1):
            return 0
        if swarm.tiny_arrays:
            sizes = _TINY_SIZES
        elif swarm.sizes and self.chance(0.2):
            sizes = swarm.sizes
        elif most > MOST_ELEMENTS and self.chance(0.5):
            sizes = [n for n in _LARGE_SIZES if n > most // 64]
        elif most > 17 and self.chance(0.2 if swarm.growth == 1 else 0.8):
            sizes = _THRESHOLDS
        else:
            sizes = _SMALL_SIZES
        most = min(most, swarm.scope.max_elements)
        swarm.sizes.append(self.random.choice([n for n in sizes if n <= most] or [1]))
        return swarm.sizes[-1]

    def long_size(self, most: int) -> int:
        """At or just past a size where compilers change their method, if the limit allows one."""
        most = min(most, self.swarm.scope.max_elements)
        return self.random.choice([n for n in _THRESHOLDS if n <= most] or [most])

    def room(self, usual: int = MOST_ELEMENTS) -> int:
        """A limit on elements, raised in the modules that are about large arrays."""
        return min(usual * self.swarm.growth, self.swarm.scope.max_elements)

    def dims(self, rank: int | None = None, most: int | None = None) -> tuple[int, ...]:
        rank = self.random.choice([0, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4]) if rank is None else rank
        most = self.room() if most is None else min(most, self.swarm.scope.max_elements)
        dims: list[int] = []
        while len(dims) < rank:
            dims.append(self.size(most // max(1, math.prod(dims))))
        return tuple(self.shuffled(dims))

    def given(
        self,
        values: Sequence[Array],
        constant_share: float | None = None,
        redraw: Redraw | None = None,
    ) -> Instruction:
        """An operand with these contents on each device, or on all if there is one value."""
        share = self.swarm.constant_share if constant_share is None else constant_share
        if len(values) == 1 and values[0].size <= MOST_ELEMENTS and self.chance(share):
            return self.b.constant(values[0])
        if self.depth:  # Only the entry can have more parameters.
            return self.b.constant(values[0]) if len(values) == 1 else self._own_row(values)
        shape = Shape(element_type(values[0].dtype), values[0].shape)
        self.inputs.append(Input(values, redraw, is_wrapped=self.chance(0.01)))
        if self.inputs[-1].is_wrapped:
            return self.b.element(self.b.parameter(Shape.tuple_of([shape])), 0)
        return self.b.parameter(shape)

    def _own_row(self, values: Sequence[Array]) -> Instruction:
        b, dims = self.b, values[0].shape
        width = b.constant(self.swarm.partitions, "u32")
        device = b.op("add", b.op("multiply", b.op("replica-id"), width), b.op("partition-id"))
        starts = [device, *[b.constant(0, "u32")] * len(dims)]
        return b.reshape(
            b.op("dynamic-slice", b.constant(values), *starts, dynamic_slice_sizes=[1, *dims]), dims
        )

    def fresh(self, shape: Shape) -> Instruction:
        """A new parameter or constant."""
        if self.depth and shape.size > 256:
            axis = self.random.randrange(shape.rank)
            axes = [axis] if shape.dims[axis] <= 256 else []
            line = self.fresh(shape.with_dims(shape.dims[n] for n in axes))
            return self.b.broadcast(line, shape.dims, axes)
        is_constant = bool(self.depth) or self.chance(self.swarm.constant_share)
        copies = 1 if is_constant else self.swarm.devices
        values = [draw_array(self.random, shape, self.swarm.special_values) for _ in range(copies)]
        return self.given(values, is_constant, partial(draw_array, shape=shape, special=True))

    def edge_values(self, element: ElementType) -> Instruction:
        """A vector of the values at which arithmetic is likeliest to go wrong."""
        size = min(_EDGE_VALUES, self.swarm.scope.max_elements)
        draw = partial(draw_edges, shape=Shape(element, (size,)))
        return self.given([draw(self.random)], redraw=draw)

    def splat(self, shape: Shape) -> Instruction:
        """One value everywhere, of the sort that rewrites have a special case for."""
        value = draw_notable(self.random, shape.type, self.swarm.special_values, shape.dims)
        redraw = partial(draw_notable, element=shape.type, special=True)
        return self.b.broadcast(self.given([value], 0.85, redraw), shape.dims)

    def indices(self, shape: Shape, limit: int) -> Instruction:
        """Mostly in [0, limit], and the same on every device."""
        draw = partial(draw_indices, shape=shape, limit=limit)
        return self.given([draw(self.random)], max(self.swarm.constant_share, 0.3), draw)

    def produced(self, shape: Shape) -> Instruction:
        """The result of some op, so that every operand of a step can meet every producer."""
        near = [name for family in self.swarm.families for name in family if name in PRODUCERS]
        names = near if near and self.chance(0.5) else list(filter(self.allows, PRODUCERS))
        for name in self.shuffled(names)[:3]:
            if x := PRODUCERS[name](self, name, shape):
                return x
        return self.fresh(shape)

    def source(self, shape: Shape) -> Instruction:
        """A value that owes nothing to earlier steps."""
        return self.produced(shape) if self.chance(0.15) else self.fresh(shape)

    def recent(self, wanted: Callable[[Shape], bool] = lambda _: True) -> Instruction | None:
        """A value chosen by its distance from the end, so that deleting a step disturbs little."""
        candidates = [x for x in reversed(self.pool) if wanted(x.shape)]
        distance = int(self.random.expovariate(3 if self.swarm.is_chain else 0.7))
        return candidates[min(distance, len(candidates) - 1)] if candidates else None

    def operand(
        self,
        kinds: str = ANY,
        rank: int = 0,
        most: int | None = None,
        allowed: Callable[[ElementType], bool] = lambda _: True,
    ) -> Instruction:
        """Some value of one of these kinds, with at least this rank and at most this many
        elements.
        """
        limit = max(1 << 16, 2 * self.room()) if most is None else most

        def has_type(shape: Shape) -> bool:
            return shape.type.kind in kinds.split() and allowed(shape.type)

        def has_dims(shape: Shape) -> bool:
            return rank <= shape.rank <= 5 and math.prod(max(n, 1) for n in shape.dims) <= limit

        x = None
        if self.swarm.is_chain or self.chance(0.85):
            x = self.recent(lambda s: has_dims(s) and has_type(s))
        if x is None and (self.swarm.is_chain or self.chance(0.5)):
            x = self.recent(has_dims)
        if x is None:
            wanted = rank + self.random.choice([0, 0, 1, 1, 1, 2]) if rank else None
            dims = self.dims(wanted, min(limit, self.room()))
            return self.source(Shape(self.element(kinds, allowed), dims))
        return x if has_type(x.shape) else self.b.convert(x, self.element(kinds, allowed))

    def like(self, shape: Shape) -> Instruction:
        """Some value of exactly this shape."""
        habits = self.swarm.operand_habits
        (habit,) = self.random.choices(list(habits), list(habits.values()))
        if habit == "earlier" and (x := self.recent(lambda s: s == shape)):
            return x
        if habit == "fitted" and (x := self.recent(lambda s: s.size > 0)):
            return self.fitted(x, shape)
        if habit == "splat":
            return self.splat(shape)
        return self.produced(shape) if habit == "produced" else self.fresh(shape)

    def fitted(self, x: Instruction, shape: Shape) -> Instruction:
        b, x = self.b, self.b.convert(x, shape.type)
        if x.shape.size == shape.size:
            return b.reshape(x, shape.dims)
        if x.shape.size == 0:
            return self.fresh(shape)
        if x.shape.is_scalar:
            return b.broadcast(x, shape.dims)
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
            Sketch(name),
            self.depth + 1,
            self.may_communicate and may_communicate,
        )

    def body(
        self, name: str, parameters: Sequence[Shape], result: Shape, may_communicate: bool = True
    ) -> Computation:
        """A few steps from these parameters to a result of this shape."""
        inner = self.inner(name, may_communicate)
        inner.keep(*[inner.b.parameter(shape) for shape in parameters])
        return inner.finish(inner.b.pack(result, inner.outcome(result.leaves())))

    def outcome(self, shapes: Sequence[Shape]) -> list[Instruction]:
        for _ in range(self.random.choice([0, 1, 1, 2, 3])):
            self.step()
        last = self.pool[-len(shapes) :]
        return [
            self.fitted(last[n], s) if n < len(last) and self.chance(0.6) else self.like(s)
            for n, s in enumerate(shapes)
        ]

    def finish(self, root: Instruction) -> Computation:
        return without_dead_code(self.b.build(root))
