"""Finds the instructions whose values reached the result on one draw, and those whose values could.

A run of the reference is recorded, and a mask of the elements that matter is carried back from the
result. Carrying it back again, past whatever the arguments decide, shows what is not provably dead.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...ir import Computation, Instruction
from ...ir.ops import RULES
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.numerics import Array, native
from ...ref.running import on_devices
from ..transform.runs import DeviceArgs
from .decisions import Decision, Decisions, Site
from .gates import ALL, CHOICES, MOVES, NONE, Gate, Mask, compact, gates_of

Outcomes = Collection[tuple[Site, str]]

_HANDS_ON = frozenset(
    "tuple get-tuple-element call fusion while conditional opt-barrier domain".split()
)
_COMPUTES_NOTHING = (
    MOVES | CHOICES | {"constant", "iota", "copy", "convert", "bitcast", "bitcast-convert"}
)
_CORRECTIONS = ("add", "subtract", "negate")
"""A guard may hide these, as it hides the addition that wraps a negative index."""
_MOST_ELEMENTS, _MOST_ELEMENTS_IN_ALL = 1 << 22, 1 << 26
"""To bound the memory, an instruction past these sizes is taken to depend on all its operands."""
_MOST_STEPS = 200_000


@dataclass
class Influence:
    shown: set[Site] = field(default_factory=set)
    """These instructions gave a finite value on which the result depends."""
    wanted: set[Site] = field(default_factory=set)
    """These ran without doing so, but might on other arguments."""


@dataclass(slots=True)
class _Recorded:
    array: Any
    step: int | None = None


@dataclass(slots=True)
class _RecordedStep:
    site: Site
    operands: list[int | None]
    gates: list[Gate] | None
    finite: Mask


class _TooLongError(Exception):
    pass


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    return tuple(_mapped(x, change) for x in value) if isinstance(value, tuple) else change(value)


def _leaves(value: Any) -> list[_Recorded]:
    return [x for part in value for x in _leaves(part)] if isinstance(value, tuple) else [value]


def _computes(op: Instruction) -> bool:
    """Predicates and choices are left to the coverage of decisions."""
    is_number = any(x.is_array and x.size and x.type.name != "pred" for x in op.shape.leaves())
    return is_number and op.opcode not in _COMPUTES_NOTHING


def _finite(result: Any) -> Mask:
    if isinstance(result, np.ndarray):
        return compact(np.isfinite(native(result)))
    return np.bool_(any(x is None or np.isfinite(native(x)).any() for x in flatten(result)))


@dataclass
class _InfluenceRecorder(Interpreter):
    finished: list["_InfluenceRecorder"] = field(default_factory=list)
    """Each device adds its run to this shared list."""
    steps: list[_RecordedStep] = field(default_factory=list)
    roots: set[int | None] = field(default_factory=set)
    """The steps that make the result, steer control, or are seen by another device."""
    _path: Site = ()
    _elements: int = 0
    _is_plain: bool = False
    """The run is inside a reducer or the like, which is not recorded."""

    def call(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        if computation is not self.module.entry:
            return super().call(computation, arguments)
        result = super().call(computation, _mapped(tuple(arguments), _Recorded))
        self.roots.update(x.step for x in _leaves(result))
        self.finished.append(self)
        return self.arrays_in(result)

    def arrays_in(self, value: Any) -> Any:
        return value if self._is_plain else _mapped(value, lambda x: x.array)

    def decide(self, op: Instruction, selector: Any, operands: Sequence[Any]) -> Any:
        if not self._is_plain:
            self.roots.add(selector.step)
        return self.arrays_in(selector)

    def _plainly(self, op: Instruction, operands: Sequence[Any]) -> Any:
        self._is_plain = True
        result = super().apply(op, operands)
        self._is_plain = False
        return result

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        if self._is_plain:
            return super().apply(op, operands)
        site = (*self._path, op)
        if op.opcode in _HANDS_ON:
            self._path = site
            result = super().apply(op, operands)
            self._path = site[:-1]
            return result
        if len(self.steps) > _MOST_STEPS:
            raise _TooLongError
        arrays, makers = self.arrays_in(tuple(operands)), [x.step for x in _leaves(tuple(operands))]
        # A loop marks the recorded value as writable, and the update looks for the array.
        in_place = op.opcode == "dynamic-update-slice" and id(operands[0]) in self.writable
        owned = {id(arrays[0])} if in_place else set()
        self.writable |= owned
        result = self._plainly(op, arrays)
        self.writable -= owned
        if RULES[op.opcode].family == "collective":
            self.roots.update(makers)
        gates = self._gates(op, arrays, result)
        finite = ALL if op.opcode in MOVES else _finite(result)
        self.steps.append(_RecordedStep(site, makers, gates, finite if gates else finite.any()))
        step = len(self.steps) - 1
        if in_place:
            operands[0].array, operands[0].step = result, step
            return operands[0]
        return _mapped(result, lambda x: _Recorded(x, step))

    def _gates(self, op: Instruction, operands: Sequence[Array], result: Any) -> list[Gate] | None:
        shapes = [x.shape for x in (op, *op.operands)]
        if not operands or not all(x.is_array and not x.is_dynamic for x in shapes):
            return None
        size = max(x.size for x in shapes)
        if size > _MOST_ELEMENTS or (size > 64 and self._elements > _MOST_ELEMENTS_IN_ALL):
            return None
        self._elements += size
        return gates_of(op, operands, result, self._plainly)

    def reached(
        self,
        is_open: Callable[[Site, Sequence[int]], bool],
        shut: Collection[tuple[Site, int]] = (),
    ) -> set[Site]:
        """Carry the masks back. `is_open` says whether to ignore what some operands decided.

        Nothing passes to the operands in `shut`.
        """
        masks: dict[int | None, Mask] = dict.fromkeys(self.roots, ALL)
        found = set()
        for number in reversed(range(len(self.steps))):
            step, mask = self.steps[number], masks.pop(number, NONE)
            if step.finite is not ALL and not is_open(step.site, range(len(step.operands))):
                mask = mask & step.finite
            if (mask := compact(mask)) is NONE:
                continue
            found.add(step.site)
            for n, maker in enumerate(step.operands):
                if maker is None or masks.get(maker) is ALL or (step.site, n) in shut:
                    continue
                gate = step.gates[n] if step.gates else None
                if gate and not (gate.set_by and is_open(step.site, gate.set_by)):
                    passed = gate.passed(mask)
                else:
                    passed = mask if gate and gate.is_elementwise else ALL
                if not self.steps[maker].site[-1].shape.is_array or (
                    step.site[-1].operands[n].shape.is_scalar if gate else False
                ):
                    passed = passed.any()
                masks[maker] = compact(masks.get(maker, NONE) | passed)
        return found


def _special_tests(analysis: Decisions, site: Site) -> list[Decision]:
    """Return a select's tests, if they only look for a NaN, an infinity or equal floats."""
    is_select = site[-1].opcode == "select" and site in analysis.by_site
    tests = analysis.tests_of(analysis.by_site[site]) if is_select else []
    is_special = all(
        x.op.operands[0].shape.type.is_float and (x.is_guard or x.op.attr("direction") == "EQ")
        for x in tests
    )
    return tests if is_special else []


