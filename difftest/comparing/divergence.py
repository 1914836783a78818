"""Finds where two programs first differ, by matching the values that they compute.

Values are matched by a few moments, which a reshape, a transpose or a broadcast does not change.
Right rewrites have values with no match too, but those lead to values that match again. So the
search goes back from the wrong result, through unmatched values only.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...ir import Instruction, Module
from ...ir.ops import RULES
from ...ir.values import flatten
from ...ref.numerics import Array
from ...ref.running import on_devices
from ..transform.sources import source_of
from .nearness import as_f64
from .sameness import ProgramPair
from .shaking import WideRun
from .widened import Inputs, WideProgram

_MASKED = -1e8
_MOST_VALUES = 100_000
_LARGEST_SUMMARISED = 1 << 24
_EQUAL = 1e-13, 1e-10
"""The range of the tolerance for two values that are equal but for the rounding of f64."""


class ProgramPlace(NamedTuple):
    op: Instruction
    source: str | None
    trip: int
    """How many times the op had run before, in a loop."""

    def __str__(self) -> str:
        trip = f", in iteration {self.trip} of its loop" if self.trip else ""
        return f"{self.op!r}{f', from {self.source}' if self.source else ''}{trip}"


@dataclass(eq=False)
class _Computed:
    op: Instruction
    trip: int
    operands: list["_Computed"]
    moments: Array
    depth: int
    """The longest chain of arithmetic from a parameter, or -1 if it depends on none."""
    only_moves: bool


@np.errstate(all="ignore")
def _moments(x: Array) -> Array:
    """The mean, the mean magnitude and the root mean square. A mask's values count as zero."""
    if not x.size or x.size > _LARGEST_SUMMARISED:
        return np.full(3, np.nan)
    values = np.nan_to_num(as_f64(x), posinf=0, neginf=0)
    values = np.where(values < _MASKED, 0, values)
    return np.array([values.mean(), np.abs(values).mean(), np.sqrt(np.mean(values * values))])


@dataclass
class _History:
    """Every array of a run. An array keeps its identity through tuples, loops and branches."""

    values: list[_Computed] = field(default_factory=list)
    by_identity: dict[int, _Computed] = field(default_factory=dict)
    trips: Counter[Instruction] = field(default_factory=Counter)
    watched: frozenset[Instruction] = frozenset()

    def add(self, op: Instruction, operands: Sequence[Any], result: Any) -> None:
        if RULES[op.opcode].family == "control" or op.opcode in ("tuple", "get-tuple-element"):
            return
        if op not in self.watched or len(self.values) > _MOST_VALUES:
            return
        known = [self.by_identity.get(id(x)) for x in flatten(tuple(operands)) if x is not None]
        inputs = [x for x in known if x]
        moves = RULES[op.opcode].family == "movement" or op.opcode in ("convert", "constant")
        depth = max([x.depth if x else 0 for x in known], default=-1)
        depth += depth >= 0 and not moves
        for x in flatten(result):
            if x is not None:
                self.values.append(_Computed(op, self.trips[op], inputs, _moments(x), depth, moves))
                self.by_identity[id(x)] = self.values[-1]
        self.trips[op] += 1


def _history(program: WideProgram, changed: Inputs) -> tuple[list[_Computed], list[Any]]:
    """Also gives the value behind each result, or None for a parameter."""
    history = _History(watched=frozenset(program.ops))
    results = program.run(changed, watch=history.add)
    return history.values, [history.by_identity.get(id(x)) for x in results]


