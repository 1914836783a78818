"""Spells out some elements of an array as draws of their own, so that each can shrink."""

import math

import numpy as np

from ...ir.types import PRED, ElementType
from ...ref.numerics import Array, bits_of, convert, type_of
from .choices import Choices

_MOST_SPELLED = 4
_MOST_PLACES = 1 << 40
_WHOLE = 1 << 24
_NON_FINITE = (math.inf, math.nan)
_FIRST_PATTERN = 2 * (_WHOLE + len(_NON_FINITE))


def _rank(x: Array, element: ElementType) -> int:
    """Ranks a value in the order 0, -0, 1, -1, 2, …, inf, NaN, and then others by their bits."""
    if not element.is_float:
        value = int(x)
        return 2 * abs(value) - (value > 0) if element.kind == "signed" else value
    value = float(x)
    is_negative, size = math.copysign(1, value) < 0, abs(value)
    if not math.isfinite(size):
        return 2 * (_WHOLE + math.isnan(size)) + is_negative
    if size < _WHOLE and size.is_integer():
        return 2 * int(size) + is_negative
    return _FIRST_PATTERN + int(bits_of(x))


def _of_rank(rank: int, element: ElementType) -> Array:
    if not element.is_float:
        value = rank if element.kind != "signed" else (rank + 1) // 2 if rank % 2 else -rank // 2
        least, greatest = element.limits
        return np.array(min(max(value, least), greatest), element.dtype)
    if rank >= _FIRST_PATTERN:
        return np.array(rank - _FIRST_PATTERN, f"u{element.dtype.itemsize}").view(element.dtype)
    size, is_negative = divmod(rank, 2)
    value = float(size) if size < _WHOLE else _NON_FINITE[size - _WHOLE]
    with np.errstate(all="ignore"):
        return convert(np.array(-value if is_negative else value), element)


def _notable_places(flat: Array) -> list[int]:
    """Lists the elements that are likeliest to matter, the likeliest first."""
    if flat.size <= _MOST_SPELLED:
        return list(range(flat.size))
    wide = flat.astype(np.float64)
    finite = np.where(np.isfinite(wide), wide, 0)
    marks = (np.isnan(wide), np.isinf(wide), finite == finite.min(), finite == finite.max())
    return list(dict.fromkeys(int(mark.argmax()) for mark in marks if mark.any()))


def spelled_out(choices: Choices, values: Array) -> Array:
    """Makes some elements draws of their own, which at first always give their present values.

    They stay when the rest is simplified, and wrap around when the array gets smaller.
    """
    if not choices.may_shrink or not values.size:
        return values
    element = type_of(values).component
    flat = np.array(values, order="C").reshape(-1).view(element.dtype)
    count = (1 << element.bits) + (_FIRST_PATTERN if element.is_float else element is not PRED)
    with choices.late_group(), np.errstate(all="ignore"):
        places, spelled = _notable_places(flat), {}
        while choices.more(bool(places)):
            with choices.group():
                likely = places.pop(0) if places else 0
                own = _rank(flat[likely, ...], element)
                rank = choices.below(count, {own: 1})
                place = choices.below(_MOST_PLACES, {likely: 1}) % flat.size
                is_own = rank == own and place == likely  # A NaN has more to it than its rank.
                spelled.setdefault(place, flat[place] if is_own else _of_rank(rank, element))
    for place, value in spelled.items():
        flat[place] = value
    return flat.view(values.dtype).reshape(values.shape)
