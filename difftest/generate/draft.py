"""A computation being generated. Steps repair their operands, so each one is valid."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.builder import without_dead_code
from ...ir.manual import is_marker
from ...ir.registry import registrar
from ...ir.types import TYPES, ElementType, element_type
from ...ref.numerics import Array
from .arrays import draw_array, draw_edges, draw_indices, draw_notable
from .choices import Choices, grouped
from .features import features_of
from .swarm import ANY, ARRAY_TYPES, COLLECTIVES, FAMILIES, MOST_ELEMENTS, Scope, Swarm
from .trimming import WHOLE_STEP, copied, part_of
from .usage import ALL_TYPES, RARE_OPS

StepFunction = Callable[["Draft", str], None]
Redraw = Callable[[Choices], Array]

GENERATORS: dict[str, StepFunction] = {}
MOTIFS: dict[str, StepFunction] = {}
PRODUCERS: dict[str, Callable[["Draft", str, Shape], Instruction | None]] = {}
"""Each of these takes a wanted shape, and adds an op that gives it if there is one."""

generates, motif, produces = registrar(GENERATORS), registrar(MOTIFS), registrar(PRODUCERS)

_TINY_SIZES = (1, 1, 1, 2, 2, 3)
_SMALL_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17)
_THRESHOLDS = (31, 32, 33, 48, 64, 65, 100, 128, 129, 256, 257, 1024, 1025, 2048)
_LARGE_SIZES = (1025, 4096, 4097, 8192, 8193, 16385, 32768, 32769, 65537, 1 << 20, (1 << 21) + 1)
_FALLBACKS = ("f32", "s32", "u32", "pred", "c64")
"""These types are used for an op that takes none of those that were asked for."""
_FIRST_STEP, _OVERRUN = 48, 16
"""The number of instructions by which a step may exceed the budget."""
_EDGE_VALUES = 64
_ATTEMPTS = 8
_CHOOSY_ATTEMPTS = 2
_MOST_RANK = 5
_RANKS = {0: 1, 1: 4, 2: 5, 3: 2, 4: 1}
_FURTHER_RANKS = {0: 2, 1: 3, 2: 1}
_DISTANCES = {
    is_chain: {n: math.exp(-n * (3 if is_chain else 0.7)) for n in range(4 if is_chain else 12)}
    for is_chain in (False, True)
}


class Input(NamedTuple):
    values: Sequence[Array]
    """There is one value for each device, or one for all of them."""
    redraw: Redraw | None
    """It draws another value, and is only set if any such value keeps the module valid."""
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
    """Yields the static arrays from which `x` is computed in at most this many ops."""
    for operand in x.operands[:3] if depth and not is_marker(x) else ():
        if operand.shape.is_array and not operand.shape.dynamic:
            yield operand
            yield from ancestors(operand, depth - 1)


@cache
def _every_step(has_collectives: bool = True) -> list[str]:
    """Lists the names of all steps, the simplest first."""
    members = [name for family in FAMILIES for name in family.members.split()]
    names = dict.fromkeys(["parameter", *members, *MOTIFS, *GENERATORS])
    return [name for name in names if has_collectives or name not in COLLECTIVES]


def step_names(scope: Scope) -> list[str]:
    if scope.ops:
        return [name for name in _every_step() if name in scope.ops]
    return _every_step(scope.devices > 1)


@cache
def _of_kinds(kinds: str, among: tuple[str, ...]) -> list[str]:
    return [n for n in ARRAY_TYPES if n in (among or ALL_TYPES) and TYPES[n].kind in kinds.split()]


def _any_type(_: ElementType) -> bool:
    return True


class Draft:
    def __init__(
        self,
        swarm: Swarm,
        choices: Choices,
        name: str = "main",
        depth: int = 0,
        may_communicate: bool = True,
    ) -> None:
        self.swarm, self.choices, self.b = swarm, choices, Sketch(name)
        self.depth, self.may_communicate = depth, may_communicate
        self.chance, self.usually, self.group = choices.chance, choices.usually, choices.group
        self.below, self.integer, self.pick = choices.below, choices.integer, choices.pick
        self.weighted, self.shuffled = choices.weighted, choices.shuffled
        self.subset = choices.subset
        self.pool: list[Instruction] = []
        """Static arrays that later steps may use."""
        self.extra_results: list[Instruction] = []
        self.inputs: list[Input] = []
        """There is one for each parameter of the entry."""
        self.taken: list[str] = []
        """The opcode or motif of each step."""
        self.counter: Instruction | None = None
        """In the body of a loop, this is the loop's counter."""

    def allows(self, opcode: str) -> bool:
        """Says whether this opcode may appear beside those that the steps are about."""
        return not self.swarm.scope.ops or opcode in self.swarm.scope.ops

    def opcode(self, names: Sequence[str]) -> str:
        """Draws one of these opcodes. A rare one is drawn only if the module allows rare ones."""
        return self.weighted({name: self.swarm.is_rare or name not in RARE_OPS for name in names})

    def keep(self, *values: Instruction) -> None:
        self.pool += [
            leaf for value in values for leaf in self.b.leaves(value) if leaf.shape.is_array
        ]

    def keep_some(self, value: Instruction, pruned_share: float = 0.4) -> None:
        """Results that nothing uses invite a compiler to prune the op that makes them."""
        if not value.shape.is_tuple:
            return self.keep(value)
        leaves = self.shuffled(self.b.leaves(value))
        count = 1 + self.below(len(leaves) or 1)
        return self.keep(*leaves[: count if self.usually(pruned_share) else None])

    # Steps

    def _step_weights(self) -> Counter[str]:
        """Weighs the next step, which often repeats the last one or stays in its family."""
        families, weights = self.swarm.families, Counter[str]()
        near = [family for family in families if self.taken and self.taken[-1] in family]
        for share, among in ((0.66, families), (0.22, near or families)):
            for family in among:
                weights.update(dict.fromkeys(family, share / len(among) / len(family)))
        weights.update(dict.fromkeys(self.taken[-1:], 0.12))
        return weights

    def _is_welcome(self, added: Sequence[Instruction], choosy: bool) -> bool:
        """Say whether a step keeps to the budget, and to what the backend can do."""
        guidance = self.swarm.guidance
        # The first step may be a whole motif or loop, and a body gets a part of the budget.
        budget = self.swarm.budget // (1 + self.depth) + (_OVERRUN if self.taken else _FIRST_STEP)
        if len(_with_callees(self.b.instructions)) > budget:
            return False
        features = features_of(added) if guidance.modules else ()
        if any(map(guidance.avoids, features)):
            return False
        return not (choosy and features) or any(map(guidance.is_rare, features))

    def attempt(self, name: str, choosy: bool = False) -> bool:
        """Add an op or a motif, unless it breaks a limit or is not welcome."""
        window = [1 + self.below(WHOLE_STEP, {WHOLE_STEP - 1: 1}) for _ in ("end", "length")]
        growing = (self.pool, self.extra_results, self.inputs)
        length, lengths = len(self.b.instructions), [len(items) for items in growing]

        def take_back() -> None:
            self.b.rewind(length)
            for items, kept in zip(growing, lengths, strict=True):
                del items[kept:]

        with self.group():
            (GENERATORS.get(name) or MOTIFS[name])(self, name)
        if part := part_of(self.b.instructions[length:], *window):
            outside = self._as_they_are(length, self.inputs[lengths[2] :])
            take_back()
            with self.group():
                for end in copied(self.b, part, outside, self.fresh):
                    self.keep_some(end)
        added, limit = _with_callees(self.b.instructions[length:]), self.swarm.scope.max_elements
        fits = bool(added) and all(leaf.size <= limit for op in added for leaf in op.shape.leaves())
        # This is a draw, so that an example comes out the same without the steering that it had.
        if fits and self.usually(self._is_welcome(added, choosy)):
            self.taken.append(name)
            return True
        take_back()
        return False

    def _as_they_are(
        self, length: int, inputs: Sequence[Input]
    ) -> dict[Instruction, Callable[[], Instruction]]:
        """Maps the first `length` ops and the later parameters to functions that recover them."""

        def again(parameter: Instruction, given: Input) -> Instruction:
            self.inputs.append(given)
            return self.b.parameter(parameter.shape)

        later = [op for op in self.b.instructions[length:] if op.opcode == "parameter"]
        return {op: lambda op=op: op for op in self.b.instructions[:length]} | {
            op: partial(again, op, given) for op, given in zip(later, inputs, strict=True)
        }

    @grouped
    def _step(self, choosy: bool) -> bool:
        """Draws a step or none. None is simplest, so the shrinker can drop a step in one try."""
        names, weights = step_names(self.swarm.scope), self._step_weights()
        odds = {n: weights[name] for n, name in enumerate(names, 1) if name in weights}
        number = self.below(1 + len(names), odds)
        return number > 0 and self.attempt(names[number - 1], choosy)

    @grouped
    def steps(self, counts: Sequence[int], most: int | None = None) -> None:
        """Adds about as many steps as one of these counts. A step with nothing rare may be
        redrawn."""
        done, attempts, choosy = 0, 0, False
        while done < (most or max(counts)):
            going_on = sum(n > done for n in counts) / max(1, sum(n >= done for n in counts))
            is_spent = self.taken and len(_with_callees(self.b.instructions)) >= self.swarm.budget
            may_retry = attempts < (_CHOOSY_ATTEMPTS + 1 if self.taken or self.depth else _ATTEMPTS)
            going_on = may_retry if attempts else going_on * (not is_spent)
            if not self.choices.more(going_on):
                return
            choosy = choosy if attempts else not self.depth and self.choices.odds.random() < 0.5
            is_taken = self._step(choosy and attempts < _CHOOSY_ATTEMPTS)
            done, attempts = done + is_taken, 0 if is_taken else attempts + 1

    # Types and shapes

    def _one_of(self, names: Sequence[str], *weights: Mapping[str, float]) -> ElementType:
        """Draws by the first of these tables of weights that has any of the options."""
        every = ({n: w[name] for n, name in enumerate(names) if name in w} for w in weights)
        return TYPES[names[self.below(len(names), next(filter(None, every), None))]]

    def element(
        self,
        kinds: str = ANY,
        allowed: Callable[[ElementType], bool] = _any_type,
        likely: ElementType | None = None,
    ) -> ElementType:
        swarm = self.swarm
        names = _of_kinds(kinds, tuple(swarm.scope.types or ()))
        names = names if allowed is _any_type else [n for n in names if allowed(TYPES[n])]
        return self._one_of(
            names or [name for name in _FALLBACKS if TYPES[name].kind in kinds.split()],
            {likely.name: 1} if likely else {},
            Counter(element.name for element in swarm.types),
            swarm.type_weights,
            ALL_TYPES,
        )

    def any_element(
        self, names: Sequence[str], weights: Mapping[str, float] | None = None
    ) -> ElementType:
        """Draws one of these types, whether or not the swarm has it. By default repeats weigh
        more."""
        wanted, weights = self.swarm.scope.types or names, weights or Counter(names)
        options = [name for name in dict.fromkeys(names) if name in wanted] or names[:1]
        usual = {name: n for name, n in weights.items() if name in self.swarm.type_weights}
        return self._one_of(options, usual, weights)

    def _likely_sizes(self, most: int) -> Sequence[int]:
        swarm, odds = self.swarm, self.choices.odds
        if swarm.tiny_arrays:
            return _TINY_SIZES
        if swarm.sizes and odds.random() < 0.2:
            return swarm.sizes
        if most > MOST_ELEMENTS and odds.random() < 0.5:
            return [n for n in _LARGE_SIZES if n > most // 64]
        is_long = most > 17 and odds.random() < (0.2 if swarm.growth == 1 else 0.8)
        return _THRESHOLDS if is_long else _SMALL_SIZES

    def up_to(self, most: int, likely: Iterable[int]) -> int:
        """Draws a size of at least 1."""
        most = max(1, min(most, self.swarm.scope.max_elements))
        return 1 + self.below(most, Counter(n - 1 for n in likely if 0 < n <= most) or {0: 1})

    def size(self, most: int = 17, likely: int | None = None) -> int:
        size = self.up_to(most, self._likely_sizes(most) if likely is None else [likely])
        self.swarm.sizes += [size] * (likely is None)
        is_empty = self.swarm.empty_arrays and self.chance(0.1 if likely is None else not likely)
        return 0 if is_empty else size

    def long_size(self, most: int) -> int:
        """Draws a size at or just past one where compilers change method, if the limit allows."""
        return self.up_to(most, _THRESHOLDS)

    def room(self, usual: int = MOST_ELEMENTS) -> int:
        """Returns a limit on elements, which is higher in modules that are about large arrays."""
        return min(usual * self.swarm.growth, self.swarm.scope.max_elements)

    def _dims(self, likely: Sequence[int | None], most: int) -> tuple[int, ...]:
        most, dims = min(most, self.swarm.scope.max_elements), []
        for size in likely:
            dims.append(self.size(most // max(1, math.prod(dims)), size))
        return tuple(self.shuffled(dims) if None in likely else dims)

    @grouped
    def dims(self, rank: int | None = None, most: int | None = None) -> tuple[int, ...]:
        rank = self.weighted(_RANKS) if rank is None else rank
        return self._dims([None] * rank, self.room() if most is None else most)

    # Values

    def _parameter(self, values: Sequence[Array], redraw: Redraw | None) -> Instruction:
        if self.depth:  # Only the entry can have more parameters.
            return self.b.constant(values[0]) if len(values) == 1 else self._own_row(values)
        shape = Shape(element_type(values[0].dtype), values[0].shape)
        self.inputs.append(Input(values, redraw, is_wrapped=self.chance(0.01)))
        if self.inputs[-1].is_wrapped:
            return self.b.element(self.b.parameter(Shape.tuple_of([shape])), 0)
        return self.b.parameter(shape)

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
        return self._parameter(values, redraw)

    def _own_row(self, values: Sequence[Array]) -> Instruction:
        b, dims = self.b, values[0].shape
        width = b.constant(self.swarm.partitions, "u32")
        device = b.op("add", b.op("multiply", b.op("replica-id"), width), b.op("partition-id"))
        starts = [device, *[b.constant(0, "u32")] * len(dims)]
        return b.reshape(
            b.op("dynamic-slice", b.constant(values), *starts, dynamic_slice_sizes=[1, *dims]), dims
        )

    @grouped
    def fresh(self, shape: Shape) -> Instruction:
        """A new parameter or constant."""
        if self.depth and shape.size > 256:
            axis = self.below(shape.rank)
            axes = [axis] if shape.dims[axis] <= 256 else []
            line = self.fresh(shape.with_dims(shape.dims[n] for n in axes))
            return self.b.broadcast(line, shape.dims, axes)
        special = self.swarm.special_values
        if self.depth or (self.chance(self.swarm.constant_share) and shape.size <= MOST_ELEMENTS):
            return self.b.constant(draw_array(self.choices, shape, special))
        rows = draw_array(self.choices, shape.with_dims((self.swarm.devices, *shape.dims)), special)
        values = [rows[n, ...] for n in range(len(rows))]
        return self._parameter(values, partial(draw_array, shape=shape, special=True))

    @grouped
    def edge_values(self, element: ElementType) -> Instruction:
        """A vector of the values at which arithmetic is likeliest to go wrong."""
        size = self.up_to(_EDGE_VALUES, [min(_EDGE_VALUES, self.swarm.scope.max_elements)])
        draw = partial(draw_edges, shape=Shape(element, (size,)))
        return self.given([draw(self.choices)], redraw=draw)

    @grouped
    def splat(self, shape: Shape) -> Instruction:
        """Adds a splat of a value for which rewrites have a special case."""
        value = draw_notable(self.choices, shape.type, self.swarm.special_values, shape.dims)
        redraw = partial(draw_notable, element=shape.type, special=True)
        return self.b.broadcast(self.given([value], 0.85, redraw), shape.dims)

    @grouped
    def indices(self, shape: Shape, limit: int) -> Instruction:
        """Adds indices that are mostly in [0, limit], and the same on every device."""
        draw = partial(draw_indices, shape=shape, limit=limit)
        return self.given([draw(self.choices)], max(self.swarm.constant_share, 0.3), draw)

    def near(self, names: Iterable[str], share: float = 0.5) -> str | None:
        """Draws one of these opcodes. `share` is the extra weight of the swarm's own."""
        weights = dict.fromkeys(filter(self.allows, names), 1 - share)
        own = [name for family in self.swarm.families for name in family if name in weights]
        for name in own:
            weights[name] += share * len(weights) / len(own)
        return self.weighted(weights) if weights else None

    @grouped
    def produced(self, shape: Shape) -> Instruction:
        """Adds some op as an operand, so that every operand of a step can meet every producer."""
        for _ in range(3):
            if (name := self.near(PRODUCERS)) and (x := PRODUCERS[name](self, name, shape)):
                return x
        return self.fresh(shape)

    @grouped
    def source(self, shape: Shape) -> Instruction:
        """Adds a value that depends on no earlier step."""
        return self.produced(shape) if self.chance(0.15) else self.fresh(shape)

    def recent(self, wanted: Callable[[Shape], bool] = lambda _: True) -> Instruction | None:
        """Picks an earlier value by its distance from the end, so deleting a step disturbs
        little."""
        candidates = [x for x in reversed(self.pool) if wanted(x.shape)]
        distance = self.below(len(_DISTANCES[False]), _DISTANCES[self.swarm.is_chain])
        return candidates[min(distance, len(candidates) - 1)] if candidates else None

    @grouped
    def operand(
        self,
        kinds: str = ANY,
        rank: int = 0,
        most: int | None = None,
        allowed: Callable[[ElementType], bool] = _any_type,
    ) -> Instruction:
        """Returns a value of one of these kinds, within these limits on rank and size."""
        limit = max(1 << 16, 2 * self.room()) if most is None else most

        def has_type(shape: Shape) -> bool:
            return shape.type.kind in kinds.split() and allowed(shape.type)

        def has_dims(shape: Shape) -> bool:
            size = math.prod(max(n, 1) for n in shape.dims)
            return rank <= shape.rank <= _MOST_RANK and size <= limit

        is_typed = any(has_dims(x.shape) and has_type(x.shape) for x in self.pool)
        x = self.recent(lambda s: has_dims(s) and (has_type(s) or not is_typed))
        x = x if self.chance(1 if self.swarm.is_chain else 0.92 if is_typed else 0.5) else None
        # An earlier value's shape is drawn too, so that a new one can stand in if that step goes.
        element = self.element(kinds, allowed, x.shape.type if x and is_typed else None)
        odds = {x.shape.rank - rank: 1} if x else _FURTHER_RANKS if rank else _RANKS
        count = rank + self.below(_MOST_RANK + 1 - rank, odds)
        likely = x.shape.dims if x and count == x.shape.rank else [None] * count
        dims = self._dims(likely, min(limit, self.room()))
        if x is None:
            return self.source(Shape(element, dims))
        return x if is_typed else self.b.convert(x, element)

    @grouped
    def like(self, shape: Shape) -> Instruction:
        """Returns some value of exactly this shape."""
        habit = self.weighted(self.swarm.operand_habits)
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

    # Inner computations

    def inner(self, name: str, may_communicate: bool = True) -> "Draft":
        may_communicate = self.may_communicate and may_communicate
        return Draft(self.swarm, self.choices, name, self.depth + 1, may_communicate)

    @grouped
    def body(
        self, name: str, parameters: Sequence[Shape], result: Shape, may_communicate: bool = True
    ) -> Computation:
        """A few steps from these parameters to a result of this shape."""
        inner = self.inner(name, may_communicate)
        inner.keep(*[inner.b.parameter(shape) for shape in parameters])
        return inner.finish(inner.b.pack(result, inner.outcome(result.leaves())))

    @grouped
    def outcome(self, shapes: Sequence[Shape]) -> list[Instruction]:
        self.steps((0, 1, 1, 2, 3))
        last = self.pool[-len(shapes) :]
        return [
            self.fitted(last[n], s) if n < len(last) and self.usually(0.6) else self.like(s)
            for n, s in enumerate(shapes)
        ]

    def finish(self, root: Instruction) -> Computation:
        return without_dead_code(self.b.build(root))
