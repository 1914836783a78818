"""Keeps account of what the checked draws have covered, and of what they have not."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from ...ir import HloError, Instruction, Module, limits
from ..transform.runs import DeviceArgs
from .coverage import Coverage
from .decisions import EQUAL, Decision, Decisions, Need, Site
from .influence import Influence, influence_of

_NO_EFFECT = "never affected a finite element of the result"


class Clarity(IntEnum):
    """How well a draw's result shows what its decisions did. A NaN hides what came before it."""

    NONE = 0
    NON_FINITE_ARGUMENTS = 1
    NON_FINITE_RESULTS = 2
    CLEAR = 3


@dataclass
class Draw:
    """One set of made-up arguments, with what the reference did on them."""

    device_args: DeviceArgs
    description: str
    coverage: Coverage
    clarity: Clarity
    signs: dict[int, set[Any]]
    """The signs of life in each array of the result."""
    may_overflow: bool
    """Right implementations may disagree on which elements of the result are finite."""
    has_repeats: bool
    """Many values may be equal, so that their roundings add up and do not cancel."""
    influences: list[Influence] | None = None
    """What reached the result in each module, once the ledger has had to find that out."""


class Unreached(NamedTuple):
    module: Module
    op: Instruction
    lack: str
    is_excused: bool
    """It is a guard, or the draws came exactly to its threshold and could not cross it."""


