"""Finds every place where a module decides something by its inputs, and what it may decide there.

The analysis follows each array's range and the arguments that it depends on. A decision that no
argument reaches, such as a causal mask, is left out, and so is an outcome that the ranges exclude.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from ...ir import Computation, Instruction, Module
from ...ir.manual import TO_GLOBAL, TO_LOCAL
from ...ir.ops import RULES
from ...ir.ops.external import PASS_THROUGH_TARGETS
from ...ir.types import PRED
from ...ir.values import flatten
from ..transform.flows import flows_of
from .ranges import ValueRange, range_of, range_of_array, spanning, whole_range
from .roles import is_index

Site = tuple[Instruction, ...]
"""An instruction, after the calls, loops and branches that lead to it. JAX shares one computation
among all calls of a function, and each call has to be covered by itself."""

ENTERED = frozenset(["call", "fusion", "map", "while", "conditional"])
LESS, EQUAL, GREATER = "less", "equal", "greater"
UNORDERED = "unordered"
LOOP_OUTCOMES = ("no trips", "some trips", "odd trips", "many trips")

_TRUE_WHEN = {
    "LT": {LESS},
    "LE": {LESS, EQUAL},
    "GT": {GREATER},
    "GE": {GREATER, EQUAL},
    "EQ": {EQUAL},
    "NE": {LESS, GREATER},
}
_MOVES_FIRST_OPERAND = frozenset(
    """broadcast reshape transpose reverse slice dynamic-slice gather copy opt-barrier domain
    add-dependency""".split()
)
_MIXES = {"concatenate": slice(None), "pad": slice(2), "dynamic-update-slice": slice(2)}
_TRUSTS_ITS_INTEGERS = frozenset(
    """custom-call ragged-dot ragged-all-to-all dot-general set-dimension-size dynamic-reshape
    rng""".split()
)
_ANNOTATIONS = {*PASS_THROUGH_TARGETS, *TO_LOCAL, *TO_GLOBAL} - {"AssumeGatherIndicesInBound"}
_MOST_TESTS = 16
_DEEPEST_ITERATED_LOOP = 3


class Need(NamedTuple):
    """A side of a decision. A run has taken it if it had any of these outcomes."""

    outcomes: frozenset[str]
    lack: str
    """What to say if no run did, such as `was never true`."""


@dataclass
class Decision:
    site: Site
    sources: int
    """Bit n is set if the nth array of the arguments may affect the decision."""
    outcomes: Sequence[str]
    sides: Sequence[Need]
    tests: frozenset[Site]
    """The comparisons that make the decision."""
    is_guard: bool = False
    """It tests for a value that right programs often cannot produce at all."""
    thresholds: Sequence[ValueRange] = ()
    """The ranges of the operands that do not depend on the arguments."""
    is_needed: bool = True
    """A comparison that only feeds a select or a branch is covered through that instead."""

    @property
    def needs(self) -> Sequence[Need]:
        return self.sides if self.is_needed else ()

    @property
    def op(self) -> Instruction:
        return self.site[-1]


class _Fact(NamedTuple):
    """What is known of one array."""

    range: ValueRange
    sources: int = 0
    tests: frozenset[Site] = frozenset()


_Facts = list[_Fact]


def _sources(facts: Iterable[_Fact]) -> int:
    return reduce(or_, (fact.sources for fact in facts), 0)


def _tests(facts: Iterable[_Fact]) -> frozenset[Site]:
    tests = frozenset().union(*(fact.tests for fact in facts))
    return tests if len(tests) <= _MOST_TESTS else frozenset(_in_order(tests)[:_MOST_TESTS])


def _in_order(sites: Iterable[Site]) -> list[Site]:
    return sorted(sites, key=lambda site: [op.name for op in site])


def _either(*facts: _Fact, chooser: int = 0) -> _Fact:
    return _Fact(spanning(x.range for x in facts), _sources(facts) | chooser, _tests(facts))


def _widened(old: _Fact, new: _Fact, chooser: int) -> _Fact:
    """The fact for a loop's state, which takes at most two widenings to settle its range."""
    low = old.range.low if new.range.low >= old.range.low else -math.inf
    high = old.range.high if new.range.high <= old.range.high else math.inf
    sources = old.sources | new.sources | (chooser if new is not old else 0)
    return old if new is old else _Fact(ValueRange(low, high), sources, old.tests)


