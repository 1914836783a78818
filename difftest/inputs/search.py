"""Chooses the made-up draws on which a module is checked.

The search runs only the reference, and hands out the few draws that are worth a run of the backend.
Work is counted in the modelled seconds of `Coverage.work`, so a seed always gives the same draws.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from ...ir import ExecutionError, HloError, LimitError, Module, limits
from ...ir.limiting import current_limits
from ...ir.values import flatten
from ...ref.numerics import Array, native, type_of
from ..transform.runs import DeviceArgs
from .arguments import DENSE_STYLES, default_devices, exact_draws, make_inputs
from .coverage import Coverage, coverage_of
from .decisions import Decision, Decisions, Site
from .extremes import EXTREME_STYLES, ArgumentArray, styled
from .ledger import Clarity, Draw, Ledger
from .liveliness import LIVELY_ENOUGH, is_floating, merit, scores, signs_of_life, varying_arrays
from .roles import role_of
from .steering import Steering

_SMALL_WORK = 5e-4
"""A module that takes less gets every round of draws that the caller allows."""
_HEAVY_WORK = 1.0
"""A module that takes more gets only the draws that no other can stand in for."""
_WORK_FOR_NEEDS, _WORK_FOR_NOVELTY = 2.0, 0.03
_RUNS_FOR_NEEDS, _RUNS_FOR_NOVELTY = (6, 400), (0, 40)
"""The least and the most."""
_MOST_FOR_NEEDS, _MOST_FOR_NOVELTY = 40, 6
"""These many draws of the search are handed out at most."""
_MOST_TRIPS = 1200
_MOST_SEEDS, _FEW_ELEMENTS = 200, 1 << 14
_STYLES_FOR_HEAVY = 3
_MOST_CONSTANTS = 24
_WHOLE = "small whole numbers"
_STEERED = "values that were searched for to reach more of the module"


def _is_finite(values: object, test: Callable[..., bool]) -> bool:
    return all(test(np.isfinite(native(x))) for x in flatten(values) if x is not None and x.size)


def _is_near_overflow(x: Array | None) -> bool:
    if x is None or not is_floating(x):
        return False
    sizes = np.abs(native(x))
    return bool((np.isfinite(sizes) & (sizes > float(type_of(x).finfo.max) ** 0.75)).any())


class DrawSearch:
    """Call `first`, iterate over `others`, and credit the ledger with each draw that passes."""

    def __init__(self, module: Module, seed: int, devices: int | None) -> None:
        self.module, self.seed, self.devices = module, seed, devices
        self._own = Decisions(module)
        self.ledger = Ledger([self._own])
        self._style = DENSE_STYLES[0]
        self._usual = Coverage()
        """The coverage of the first draw, without its results."""
        self._watched: set[Site] = set()
        self._spent = 0.0
        self._runs = 0

    def first_arguments(self) -> DeviceArgs:
        """Make the first draw again, so that a large module holds only one draw at a time."""
        return make_inputs(self.module, self.seed, self.devices, self._style)

    def _draw(self, device_args: DeviceArgs, description: str, coverage: Coverage) -> Draw:
        arrays = varying_arrays(coverage.results, self._own.result_sources)
        shown = [_is_finite(tuple(own), np.any) for own in arrays.values() if is_floating(own[0])]
        if not _is_finite(tuple(map(tuple, device_args)), np.all):
            clarity = Clarity.NON_FINITE_ARGUMENTS
        else:
            clarity = Clarity.CLEAR if 2 * sum(shown) >= len(shown) else Clarity.NON_FINITE_RESULTS
        signs = {n: signs_of_life(own) for n, own in arrays.items() if own[0].size}
        may_overflow = self._may_overflow(device_args, coverage, clarity)
        has_repeats = description in (_WHOLE, _STEERED, EXTREME_STYLES["ties"])
        return Draw(device_args, description, coverage, clarity, signs, may_overflow, has_repeats)

    def _may_overflow(self, device_args: DeviceArgs, coverage: Coverage, clarity: Clarity) -> bool:
        arrays = flatten(tuple(map(tuple, device_args)))
        if coverage.cancels_coarsely or any(map(_is_near_overflow, arrays)):
            return True
        if clarity is Clarity.NON_FINITE_ARGUMENTS:
            # A convolution by FFT or by Winograd's method spreads a NaN over its neighbours.
            return any(op.opcode == "convolution" for op in self.module.entry.walk())
        return not _is_finite(tuple(coverage.results), np.all)

    def first(self, on_start: Callable[[DeviceArgs], None] = lambda _: None) -> Draw:
        """The ordinary draw with the liveliest results. `on_start` gets the first one tried."""
        merits: dict[str, float] = {}
        errors = []
        for rank, self._style in enumerate(DENSE_STYLES):
            args = self.first_arguments()
            if not rank:
                on_start(args)
            try:
                found = coverage_of(self.module, args, self._own.by_site)
            except ExecutionError as error:
                if isinstance(error, LimitError) and not rank:
                    raise
                errors.append(error)
                continue
            scored = scores(varying_arrays(found.results, self._own.result_sources))
            if min(scored.values(), default=1) >= LIVELY_ENOUGH:
                return self._as_first(args, found)
            # The earlier styles have mixed signs, so a later one has to be clearly better.
            merits[self._style] = merit(scored) - 0.5 * rank
            if found.work > _HEAVY_WORK / 8 and len(merits) == _STYLES_FOR_HEAVY:
                break
            del args, found
        if not merits:
            return self._with_other_seed(errors[0])
        self._style = max(merits, key=merits.__getitem__)
        args = self.first_arguments()
        return self._as_first(args, coverage_of(self.module, args, self._own.by_site))

    def _with_other_seed(self, error: ExecutionError) -> Draw:
        """Sizes that must agree with each other do so only by luck."""
        self._style = DENSE_STYLES[0]
        is_cheap = sum(op.shape.size for op in self.module.entry.walk()) < _FEW_ELEMENTS
        for _ in range(_MOST_SEEDS * (is_cheap and not isinstance(error, LimitError))):
            self.seed += 1
            args = self.first_arguments()
            with suppress(ExecutionError):
                found = coverage_of(
                    self.module, args, self._own.by_site, most_work=_WORK_FOR_NOVELTY
                )
                return self._as_first(args, found)
        raise error

    def _as_first(self, device_args: DeviceArgs, found: Coverage) -> Draw:
        self._usual = Coverage(
            broken=found.broken, longest_loop=found.longest_loop, work=found.work
        )
        return self._draw(device_args, "ordinary values", found)

    def also_cover(self, other: Module, first: Draw) -> None:
        """Also seek the decisions of a module with the same parameters, if it can be run."""
        analysis = Decisions(other)
        if found := self._run(analysis, first.device_args):
            first.coverage.outcomes |= found.outcomes
            self.ledger.analyses = [self._own, analysis]

    @property
    def most_trips(self) -> float:
        return min(current_limits().max_loop_trips, _MOST_TRIPS + 8 * self._usual.longest_loop)

    def _run(self, analysis: Decisions, device_args: DeviceArgs) -> Coverage | None:
        # A loop whose count is an argument made at most 7 trips in the first draw.
        most_work = 0.15 + (40 if self._usual.work < _HEAVY_WORK else 8) * self._usual.work
        try:
            with limits(max_loop_trips=self.most_trips):
                found = coverage_of(
                    analysis.module, device_args, analysis.by_site, self._watched, most_work
                )
        except HloError:
            self._spent += min(most_work, 0.02 + self._usual.work)
            return None
        # While a value is hidden, the ledger records the run again and walks back through it.
        self._spent += found.work * (8 if self.ledger.hidden_sources() else 1)
        return found

    def _attempt(self, device_args: DeviceArgs, description: str = _STEERED) -> Draw | None:
        self._runs += 1
        found = self._run(self._own, device_args)
        if not found or not found.broken <= self._usual.broken:
            return None
        for other in filter(None, (self._run(x, device_args) for x in self.ledger.analyses[1:])):
            found.outcomes |= other.outcomes
            found.nearest |= other.nearest
        return self._draw(device_args, description, found)

    @cached_property
    def _arrays(self) -> list[ArgumentArray]:
        analyses, found = self.ledger.analyses, []
        decisions = [x for analysis in analyses for x in analysis.by_site.values()]
        ops = (op for x in analyses for op in x.module.entry.walk() if op.opcode == "constant")
        scalars = (op for op in ops if op.shape.is_scalar and not op.shape.type.is_complex)
        literals = [native(op.attr("value")).item() for op in scalars]
        for parameter in self.module.entry.parameters:
            for leaf, shape in enumerate(parameter.shape.leaves()):
                bit, role = 1 << len(found), role_of(self.module, parameter, leaf)
                thresholds = [t for x in decisions if x.sources & bit for t in x.thresholds]
                values = dict.fromkeys([*(end for span in thresholds for end in span), *literals])
                is_size = role.limit is not None and not role.is_clamped
                is_trusted = shape.type.is_integer and (is_size or self._own.trusted & bit)
                array = ArgumentArray(
                    shape,
                    role,
                    [x for x in values if math.isfinite(x)][:_MOST_CONSTANTS],
                    thresholds,
                    steers_loop=bool(self._own.steers_loops & bit),
                    is_held=bool(role.distinct or role.ascending or role.solved or is_trusted),
                    is_shared=shape.is_scalar and bool(self._own.steers_collectives & bit),
                )
                found.append(array)
        return found

    @cached_property
    def _steering(self) -> Steering:
        return Steering(self.module, self._arrays, np.random.default_rng(self.seed), self._attempt)

    def _styled(self, style: str, variant: int) -> Draw | None:
        parameters = self.module.entry.parameters
        blank = [[p.shape.nest(iter(lambda: None, 0)) for p in parameters]] * (
            self.devices or default_devices(self.module)
        )
        args = self._steering.with_arrays(
            blank, range(len(self._arrays)), lambda g, array, _: styled(g, array, style, variant)
        )
        return self._attempt(args, EXTREME_STYLES[style])

    def _exact(self, style: str, seed: int) -> Draw | None:
        return self._attempt(make_inputs(self.module, seed, self.devices, style), _WHOLE)

    def _planned(self, rounds: int, is_large: bool) -> Iterator[Callable[[], Draw | None]]:
        work = max(self._usual.work, 1e-9)
        exact = exact_draws(self.module, self.seed)
        yield from (
            partial(self._exact, *kind) for kind in exact[: 2 if work > _HEAVY_WORK / 8 else None]
        )
        if is_large or work > _HEAVY_WORK:
            yield from (partial(self._styled, style, 0) for style in ("spread", "special"))
            return
        for variant in range(max(1, min(rounds, int(rounds * _SMALL_WORK / work)))):
            yield from (partial(self._styled, style, variant) for style in EXTREME_STYLES)

    def others(self, rounds: int, is_large: bool = False) -> Iterator[Draw]:
        """Yield a draw in every extreme style for each round, or with none only needed draws."""
        if not any(x.shape.is_array and x.shape.size for x in self._arrays):
            return
        for make in self._planned(rounds, is_large):
            ledger = self.ledger
            if not (rounds or any(ledger.unmet()) or ledger.lifeless() or ledger.hidden_sources()):
                return
            if (draw := make()) and (rounds or self.ledger.meets_a_need(draw)):
                yield draw
            del draw
        yield from self._steered(
            self._needs, self.ledger.meets_a_need, _WORK_FOR_NEEDS, _RUNS_FOR_NEEDS, _MOST_FOR_NEEDS
        )
        if rounds:
            yield from self._steered(
                self._untried,
                self.ledger.is_novel,
                _WORK_FOR_NOVELTY,
                _RUNS_FOR_NOVELTY,
                _MOST_FOR_NOVELTY,
            )

    def _needs(self) -> list[tuple[int, list[Decision]]]:
        """Each target has the mask of the arrays that may affect it, and the tests behind it."""
        ledger = self.ledger
        is_early = self._spent < _WORK_FOR_NEEDS / 10 and self._runs < _RUNS_FOR_NEEDS[1] / 5
        is_given_up = ledger.is_guard if is_early else ledger.is_excused
        unmet = ((a, x) for a, x, _ in ledger.unmet() if not is_given_up(a, x))
        targets = [(x.sources, analysis.tests_of(x)) for analysis, x in unmet]
        if ledger.hidden_sources():
            # Any argument may be what hides a value, and so may a test that looks like a guard.
            stuck = [test for analysis, x, _ in ledger.unmet() for test in analysis.tests_of(x)]
            targets.append((-1, stuck[:_MOST_CONSTANTS]))
        return targets + [(-1, self._own.tests_behind(n)) for n in ledger.lifeless()]

    def _untried(self) -> list[tuple[int, list[Decision]]]:
        return [(x.sources, analysis.tests_of(x)) for analysis, x in self.ledger.untried()]

    def _steered(
        self,
        targets: Callable[[], list[tuple[int, list[Decision]]]],
        is_wanted: Callable[[Draw], bool],
        work: float,
        runs: tuple[int, int],
        most: int,
    ) -> Iterator[Draw]:
        self._spent, self._runs, bases = 0.0, 0, []
        generator = self._steering.generator
        if self._usual.work > work and not runs[0]:
            return
        for _ in range(runs[1]):
            is_spent = self._runs >= runs[1] or (self._runs >= runs[0] and self._spent > work)
            if is_spent or most <= 0 or not (open_targets := targets()):
                return
            self._watched = {test.site for _, tests in open_targets for test in tests}
            if not (bases := bases or [self._attempt(self.first_arguments())]) or not bases[0]:
                return
            mask, tests = open_targets[generator.integers(len(open_targets))]
            base = (
                _nearest(bases, tests)
                if generator.random() < 0.5
                else bases[generator.integers(len(bases))]
            )
            if tests and generator.random() < 0.3:
                draws = self._steering.across(base, tests)
            else:
                draws = self._steering.at_random(base, mask, tests)
            for draw in draws:
                if is_kept := is_wanted(draw):
                    most -= 1
                    yield draw
                draw.coverage.results = []
                is_better = (
                    is_kept
                    or _nearest([*bases, draw], tests) is draw
                    or not any(x.coverage.outcomes >= draw.coverage.outcomes for x in bases)
                )
                if (
                    is_better
                    and draw.clarity is Clarity.CLEAR
                    and self._usual.work < _HEAVY_WORK / 8
                ):
                    bases = [bases[0], *bases[1:][-14:], draw]


def _nearest(draws: list[Draw], tests: list[Decision]) -> Draw:
    def distance(draw: Draw) -> float:
        pairs = (draw.coverage.nearest.get(test.site) for test in tests)
        return sum(math.log(abs(pair.gap)) if pair else 1e3 for pair in pairs)

    return min(draws, key=distance)
