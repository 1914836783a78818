"""Bounds on sums, products and extremes that hold whatever order the terms are combined in."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import Computation
from ...ir.types import F64, PRED, ElementType
from ...ref.numerics import Array, convert, native, widest
from ...ref.scalar import MONOIDS
from .interval import (
    Interval,
    around,
    join,
    not_a_number,
    rounded,
    spacing,
    unit_roundoff,
    unknown,
    unless,
    where,
    working_type,
)
from .profile import Profile

Fold = Callable[[str, Sequence[Array]], Array]
"""Combines, with the named op, the elements of some operands that make up each result."""


def monoids_of(reducer: Computation) -> list[tuple[str, bool]] | None:
    """Return each result's op, and whether conversions around it round every step."""

    roots = reducer.root.operands if reducer.root.opcode == "tuple" else [reducer.root]
    found = []
    for n, root in enumerate(roots):
        wrapped = (
            root.opcode == "convert"
            and root.shape.type.is_float
            and root.operands[0].shape.type.bits > root.shape.type.bits
        )
        core = root.operands[0] if wrapped else root
        inputs = {x.operands[0] if wrapped and x.opcode == "convert" else x for x in core.operands}
        if core.opcode not in MONOIDS or inputs != set(reducer.parameters[n :: len(roots)]):
            return None
        found.append((core.opcode, wrapped))
    return found


def _counter(
    fold: Fold, terms: Sequence[Interval]
) -> Callable[[Callable[[Interval], Array]], Array]:
    return lambda measure: fold("add", [np.asarray(measure(x), np.float64) for x in terms])


def of_partial_sums(
    profile: Profile, element: ElementType, accumulator: ElementType, size: Array
) -> Any:
    """Return the further error when parts of a sum are stored and added in a narrower type."""
    if partial_type(profile, element, accumulator) is accumulator:
        return 0
    tiny = float(element.finfo.smallest_subnormal) * (size > 0)
    return profile.partial_sums * (unit_roundoff(element) * size + tiny)


def partial_type(profile: Profile, element: ElementType, accumulator: ElementType) -> ElementType:
    """Return the narrowest type in which a part of a sum or a product may be stored."""
    is_narrower = element.is_float and element.bits < accumulator.bits
    return element if profile.partial_sums and is_narrower else accumulator


def _sum(
    fold: Fold, terms: Sequence[Interval], accumulator: ElementType, profile: Profile
) -> Interval:
    element, total, info = terms[0].type, _counter(fold, terms), accumulator.finfo

    def finite(end: Array) -> Array:
        return np.where(np.isfinite(end), end, 0)

    size = total(lambda x: np.maximum(np.abs(finite(x.low)), np.abs(finite(x.high))))
    count = total(lambda x: x.magnitude != 0)
    # Jeannerod and Rump: any order of n terms errs by at most (n - 1) u Σ|term|.
    steps = np.maximum(count - 1, 0)
    drift = steps * (unit_roundoff(accumulator) + 2 * unit_roundoff(F64))
    # No partial sum outgrows the terms of one sign, except by the error so far. Each is off by half
    # its ULP at most, and the last rounding is added below.
    one_sign = np.maximum(
        total(lambda x: np.maximum(finite(x.high), 0)),
        total(lambda x: np.maximum(-finite(x.low), 0)),
    )
    inner_steps = np.maximum(steps - (accumulator is element), 0)
    by_ulps = inner_steps * spacing(one_sign + drift * size, accumulator) / 2
    error = np.minimum(drift * size, by_ulps + 2 * count * unit_roundoff(F64) * size)
    # If every term is on a grid so coarse that no partial sum outgrows the significand, none
    # rounds.
    largest = size[np.isfinite(size)].max(initial=0)
    grid = max(
        2.0 ** (min(np.frexp(largest)[1], 1023) - info.nmant - 1), float(info.smallest_subnormal)
    )
    off_grid = total(lambda x: (x.low != x.high) | (np.fmod(finite(x.low), grid) != 0))
    error = np.where(off_grid == 0, 0, error) + of_partial_sums(profile, element, accumulator, size)
    if profile.flushes_subnormals:
        tiny = float(working_type(accumulator).finfo.smallest_normal)

        def may_leave_a_subnormal(x: Interval) -> Array:
            least = np.minimum(np.abs(x.low), np.abs(x.high))
            return (x.magnitude != 0) & ~(least > tiny * 2.0**60) | (x.low * x.high < 0)

        error = error + np.where(total(may_leave_a_subnormal) > 0, 2 * count * tiny, 0)
    low, high = total(lambda x: finite(x.low)) - error, total(lambda x: finite(x.high)) + error
    may_fall, may_rise = (
        total(lambda x: x.low == -np.inf) > 0,
        total(lambda x: x.high == np.inf) > 0,
    )
    falls, rises = total(lambda x: x.high == -np.inf) > 0, total(lambda x: x.low == np.inf) > 0
    low, high = (
        np.where(rises, np.inf, np.where(may_fall, -np.inf, low)),
        np.where(falls, -np.inf, np.where(may_rise, np.inf, high)),
    )
    nan = (total(lambda x: x.nan) > 0) | (may_fall & may_rise)
    result = rounded(element, low, high, nan, not profile.rounds_each_op)
    half_open = total(lambda x: np.isinf(x.magnitude) & (x.low != x.high)) > 0
    most = float(partial_type(profile, element, accumulator).finfo.max)
    result = unless(half_open | ~(size + error <= most), result)
    return where(
        (total(lambda x: x.must_be_nan) > 0) | (falls & rises & (size <= float(info.max))),
        not_a_number(element),
        result,
    )


