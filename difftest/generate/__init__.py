"""Valid modules with their inputs, one file per family of opcodes."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from . import (  # noqa: F401 - importing a family registers its steps
    collective,
    control,
    dynamic,
    elementwise,
    external,
    idioms,
    indexing,
    linalg,
    loops,
    models,
    movement,
    random,
    reduction,
    sorting,
)
from .recipe import MOST_STEPS, Example, build, validate
from .swarm import SIMULATED_ELEMENTS, Scope

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Example", "modules"]


def modules(
    *,
    devices: int = 1,
    ops: Collection[str] | None = None,
    types: Collection[str] | None = None,
    max_steps: int = MOST_STEPS,
    max_elements: int = SIMULATED_ELEMENTS,
) -> "SearchStrategy[Example]":
    """A Hypothesis strategy of `(module, args)`.

    `ops` and `types` name what the steps are to be about; others appear where operands need repair.
    No array has more than `max_elements` elements.
    """
    from hypothesis import strategies  # Slow to import, and the commands do not need it.

    scope = Scope(devices, ops, types, max_elements)
    validate(scope)
    seeds = strategies.integers(0, (1 << 32) - 1)
    return strategies.builds(
        build,
        seeds,
        strategies.lists(seeds, min_size=1, max_size=max_steps),
        strategies.just(scope),
    )
