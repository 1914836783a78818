"""Judges each instruction on the values that the backend actually gave its operands.

Sound intervals widen with depth until they say nothing. Here they restart at every instruction, in
a copy of the module that returns all its values. That copy is fused differently, so it speaks for
the original only as far as both give the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ...ir import Computation, ExecutionError, Instruction, Module, UnsupportedError
from ...ir.demands import last_uses
from ...ir.manual import has_manual_region
from ...ir.ops import RULES
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.ops.control import chosen_branch
from ...ref.running import on_devices
from ..backends.base import Backend
from ..bounds import Interval, Profile, UndecidableError
from ..bounds.interval import BrokenPromiseError, computed, of, spacing, where, widened
from ..bounds.pieces import assembled, blocks
from ..bounds.rewrites import may_be_bypassed
from ..oracle.verdict import Verdict
from ..process.progress import doing
from ..transform.flows import annotates
from ..transform.runs import DeviceArgs
from ..transform.segments import segments
from ..transform.surgery import is_in_flight, leafwise, returning, with_entry, without_calls
from .compare import Mismatch, same_bits
from .running import run_backend
from .step import Gap, StepJudge, StepNotes, StepOutcome, Support

SEGMENT_BYTES = 256 << 20
"""Of the values that one copy returns. A larger module is run as several, one after another."""
_MOST_RUNS = 256
"""Of loop bodies and branches."""
_ALWAYS_STORED = frozenset(["reduction", "linalg", "collective"])
"""The families whose results a compiler does not work out afresh for each user."""
_MOST_MOVED = 1 << 20
"""A larger array that has only been moved, such as a transposed weight, is judged by its users."""

_Supports = list[Support]
"""One for each leaf of a value. The devices share them."""


@dataclass
class Steps:
    results: list[Any] = field(default_factory=list)
    """Of the copy."""
    supports: _Supports = field(default_factory=list)
    culprit: Instruction | None = None
    mismatches: tuple[Mismatch, ...] = ()
    inside: str = ""
    """The loop trips and branches in which the culprit went wrong."""
    first_difference: Instruction | None = None
    """The first instruction whose result is not, bit for bit, the reference's."""

    def placed(self, where: str) -> "Steps":
        self.inside += where
        self.supports = [
            s._replace(gap=s.gap._replace(inside=s.gap.inside + where)) if s.gap else s
            for s in self.supports
        ]
        return self


def _near(bound: Interval, actual: Any) -> Interval:
    """What `actual` may have been before it was rounded for our eyes."""
    if bound.type.bits < 8:  # With no NaN and no infinity, it may stand for either.
        return bound
    x = of(actual)
    near = widened(x, spacing(x.low, x.type))
    low = np.where(near.low > bound.low, near.low, bound.low)
    high = np.where(near.high < bound.high, near.high, bound.high)
    # A subnormal may be flushed where it is stored and kept where it is used, or the reverse.
    may_be_flushed = bound.magnitude <= 2 * float(x.type.finfo.smallest_normal)
    is_near = x.is_finite & (low <= high) & ~(may_be_flushed & (x.type.finfo.nexp >= 8))
    return where(is_near, Interval(x.type, low, high, x.nan), bound)


