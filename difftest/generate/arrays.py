"""Draws the contents of arrays."""

import random

import numpy as np

from ...ir import Shape
from ...ir.types import PRED, ElementType
from ...ref.numerics import Array, convert, make_complex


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
        127.5,
        2.0**31,
        2.0**63,
        65520.0,
    ]
    return [sign * v for v in (0.0, 0.0, 1.0, np.inf, np.nan, *edges, *ties) for sign in (1, -1)]


def _special_integers(element: ElementType) -> list[int]:
    least, greatest = element.limits
    near = [
        0,
        1,
        -1,
        2,
        least,
        least + 1,
        greatest,
        greatest - 1,
        greatest // 2 + 1,
        element.bits - 1,
        element.bits,
        (1 << 24) + 1,
    ]
    return [v for v in near if least <= v <= greatest]


def _floats(
    generator: np.random.Generator, style: str, element: ElementType, dims: tuple[int, ...]
) -> Array:
    values = {
        "whole": lambda: generator.integers(-4, 5, dims),
        "halves": lambda: generator.integers(-12, 13, dims) / 4,
        "positive": lambda: generator.uniform(0.1, 2, dims),
        "unit": lambda: generator.uniform(-1, 1, dims),
        "wide": lambda: generator.standard_normal(dims) * 2.0 ** generator.integers(-12, 13, dims),
    }.get(style, lambda: generator.standard_normal(dims))()
    if style == "special":
        values = np.where(
            generator.random(dims) < 0.3, generator.choice(_special_floats(element), dims), values
        )
    if element.name.endswith("fnu"):
        values = np.abs(values) + (values == 0)
    return convert(np.asarray(values, np.float64), element)


def draw_array(source: random.Random, shape: Shape, special: bool) -> Array:
    """`special` lets in NaNs, infinities, signed zeros, ties and the ends of the type's range."""
    generator, element, dims = np.random.default_rng(source.getrandbits(64)), shape.type, shape.dims
    style = source.choice(
        [
            "whole",
            "whole",
            "halves",
            "normal",
            "normal",
            "positive",
            "unit",
            "wide",
            *["special"] * 4 * special,
        ]
    )
    with np.errstate(all="ignore"):
        if element is PRED:
            return np.asarray(generator.random(dims) < source.choice([0.1, 0.5, 0.9]))
        if element.is_complex:
            return make_complex(
                *(_floats(generator, style, element.component, dims) for _ in range(2))
            )
        if element.is_float:
            return _floats(generator, style, element, dims)
    (least, greatest), wide = element.limits, np.int64 if element.kind == "signed" else np.uint64
    reach = {"wide": 1 << 64, "normal": 100}.get(style, 5)
    values = generator.integers(max(least, -reach), min(greatest, reach), dims, wide, endpoint=True)
    if style == "special":
        values = np.where(
            generator.random(dims) < 0.5,
            generator.choice(np.array(_special_integers(element), wide), dims),
            values,
        )
    return np.asarray(values).astype(element.dtype)


def draw_indices(source: random.Random, shape: Shape, limit: int) -> Array:
    """Mostly in [0, limit], with some just outside it and some at the ends of the type."""
    least, greatest = shape.type.limits
    odd = [-1, -2, limit + 1, limit + 3, least, greatest, greatest // 2 + 1, 1 << 32]
    share = source.choice([0, 0.1, 0.4])
    values = [
        source.choice(odd) if source.random() < share else source.randint(0, limit)
        for _ in range(shape.size)
    ]
    wide = np.int64 if least else np.uint64
    return (
        np.array([min(max(v, least), greatest) for v in values], wide)
        .astype(shape.type.dtype)
        .reshape(shape.dims)
    )