@dataclass
class Ledger:
    analyses: Sequence[Decisions]
    """The module's own comes first."""
    _clarity: dict[tuple[Site, str], Clarity] = field(default_factory=dict)
    _executed: set[Site] = field(default_factory=set)
    _signs: dict[int, set[Any]] = field(default_factory=lambda: defaultdict(set))
    _usual: set[tuple[Site, str]] = field(default_factory=set)
    """The outcomes of the first draw."""
    _shown: set[Site] = field(default_factory=set)
    _hidden: dict[Site, Decisions] = field(default_factory=dict)
    """The instructions that ran and are not provably dead, but have yet to affect the result."""

    def _influences(self, draw: Draw) -> list[Influence]:
        if draw.influences is None:
            draw.influences = [Influence() for _ in self.analyses]
            known = self._shown | self._hidden.keys()
            for n, analysis in enumerate(self.analyses):
                # The second module may not finish on a draw on which the first does.
                bounded = limits(max_loop_trips=1200 + 8 * draw.coverage.longest_loop)
                with suppress(HloError), bounded:
                    draw.influences[n] = influence_of(
                        analysis, draw.device_args, known, self._usual
                    )
        return draw.influences

    def _runs_new_code(self, draw: Draw) -> bool:
        new = draw.coverage.outcomes - self._clarity.keys()
        return not self._shown or any(
            site[-1].opcode in ("conditional", "select", "while") for site, _ in new
        )

    def hidden_sources(self) -> list[int]:
        """For each instruction that has yet to affect the result, the arguments that reach it."""
        return [reduce(or_, x.operand_sources[site], 0) for site, x in self._hidden.items()]

    def credit(self, draw: Draw) -> None:
        self._usual = self._usual or draw.coverage.outcomes
        if self._hidden or self._runs_new_code(draw):
            for analysis, found in zip(self.analyses, self._influences(draw), strict=True):
                self._shown |= found.shown
                self._hidden |= {x: analysis for x in analysis.operand_sources if x in found.wanted}
            self._hidden = {x: own for x, own in self._hidden.items() if x not in self._shown}
        self._credit_decisions(draw)

    def _credit_decisions(self, draw: Draw) -> None:
        for goal in draw.coverage.outcomes:
            self._clarity[goal] = max(draw.clarity, self._clarity.get(goal, Clarity.NONE))
        if draw.clarity > Clarity.NON_FINITE_ARGUMENTS:
            self._executed.update(site for site, _ in draw.coverage.outcomes)
        for n, signs in draw.signs.items():
            self._signs[n] |= signs

    def _has(self, site: Site, outcomes: Any, least: Clarity) -> bool:
        return any(self._clarity.get((site, x), Clarity.NONE) >= least for x in outcomes)

    def _is_met(self, decision: Decision, need: Need) -> bool:
        is_control = decision.op.opcode in ("while", "conditional")
        least = Clarity.CLEAR if is_control else Clarity.NON_FINITE_RESULTS
        return self._has(decision.site, need.outcomes, least)

    def _is_stuck(self, test: Decision) -> bool:
        return not all(self._is_met(test, side) for side in test.sides)

    def _is_at_threshold(self, test: Decision) -> bool:
        """A variance, for example, can be 0 but not less, though no range shows that."""
        is_ordering = test.op.attr("direction") not in ("EQ", "NE")
        return is_ordering and self._has(test.site, [EQUAL], Clarity.NON_FINITE_RESULTS)

    def unmet(self) -> Iterator[tuple[Decisions, Decision, Need]]:
        """Code inside a branch that never ran is left out, because the branch stands for it."""
        for analysis in self.analyses:
            for decision in analysis.by_site.values():
                for need in decision.needs if decision.site in self._executed else ():
                    if not self._is_met(decision, need):
                        yield analysis, decision, need

    def is_guard(self, analysis: Decisions, decision: Decision) -> bool:
        tests = analysis.tests_of(decision)
        others_are_free = not any(self._is_stuck(x) for x in tests if not x.is_guard)
        return decision.is_guard or (any(x.is_guard for x in tests) and others_are_free)

    def is_excused(self, analysis: Decisions, decision: Decision) -> bool:
        stuck = [x for x in analysis.tests_of(decision) if self._is_stuck(x)]
        at_thresholds = stuck and all(x.is_guard or self._is_at_threshold(x) for x in stuck)
        # A loop whose body never ran is unreached code, however near the draws came.
        is_near_enough = bool(at_thresholds) and decision.op.opcode != "while"
        return self.is_guard(analysis, decision) or is_near_enough

    def unreached(self) -> list[Unreached]:
        found = []
        for analysis, decision, need in self.unmet():
            is_excused = self.is_excused(analysis, decision)
            if not (
                is_excused and self._has(decision.site, need.outcomes, Clarity.NON_FINITE_ARGUMENTS)
            ):
                found.append(Unreached(analysis.module, decision.op, need.lack, is_excused))
        # A decision that never went one way is the better explanation of what it hides.
        if all(x.is_excused for x in found):
            found += [
                Unreached(x.module, s[-1], _NO_EFFECT, False) for s, x in self._hidden.items()
            ]
        return found

    def lifeless(self) -> list[int]:
        """The arrays of the result that a constant could have stood in for."""
        return [n for n, signs in self._signs.items() if len(signs) < 2]

    def affected_results(self) -> set[int]:
        """The arrays of the result that are lifeless, or that unreached code may affect."""
        unmet = (x for analysis, x, _ in self.unmet() if not self.is_excused(analysis, x))
        masks = {decision.sources for decision in unmet} or set(self.hidden_sources())
        results = enumerate(self.analyses[0].result_sources)
        # An array that depends on a decision depends on all that decision's sources.
        behind = {n for n, sources in results if any(sources & x == x for x in masks)}
        return {*self.lifeless(), *(behind or self._signs if masks else ())}

    def untried(self) -> list[tuple[Decisions, Decision]]:
        """The decisions with an outcome that no draw had, though none may be needed."""
        return [
            (analysis, decision)
            for analysis in self.analyses
            for site, decision in analysis.by_site.items()
            if site in self._executed
            and any((site, outcome) not in self._clarity for outcome in decision.outcomes)
        ]

    def meets_a_need(self, draw: Draw) -> bool:
        trial = Ledger(self.analyses)
        trial._credit_decisions(draw)
        return (
            any(draw.signs.get(n, set()) - self._signs[n] for n in self.lifeless())
            or any(trial._is_met(decision, need) for _, decision, need in self.unmet())
            or (
                bool(self._hidden)
                and any(x.shown & self._hidden.keys() for x in self._influences(draw))
            )
        )

    def is_novel(self, draw: Draw) -> bool:
        return not self._clarity.keys() >= draw.coverage.outcomes
