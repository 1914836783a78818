"""Keeps the steps of a run, and shares the error of its result out among them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...ir import Instruction
from ...ref.numerics import Array
from ..evidence.nonfinite import Sighting, sighting
from .adjoints import Adjoints, along, carried_back
from .kinds import Kind, magnifying_kind, own_kind
from .steps import Evaluation, Shadowed, gap, inner, products

Magnifier = tuple[Instruction, Kind]


class Credit(NamedTuple):
    """The part of the result's error that one step's own rounding causes. It may be negative."""

    op: Instruction
    amount: float
    kind: Kind
    magnifier: Magnifier | None
    """The nearest later step that made much of it."""
    overflow: Sighting | None


class _Split(NamedTuple):
    op: Instruction
    results: list[int]
    own: float
    kind: Kind
    overflow: Sighting | None
    magnifies: Kind | None
    operands: list[tuple[int, float]]


@dataclass
class Tape:
    """Past `most_bytes`, the oldest steps give up their arrays. Each then splits whatever blame
    comes to it as it splits its own error, which takes all of an array's elements to matter alike.
    """

    device: int
    most_bytes: float
    may_be_wrong: bool = False
    _steps: deque[Evaluation] = field(default_factory=deque)
    _summaries: list[_Split] = field(default_factory=list)
    _bytes: int = 0

    def add(self, step: Evaluation) -> None:
        self._steps.append(step)
        self._bytes += step.nbytes
        while self._bytes > self.most_bytes:
            oldest = self._steps.popleft()
            self._bytes -= oldest.nbytes
            count = sum(x.shadow is not None for x in oldest.results)
            seeds = [
                x.shadow if x.shadow is None else along(x.gap, 1 / count) for x in oldest.results
            ]
            self._summaries.append(self._split(oldest, seeds)[0])

    def _split(self, step: Evaluation, adjoints: Adjoints) -> tuple[_Split, dict[int, Array]]:
        own: dict[int, Array] = {}
        passed: dict[int, Array] = {}
        for n, (adjoint, x) in enumerate(zip(adjoints, step.results, strict=True)):
            if adjoint is not None:
                inherited = gap(step.exact[n], x.shadow)
                own[n] = products(adjoint, x.gap - inherited)
                passed[n] = products(adjoint, inherited)
        leaf, other = (max(x, key=lambda n, x=x: np.abs(x[n]).sum()) for x in (own, passed))
        amount = sum(float(x.sum()) for x in own.values())
        kind = own_kind(step, leaf, own[leaf], self.may_be_wrong) if amount else "rounding"
        overflow = None
        if kind == "overflow":
            given, place = [x.value for x in step.operands], int(np.abs(own[leaf]).argmax())
            overflow = sighting(
                step.op, self.device, step.trips, given, step.results[leaf].value, place
            )
        back = carried_back(step, adjoints)
        operands = [
            (step.operands[n].number, inner(x, step.operands[n].gap)) for n, x in back.items()
        ]
        if not back:  # Another device's error has come in, or a backend's that no step explains.
            amount += sum(float(x.sum()) for x in passed.values())
        magnifies = magnifying_kind(step, other, passed[other])
        results = [x.number for x in step.results]
        return _Split(step.op, results, amount, kind, overflow, magnifies, operands), back

    def credits(self, seeds: Mapping[Shadowed, Array]) -> Iterator[Credit]:
        """`seeds` has the adjoint of each result. This uses the tape up."""
        adjoints = {x.number: adjoint for x, adjoint in seeds.items()}
        totals: Any = Counter({x.number: inner(adjoint, x.gap) for x, adjoint in seeds.items()})
        ways: dict[int, Any] = defaultdict(Counter)
        for number, total in totals.items():
            ways[number][None] = total
        while self._steps or self._summaries:
            if self._steps:
                step, scale = self._steps.pop(), 1.0
                own = [adjoints.pop(x.number, None) for x in step.results]
                if all(x is None for x in own):
                    continue
                split, back = self._split(step, own)
                for n, adjoint in back.items():
                    number = step.operands[n].number
                    adjoints[number] = adjoint + adjoints.get(number, 0)
            else:
                split = self._summaries.pop()
                scale = sum(totals[number] for number in split.results)
            arrived = sum((ways.pop(number, Counter()) for number in split.results), Counter())
            way = max(arrived, key=arrived.__getitem__, default=None)
            if amount := scale * split.own:
                yield Credit(split.op, amount, split.kind, way, split.overflow)
            way = (split.op, split.magnifies) if split.magnifies else way
            for number, amount in split.operands:
                totals[number] += scale * amount
                ways[number][way] += abs(scale * amount)
