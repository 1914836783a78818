"""Judges each instruction on the values that the backend actually gave its operands.

Sound intervals widen with depth until they say nothing. Here they restart at every instruction, in
a copy of the module that returns all its values. That copy is fused differently, so it speaks for
the original only as far as both give the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...ir import Computation, ExecutionError, Instruction, Module
from ...ir.manual import has_manual_region
from ...ir.ops import RULES
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.ops.control import chosen_branch
from ...ref.running import on_devices
from ..backends.base import Backend, DeviceArgs
from ..bounds import Interval, Observer, Profile, UndecidableError
from ..bounds.interval import (
    BrokenPromiseError,
    computed,
    of,
    spacing,
    unknown_value,
    where,
    widened,
)
from ..bounds.observer import are_exact
from ..bounds.rewrites import may_be_bypassed
from ..transform.surgery import returning, with_entry, without_calls
from .compare import Mismatch, same_bits
from .verdict import ENOUGH_TIGHT, WELL_HELD, Verdict, mismatches_in, run_backend, tight_share

_MOST_BYTES = 2 << 30
_MOST_RUNS = 256
"""Of loop bodies and branches."""
_ALWAYS_STORED = frozenset(["reduction", "linalg", "collective"])
"""The families whose results a compiler does not work out afresh for each user."""


class Share(NamedTuple):
    """Of one step's elements."""

    tight: float
    normwise: float
    """Held tightly at least beside the array's typical value."""

    @staticmethod
    def of(bounds: Sequence[Any], results: Sequence[Any]) -> "Share":
        return Share(tight_share(bounds, results), tight_share(bounds, results, normwise=True))


@dataclass
class Steps:
    results: list[Any] = field(default_factory=list)
    """Of the copy."""
    culprit: Instruction | None = None
    mismatches: tuple[Mismatch, ...] = ()
    inside: str = ""
    """The loop trips and branches in which the culprit went wrong."""
    shares: list[Share] = field(default_factory=list)
    """For each instruction or kernel that rounds."""
    first_difference: Instruction | None = None
    """The first instruction whose result is not, bit for bit, the reference's."""

    @property
    def tight_fraction(self) -> float:
        """The mean over the steps, unless one is held so loosely that a fault could hide in it."""
        least = min((share.normwise for share in self.shares), default=1.0)
        mean = float(np.mean([share.tight for share in self.shares] or 1.0))
        return min(least, mean) if least < ENOUGH_TIGHT else mean


@dataclass(frozen=True)
class _Step:
    mismatches: tuple[Mismatch, ...]
    share: Share | None
    """None if nothing rounds."""


def _near(bound: Interval, actual: Any) -> Interval:
    """What `actual` may have been before it was rounded for our eyes."""
    x = of(actual)
    near = widened(x, spacing(x.low, x.type))
    low = np.where(near.low > bound.low, near.low, bound.low)
    high = np.where(near.high < bound.high, near.high, bound.high)
    return where(x.is_finite & (low <= high), Interval(x.type, low, high, x.nan), bound)


@dataclass
class _Restarting(Observer):
    actual: Sequence[dict[Instruction, Any]] = ()
    steps: Sequence[dict[Instruction, _Step]] = ()

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        actual = self.actual[self.device]
        if op not in actual or not _is_judged(op):
            return super().apply(op, operands)
        try:
            bound = super().apply(op, operands)
        except BrokenPromiseError:
            raise
        except UndecidableError:
            bound = unknown_value(op.shape)
        place = f"%{op.name}" + (f" on device {self.device}" if len(self.actual) > 1 else "")
        step = _Step(
            mismatches_in([bound], [actual[op]], place),
            None if are_exact(bound) else Share.of([bound], [actual[op]]),
        )
        self.steps[self.device][op] = step
        if step.mismatches:
            return bound
        pairs = zip(flatten(bound), flatten(actual[op]), strict=True)
        return op.shape.nest(self._as_users_see_it(op, *pair) for pair in pairs)

    def _as_users_see_it(self, op: Instruction, bound: Any, actual: Any) -> Any:
        """A backend that keeps excess precision may hand on something else than it returns."""
        if not (self.outward and isinstance(bound, Interval) and bound.is_inexact_type):
            return actual
        if self.profile.rewrites_algebra and may_be_bypassed(self.flows, op):
            return bound
        is_stored = RULES[op.opcode].family in _ALWAYS_STORED or op.called
        if bound.type.is_complex:
            return computed(actual) if is_stored else bound
        # Even a dot may be a mere product, which is then fused with an add.
        return _near(bound, actual) if is_stored or bound.type.bits < 32 else bound


def _is_judged(op: Instruction) -> bool:
    """The state of an op in flight is the backend's own business."""
    in_flight = op.opcode.endswith(("-start", "-update")) or op.opcode in ("send", "recv")
    return not in_flight and op.opcode not in ("parameter", "tuple", "get-tuple-element")


