"""Runs the reference on one draw, and notes which way each of the module's decisions went."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...ir import ExecutionError, Instruction, Module
from ...ref.interpreter import Interpreter
from ...ref.numerics import Array, native, type_of, widest
from ...ref.ops.control import chosen_branch
from ...ref.ops.dynamic import common_extent
from ...ref.running import on_devices
from ..transform.runs import DeviceArgs
from .decisions import ENTERED, EQUAL, GREATER, LESS, UNORDERED, Decision, Site
from .roles import is_solver

MANY_TRIPS = 17
"""This is past the factor by which compilers usually unroll a loop."""
_SECONDS_PER_OP, _SECONDS_PER_ELEMENT = 1.5e-5, 4e-9
_MOST_COMPARED = 1 << 14


class Operands(NamedTuple):
    """A pair of values that a comparison saw."""

    left: float
    right: float

    @property
    def gap(self) -> float:
        return self.left - self.right


@dataclass
class Coverage:
    """What one run did, on all its devices."""

    results: list[Any] = field(default_factory=list)
    outcomes: set[tuple[Site, str]] = field(default_factory=set)
    nearest: dict[Site, Operands] = field(default_factory=dict)
    """For each watched comparison, the unequal operands that came closest to each other."""
    broken: set[Instruction] = field(default_factory=set)
    """The instructions that were given operands for which they promise no result."""
    cancels_coarsely: bool = False
    """Some difference of nearly equal floats may be off by more than 1 through rounding alone."""
    longest_loop: int = 0
    work: float = 0.0
    """A model of the run's seconds. A clock would make the search differ from run to run."""


def _elements_touched(op: Instruction) -> int:
    if op.opcode in ("dot", "convolution", "reduce", "reduce-window", "sort"):
        return op.shape.size + sum(x.shape.size for x in op.operands)
    return 0 if op.opcode in ("broadcast", "get-tuple-element") else op.shape.size


def _cancels_coarsely(minuend: Array, difference: Array) -> bool:
    step = max(1, minuend.size // _MOST_COMPARED) | 1
    x, rest = (np.abs(native(v.flat[::step] if step > 1 else v)) for v in (minuend, difference))
    rounding = x * float(type_of(minuend).finfo.eps)
    return bool(((rounding > 1) & (rest <= rounding)).any())


def _is_unsorted(op: Instruction, indices: Array) -> bool:
    axis = op.attr("index_vector_dim")
    vectors = np.moveaxis(indices, axis, -1) if axis < indices.ndim else indices[..., None]
    rows = native(vectors).reshape(-1, vectors.shape[-1]) if vectors.size else np.zeros((0, 1))
    return bool((np.lexsort(rows.T[::-1]) != np.arange(len(rows))).any())


def _breaks_promise(op: Instruction, operands: Sequence[Any]) -> bool:
    if op.attr("indices_are_sorted"):
        return _is_unsorted(op, operands[len(operands) // 2])
    return is_solver(op) and not all(np.isfinite(native(x)).all() for x in operands)


@dataclass
class _CoverageInterpreter(Interpreter):
    decisions: dict[Site, Decision] = field(default_factory=dict)
    watched: Collection[Site] = ()
    found: Coverage = field(default_factory=Coverage)
    most_work: float = np.inf
    _path: Site = ()
    _trips_made: int = 0

    def run_trip(self, op: Instruction, state: Any) -> Any:
        self._trips_made += 1
        return super().run_trip(op, state)

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        found, site = self.found, (*self._path, op)
        found.work += _SECONDS_PER_OP + _SECONDS_PER_ELEMENT * _elements_touched(op)
        if found.work > self.most_work:
            raise ExecutionError("this draw takes too long", op.location)
        if op.opcode in ENTERED:
            return self._enter(site, operands)
        if op.opcode in ("gather", "scatter", "custom-call", "cholesky", "triangular-solve"):
            found.broken.update([op] if _breaks_promise(op, operands) else [])
        result = super().apply(op, operands)
        if op.opcode == "subtract" and op.shape.type.is_float and not found.cancels_coarsely:
            found.cancels_coarsely = _cancels_coarsely(common_extent(op, operands)[0], result)
        if site in self.decisions:
            outcomes = self._outcomes(site, common_extent(op, operands), result)
            found.outcomes.update((site, name) for name, where in outcomes.items() if where.any())
        return result

    def _enter(self, site: Site, operands: Sequence[Any]) -> Any:
        op, outer_trips = site[-1], self._trips_made
        self._path, self._trips_made = site, 0
        result = super().apply(op, operands)
        self._path, self._trips_made, trips = site[:-1], outer_trips, self._trips_made
        self.found.longest_loop = max(self.found.longest_loop, trips)
        if site not in self.decisions:
            return result
        if op.opcode == "conditional":
            self.found.outcomes.add((site, f"branch {chosen_branch(op, operands[0])}"))
        else:
            outcomes = {
                "no trips": not trips,
                "some trips": trips,
                "odd trips": trips > 1 and trips % 2,
                "many trips": trips >= MANY_TRIPS,
            }
            self.found.outcomes.update((site, name) for name, holds in outcomes.items() if holds)
        return result

    def _outcomes(self, site: Site, operands: Sequence[Array], result: Array) -> dict[str, Any]:
        op = site[-1]
        if op.opcode == "select":
            return {"true": operands[0], "false": ~operands[0]}
        if op.opcode != "clamp" and op.operands[0] is op.operands[-1]:
            return {"true": result, "false": ~result}
        if op.opcode == "clamp":
            low, x, high = map(native, operands)
            if site in self.watched:
                self._note_nearest(site, x, np.where(x > low / 2 + high / 2, high, low))
            inside = {"between": (low <= x) & (x <= high), EQUAL: (x == low) | (x == high)}
            return {LESS: x < low, GREATER: x > high, UNORDERED: np.isnan(x), **inside}
        x, y = map(native, operands)
        if site in self.watched:
            self._note_nearest(site, x, y)
        less, equal, greater = x < y, x == y, x > y
        return {LESS: less, EQUAL: equal, GREATER: greater, UNORDERED: ~(less | equal | greater)}

    def _note_nearest(self, site: Site, *operands: Array) -> None:
        step = max(1, max(x.size for x in operands) // _MOST_COMPARED) | 1
        x, y = (widest(x.flat[::step]) for x in np.broadcast_arrays(*operands))
        gaps = np.where((x != y) & np.isfinite(x - y), np.abs(x - y), np.inf)
        known = self.found.nearest.get(site)
        if gaps.min(initial=np.inf) < (abs(known.gap) if known else np.inf):
            self.found.nearest[site] = Operands(float(x[gaps.argmin()]), float(y[gaps.argmin()]))


def coverage_of(
    module: Module,
    device_args: DeviceArgs,
    decisions: dict[Site, Decision],
    watched: Collection[Site] = (),
    most_work: float = np.inf,
) -> Coverage:
    """Run the reference for its coverage.

    ExecutionError is raised if the module has no result on these arguments within `most_work`.
    """
    found = Coverage()
    options = {"decisions": decisions, "watched": watched, "found": found, "most_work": most_work}
    found.results = on_devices(module, device_args, _CoverageInterpreter, **options)
    return found