def _guarded_sides(analysis: Decisions, usual: Outcomes) -> set[tuple[Site, int]]:
    """Return the operands of selects that only a NaN or an infinity brings into play."""
    return {
        (site, n)
        for site in analysis.by_site
        if any(x.is_guard for x in _special_tests(analysis, site))
        for n, side, other in ((1, "true", "false"), (2, "false", "true"))
        if (site, other) in usual and (site, side) not in usual
    }


def _wanted(
    analysis: Decisions, run: _InfluenceRecorder, hidden: set[Site], usual: Outcomes
) -> set[Site]:
    def varies(site: Site, operands: Sequence[int]) -> bool:
        if site[-1].opcode in CHOICES:
            # Expansions of functions nest selects for special floats, and one often shadows
            # another. Such a select is held to the side that it took.
            is_held = list(operands) == [0] and _special_tests(analysis, site)
            return site in analysis.by_site and not is_held
        sources = analysis.operand_sources.get(site)
        return bool(sources) and any(sources[n] for n in operands)

    shut = _guarded_sides(analysis, usual)
    wanted = hidden & run.reached(varies, shut)
    corrections = {site for site in wanted if site[-1].opcode in _CORRECTIONS}
    if not corrections:
        return wanted

    def is_no_guard(site: Site, operands: Sequence[int]) -> bool:
        if site[-1].opcode != "select" or site not in analysis.by_site:
            return site[-1].opcode not in CHOICES and varies(site, operands)
        # A test of integers does not guard a float against anything.
        tested = (x.op.operands[0].shape.type for x in analysis.tests_of(analysis.by_site[site]))
        is_fill = analysis.by_site[site].is_guard
        return site[-1].shape.type.is_float and not is_fill and not any(x.is_float for x in tested)

    return wanted - (corrections - run.reached(is_no_guard, shut))


@np.errstate(all="ignore")
def influence_of(
    analysis: Decisions, device_args: DeviceArgs, known: set[Site], usual: Outcomes = ()
) -> Influence:
    """Record one run.

    `known` has the instructions that are already accounted for, and `usual` has the outcomes of
    the decisions on ordinary values.
    """
    runs: list[_InfluenceRecorder] = []
    try:
        on_devices(analysis.module, device_args, _InfluenceRecorder, finished=runs)
    except _TooLongError:
        return Influence()
    found = Influence({site for run in runs for site in run.reached(lambda *_: False)})
    for run in runs:
        ran = {step.site for step in run.steps} - found.shown - known - found.wanted
        if hidden := {x for x in ran if x in analysis.operand_sources and _computes(x[-1])}:
            found.wanted |= _wanted(analysis, run, hidden, usual)
    return found
