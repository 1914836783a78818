"""The typed draws of which every generated thing is made.

Each draw has a simplest answer, which is what a shrinker moves it towards. Odds say only how likely
an answer is, never what it means, so the same answers give the same module under any steering.
"""

import contextlib
import functools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
Odds = Mapping[int, float]

ODDS_BYTES = 4
_SEEDS = 1 << 20
_MOST_PERMUTED_AT_ONCE = 5
_UNGROUPED = contextlib.nullcontext()


class Choices(ABC):
    may_shrink = False
    odds: random.Random
    """This may only choose the odds of draws, never an answer."""

    @abstractmethod
    def chance(self, probability: float) -> bool:
        """Draws a boolean, which shrinks towards False."""

    @abstractmethod
    def below(self, count: int, odds: Odds | None = None) -> int:
        """Draws a number that shrinks towards 0. One that `odds` leaves out is still valid."""

    def group(self) -> contextlib.AbstractContextManager[None]:
        """Groups draws, so that later draws keep their meaning however many the group takes."""
        return _UNGROUPED

    def late_group(self) -> contextlib.AbstractContextManager[None]:
        """Makes a group that the shrinker leaves until it has tried the others."""
        return self.group()

    def more(self, probability: float) -> bool:
        """Draws whether another group follows. If none does, the enclosing group ends."""
        return self.chance(probability)

    def usually(self, probability: float) -> bool:
        """Draws a boolean, which shrinks towards True."""
        return not self.chance(1 - probability)

    def integer(self, least: int, most: int) -> int:
        """Draws an integer from an inclusive range, which shrinks towards 0."""
        n = self.below(most - least + 1)
        if least >= 0 or most <= 0:
            return least + n if least >= 0 else most - n
        reach = min(-least, most)
        if n <= 2 * reach:
            return (n + 1) // 2 if n % 2 else -n // 2
        return n - reach if most > reach else reach - n

    def pick(self, options: Sequence[T]) -> T:
        """Draws one of the options, and shrinks towards the first."""
        return options[self.below(len(options))]

    def weighted(self, weights: Mapping[T, float]) -> T:
        """Draws an option by its weight. If all weights are 0, the options are equally likely."""
        odds = {n: weight for n, weight in enumerate(weights.values()) if weight}
        return list(weights)[self.below(len(weights), odds or None)]

    def shuffled(self, items: Iterable[T]) -> list[T]:
        """Draws a permutation, which shrinks towards the original order."""
        rest = list(items)
        if len(rest) > _MOST_PERMUTED_AT_ONCE:
            with self.group():
                return [rest.pop(self.below(len(rest))) for _ in range(len(rest))]
        number, order = self.below(math.factorial(len(rest))), []
        while rest:
            place, number = divmod(number, math.factorial(len(rest) - 1))
            order.append(rest.pop(place))
        return order

    def subset(self, items: Iterable[T], probability: float = 0.5) -> list[T]:
        with self.group():
            return [item for item in items if self.chance(probability)]

    def generator(self) -> np.random.Generator:
        """Draws a seeded generator for an array's contents, which Hypothesis could not hold."""
        return np.random.default_rng(self.below(_SEEDS))


def grouped(function: Function) -> Function:
    """Makes one group of the draws of a function whose first argument is, or has, `Choices`."""

    @functools.wraps(function)
    def within_a_group(owner: Any, *args: Any, **kwargs: Any) -> Any:
        with owner.group():
            return function(owner, *args, **kwargs)

    return cast(Function, within_a_group)


class SeededChoices(Choices):
    """Follows the odds exactly, and keeps no record."""

    def __init__(self, seed: int | str) -> None:
        self.source = random.Random(seed)
        self.odds_seed = self.source.randbytes(ODDS_BYTES)
        self.odds = random.Random(self.odds_seed)

    def chance(self, probability: float) -> bool:
        return probability >= 1 or (probability > 0 and self.source.random() < probability)

    def below(self, count: int, odds: Odds | None = None) -> int:
        if not odds:
            return self.source.randrange(count) if count > 1 else 0
        if len(odds) == 1:
            return next(iter(odds))
        numbers = sorted(odds)  # Hypothesis may hand on an equal table in another order.
        return self.source.choices(numbers, [odds[n] for n in numbers])[0]
