"""Finds the places where a choice that the compiler is allowed changes a result wholly."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ...ir import ExecutionError, Instruction, LimitError, Module
from ...ir.limiting import current_limits
from ...ref.numerics import Array, native, type_of
from ..bounds import Profile
from ..bounds.interval import is_inexact
from ..evidence.following import InstructionEvaluator
from ..evidence.measures import deviations, norm, relative, sizes_of
from ..evidence.nonfinite import NonFinite
from ..process.progress import doing
from ..transform.runs import DeviceArgs
from ..transform.sources import user_frame
from .advice import default_target
from .choices import ChoiceEvaluator, ChoiceTable, CompilerChoice, ControlEvaluator
from .evaluators import results_of
from .steps import size_of, unmasked
from .study import Study

_LARGE = 0.1
"""The least change that counts, as a share of an array's norm."""
_WHOLE, _RIGHT = 0.5, 0.02
"""The errors from which an array is wholly wrong, and up to which it is right."""
_CONTROLS = [(seed, sign) for seed in (1, 2, 3) for sign in (1, -1)]
_MOST_HAZARDS, _MOST_TOGETHER = 8, 4

_Results = list[Array]
"""One array for each array of the result that the study has in f64."""
_Reason = Literal["unstable", "cancelling", "skipped rounding"]


class FoundHazard(NamedTuple):
    choices: list[CompilerChoice]
    """The first is the one to name. The others are needed with it, or are like it on its line."""
    outputs: list[int]
    """The numbers of the result's arrays that change."""
    effect: str
    is_wrong_as_written: bool
    """The choice gives the better result, so a pin would only make the wrong one certain."""
    occurs: bool
    """The real run changes those arrays too."""
    evaluator_type: Callable[..., InstructionEvaluator]


def _differences(x: Array, y: Array) -> Array:
    """Return how far apart each pair of elements is, where a mask counts as an ordinary value."""
    apart = deviations(x, y)
    if type_of(y).is_float:
        apart[apart <= 2 * float(native(y).dtype.type(np.finfo(native(y).dtype).tiny))] = 0
        wide = np.asarray(native(y), np.float64)
        if (counted := unmasked(wide)) is not True or np.isinf(wide).any():
            apart = np.minimum(apart, sizes_of(np.where(counted, wide, 0)).max(initial=0) or 1)
    return apart


def _extent(apart: Array, x: Array, y: Array) -> float:
    """Return the share of the array that these differences amount to."""
    if np.isinf(apart).any():
        return 1.0
    element = type_of(y)
    size = max(
        size_of(np.asarray(native(z), complex if element.is_complex else float)) for z in (x, y)
    )
    share = 0.0 if is_inexact(element) else np.count_nonzero(apart) / max(apart.size, 1)
    return max(relative(norm(apart), size), share)


def _effect(before: Array, after: Array) -> str:
    old, new = NonFinite.of(before), NonFinite.of(after)
    if old != new:
        return f"holds {new or 'only finite values'} in place of {old or 'finite values'}"
    if before.shape != after.shape:
        return "has another size"
    apart = _differences(after, before)
    old, new = (f"{native(x).flat[int(apart.argmax())].item():.4g}" for x in (before, after))
    if before.size == 1:
        return f"is {new} in place of {old}"
    count = np.count_nonzero(apart >= _LARGE * apart.max())
    return f"changes in {count:,} of {before.size:,} elements, one from {old} to {new}"