def _table(
    pair: ProgramPair, side: int, equal: float
) -> tuple[list[_Computed], list[Any], Array, Array]:
    """A run's values, its results, their moments, and how far rounded constants move those."""
    program, fitted = pair.programs[side], pair.moved(side, pair.fit)
    values, results = _history(program, fitted)
    moments = np.array([x.moments for x in values]).reshape(-1, 3)
    room = np.zeros(len(values))
    for number in 0, 2:
        near = {
            key: n + (0.1 if number else -0.1) * (-1) ** k
            for k, (key, n) in enumerate(pair.fit.items())
        }
        changed = {**pair.shaken_inputs(side, number, 1, False), **pair.moved(side, near)}
        if changed and len(shaken := _history(program, changed)[0]) == len(values):
            moved = np.abs(np.array([x.moments for x in shaken]) - moments)
            room = np.fmax(room, 3 * moved.max(1))
    return values, results, moments, room + equal * moments[:, 1]


def _matched(moments: Array, room: Array, others: Array, their_room: Array) -> list[bool]:
    return [
        bool(
            (np.abs(others - own).max(1, initial=0) <= reach + their_room).any() or np.isnan(reach)
        )
        for own, reach in zip(moments, room, strict=True)
    ]


def _first(values: list[_Computed], matched: set[_Computed], result: _Computed) -> _Computed:
    """The start of the longest chain of unmatched arithmetic that ends in the result."""
    remaining = {result: 0}
    for value in reversed(values):
        for x in value.operands if value in remaining else ():
            if x not in matched:
                remaining[x] = max(remaining.get(x, 0), remaining[value] + (not value.only_moves))
    tainted, starts = set(), []
    for value in (x for x in values if x in remaining):
        if tainted.intersection(value.operands):
            tainted.add(value)
        elif value.depth > 0 and not value.only_moves:
            tainted.add(value)
            starts.append(value)
    return max(starts, key=lambda x: x.depth + remaining[x], default=result)


def _place(module: Module, op: Instruction, trip: int) -> ProgramPlace:
    return ProgramPlace(op, source_of(module, op), trip)


def first_difference(pair: ProgramPair, result: int, error: float) -> list[ProgramPlace | None]:
    """Find the first difference in each program, on the way to the plain one's `result`."""
    # A small difference moves the moments of the values on its way by even less.
    equal = float(np.clip(1e-6 * error, *_EQUAL))
    tables, places = [_table(pair, side, equal) for side in (0, 1)], []
    for side, n in enumerate((pair.order[result], result)):
        (values, results, *own), program = tables[side], pair.programs[side]
        if results[n] is None:
            places.append(None)
            continue
        both: list[Any] = [*own, *tables[1 - side][2:]]
        flags = _matched(*both)
        found = _first(
            values, {x for x, flag in zip(values, flags, strict=True) if flag}, results[n]
        )
        places.append(_place(program.narrow, program.originals.get(found.op, found.op), found.trip))
    return places


def first_loss(program: WideProgram, error: float) -> ProgramPlace | None:
    """The first op whose value, in the program's own types, is about this far from that in f64."""
    exact: dict[tuple[Instruction, int], Array] = {}
    trips: Counter[Instruction] = Counter()
    found: list[ProgramPlace] = []

    def sample(op: Instruction, value: Any) -> tuple[tuple[Instruction, int], Array]:
        trips[op] += 1
        return (op, trips[op] - 1), as_f64(value.flat[:: value.size // 1024 | 1])

    def remember(op: Instruction, _: Any, value: Any) -> None:
        if op in program.originals and isinstance(value, np.ndarray) and len(exact) < _MOST_VALUES:
            exact.update([sample(program.originals[op], value)])

    def inspect(op: Instruction, _: Any, value: Any) -> None:
        if found or not isinstance(value, np.ndarray):
            return
        key, own = sample(op, value)
        if key in exact and own.shape == exact[key].shape:
            kept = np.isfinite(exact[key])
            apart = np.linalg.norm(own[kept] - exact[key][kept])
            if not apart <= error / 4 * np.linalg.norm(exact[key][kept]):
                found.append(_place(program.narrow, *key))

    program.run(watch=remember)
    trips.clear()
    with np.errstate(all="ignore"):
        on_devices(program.narrow, [program.args], WideRun, watch=inspect)
    return next(iter(found), None)