@dataclass
class _Walk(StepJudge):
    returned: Sequence[dict[Instruction, Any]] = ()
    steps: Sequence[dict[Instruction, StepOutcome]] = ()

    def call(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        if computation is not self.module.entry:
            return super().call(computation, arguments)
        actual = dict(zip(computation.parameters, arguments, strict=True))
        seen, returned = dict(actual), self.returned[self.device]
        for op, dying in zip(computation.instructions, last_uses(computation), strict=True):
            given = [seen[x] for x in op.operands], [actual[x] for x in op.operands]
            if op in returned and _is_judged(op):
                doing(f"judging %{op.name} on its actual operands")
                place = f"%{op.name}" + f" on device {self.device}" * (len(self.returned) > 1)
                step = self.judge(op, *given, returned[op], place)
                self.steps[self.device][op] = step._replace(bound=None)
                is_whole = _has_shape(op, returned[op])
                actual[op] = returned[op] if is_whole else self.plain.apply(op, given[1])
                seen[op] = actual[op] if step.mismatches else self._as_users_see_it(op, step)
            elif op.opcode != "parameter":
                seen[op], actual[op] = self.bound(op, given[0]), self.plain.apply(op, given[1])
            del given
            for x in dying:
                del seen[x], actual[x]
        return actual[computation.root]

    def _as_users_see_it(self, op: Instruction, step: StepOutcome) -> Any:
        """A backend that keeps excess precision may hand on something else than it returns."""
        returned = self.returned[self.device][op]
        if not self.outward or not self.module.entry.users[op]:
            return returned
        is_stored = RULES[op.opcode].family in _ALWAYS_STORED or op.called
        is_call = op.opcode == "custom-call" and not annotates(op)
        is_stored = is_stored or is_call
        is_copied = self.profile.recomputes_reductions and op.opcode in ("reduce", "reduce-window")
        # A reduction of one element is simplified away.
        is_copied |= op.opcode == "reduce" and op.shape.size == op.operands[0].shape.size

        def seen(bound: Any, actual: Any) -> Any:
            if not (isinstance(bound, Interval) and bound.is_inexact_type):
                return actual
            if is_copied or (self.profile.rewrites_algebra and may_be_bypassed(self.flows, op)):
                return bound
            if bound.type.is_complex or is_call:
                return computed(actual) if is_stored else bound
            # Even a dot may be a mere product, which is then fused with an add.
            if not is_stored and bound.type.bits >= 32:
                return bound
            parts = ((at, _near(bound[at], actual[at])) for at in blocks(bound.shape))
            return assembled(bound.shape, parts)

        return op.shape.nest(map(seen, flatten(step.bound), flatten(returned)))


def _has_shape(op: Instruction, value: Any) -> bool:
    found = [x if x is None else (np.shape(x), x.dtype) for x in flatten(value)]
    return found == [(s.dims, s.type.dtype) if s.is_array else None for s in op.shape.leaves()]


def _is_judged(op: Instruction) -> bool:
    """The state of an op in flight is the backend's own business."""
    in_flight = is_in_flight(op) or op.opcode in ("send", "recv")
    return not in_flight and op.opcode not in ("parameter", "tuple", "get-tuple-element")


def _has_inside(op: Instruction) -> bool:
    return op.opcode in ("while", "conditional")


def _is_returned(entry: Computation, op: Instruction) -> bool:
    is_passed_on = entry.users[op] and all(x.opcode != "tuple" for x in entry.users[op])
    is_moved = RULES[op.opcode].family == "movement" and op.shape.size > _MOST_MOVED
    is_skipped = is_moved and is_passed_on and op is not entry.root
    steers = any(map(_has_inside, entry.users[op]))
    return (steers or (_is_judged(op) and not is_skipped)) and not op.shape.is_dynamic


class _Stepper:
    """`subject` is what the backend runs. Its values stand for those of the same names."""

    def __init__(self, module: Module, subject: Module, session: "_Session") -> None:
        self.session, self.module = session, without_calls(module)
        self.subject = self.module if subject is module else without_calls(subject)

    @cached_property
    def counterparts(self) -> dict[Instruction, Instruction]:
        entry = self.module.entry
        named = {(op.name, op.shape): op for op in self.subject.entry.instructions}
        return {
            op: named[op.name, op.shape]
            for op in entry.instructions
            if _is_returned(entry, op) and (op.name, op.shape) in named
        }

    @cached_property
    def copy(self) -> Module:
        root = [self.subject.entry.root] * (self.subject is not self.module)
        return returning(self.subject, [*self.counterparts.values(), *root])

    def judge(self, device_args: DeviceArgs, given: Sequence[_Supports] = ()) -> Steps | None:
        """`given` is what is known of each argument."""
        session = self.session
        doing("running a copy that returns every value")
        outputs = run_backend(session.backend, self.copy, device_args, Verdict("fail", "", ""))
        count = len(self.copy.entry.root.operands)
        if isinstance(outputs, Verdict) or any(len(values) != count for values in outputs):
            return None
        returned = [dict(zip(self.counterparts, values, strict=False)) for values in outputs]
        steps: list[dict[Instruction, StepOutcome]] = [{} for _ in outputs]
        options = {"profile": session.profile, "found": session.found}
        results = on_devices(
            self.module, device_args, _Walk, returned=returned, steps=steps, **options
        )
        found = Steps(results if self.subject is self.module else [x[-1] for x in outputs])
        entry = self.module.entry
        supports = dict(zip(entry.parameters, given, strict=False))
        for op in (op for op in entry.instructions if op not in supports):
            own = self._support(op, [x[op] for x in steps if op in x], returned, found)
            supports[op] = leafwise(op, [supports[x] for x in op.operands], own.after)
        found.supports = supports[entry.root]
        for walked, result in zip(results, found.results, strict=True):
            # Another module's result need not come from the values that were judged.
            for n, pair in enumerate(zip(flatten(walked), flatten(result), strict=False)):
                if pair[0] is not pair[1] and not same_bits(pair[:1], pair[1:]):
                    unjudged = Support(gap=Gap(entry.root, "unspecified"))
                    found.supports[n] = found.supports[n].joined(unjudged)
        return found

    def _support(
        self, op: Instruction, steps: Sequence[StepOutcome], returned: Any, found: Steps
    ) -> Support:
        """Of this instruction alone. Notes in `found` whether it is the first to differ."""
        support = Support().joined(*(step.support for step in steps))
        mismatches = tuple(mismatch for step in steps for mismatch in step.mismatches)
        if not all(step.is_equal for step in steps):
            found.first_difference = found.first_difference or op
        is_worth_entering = _has_inside(op) and not all(step.is_narrow for step in steps)
        inner = self._inside(op, returned) if is_worth_entering and not found.culprit else None
        if inner and inner.culprit:
            found.culprit, found.mismatches = inner.culprit, inner.mismatches
            found.inside = inner.inside
            return Support(1.0, 0.0, Gap(inner.culprit, "wrong", inner.inside))
        if mismatches and not found.culprit:
            found.culprit, found.mismatches = op, mismatches
        if inner and support.gap and not mismatches:
            is_alike = same_bits(inner.results, [values[op] for values in returned])
            return Support().joined(*inner.supports) if is_alike else support
        return support

    def _inside(self, op: Instruction, returned: list[dict[Instruction, Any]]) -> Steps | None:
        """Run a branch, or a loop's body for each trip, as a module of its own."""
        other = self.counterparts[op]
        if other.opcode != op.opcode or not all(x in returned[0] for x in op.operands):
            return None
        operands = [[values[x] for x in op.operands] for values in returned]
        if op.opcode == "while":
            return self._trips(op, other, [values[0] for values in operands])
        n, *others = {chosen_branch(op, values[0]) for values in operands}
        if others or len(op.branches) != len(other.branches):
            return None
        found = self._call(op.branches[n], other.branches[n], [[x[1 + n]] for x in operands])
        return found and found.placed(f" in branch {n} of %{op.name}")

    def _trips(self, op: Instruction, other: Instruction, states: list[Any]) -> Steps | None:
        condition, total = with_entry(self.module, op.attr("condition")), Steps(states)
        while all(going := on_devices(condition, [[x] for x in total.results], Interpreter)):
            trip = len(total.supports)
            found = self._call(op.attr("body"), other.attr("body"), [[x] for x in total.results])
            if not found or found.placed(f" on trip {trip} of %{op.name}").culprit:
                return found
            total = Steps(found.results, [*total.supports, Support().joined(*found.supports)])
        return None if any(going) else total

    def _call(self, own: Computation, other: Computation, device_args: DeviceArgs) -> Steps | None:
        session = self.session
        if session.runs_left <= 0:
            return None
        session.runs_left -= 1
        if own not in session.steppers:
            module = with_entry(self.module, own)
            subject = module if other is own else with_entry(self.subject, other)
            session.steppers[own] = _Stepper(module, subject, session)
        return session.steppers[own].judge(device_args)


@dataclass
class _Session:
    backend: Backend
    profile: Profile
    found: StepNotes
    runs_left: int = _MOST_RUNS
    steppers: dict[Computation, _Stepper] = field(default_factory=dict)


def _in_segments(module: Module, device_args: DeviceArgs, session: _Session) -> Steps | None:
    """Each segment takes what the backend gave in the earlier ones, and is then let go."""
    entry, total = module.entry, Steps()
    values = [dict(zip(entry.parameters, args, strict=True)) for args in device_args]
    supports = {op: [Support()] * len(op.shape.leaves()) for op in entry.parameters}

    def weight(op: Instruction) -> int:
        return op.shape.nbytes * len(device_args) * _is_returned(entry, op)

    for part, taken, given, dead in segments(module, weight, SEGMENT_BYTES):
        arguments = [[own[op] for op in taken] for own in values]
        found = _Stepper(part, part, session).judge(arguments, [supports[op] for op in taken])
        if not found:
            return None
        remaining = iter(found.supports)
        supports |= {op: [next(remaining) for _ in op.shape.leaves()] for op in given}
        for own, result in zip(values, found.results, strict=True):
            own.update(zip(given, result, strict=True))
            for op in dead:
                del own[op]
        total.first_difference = total.first_difference or found.first_difference
        if found.culprit and not total.culprit:
            total.culprit, total.mismatches = found.culprit, found.mismatches
            total.inside = found.inside
    total.results, total.supports = [own[entry.root] for own in values], supports[entry.root]
    return total


def judge_steps(
    module: Module,
    subject: Module,
    device_args: DeviceArgs,
    backend: Backend,
    profile: Profile,
    found: StepNotes,
) -> Steps | None:
    """None if the backend cannot run such a copy, or `subject` has too few of the same names."""
    stepper = _Stepper(module, subject, _Session(backend, profile, found))
    judged = [op for op in stepper.module.entry.instructions if _is_judged(op)]
    size = sum(op.shape.nbytes for op in stepper.counterparts) * len(device_args)
    is_known = subject is module or len(stepper.counterparts) >= 0.8 * len(judged)
    if has_manual_region(module) or not is_known:
        return None
    try:
        if size <= SEGMENT_BYTES:
            return stepper.judge(device_args)
        return (
            _in_segments(stepper.module, device_args, stepper.session)
            if subject is module
            else None
        )
    except BrokenPromiseError:
        raise
    except (UndecidableError, ExecutionError, UnsupportedError):
        return None
