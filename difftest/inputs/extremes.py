"""Values that ordinary draws lack: large, tiny, equal and non-finite ones, and a type's limits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir import ElementType, Shape
from ...ir.types import BF16, F16, F32, PRED
from ...ref.numerics import Array, convert, native, type_of, widest
from .arguments import made_up_array
from .ranges import ValueRange
from .roles import Role

EXTREME_STYLES = {
    "spread": "larger floats, integers of both signs, and long loops",
    "special": "a few NaNs and infinities",
    "tiny": "tiny floats",
    "huge": "large floats and integers",
    "limits": "values from the whole range of each type, and the module's own constants",
    "ties": "many equal values, and zeros of both signs",
    "infinite": "a few infinities",
}
NON_FINITE_STYLES = ("special", "infinite")
_LONG_LOOPS = (19, 21, 27, 35)
_MOST_AT_ONCE = 1 << 20
_FLOATS = (BF16, F16, F32)
Generator = np.random.Generator


@dataclass(frozen=True)
class ArgumentArray:
    """One array of the arguments, with what the module does to it."""

    shape: Shape
    role: Role
    constants: Sequence[float]
    """The scalars of the module, and the ends of the ranges in `thresholds`."""
    thresholds: Sequence[ValueRange]
    """What the module compares it with, perhaps after some arithmetic."""
    steers_loop: bool
    is_held: bool
    """The module promises something of it, so it gets only ordinary values."""
    is_shared: bool
    """Every device must get the same value."""


def _chosen(generator: Generator, pool: Sequence[Any], dims: tuple[int, ...], dtype: Any) -> Array:
    """Draw from a pool so that every member appears once before any appears twice."""
    count = math.prod(dims)
    order = np.resize(generator.permutation(len(pool)), count)
    return np.array(pool, dtype)[generator.permutation(order)].reshape(dims)


def _wrapped(values: Sequence[int], element: ElementType) -> list[int]:
    low, high = element.limits
    return list(dict.fromkeys((n - low) % (high - low + 1) + low for n in values))


def _near_ties(generator: Generator, element: ElementType) -> list[int]:
    """Integers just beside the midpoint of two floats, where rounding twice goes wrong."""
    found = []
    for bits in (int(x.finfo.nmant) + 1 for x in _FLOATS):
        if (room := element.bits - bits - 2) > 1:
            odd = int(generator.integers(1 << bits - 1, 1 << bits)) * 2 + 1
            found += [(odd << room) + 1, (odd << room) - 1, (odd - 2 << room) + 1]
    return found


def _whole_constants(array: ArgumentArray) -> list[int]:
    low, high = array.shape.type.limits
    limit = [] if array.role.limit is None else [array.role.limit - 1, array.role.limit]
    own = [int(x) for x in (*limit, *array.constants) if low <= x <= high]
    return [n + step for n in own for step in (0, -1, 1)]


def _integers(generator: Generator, array: ArgumentArray, style: str) -> Array | None:
    element, dims = array.shape.type, array.shape.dims
    low, high = element.limits
    wide = np.int64 if low else np.uint64

    def uniform(least: float, most: float) -> Array:
        least, most = (int(min(max(end, low), high)) for end in (least, most))
        return np.asarray(generator.integers(least, most, dims, wide, endpoint=True))

    if array.steers_loop and array.shape.is_scalar:
        pool = _LONG_LOOPS if style in ("spread", "huge") else (0, 1, 2, 3, 9)
        return _chosen(generator, [min(n, high) for n in pool], dims, wide)
    if style == "ties":
        return uniform(0, 1) * wide(min(high, generator.integers(1, 6)))
    if style == "limits":
        edges = [0, 1, -1, 2, low, low + 1, high - 1, high, high // 2 + 1, element.bits, 64, 65]
        pools = [edges, _whole_constants(array) or edges]
        a, b = (_chosen(generator, _wrapped(pool, element), dims, wide) for pool in pools)
        return np.where(generator.random(dims) < 0.6, a, b)
    if array.role.limit is not None:
        return uniform(-array.role.limit, 2 * array.role.limit) if style == "huge" else None
    if style == "huge":
        ties = _chosen(generator, _near_ties(generator, element) or [high], dims, wide)
        return np.where(generator.random(dims) < 0.5, uniform(low, high), ties)
    spans = [x for x in array.thresholds if x.low < x.high < math.inf]
    if style == "spread" and spans:  # A label is compared with an iota, and needs all its values.
        span = spans[generator.integers(len(spans))]
        return _chosen(
            generator,
            _wrapped(
                range(
                    int(span.high), max(int(span.high) - (1 << 16), int(max(span.low, low))) - 1, -1
                ),
                element,
            )
            or [0],
            dims,
            wide,
        )
    most = {"spread": 1000, "special": 100, "infinite": 1 << 16, "tiny": 8}[style]
    return uniform(-most, most)


def _special_floats(array: ArgumentArray) -> list[float]:
    info = array.shape.type.finfo
    sizes = [0.0, 1.0, info.max, info.smallest_normal, info.smallest_subnormal, 0.5, 1.5, 2.5]
    return [sign * float(x) for x in sizes for sign in (1, -1)]


def _with_non_finite(generator: Generator, x: Array, style: str) -> Array:
    """Only a few elements are replaced, so that much of the result may stay finite."""
    infinities = generator.permutation([np.inf, -np.inf])
    pool = [np.nan, *infinities] if style == "special" else infinities
    count = generator.integers(1, 1 + min(len(pool), (x.size + 1) // 2))
    x.reshape(-1)[generator.choice(x.size, count, replace=False)] = pool[:count]
    return x


def _reals(generator: Generator, array: ArgumentArray, style: str, variant: int, x: Array) -> Array:
    """`x` has ordinary values, which the result may keep in part."""
    info, dims = array.shape.type.finfo, x.shape
    if style == "spread":
        return x * (generator.uniform(2, 12) if variant else 6)
    if style in ("tiny", "huge"):
        # The first variant stays where squares neither overflow nor vanish.
        bits = min(info.maxexp / 2 - 2, 9) if not variant else info.maxexp * generator.random() ** 2
        return x * 2.0 ** (max(bits, 1) * (1 if style == "huge" else -1))
    if style in NON_FINITE_STYLES:
        return _with_non_finite(generator, x, style)
    constants = [c for c in array.constants if abs(c) <= float(info.max)]
    if style == "ties":
        return _chosen(
            generator,
            [0.0, -0.0, 1.0, -0.0, *constants[:2]][: 2 + 2 * generator.integers(3)],
            dims,
            float,
        )
    scattered = np.sign(x) * 2.0 ** np.asarray(
        generator.uniform(info.minexp, info.maxexp - 1, dims) / generator.choice([1, 4])
    )
    special = _chosen(generator, _special_floats(array) + constants, dims, float)
    return np.where(generator.random(dims) < 0.5, scattered, special)


def _in_type(values: Array, element: ElementType) -> Array:
    """Finite values stay finite."""
    if element.is_float:
        most = float(element.finfo.max)
        values = np.where(np.isfinite(values), np.clip(values, -most, most), values)
        values = np.abs(values) if element.name.endswith("fnu") else values
    return np.asarray(convert(np.asarray(values), element))


@np.errstate(all="ignore")
def styled(generator: Generator, array: ArgumentArray, style: str, variant: int) -> Any:
    """An array in one of `EXTREME_STYLES`. Variants after the first vary more."""
    element, role = array.shape.type, array.role
    ordinary = made_up_array(generator, array.shape, "normal", role)
    is_start = role.counts_up and array.steers_loop and element.is_integer
    if ordinary is None or array.is_held or is_start or not ordinary.size:
        return ordinary
    if element is PRED:
        return np.asarray(
            generator.random(array.shape.dims) < {"tiny": 0, "huge": 1}.get(style, 0.5)
        )
    if element.is_integer:
        values = _integers(generator, array, style)
        return ordinary if values is None else np.asarray(values).astype(element.dtype)
    # A NaN or a scale in one array alone shows more, and a NaN in a scalar spoils everything.
    may_stay = variant or (style in NON_FINITE_STYLES and array.shape.is_scalar)
    if may_stay and generator.random() < 0.35:
        return ordinary
    # Working in pieces keeps the copies in f64 small.
    values = np.array(ordinary).reshape(-1)
    del ordinary
    for start in range(0, values.size, _MOST_AT_ONCE):
        piece = values[start : start + _MOST_AT_ONCE]
        for part in (np.real(piece), np.imag(piece)) if element.is_complex else (piece,):
            reals = _reals(generator, array, style, variant, np.array(widest(part)))
            part[...] = _in_type(reals, element.component)
    return values.reshape(array.shape.dims)


@np.errstate(all="ignore")
def changed(x: Array, change: Callable[[Array], Any], place: int | None = None) -> Array:
    """Apply a function of floats to all of an array, or to one element, and keep its type."""
    element, values = type_of(x), widest(native(x))
    wanted = np.broadcast_to(change(values), x.shape)
    wanted = _in_type(
        wanted if element.is_float or element.is_complex else np.rint(wanted), element
    )
    if place is None:
        return np.array(wanted)
    result = np.array(x)
    result.flat[place % x.size] = wanted.flat[place % x.size]
    return result


def mutated(generator: Generator, array: ArgumentArray, x: Array, hints: Sequence[float]) -> Array:
    """A random change to an array. `hints` are values that it might have to equal."""
    kind, value = generator.integers(10), generator.choice([0, 1, *hints, *hints])
    if kind < 2 or array.is_held:
        style = generator.choice([*EXTREME_STYLES, "special"])
        return styled(generator, array, str(style), int(generator.integers(2)))
    if array.shape.type is PRED:
        return np.asarray(generator.random(x.shape) < generator.choice([0, 0.5, 1]))
    factor = 10.0 ** generator.choice([-30, -12, -6, -3, -1, 1, 2, 3, 6, 12])
    some = generator.random(x.shape) < 0.3
    changes: list[Callable[[Array], Any]] = [
        lambda v: v * factor,
        lambda v: v * factor,
        lambda v: np.abs(v) * (1 if factor > 1 else -1),
        np.negative,
        lambda v: value,
        lambda v: np.where(some, value, v),
        lambda v: v + value,
        lambda v: v.flat[0],
    ]
    is_single = generator.random() < 0.2
    return changed(x, changes[kind - 2], int(generator.integers(x.size)) if is_single else None)
