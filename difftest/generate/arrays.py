"""Draws the contents of arrays."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from ...ir import Shape
from ...ir.types import PRED, ElementType
from ...ref.numerics import Array, convert, make_complex
from .choices import Choices, grouped
from .spelling import spelled_out

_PLAIN = {"whole": 3, "halves": 1, "positive": 1, "negative": 1, "unit": 1, "normal": 2, "wide": 1}
_SPECIAL = {"few": 3, "ties": 3, "full range": 3, "one special": 3, "special": 9, "all special": 3}
_STYLES = {
    False: {"counting": 0} | _PLAIN | dict.fromkeys(_SPECIAL, 0),
    True: {"counting": 0} | _PLAIN | _SPECIAL,
}
"""The simplest values count from 1, since zeros would hide most faults."""
_LONGEST_COUNT = 9
_SPECIAL_SHARES = {"special": 0.35, "all special": 0.9, "one special": 0.04}


@cache
def _special_floats(element: ElementType) -> list[float]:
    info = element.finfo
    edges = [
        float(v)
        for v in (
            info.max,
            info.smallest_normal,
            info.smallest_subnormal,
            1 + float(info.eps),
            1 - float(info.eps) / 2,
        )
    ]
    ties = [
        0.5,
        1.5,
        2.5,
        1 + 2.0**-8,
        1 + 2.0**-11,
        1 + 3 * 2.0**-4,
        *(1 + 2.0**-kept + float(info.eps) for kept in (3, 4, 8, 11)),  # Just past a tie.
        127.5,
        2.0**31,
        2.0**63,
        65520.0,
        2.0**24 + 1,
        2.0**32,
        0.5 - float(info.eps) / 4,
        1 / float(info.eps) + 1,
        float(info.max) / 2,
        float(info.max) ** 0.5 * 2,
        float(info.smallest_normal) ** 0.5 / 2,
        89.0,
    ]
    return [sign * v for v in (*[0.0, np.inf, np.nan] * 4, 1.0, *edges, *ties) for sign in (1, -1)]


@cache
def _special_integers(element: ElementType) -> list[int]:
    least, greatest = element.limits
    near = [
        0,
        1,
        -1,
        2,
        least,
        least,
        least + 1,
        greatest,
        greatest,
        greatest - 1,
        greatest // 2 + 1,
        element.bits - 1,
        element.bits,
        element.bits + 1,
        -element.bits,
        *(sign * ((1 << n) + step) for n in (7, 8, 24, 32) for step in (0, 1) for sign in (1, -1)),
        (1 << 53) + 1,
        # A tie only once it has been rounded to a wider float, so rounding twice shows.
        *((1 << top) + (1 << top - kept) + 1 for top, kept in ((30, 8), (62, 24))),
    ]
    return [v for v in near if least <= v <= greatest]


def _near_ties(
    generator: np.random.Generator, element: ElementType, dims: tuple[int, ...]
) -> Array:
    """Draws values that are rounding ties of a narrower float, or one ULP beside a tie."""
    kept = generator.choice([1, 2, 3, 7, 10, 23], dims)
    ties = 1 + (2 * generator.integers(0, 2, dims) + 1) * 2.0 ** -(kept + 1.0)
    nudged = ties + generator.integers(-1, 2, dims) * float(element.finfo.eps)
    return nudged * generator.choice([-2, -1, 0.5, 1, 4], dims)


def _counting(dims: tuple[int, ...], top: int) -> Array:
    return (np.arange(math.prod(dims)) % max(top, 1) + min(top, 1)).reshape(dims)


def _floats(
    generator: np.random.Generator, style: str, element: ElementType, dims: tuple[int, ...]
) -> Array:
    def scaled(least: int, greatest: int) -> Array:
        return generator.standard_normal(dims) * 2.0 ** generator.integers(least, greatest, dims)

    values = {
        "counting": lambda: _counting(dims, min(_LONGEST_COUNT, int(element.finfo.max))),
        "whole": lambda: generator.integers(-4, 5, dims),
        "halves": lambda: generator.integers(-12, 13, dims) / 4,
        "positive": lambda: generator.uniform(0.1, 2, dims),
        "negative": lambda: -generator.integers(1, 9, dims),
        "unit": lambda: generator.uniform(-1, 1, dims),
        "wide": lambda: scaled(-12, 13),
        "full range": lambda: scaled(element.finfo.minexp, element.finfo.maxexp - 1),
        "few": lambda: generator.choice([0.0, -0.0, 1, -1], dims),
        "ties": lambda: _near_ties(generator, element, dims),
    }.get(style, lambda: generator.standard_normal(dims))()
    if style in _SPECIAL_SHARES:
        chosen = generator.random(dims) < _SPECIAL_SHARES[style]
        values = np.where(chosen, generator.choice(_special_floats(element), dims), values)
    if element.name.endswith("fnu"):
        values = np.abs(values) + (values == 0)
    return convert(np.asarray(values, np.float64), element)


def _integers(
    generator: np.random.Generator, style: str, element: ElementType, dims: tuple[int, ...]
) -> Array:
    (least, greatest), wide = element.limits, np.int64 if element.kind == "signed" else np.uint64
    if style == "counting":
        return _counting(dims, min(_LONGEST_COUNT, greatest)).astype(element.dtype)
    reach = {"wide": 1 << 64, "full range": 1 << 64, "normal": 100, "few": 1}.get(style, 5)
    low = 0 if style == "positive" else max(least, -reach)
    high = -1 if style == "negative" and least else min(greatest, reach)
    values = generator.integers(low, high, dims, wide, endpoint=True)
    if style in _SPECIAL_SHARES:
        specials = generator.choice(np.array(_special_integers(element), wide), dims)
        values = np.where(generator.random(dims) < _SPECIAL_SHARES[style], specials, values)
    return np.asarray(values).astype(element.dtype)


@grouped
def draw_array(choices: Choices, shape: Shape, special: bool) -> Array:
    """`special` lets in NaNs, infinities, signed zeros, ties and the ends of the type's range."""
    with choices.group():
        style, generator = choices.weighted(_STYLES[special]), choices.generator()
    return spelled_out(choices, _in_style(generator, shape, style))


