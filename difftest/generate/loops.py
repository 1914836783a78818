"""The step for `while`. Its counter is run here first, so every loop ends within a few trips."""

import itertools
import operator
from typing import NamedTuple

import numpy as np

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.types import ElementType
from .choices import grouped
from .control import DEEPEST, some_arguments
from .draft import Draft, generates
from .relatives import computed

_MOST_TRIPS = 7
_COUNTER_TYPES = "s32 s32 s32 s32 s32 s64 u32 s8 u8 s16 u64 f32".split()
_TESTS = {
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "NE": operator.ne,
    "EQ": operator.eq,
}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE", "EQ": "EQ"}
_ADVANCES = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


class _Course(NamedTuple):
    """`for (i = start; i direction limit; i = advance(i, stride))`."""

    start: int
    direction: str
    limit: int
    advance: str
    stride: int


@grouped
def _course(d: Draft, element: ElementType) -> _Course:
    """Draws a counter. Some have odd strides, limits between two steps, or wrap around."""
    least, greatest = element.limits if element.is_integer else (-(1 << 20), 1 << 20)

    def wrapped(value: int) -> int:
        return (value - least) % (greatest - least + 1) + least if element.is_integer else value

    small = d.integer(-6, 12)
    values = [wrapped(d.pick([0, 0, 0, 1, small, small, greatest - 3, least + 2]))]
    advance = d.pick(["add"] * 6 + ["subtract", "subtract", "multiply"])
    if element.is_float and abs(values[0]) > 12:  # Its products would not be exact.
        advance = advance.replace("multiply", "add")
    stride = wrapped(d.pick([1, 1, 1, 1, 2, 2, 3, 5, -1, -2, -3]))
    for _ in range(_MOST_TRIPS):
        values.append(wrapped(_ADVANCES[advance](values[-1], stride)))
    trips = d.pick([1, 1, 0, 2, 2, 2, 3, 4, 6])
    limit = wrapped(values[trips] + d.pick([0, 0, 0, 1, -1, 2, -2]))
    going = {way: [test(value, limit) for value in values] for way, test in _TESTS.items()}
    ending = [way for way in ("LT", "LT", "LE", "GE", *_TESTS) if not all(going[way])]
    direction = d.pick([way for way in ending if going[way][0] or not trips] or ending)
    return _Course(values[0], direction, limit, advance, stride)


@grouped
def _condition(
    d: Draft, state: Shape, course: _Course, counter_at: int, limit_at: int | None
) -> Computation:
    b = Builder("condition")
    values = b.parameter(state)
    counter = b.element(values, counter_at)
    if limit_at is None:
        limit = b.constant(course.limit, counter.shape.type)
    else:
        limit = b.element(values, limit_at)
    if d.chance(0.35):
        going = b.compare(limit, _MIRRORED[course.direction], counter)
    else:
        going = b.compare(counter, course.direction, limit)
    if d.chance(0.1):  # A second way out.
        stop = b.constant(d.integer(0, 4), counter.shape.type)
        b.op("and", going, b.compare(counter, d.pick(["NE", "LT"]), stop))
    return b.build()


def _row_by_row(body: Draft, counter: Instruction, x: Instruction) -> Instruction:
    """Rewrites the row of `x` that the counter picks, as a scan does."""
    b, axis = body.b, body.below(x.shape.rank)
    zero = b.constant(0, counter.shape.type)
    starts = [counter if n == axis else zero for n in range(x.shape.rank)]
    sizes = [1 if n == axis else size for n, size in enumerate(x.shape.dims)]
    row = body.fitted(counter, x.shape.with_dims(sizes))
    if body.chance(0.6):
        source = body.recent(lambda s: s == x.shape) or x
        row = b.op("add", row, b.op("dynamic-slice", source, *starts, dynamic_slice_sizes=sizes))
    return b.op("dynamic-update-slice", x, row, *starts)


@grouped
def _next_values(
    body: Draft, counter: Instruction, carried: list[Instruction]
) -> list[Instruction]:
    results, moving = (
        body.outcome([x.shape for x in carried]),
        body.pick([0.15, 0.15, 0.7]),
    )
    alike = [n for n, x in enumerate(carried) if x.shape == carried[0].shape]
    for n, x in enumerate(carried):
        habit = body.weighted({"any": 9, "sum": 7, "rows": 4})
        if body.chance(moving):  # Values that stay or change places are where buffers go wrong.
            results[n] = body.pick([other for other in carried if other.shape == x.shape])
        elif habit == "sum":  # This makes the result depend on every trip.
            term = body.pick([results[n], body.fitted(counter, x.shape), body.splat(x.shape)])
            results[n] = body.b.op("add", x, term)
        elif habit == "rows" and x.shape.dims and x.shape.size and counter.shape.type.is_integer:
            results[n] = _row_by_row(body, counter, x)
    if len(alike) > 1 and body.chance(0.25):  # A history: each takes the last value of the next.
        for n, following in itertools.pairwise(alike):
            results[n] = carried[following]
    return results


@generates("while")
def _while(d: Draft, opcode: str) -> None:
    if d.depth >= DEEPEST:
        return
    element = d.any_element(_COUNTER_TYPES)
    course, arguments = _course(d, element), some_arguments(d, d.room(1024))
    if d.chance(0.3):
        arguments.append(d.like(Shape(element)))
    if d.chance(0.3):  # Values of one shape can change places.
        arguments.append(d.fresh(arguments[0].shape))

    def number(value: int) -> Instruction:
        return d.given([np.array(value, element.dtype)], constant_share=0.7)

    limits = [number(course.limit)] if d.chance(0.25) else []
    # Like a model's weights: every trip reads them, and nothing does afterwards.
    weights = [computed(d, d.fresh(arguments[0].shape))] if d.chance(0.4) else []
    initial = [number(course.start), *limits, *weights, *arguments]
    order = d.shuffled(range(len(initial))) if d.chance(0.5) else list(range(len(initial)))
    state = d.b.op("tuple", *[initial[n] for n in order])

    body = d.inner("body")
    current = body.b.leaves(body.b.parameter(state.shape))
    counter, *rest = (current[order.index(n)] for n in range(len(order)))
    fixed, carried = rest[: -len(arguments)], rest[-len(arguments) :]
    body.counter = counter if element.is_integer else None
    body.keep(counter, *carried)
    if weights:
        body.keep(body.b.op("add", carried[0], fixed[-1]))
    stepping = [counter, body.b.constant(course.stride, element)]
    stepping = d.shuffled(stepping) if course.advance != "subtract" and d.chance(0.3) else stepping
    advanced = body.b.op(course.advance, *stepping)
    following = [advanced, *fixed, *_next_values(body, counter, carried)]
    loop = d.b.op(
        opcode,
        state,
        condition=_condition(
            d, state.shape, course, order.index(0), order.index(1) if limits else None
        ),
        body=body.finish(body.b.op("tuple", *[following[n] for n in order])),
    )
    if weights:
        d.keep(*[d.b.element(loop, order.index(n)) for n in range(len(fixed) + 1, len(order))])
    else:
        d.keep_some(loop)
