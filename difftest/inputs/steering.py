"""Changes a draw so that a chosen decision may go the other way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir import Module
from ...ir.values import flatten
from ..transform.runs import DeviceArgs
from .decisions import Decision
from .extremes import ArgumentArray, changed, mutated
from .ledger import Draw

_SECANT_STEPS = 5
_SEEDS = 1 << 32


@dataclass
class Steering:
    module: Module
    arrays: Sequence[ArgumentArray]
    generator: np.random.Generator
    attempt: Callable[[DeviceArgs], Draw | None]
    """Runs the reference, and gives None for arguments on which the module has no result."""

    def with_arrays(
        self, device_args: DeviceArgs, numbers: Sequence[int], make: Callable[..., Any]
    ) -> DeviceArgs:
        """Replace these arrays on every device by `make(generator, array, old value)`."""
        seeds, found = self.generator.integers(_SEEDS, size=len(self.arrays)), []
        for device, args in enumerate(device_args):
            values = flatten(tuple(args))
            for n in numbers:
                own = np.random.default_rng([seeds[n], device * (not self.arrays[n].is_shared)])
                values[n] = make(own, self.arrays[n], values[n])
            remaining = iter(values)
            found.append(tuple(p.shape.nest(remaining) for p in self.module.entry.parameters))
        return found

    def _sources(self, mask: int) -> list[int]:
        return [n for n, x in enumerate(self.arrays) if mask >> n & 1 and x.shape.size]

    def _pick(self, options: Sequence[Any]) -> Any:
        return options[int(self.generator.integers(len(options)))]

    def at_random(self, base: Draw, mask: int, tests: Sequence[Decision]) -> Iterator[Draw]:
        """Mutate one or all of the arrays in the mask."""
        if not (numbers := self._sources(mask)):
            return
        pairs = (base.coverage.nearest.get(test.site, ()) for test in tests)
        hints = [value for pair in pairs for value in pair]
        numbers = numbers if self.generator.random() < 0.3 else [self._pick(numbers)]
        # With one seed, several arrays get the same kind of change, and may become equal.
        seed = self.generator.integers(_SEEDS) if self.generator.random() < 0.5 else None

        def make(generator: np.random.Generator, array: ArgumentArray, x: Any) -> Any:
            generator = generator if seed is None else np.random.default_rng(seed)
            return mutated(generator, array, x, hints or array.constants)

        if draw := self.attempt(self.with_arrays(base.device_args, numbers, make)):
            yield draw

    def across(self, base: Draw, tests: Sequence[Decision]) -> Iterator[Draw]:
        """Steer the tests one after another, since a condition may need several to hold at once."""
        for n in self.generator.permutation(len(tests))[:4]:
            for draw in self._along_a_line(base, tests[n]):
                yield (base := draw)

    def _along_a_line(self, base: Draw, test: Decision) -> Iterator[Draw]:
        """Shift or scale one array, and close the gap between the operands by the secant method."""
        numbers = [n for n in self._sources(test.sources) if not self.arrays[n].is_held]
        if not numbers or not (start := base.coverage.nearest.get(test.site)):
            return
        number, how = self._pick(numbers), self._pick(["shift", "shift", "shift one", "scale"])
        place = int(self.generator.integers(_SEEDS)) if how == "shift one" else None
        wants_tie = test.op.attr("direction") in ("EQ", "NE") or self.generator.random() < 0.25
        before = {x for x in test.outcomes if (test.site, x) in base.coverage.outcomes}
        last, last_gap, step = 0.0, start.gap, 1.0 if how == "scale" else -start.gap
        for _ in range(_SECANT_STEPS):

            def move(_: Any, __: Any, x: Any, step: float = step) -> Any:
                return changed(x, lambda v: v * (1 + step) if how == "scale" else v + step, place)

            if not (draw := self.attempt(self.with_arrays(base.device_args, [number], move))):
                return
            yield draw
            now = {x for x in test.outcomes if (test.site, x) in draw.coverage.outcomes}
            is_done = "equal" in now - before if wants_tie else now - before - {"equal"}
            if is_done or not (pair := draw.coverage.nearest.get(test.site)):
                return
            if pair.gap == last_gap or step == last:
                further = 15 * step
            else:
                further = pair.gap * (step - last) / (last_gap - pair.gap) * (1 if wants_tie else 2)
            last, last_gap, step = step, pair.gap, step + further