@grouped
def draw_edges(choices: Choices, shape: Shape) -> Array:
    """Draws an array that is mostly special values and rounding ties."""
    generator, styles = choices.generator(), ("all special", "ties")
    special, ties = (_in_style(generator, shape, style) for style in styles)
    special.reshape(-1)[::3] = ties.reshape(-1)[::3]
    return spelled_out(choices, special)


def _in_style(generator: np.random.Generator, shape: Shape, style: str) -> Array:
    element, dims = shape.type, shape.dims
    with np.errstate(all="ignore"):
        if element is PRED and style == "counting":
            return np.asarray(_counting(dims, 2) == 1)
        if element is PRED:
            return np.asarray(generator.random(dims) < generator.choice([0.1, 0.5, 0.5, 0.9]))
        if element.is_complex:
            return make_complex(
                *(_floats(generator, style, element.component, dims) for _ in range(2))
            )
        return (_floats if element.is_float else _integers)(generator, style, element, dims)


@grouped
def draw_notable(
    choices: Choices, element: ElementType, special: bool, sizes: Sequence[int] = ()
) -> Array:
    """Draws a scalar such as an identity, a power of two, an end of the range or a size."""
    if element is PRED:
        return np.array(choices.chance(0.5))
    is_extreme = choices.chance(0.3 if special else 0.05)
    if element.is_integer:
        power = choices.pick([1, 1, -1]) << choices.below(element.bits)
        usual = [1, 1, 0, 0, 0, -1, -1, 2, 2, -2, 3, -3, 4, 5, 7, 8, power, power, power - 1]
        usual += [size - less for size in sizes[:2] for less in (0, 1)]
        value = choices.pick(_special_integers(element) if is_extreme else usual)
        return np.array(value % (1 << 64), np.uint64).astype(element.dtype)
    usual = [1, 1, 1, 0, 0, 0, -1, -1, 2, 2, -2, -0.0, 0.5, -0.5, 0.25, 3, 4, 0.1, 10]
    value = choices.pick(_special_floats(element) if is_extreme else usual)
    if element.name.endswith("fnu"):
        value = abs(value) or 1
    with np.errstate(all="ignore"):
        return convert(np.array(value, np.float64), element)


@grouped
def draw_indices(choices: Choices, shape: Shape, limit: int) -> Array:
    """Draws indices, mostly in [0, limit], with some just outside and some at the type's ends."""
    (least, greatest), generator = shape.type.limits, choices.generator()
    wide, top = np.int64 if least else np.uint64, min(limit, greatest)
    odd = [-1, -1, -2, -limit, limit + 1, limit + 3, least, greatest, greatest // 2 + 1]
    odd += [1 << 32, (1 << 32) + 1, 1 << 31]
    values = generator.integers(0, top, shape.dims, wide, endpoint=True)
    first = choices.weighted({0: 2, 1: 1, None: 17})
    if first is not None:  # Consecutive, so that the op could be a slice.
        values = np.minimum(np.arange(shape.size) + first, top).astype(wide).reshape(shape.dims)
    outside = generator.choice(
        np.array([min(max(v, least), greatest) for v in odd], wide), shape.dims
    )
    chosen = generator.random(shape.dims) < choices.pick([0, 0.1, 0.4, 0.7])
    return spelled_out(choices, np.where(chosen, outside, values).astype(shape.type.dtype))
