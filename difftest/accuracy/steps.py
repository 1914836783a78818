"""What a shadow run keeps of each array and each step."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...ir import Instruction
from ...ref.interpreter import Trips
from ...ref.numerics import Array, type_of, widest
from ..bounds.interval import is_inexact
from ..evidence.measures import error_of, norm

HUGE = 1e100
"""The distance of a NaN or an infinity from anything else. Its square is still finite."""

_MASK = 5e3
_STEP_BYTES = 1024
"""What Python's own objects take for one step."""
_numbers = itertools.count()


def gap(x: Array, truth: Array) -> Array:
    """`x - truth`, and for integers 1 where they differ."""
    if not is_inexact(type_of(truth)):
        return np.asarray(x != truth, np.float64)
    x, truth = widest(x), widest(truth)
    apart = np.asarray(x - truth)
    if not np.abs(apart).max(initial=0) < HUGE:
        is_same = (x == truth) | (np.isnan(x) & np.isnan(truth))
        apart = np.where(is_same, 0, np.where(np.abs(apart) < HUGE, apart, HUGE))
    return apart


def unmasked(truth: Array) -> Any:
    """Return which elements count. The large negative values of a mask would dwarf the rest."""
    lowest = truth.min(initial=0, where=np.isfinite(truth)) if truth.dtype == np.float64 else 0
    if lowest > -_MASK:
        return True
    is_rest = ~(truth < lowest / 2)
    largest = np.abs(truth).max(initial=0, where=is_rest & np.isfinite(truth))
    return is_rest if 0 < largest < -lowest / 100 else True


def size_of(truth: Array) -> float:
    return norm(truth if (counted := unmasked(truth)) is True else truth[counted])


def unmasked_error(x: Array, truth: Array, size: float | None = None) -> float:
    """Return `error_of` an array against its value in f64, leaving out what a mask covers."""
    if not is_inexact(type_of(truth)):
        return error_of(x, truth)
    x, truth = widest(x), widest(truth)
    if (counted := unmasked(truth)) is not True:
        x, size = np.where(counted | ~np.isfinite(x), x, truth), size or size_of(truth)
    return error_of(x, truth, size)


def inner(a: Array, b: Array) -> float:
    return float(np.vdot(a, b).real)


def products(a: Any, b: Any) -> Array:
    """The terms of `inner`."""
    return np.asarray(np.real(np.conj(a) * b))


@dataclass(eq=False)
class Shadowed:
    value: Any
    shadow: Any = None
    """What a run in f64 has in its place, unless that is the same."""
    unrounded: "Shadowed | None" = None
    """What a backend that keeps excess precision may hand on instead."""
    error: float = 0.0
    depth: int = 0
    number: int = field(default_factory=lambda: next(_numbers))

    @property
    def truth(self) -> Any:
        return self.value if self.shadow is None else self.shadow

    @property
    def gap(self) -> Array:
        return gap(self.value, self.truth)


class Evaluation(NamedTuple):
    """One evaluation of an instruction. Each list has an entry for each leaf."""

    op: Instruction
    trips: Trips
    operands: Sequence[Shadowed]
    results: Sequence[Shadowed]
    exact: Sequence[Any]
    """Worked out in f64, but from the operands that it really had."""
    evaluate: Callable[[Sequence[Any]], Sequence[Any]] | None
    """Evaluates the op in f64 on other operands. It is None if other devices would have to take
    part."""

    @property
    def nbytes(self) -> int:
        arrays = [*self.exact, *(y for x in self.results for y in (x.value, x.shadow))]
        # An operand that has an error is counted with the step that made it.
        arrays += [x.value for x in self.operands if x.shadow is None]
        return _STEP_BYTES + sum(x.nbytes for x in arrays if x is not None)