def _product(
    fold: Fold, terms: Sequence[Interval], accumulator: ElementType, outward: bool
) -> Interval:
    element, total, info = terms[0].type, _counter(fold, terms), accumulator.finfo
    balls = {id(x): x.ball() for x in terms}

    def bound(x: Interval) -> Array:
        return np.abs(balls[id(x)][0]) + balls[id(x)][1]

    def scale(x: Interval) -> Array:
        return np.log2(np.where(bound(x) > 0, bound(x), 1))

    centre = fold("multiply", [balls[id(x)][0] for x in terms])
    largest, steps = fold("multiply", list(map(bound, terms))), total(lambda x: np.ones(x.shape))
    growth = np.expm1(
        steps
        * (3 if element.is_complex else 1)
        * (unit_roundoff(accumulator) + 4 * unit_roundoff(F64))
    )
    radius = np.maximum(largest - np.abs(centre), 0) + largest * growth
    in_range = (
        total(lambda x: np.maximum(scale(x), 0)) + np.log2(1 + growth) < info.maxexp - 2
    ) & (
        total(lambda x: np.minimum(scale(x), 0))
        > info.minexp + 2 * info.nmant * element.is_complex + 2
    )
    return unless(
        ~in_range | (total(lambda x: ~x.is_finite) > 0), around(element, centre, radius, outward)
    )


def combined(
    opcode: str,
    fold: Fold,
    terms: Sequence[Interval],
    accumulator: ElementType,
    profile: Profile,
) -> Interval:
    element, total = terms[0].type, _counter(fold, terms)
    if element.is_complex and opcode in ("maximum", "minimum"):
        return _complex_extreme(opcode, fold, terms)
    if element.is_complex and opcode == "add":
        real, imag = (
            _sum(fold, parts, accumulator.component, profile)
            for parts in zip(*(x.parts for x in terms), strict=True)
        )
        return join(real, imag, element)
    if terms[0].is_inexact_type and opcode in ("add", "multiply"):
        stored = partial_type(profile, element, accumulator)
        return (
            _sum(fold, terms, accumulator, profile)
            if opcode == "add"
            else _product(fold, terms, stored, not profile.rounds_each_op)
        )
    low, high = (fold(opcode, [x.planes[n] for x in terms]) for n in range(2))
    if element.is_float:
        return rounded(
            element, widest(low), widest(high), total(lambda x: x.nan) > 0, outward=False
        )
    result = Interval(
        element,
        native(convert(low, element)),
        native(convert(high, element)),
        np.zeros(low.shape, bool),
    )
    if opcode in ("maximum", "minimum") or (element is PRED and opcode != "xor"):
        return result
    return unless(total(lambda x: ~x.is_point) > 0, result)


def _complex_extreme(opcode: str, fold: Fold, terms: Sequence[Interval]) -> Interval:
    """HLO leaves open which complex number wins among those that tie in their real parts."""
    element, value = terms[0].type, fold(opcode, [x.low for x in terms])
    other = fold(opcode, [x.low.conj() for x in terms]).conj()
    doubtful = _counter(fold, terms)(lambda x: (x.low != x.high) | x.nan) > 0
    nan = np.zeros(value.shape, bool)
    real, imag = (
        rounded(element.component, np.minimum(*ends), np.maximum(*ends), nan, outward=False)
        for ends in ((value.real, other.real), (value.imag, other.imag))
    )
    return where(doubtful, unknown(element), join(real, imag, element))
