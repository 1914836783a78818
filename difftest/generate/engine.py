"""Makes `Choices` of Hypothesis's draws. No other file knows of Hypothesis's engine.

Hypothesis keeps an example as a flat list of draws. A simpler shape takes fewer of them, so every
later draw would then be read as some other: a rank as an opcode, say. So marks go between the
draws, and make a tree of the list. A group that runs out of draws takes the simplest answers, and
one that has some left over skips them.
"""

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NoReturn

from hypothesis import Phase, Verbosity, settings
from hypothesis.internal.conjecture.data import ConjectureData, Status
from hypothesis.internal.conjecture.engine import ConjectureRunner, RunIsComplete
from hypothesis.internal.conjecture.providers import PrimitiveProvider
from hypothesis.internal.escalation import InterestingOrigin
from hypothesis.strategies import SearchStrategy

from ...ir import HloError
from .choices import ODDS_BYTES, Choices, Odds, SeededChoices, T

_NEVER = 1e-12
"""Hypothesis does not replay an answer whose odds are 0."""
_ALWAYS = 1 - _NEVER
_WIDEST = 1 << 72
_GROUP_LABEL = 1
_COARSE_LEVELS = 5
_ENGINE_SETTINGS = settings(
    database=None,
    deadline=None,
    phases=[Phase.shrink],
    verbosity=Verbosity.quiet,
)


class _Mark(Enum):
    DRAW, GROUP, END = range(3)


def _possible(probability: float) -> float:
    return min(max(probability, _NEVER), _ALWAYS)


class _MarkedChoices(Choices):
    """The shrinker is shown the groups down to `levels` deep, and tries each as a whole."""

    may_shrink = True

    def __init__(self, data: ConjectureData, levels: float) -> None:
        self._data, self._levels = data, levels
        # Hypothesis makes each new example differ early on. With much to choose from here, it
        # need not do so by cutting a group short.
        self.odds = random.Random(data.draw_bytes(ODDS_BYTES, ODDS_BYTES))
        self._ahead: _Mark | None = None
        """The mark that has been read but not yet acted on."""

    def _mark(self, of_draw: float, of_group: float) -> _Mark:
        if self._ahead is None:
            if self._data.draw_boolean(of_draw):
                self._ahead = _Mark.DRAW
            else:
                self._ahead = _Mark.GROUP if self._data.draw_boolean(of_group) else _Mark.END
        return self._ahead

    def _has_draw(self) -> bool:
        if found := self._mark(_ALWAYS, _NEVER) is _Mark.DRAW:
            self._ahead = None
        return found

    def chance(self, probability: float) -> bool:
        return self._has_draw() and self._data.draw_boolean(_possible(probability))

    def below(self, count: int, odds: Odds | None = None) -> int:
        if not self._has_draw():
            return 0
        scale = _ALWAYS / sum(odds.values()) if odds else 0
        weights = {n + 1: weight * scale for n, weight in odds.items()} if odds else None
        # From 1, since the shrinker spends its first calls on any integer from 0 as a `one_of`.
        return self._data.draw_integer(1, count, weights=weights) - 1

    def more(self, probability: float) -> bool:
        while self._mark(_NEVER, _possible(probability)) is _Mark.DRAW:
            self.below(_WIDEST)
        return self._ahead is _Mark.GROUP

    def group(self) -> contextlib.AbstractContextManager[None]:
        return self if self.more(1) else contextlib.nullcontext()

    @contextlib.contextmanager
    def late_group(self) -> Iterator[None]:
        levels, self._levels = self._levels, 0
        with self.group():
            yield
        self._levels = levels

    def __enter__(self) -> None:
        self._ahead, self._levels = None, self._levels - 1
        if self._levels >= 0:
            self._data.start_span(_GROUP_LABEL)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and not isinstance(error, HloError):  # Whoever catches that may go on drawing.
            return
        while self.more(0):
            with self:
                pass
        if self._levels >= 0:
            self._data.stop_span()
        self._ahead, self._levels = None, self._levels + 1


class ChoiceStrategy(SearchStrategy[T]):
    """The strategy of whatever a function makes of its choices."""

    def __init__(
        self, make: Callable[[Choices], T], name: str = "", levels: float = math.inf
    ) -> None:
        super().__init__()
        self._make, self._name, self._levels = make, name, levels

    def do_draw(self, data: ConjectureData) -> T:
        choices = _MarkedChoices(data, self._levels)
        with choices.group():
            return self._make(choices)

    def __repr__(self) -> str:
        return self._name


class _SeededProvider(PrimitiveProvider):
    """Hypothesis's own mixes in the constants of whatever source is loaded, so a seed would give
    other examples in another process. This one gives those of `SeededChoices`."""

    def __init__(self, seed: int) -> None:
        super().__init__(None)
        self._choices = SeededChoices(seed)

    def draw_bytes(self, min_size: int = 0, max_size: int = 0) -> bytes:
        return self._choices.odds_seed

    def draw_boolean(self, p: float = 0.5) -> bool:
        return p >= _ALWAYS or (p > _NEVER and self._choices.chance(p))

    def draw_integer(
        self, min_value: Any = None, max_value: Any = None, *, weights: Any = None, **_: Any
    ) -> int:
        return self._choices.below(max_value, weights) + (not weights)

    def draw_float(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    draw_string = draw_float


class _UnpooledData(ConjectureData):
    """Stops Hypothesis from pooling two tables of odds, as some versions keep only the first."""

    def _pooled_constraints(self, choice_type: Any, constraints: Any) -> Any:
        return constraints


def seeded_data(seed: int) -> ConjectureData:
    data = _UnpooledData(random=None, provider=_SeededProvider(seed))
    data.max_length = sys.maxsize
    return data


class _OutOfCallsError(Exception):
    pass


def shrink(
    make: Callable[[Choices], T],
    seed: int,
    is_kept: Callable[[T], bool],
    may_go_on: Callable[[], bool],
) -> None:
    """Has Hypothesis offer ever simpler examples, starting with the one of this seed.

    It begins with whole steps and their operands, which is all that a few calls are enough for.
    """
    strategy = ChoiceStrategy(make, levels=_COARSE_LEVELS)
    (start := seeded_data(seed)).draw(strategy)
    origin = InterestingOrigin.from_exception(AssertionError())

    def test(data: ConjectureData) -> None:
        example = data.draw(strategy)  # Stopping before it would look flaky to Hypothesis.
        if not may_go_on():
            raise _OutOfCallsError
        if is_kept(example):
            data.mark_interesting(origin)

    runner = ConjectureRunner(test, settings=_ENGINE_SETTINGS, random=random.Random(0))
    with contextlib.suppress(_OutOfCallsError, RunIsComplete):
        first: Any = runner.cached_test_function(start.choices)
        if first.status is Status.INTERESTING:
            runner.shrink(first, lambda result: result.status is Status.INTERESTING)
