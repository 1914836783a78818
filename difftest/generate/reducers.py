"""Scalar computations for reductions, scatters and collectives."""

import math
from collections.abc import Sequence

import numpy as np

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.types import ElementType
from ...ref.numerics import convert
from .choices import grouped
from .draft import Draft


def monoid_for(d: Draft, element: ElementType) -> str:
    bitwise = [] if element.is_float or element.is_complex else ["and", "or", "xor"]
    return d.pick(
        ["add"] * 4
        + ["multiply"]
        + ["maximum", "minimum"] * (1 if element.is_complex else 2)
        + bitwise
    )


@grouped
def reducer(d: Draft, opcodes: Sequence[str], types: Sequence[ElementType]) -> Computation:
    """Draws a reducer, whose ops are sometimes spelled so that a compiler cannot recognise them."""
    b = Builder("reducer")
    left, right = ([b.parameter(Shape(t)) for t in types] for _ in range(2))
    # The judge could say nothing about floats that share a reducer with such a spelling.
    results, may_disguise = [], not any(t.is_float or t.is_complex for t in types)
    for opcode, element, *pair in zip(opcodes, types, left, right, strict=True):
        x, y = d.shuffled(pair)
        is_free = may_disguise and element.is_integer
        if is_free and opcode in ("maximum", "minimum") and d.chance(0.4):
            results.append(
                b.op("select", b.compare(x, "GE" if opcode == "maximum" else "LT", y), x, y)
            )
        elif is_free and opcode == "add" and len(types) == 1 and d.chance(0.2):
            results.append(b.op("subtract", x, b.op("negate", y)))
        else:
            results.append(b.op(opcode, x, y))
    return b.build(b.one_or_tuple(results))


@grouped
def init_for(d: Draft, opcode: str, element: ElementType) -> Instruction:
    """Draws an initial value, which is usually the op's identity."""
    if d.chance(0.12):
        return d.like(Shape(element))
    value = {"multiply": 1, "maximum": -math.inf, "minimum": math.inf, "and": -1}.get(opcode, 0)
    if element.is_float and "fn" in element.name:
        value = np.clip(value, float(element.finfo.min), float(element.finfo.max))
    with np.errstate(all="ignore"):
        return d.given([convert(np.array(value), element)], constant_share=0.8)


def arg_extreme(d: Draft, value: ElementType, index: ElementType) -> Computation:
    """An argmax or argmin that prefers the first."""
    b = Builder("arg_extreme")
    x, i, y, j = (b.parameter(Shape(t)) for t in (value, index, value, index))
    wins = b.compare(x, d.pick(["GT", "LT"]), y)
    if value.is_float:
        wins = b.op("or", wins, b.compare(x, "NE", x))
    first = b.op("or", wins, b.op("and", b.compare(x, "EQ", y), b.compare(i, "LT", j)))
    return b.build(b.op("tuple", b.op("select", wins, x, y), b.op("select", first, i, j)))
