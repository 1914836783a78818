"""How much a result says about the code that computed it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.values import flatten
from ...ref.numerics import Array, native, type_of

LIVELY_ENOUGH = 0.25
_SAMPLE = 4096


def liveliness(x: Array) -> float:
    """The share of the elements that are not zero, saturated or NaN. Elements that are not finite
    also count against the rest, since they spread."""
    values = native(x.flat[:: max(1, x.size // _SAMPLE) | 1])
    finite = values[np.isfinite(values)]
    kinds, counts = np.unique(finite, return_counts=True)
    is_dead = (kinds == 0) | ((counts > 1) & (counts == counts.max(initial=0)))
    if not (kinds != 0).any():
        return 0.0 if values.size else 1.0
    return max(counts[~is_dead].sum(), 0.5) / values.size * (finite.size / values.size) ** 4


def varying_arrays(results: Sequence[Any], sources: Sequence[int]) -> dict[int, list[Array]]:
    """Return every device's values of each result array that the arguments can affect."""
    columns = enumerate(zip(*map(flatten, results), strict=True))
    return {n: list(own) for n, own in columns if sources[n] and own[0] is not None}


def is_floating(x: Array) -> bool:
    return type_of(x).is_float or type_of(x).is_complex


def scores(arrays: dict[int, list[Array]]) -> dict[int, float]:
    return {n: max(map(liveliness, own)) for n, own in arrays.items() if is_floating(own[0])}


def merit(scored: dict[int, float]) -> float:
    return float(np.log(np.minimum([*scored.values(), LIVELY_ENOUGH], LIVELY_ENOUGH) + 1e-9).sum())


def signs_of_life(own: Sequence[Array]) -> set[Any]:
    """Two distinct signs show that an array is computed, and is not a constant.

    A float other than zero that is finite counts as two. Each value of an integer counts as one.
    """
    if is_floating(own[0]):
        is_alive = any((np.isfinite(x) & (x != 0)).any() for x in map(native, own))
        return {"finite", "not zero"} if is_alive else set()
    return {end.item() for x in map(native, own) if x.size for end in (x.min(), x.max())}
