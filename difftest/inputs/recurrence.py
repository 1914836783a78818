"""Tells a fault from the flips of rounding in an integer result, by where they land."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...ir.values import flatten
from ...ref.numerics import Array
from .liveliness import is_floating

_TIMES = 3
_MOST_DIFFERING = 0.05


@dataclass
class Recurrence:
    """Rounding flips other elements on each draw. A fault keeps to the same ones."""

    _places: dict[tuple[int, int], Array] = field(default_factory=dict)

    def is_seen_in(self, results: Sequence[Any], reference: Sequence[Any]) -> bool:
        """Count the differences of one more draw, and say whether one has now recurred."""
        is_seen = False
        for device, pair in enumerate(zip(results, reference, strict=False)):
            for n, (actual, wanted) in enumerate(zip(*map(flatten, pair), strict=False)):
                if wanted is None or is_floating(wanted) or np.shape(actual) != wanted.shape:
                    continue
                places = np.flatnonzero(actual != wanted)
                if 0 < places.size <= _MOST_DIFFERING * wanted.size:
                    earlier = self._places.get((device, n), places[:0])
                    self._places[device, n] = every = np.concatenate([earlier, places])
                    is_seen |= bool(np.unique(every, return_counts=True)[1].max() >= _TIMES)
        return is_seen