@dataclass
class HazardSearch:
    """Runs the module under each plan of choices, and narrows down a plan that changes it."""

    module: Module
    device_args: DeviceArgs
    profile: Profile
    study: Study
    actual: Sequence[Sequence[Any]] | None
    """The leaves of each device's result in the real run."""

    def _picked(self, results: Sequence[Sequence[Any]]) -> _Results:
        return [np.asarray(results[x.device][x.number]) for x in self.study.truths]

    def _run(self, evaluator_type: Callable[..., InstructionEvaluator]) -> _Results | None:
        """Return None if the run fails, as when a loop no longer converges."""
        longest = max(map(len, self.study.trip_errors.values()), default=0)
        limits = replace(current_limits(), max_loop_trips=4 * longest + 100)
        try:
            return self._picked(results_of(self.module, self.device_args, evaluator_type, limits))
        except (LimitError, ExecutionError):
            return None

    @cached_property
    def _written(self) -> _Results:
        return self._picked(results_of(self.module, self.device_args, InstructionEvaluator))

    @cached_property
    def _sensitivities(self) -> list[Any]:
        """Return, for each array, how far the control runs move each element."""
        found: list[Any] = [0.0] * len(self._written)
        for seed, sign in _CONTROLS:
            doing("measuring how sensitive the result is to rounding")
            for n, x in enumerate(self._run(partial(ControlEvaluator, seed=seed, sign=sign)) or ()):
                if x.shape == self._written[n].shape:
                    found[n] = np.maximum(found[n], _differences(x, self._written[n]))
        return found

    @cached_property
    def _residue(self) -> float:
        """The size below which a value that should be zero is taken for rounding residue."""
        return 4 * default_target(self.module)

    def _reason(self, n: int, x: Array) -> _Reason | None:
        """Say why this value of an array counts as a whole change, if it does."""
        written, truth = self._written[n], self.study.truths[n].value
        if x.shape != written.shape:
            return "unstable"
        if x.tobytes() == written.tobytes():
            return None
        is_float = is_inexact(type_of(x))
        if is_float and (np.isnan(native(x)) != np.isnan(native(written))).any():
            return "unstable"
        apart = _differences(x, written)
        if (extent := _extent(apart, x, written)) < _LARGE:
            return None
        is_small = is_float and apart.max() < self._residue
        sensitivity = 2 * self._sensitivities[n]
        beyond = np.where(apart > sensitivity, apart - sensitivity, 0)
        if _extent(beyond, x, written) >= _LARGE and not (is_small and not written.any()):
            return "unstable"
        if not is_float or extent < _WHOLE or truth.shape != x.shape:
            return None
        if not truth.any():
            return "skipped rounding" if not x.any() else None
        is_one_right = min(self._error(n, x), self._error(n, written)) < _RIGHT
        return "cancelling" if is_one_right and not is_small else None

    def _error(self, n: int, x: Array) -> float:
        truth = self.study.truths[n]
        return truth._replace(size=0.0).error(x)

    def _reasons(self, results: _Results | None) -> dict[int, _Reason]:
        return {n: why for n, x in enumerate(results or ()) if (why := self._reason(n, x))}

    def _narrowed(
        self, table: ChoiceTable, plan: list[CompilerChoice]
    ) -> tuple[list[CompilerChoice], bool]:
        """Return the choices that the change needs, the last first, and whether they suffice."""

        def changes(chosen: list[CompilerChoice]) -> bool:
            doing(f"narrowing down a hazard among {len(chosen):,} choices")
            return bool(self._reasons(self._run(_making(table, chosen))))

        needed: list[CompilerChoice] = []
        while plan and len(needed) < _MOST_TOGETHER:
            low, high = 0, len(plan)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if changes(needed + plan[:middle]) else (middle, high)
            needed, plan = [*needed, plan[low]], plan[:low]
            if not plan or changes(needed):
                return needed, True
        return needed, False

    def _place(self, choice: CompilerChoice) -> Any:
        """Choices with the same place are one hazard, which each layer of a model may repeat."""
        ops = choice.op, choice.value
        return choice.kind, *((user_frame(self.module, op) or op, op.opcode) for op in ops)

    def _found(
        self, table: ChoiceTable, plan: list[CompilerChoice], every: Any
    ) -> FoundHazard | None:
        if not (reasons := self._reasons(results := self._run(_making(table, plan)))):
            return None
        needed, suffices = self._narrowed(table, plan)
        if suffices:
            plan = needed
            reasons = self._reasons(results := self._run(_making(table, plan)))
        # What many roundings change together is lost accuracy, which no pin cures.
        if not results or not (suffices or "unstable" in reasons.values()) or not reasons:
            return None
        first, places = min(reasons), set(map(self._place, needed))
        if reasons[first] == "skipped rounding" and needed[0].kind == "order of a sum":
            return None
        before, after = self._written[first], results[first]
        errors = self._error(first, before), self._error(first, after)
        actual = self._picked(self.actual) if self.actual else self._written
        return FoundHazard(
            list(dict.fromkeys([*needed, *(x for x in every if self._place(x) in places)])),
            sorted({self.study.truths[n].number for n in reasons}),
            _effect(before, after),
            reasons[first] != "skipped rounding" and errors[1] < errors[0] / 2,
            any(self._reason(n, actual[n]) for n in reasons),
            _making(table, plan),
        )

    def _search(self, table: ChoiceTable) -> Iterator[FoundHazard]:
        plans = list(table.plans())
        every, pinned, tried = list(dict.fromkeys(x for plan in plans for x in plan)), set(), set()
        for plan in plans:
            while plan := [x for x in plan if (x.kind, x.value) not in pinned]:
                if tuple(plan) in tried:
                    break
                tried.add(tuple(plan))
                doing(f"trying {len(plan):,} choices of {plan[0].kind}")
                if not (found := self._found(table, plan, every)):
                    break
                pinned |= {(x.kind, x.value) for x in found.choices}
                yield found
                if plan[0].kind == "flushing":  # Each later op would flush the same values again.
                    plan = _not_after(found.choices[0].op, plan)

    def hazards(self) -> list[FoundHazard]:
        """Return the hazards in the order in which they are found."""
        search = self._search(ChoiceTable(self.module, self.profile))
        found = [x for _, x in zip(range(_MOST_HAZARDS), search, strict=False)]
        if found or not self.actual or not self._reasons(self._picked(self.actual)):
            return found
        # The real run differs wholly, so its compiler may have removed the program's barriers.
        search = self._search(ChoiceTable(self.module, self.profile, ignores_barriers=True))
        return [x for _, x in zip(range(_MOST_HAZARDS), search, strict=False) if x.occurs]