class _Stepper:
    """`subject` is what the backend runs. Its values stand for those of the same names."""

    def __init__(self, module: Module, subject: Module, backend: Backend, profile: Profile) -> None:
        self.backend, self.profile = backend, profile
        self.module = without_calls(module)
        self.subject = self.module if subject is module else without_calls(subject)
        self.runs_left = [_MOST_RUNS]
        self._inner: dict[Computation, _Stepper] = {}

    @cached_property
    def counterparts(self) -> dict[Instruction, Instruction]:
        entry = self.module.entry
        named = {(op.name, op.shape): op for op in self.subject.entry.instructions}
        steering = {x for op in entry.instructions if _has_inside(op) for x in op.operands}
        return {
            op: named[op.name, op.shape]
            for op in entry.instructions
            if (_is_judged(op) or op in steering)
            and (op.name, op.shape) in named
            and not op.shape.is_dynamic
        }

    @cached_property
    def copy(self) -> Module:
        return returning(self.subject, [*self.counterparts.values(), self.subject.entry.root])

    def judge(self, device_args: DeviceArgs) -> Steps | None:
        size = sum(op.shape.nbytes for op in self.counterparts) * len(device_args)
        if has_manual_region(self.module) or size > _MOST_BYTES or self.runs_left[0] <= 0:
            return None
        self.runs_left[0] -= 1
        try:
            outputs = run_backend(self.backend, self.copy, device_args, Verdict("fail", "", ""))
            if isinstance(outputs, Verdict):
                return None
            actual = [dict(zip(self.counterparts, values, strict=False)) for values in outputs]
            steps: list[dict[Instruction, _Step]] = [{} for _ in outputs]
            options = {"profile": self.profile, "actual": actual, "steps": steps}
            on_devices(self.module, device_args, _Restarting, **options)
            found = self._summed_up(actual, steps)
            found.first_difference = self._first_difference(device_args, actual)
        except (UndecidableError, ExecutionError):
            return None
        found.results = [values[-1] for values in outputs]
        return found

    def _first_difference(
        self, device_args: DeviceArgs, actual: list[dict[Instruction, Any]]
    ) -> Instruction | None:
        differing: set[Instruction] = set()

        def interpreter(module: Module, device: int, rendezvous: Any) -> Interpreter:
            def observe(op: Instruction, value: Any) -> None:
                if op in actual[device] and not same_bits([value], [actual[device][op]]):
                    differing.add(op)

            return Interpreter(module, device, rendezvous, observe=observe)

        on_devices(self.module, device_args, interpreter)
        return next((op for op in self.counterparts if op in differing), None)

    def _summed_up(
        self, actual: list[dict[Instruction, Any]], steps: list[dict[Instruction, _Step]]
    ) -> Steps:
        shares = []
        for op in steps[0]:
            mismatches = tuple(mismatch for own in steps for mismatch in own[op].mismatches)
            own_shares = [share for own in steps if (share := own[op].share) is not None]
            if _has_inside(op) and (
                mismatches or any(share.tight < WELL_HELD for share in own_shares)
            ):
                inner = self._inside(op, actual)
                if inner and inner.culprit:
                    return inner
                if inner and same_bits(inner.results, [values[op] for values in actual]):
                    own_shares = inner.shares
            if mismatches:
                return Steps(culprit=op, mismatches=mismatches)
            shares += own_shares
        return Steps(shares=shares)

    def _stepper(self, computation: Computation, counterpart: Computation) -> "_Stepper":
        if computation not in self._inner:
            module = with_entry(self.module, computation)
            subject = (
                module if counterpart is computation else with_entry(self.subject, counterpart)
            )
            self._inner[computation] = _Stepper(module, subject, self.backend, self.profile)
            self._inner[computation].runs_left = self.runs_left
        return self._inner[computation]

    def _inside(self, op: Instruction, actual: list[dict[Instruction, Any]]) -> Steps | None:
        """Run a branch, or a loop's body for each trip, as a module of its own."""
        other = self.counterparts[op]
        if other.opcode != op.opcode or not all(x in actual[0] for x in op.operands):
            return None
        operands = [[values[x] for x in op.operands] for values in actual]
        if op.opcode == "while":
            return self._trips(op, other, [values[0] for values in operands])
        n, *others = {chosen_branch(op, values[0]) for values in operands}
        if others or len(op.branches) != len(other.branches):
            return None
        stepper = self._stepper(op.branches[n], other.branches[n])
        if found := stepper.judge([[values[1 + n]] for values in operands]):
            found.inside += f" in branch {n} of %{op.name}"
        return found

    def _trips(self, op: Instruction, other: Instruction, states: list[Any]) -> Steps | None:
        body = self._stepper(op.attr("body"), other.attr("body"))
        condition, total = with_entry(self.module, op.attr("condition")), Steps(states)
        for trip in range(_MOST_RUNS):
            device_args = [[state] for state in total.results]
            going = on_devices(condition, device_args, Interpreter)
            if not all(going):
                return None if any(going) else total
            found = body.judge(device_args)
            if not found or found.culprit:
                if found:
                    found.inside += f" on trip {trip} of %{op.name}"
                return found
            total = Steps(found.results, shares=total.shares + found.shares)
        return None


def _has_inside(op: Instruction) -> bool:
    return op.opcode in ("while", "conditional")


def judge_steps(
    module: Module,
    device_args: DeviceArgs,
    backend: Backend,
    profile: Profile | None = None,
    subject: Module | None = None,
) -> Steps | None:
    """None if the backend cannot run such a copy, or `subject` has too few of the same names."""
    stepper = _Stepper(module, subject or module, backend, profile or backend.profile)
    if subject not in (None, module):
        judged = list(filter(_is_judged, stepper.module.entry.instructions))
        if sum(op in stepper.counterparts for op in judged) < 0.8 * len(judged):
            return None
    return stepper.judge(device_args)