def _relations(x: ValueRange, y: ValueRange) -> list[str]:
    possible = {
        LESS: x.low < y.high,
        EQUAL: x.low <= y.high and y.low <= x.high,
        GREATER: x.high > y.low,
    }
    return [relation for relation, is_possible in possible.items() if is_possible]


def _live(computation: Computation) -> set[Instruction]:
    live = {computation.root}
    for op in reversed(computation.instructions):
        live.update(op.operands if op in live else ())
    return live


def _communicates(op: Instruction) -> bool:
    return any(RULES[x.opcode].family == "collective" for c in op.called for x in c.walk())


@dataclass
class Decisions:
    """The decisions of a module. Each mask has a bit for each array of the arguments."""

    module: Module
    by_site: dict[Site, Decision] = field(default_factory=dict)
    result_sources: list[int] = field(default_factory=list)
    """For each array of the result, the arguments that may affect it."""
    operand_sources: dict[Site, list[int]] = field(default_factory=dict)
    """For each instruction that may run, the arguments that may affect each array that it reads."""
    steers_loops: int = 0
    steers_collectives: int = 0
    """Devices that disagree on these might wait for each other for ever."""
    trusted: int = 0
    """Integers that reach a size, an offset or a library, where a wild value is undefined."""

    def __post_init__(self) -> None:
        self._masks: set[Site] = set()
        self._offsets: dict[Instruction, list[int]] = defaultdict(list)
        arguments, count = [], 0
        for parameter in self.module.entry.parameters:
            leaves = enumerate(parameter.shape.leaves(), count)
            arguments.append([_Fact(whole_range(x.type), x.is_array << n) for n, x in leaves])
            count += len(arguments[-1])
        results = self._call(self.module.entry, arguments, ())
        self.result_sources = [x.sources for x in results]
        self._results = results
        self._masks.update(site for fact in results for site in fact.tests)
        for site, decision in self.by_site.items():
            if decision.op.opcode in ("compare", "is-finite") and site not in self._masks:
                decision.is_needed = False

    def tests_of(self, decision: Decision) -> list[Decision]:
        return [self.by_site[site] for site in _in_order(decision.tests) if site in self.by_site]

    def tests_behind(self, result: int) -> list[Decision]:
        """The comparisons that make this array of the result, or else all that might affect it."""
        fact = self._results[result]
        related = (site for site, x in self.by_site.items() if x.sources & fact.sources)
        sites = _in_order(fact.tests) or [x for x in related if x in self.by_site[x].tests]
        return [self.by_site[site] for site in sites[-_MOST_TESTS:] if site in self.by_site]

    def _call(self, computation: Computation, arguments: Sequence[_Facts], path: Site) -> _Facts:
        values, live = dict(zip(computation.parameters, arguments, strict=True)), _live(computation)
        for op in computation.instructions:
            if op in live and op.opcode != "parameter":
                values[op] = self._apply((*path, op), [values[x] for x in op.operands])
        return values[computation.root]

    def _apply(self, site: Site, operands: list[_Facts]) -> _Facts:
        op, facts = site[-1], [fact for x in operands for fact in x]
        if op.opcode == "get-tuple-element":
            first = self._offset(op.operands[0], op.attr("index"))
            return operands[0][first : first + len(op.shape.leaves())]
        self.operand_sources[site] = [fact.sources for fact in facts]
        if op.opcode == "tuple" or op.attr("custom_call_target") in _ANNOTATIONS:
            return facts
        if op.opcode in _MOVES_FIRST_OPERAND:
            chooser = _sources(facts[len(operands[0]) :])
            return [_either(x, chooser=chooser) if chooser else x for x in operands[0]]
        if op.opcode in _MIXES:
            return [_either(*facts[_MIXES[op.opcode]], chooser=_sources(facts))]
        if op.opcode == "constant":
            pairs = zip(flatten(op.attr("value")), op.shape.leaves(), strict=True)
            return [
                _Fact(whole_range(s.type) if x is None else range_of_array(x, s.type))
                for x, s in pairs
            ]
        if op.opcode in ("call", "fusion", "map"):
            return self._call(op.called[0], operands, site)
        if op.opcode == "while":
            return self._loop(site, operands[0])
        if op.opcode == "conditional":
            return self._branches(site, operands[0][0], operands[1:])
        if op.opcode == "select":
            return [self._select(site, *facts)]
        if op.opcode in ("compare", "is-finite") and op.operands[0].shape.type is not PRED:
            return [self._compare(site, facts)]
        if op.opcode in ("maximum", "minimum", "clamp"):
            self._extremum(site, facts)
        return self._computed(op, facts)

    def _offset(self, op: Instruction, index: int) -> int:
        if not (offsets := self._offsets[op]):
            offsets.append(0)
            for element in op.shape.elements:
                offsets.append(offsets[-1] + len(element.leaves()))
        return offsets[index]

    def _computed(self, op: Instruction, facts: _Facts) -> _Facts:
        shapes = [leaf for x in op.operands for leaf in x.shape.leaves()]
        if op.opcode in _TRUSTS_ITS_INTEGERS and op.attr("custom_call_target") != "TopK":
            pairs = zip(facts, shapes, strict=True)
            self.trusted |= _sources(fact for fact, shape in pairs if shape.type.is_integer)
        is_logic = op.shape.type is PRED or (
            op.opcode in ("convert", "clamp") and op.shape.is_scalar and op.shape.type.is_integer
        )
        tests = _tests(facts)
        self._masks |= frozenset() if is_logic else tests
        results, ranges, sources = [], [fact.range for fact in facts], _sources(facts)
        for n, leaf in enumerate(op.shape.leaves()):
            is_plain = all(x.shape.is_array for x in op.operands)
            span = range_of(op, n, ranges) if is_plain else whole_range(leaf.type)
            own = sources if span.low < span.high else 0
            results.append(_Fact(span, own, tests if is_logic else frozenset()))
        return results

    def _add(
        self, site: Site, by: _Fact, needs: dict[str, str], outcomes: Sequence[str] = ()
    ) -> None:
        """Record a select, a branch or a loop. `needs` has the lack of each outcome."""
        if by.sources:
            wanted = [Need(frozenset([outcome]), lack) for outcome, lack in needs.items()]
            self.by_site[site] = Decision(site, by.sources, outcomes or [*needs], wanted, by.tests)
        if site[-1].opcode != "select" and _communicates(site[-1]):
            self.steers_collectives |= by.sources

    def _select(self, site: Site, by: _Fact, on_true: _Fact, on_false: _Fact) -> _Fact:
        if by.range.low == by.range.high:
            return on_true if by.range.low else on_false
        self._add(site, by, {x: f"never took its {x} side" for x in ("true", "false")})
        if by.sources and site[-1].shape.type.is_float:
            # JAX marks a failed lookup or factorisation by selecting NaN.
            literals = (x for n in (1, 2) for x in flows_of(self.module).literals(site[-1], n))
            self.by_site[site].is_guard = any(
                x.size and np.isnan(x).all() for x in literals
            ) and not (on_true.sources and on_false.sources)
        return _either(on_true, on_false, chooser=by.sources)

    def _branches(self, site: Site, by: _Fact, operands: Sequence[_Facts]) -> _Facts:
        op, (low, high) = site[-1], by.range
        last = len(op.branches) - 1
        if op.operands[0].shape.type is PRED:
            possible = [n for n, value in enumerate((1, 0)) if low <= value <= high]
        else:
            possible = [n for n in range(last) if low <= n <= high] + [last] * (
                low < 0 or high >= last
            )
        lacks = {f"branch {n}": f"never ran branch {n}, %{op.branches[n].name}" for n in possible}
        self._add(site, by, lacks)
        results = [self._call(op.branches[n], [operands[n]], site) for n in possible]
        return [_either(*facts, chooser=by.sources) for facts in zip(*results, strict=True)]

    def _loop(self, site: Site, state: _Facts) -> _Facts:
        op = site[-1]
        (start,) = self._call(op.attr("condition"), [state], site)
        if sum(x.opcode == "while" for x in site) > _DEEPEST_ITERATED_LOOP:
            # Iterating every level of a deep nest would take exponential time.
            state = [_Fact(whole_range(x.type), _sources(state)) for x in op.shape.leaves()]
        while True:
            (going,) = self._call(op.attr("condition"), [state], site)
            after = self._call(op.attr("body"), [state], site)
            pairs = zip(state, after, strict=True)
            before, state = state, [_widened(old, new, going.sources) for old, new in pairs]
            if state == before:
                break
        self.steers_loops |= going.sources
        self._add(
            site,
            going,
            {"some trips": "never ran its body"} if start.sources else {},
            LOOP_OUTCOMES,
        )
        return state

    def _is_guard(self, op: Instruction, facts: _Facts) -> bool:
        element, fixed = op.operands[0].shape.type, [x.range for x in facts if not x.sources]
        if element.is_float:
            largest = float(element.finfo.max) / 2
            is_extreme = any(min(abs(x.low), abs(x.high)) >= largest for x in fixed)
            return is_extreme or op.operands[0] is op.operands[-1]
        if op.opcode != "compare":
            return False
        tests_sign = op.attr("direction") in ("LT", "GE") and facts[1].range == (0, 0)
        flows = flows_of(self.module)
        is_sign = any(x.opcode == "sign" for x in flows.producers(op))
        return (
            tests_sign
            or is_sign
            or (op.attr("direction") not in ("EQ", "NE") and is_index(flows, op, 0))
        )

    def _add_test(
        self, site: Site, facts: _Facts, outcomes: Sequence[str], needs: Sequence[Need]
    ) -> None:
        if sources := _sources(facts):
            thresholds = [x.range for x in facts if not x.sources]
            is_guard = self._is_guard(site[-1], facts)
            if site[-1].operands[0].shape.type.is_float and "true" not in outcomes:
                outcomes = [*outcomes, UNORDERED]
            self.by_site[site] = Decision(
                site, sources, outcomes, needs, frozenset([site]), is_guard, thresholds
            )

    def _compare(self, site: Site, facts: _Facts) -> _Fact:
        op, open_range = site[-1], ValueRange(0, 1)
        self._masks |= _tests(facts)
        if op.operands[0].shape.type.is_complex:
            return _Fact(open_range, _sources(facts))
        if op.operands[0] is op.operands[-1]:
            if not op.operands[0].shape.type.is_float:
                return _Fact(open_range)
            outcomes, true = ["true", "false"], {"true"}
        else:
            outcomes, true = (
                _relations(facts[0].range, facts[1].range),
                _TRUE_WHEN[op.attr("direction")],
            )
        sides = {"true": frozenset(outcomes) & true, "false": frozenset(outcomes) - true}
        if not all(sides.values()):
            return _Fact(ValueRange(int(bool(sides["true"])), int(bool(sides["true"]))))
        needs = [Need(side, f"was never {name}") for name, side in sides.items()]
        self._add_test(site, facts, outcomes, needs)
        return _Fact(open_range, _sources(facts), frozenset([site]))

    def _extremum(self, site: Site, facts: _Facts) -> None:
        op = site[-1]
        if op.shape.type is PRED or op.shape.type.is_complex or len(set(op.operands)) == 1:
            return
        if op.opcode == "clamp":
            low, x, high = (fact.range for fact in facts)
            lacks = {
                LESS: "met its lower limit",
                "between": "left a value as it was",
                GREATER: "met its upper limit",
            }
            possible = {
                LESS: x.low < low.high,
                "between": x.high >= low.low and x.low <= high.high,
                GREATER: x.high > high.low,
            }
            outcomes = [outcome for outcome in lacks if possible[outcome]] + [EQUAL]
        else:
            first, second = (GREATER, LESS) if op.opcode == "maximum" else (LESS, GREATER)
            lacks = {first: "took its first operand", second: "took its second operand"}
            outcomes = _relations(facts[0].range, facts[1].range)
        needs = [Need(frozenset([x]), f"never {lacks[x]}") for x in outcomes if x in lacks]
        if needs[1:]:
            self._add_test(site, facts, outcomes, needs)