def _not_after(op: Instruction, plan: list[CompilerChoice]) -> list[CompilerChoice]:
    """Return the choices whose instructions do not depend on this one."""
    after, stack = {op: True}, [choice.op for choice in reversed(plan)]
    while stack:
        if unknown := [x for x in stack[-1].operands if x not in after]:
            stack += unknown
        else:
            x = stack.pop()
            after[x] = x is op or any(after[operand] for operand in x.operands)
    return [choice for choice in plan if not after[choice.op]]


def _making(
    table: ChoiceTable, chosen: list[CompilerChoice]
) -> Callable[..., InstructionEvaluator]:
    return partial(ChoiceEvaluator, table=table, chosen=chosen)


def remedy(hazard: FoundHazard) -> str:
    """Say how to make the result independent of the choice.

    XLA removes an optimization barrier, and a reduce-precision of f32 that keeps every bit, before
    it fuses a multiply-add. So a product is pinned by dropping its last bit.
    """
    kind, op, value, _ = hazard.choices[0]
    if kind == "flushing":
        return (
            "keep these values out of the subnormal range: scale them, work with their logarithms, "
            "or clamp them where they are used, with jnp.maximum(x, jnp.finfo(x.dtype).tiny)"
        )
    if value is op:
        return (
            "no order can be pinned, so sum in a wider type, or make what follows tolerate the "
            "last bits of the sum with a clamp or a tolerance"
        )
    if hazard.is_wrong_as_written:
        return (
            "the result is wrong as written and only this choice hides that, so compute the value "
            "and what reads it in a wider type"
        )
    if kind == "order of a sum":
        return "pin the value where it is made, with x = jax.lax.optimization_barrier(x)"
    info = value.shape.type.finfo
    bits = info.nexp, info.nmant - (kind == "fused multiply-add")
    call = f"jax.lax.reduce_precision(x, {bits[0]}, {bits[1]})"
    return f"pin the value where it is made, with x = {call}"
