"""Judges one instruction on its actual operands: is its result allowed, and is it right?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ...ir import Instruction
from ...ir.ops import RULES
from ...ir.values import flatten
from ...ref.numerics import Array, type_of
from ..bounds import Interval, IntervalInterpreter, Profile, UndecidableError
from ..bounds.algorithms import factor_cut, sum_type
from ..bounds.allowances import Allowance, needed
from ..bounds.interval import BrokenPromiseError, is_inexact, unit_roundoff, unknown_value
from ..bounds.pieces import pieces
from ..bounds.reduction import can_round
from .compare import Mismatch, by_bound, differs, mismatches_in, same_bits
from .identities import worst_residual
from .measures import error_of
from .noise import Noisy, careful
from .spread import Fit, Spread, small

CHOICES = frozenset(
    "sort topk floor ceil round-nearest-even round-nearest-afz sign reduce-precision".split()
)
"""Where rounding or a tie decides between values, any that the bound admits is right."""
RUNS, FEW_RUNS = 8, 3
LARGE = 1 << 24
"""Elements, over all instructions. Past this, noisy runs are few and intervals a last resort."""


class Gap(NamedTuple):
    """A step for which there is no evidence."""

    op: Instruction
    kind: Literal["wrong", "unspecified", "beyond rounding"]
    inside: str = ""
    """The loop trips and branches in which it stands."""


class Support(NamedTuple):
    """What is known of the steps that lead to a value: the worst of each figure."""

    error: float = 0.0
    resolution: float = 0.0
    gap: Gap | None = None

    def joined(self, *others: "Support") -> "Support":
        every = (self, *others)
        if gaps := [s for s in every if s.gap]:
            return min(gaps, key=lambda s: s.gap is None or s.gap.kind != "wrong")
        return Support(max(s.error for s in every), max(s.resolution for s in every))

    def after(self, earlier: Sequence["Support"]) -> "Support":
        """The first gap on the way is the one that is kept."""
        return Support().joined(*earlier, self)


class StepOutcome(NamedTuple):
    bound: Any
    is_equal: bool
    """To what the reference gives on the same operands."""
    is_narrow: bool
    mismatches: tuple[Mismatch, ...]
    support: Support


def is_unspecified(x: Interval) -> Array:
    if x.is_inexact_type:
        return ~x.is_point & ~(np.isfinite(x.low) & np.isfinite(x.high))
    least, greatest = x.type.limits
    return (x.low == least) & (x.high == greatest) & (x.type.bits > 1)


def communicates(op: Instruction) -> bool:
    reached = (op, *(inner for callee in op.called for inner in callee.walk()))
    return any(RULES[x.opcode].family == "collective" for x in reached)


def _is_choice(op: Instruction, element: Any) -> bool:
    if RULES[op.opcode].family in ("control", "random"):
        return False
    reducer = op.attr("to_apply")
    picks = op.attr("custom_call_target") == "TopK" or (reducer and not can_round(reducer))
    return bool(op.opcode in CHOICES or picks or not is_inexact(element))


def coarsest_unit(ops: Sequence[Instruction], profile: Profile) -> float:
    """Of the roundings that these instructions make."""
    types = {leaf.type for op in ops for leaf in op.shape.leaves() if is_inexact(leaf.type)}
    products = [op for op in ops if op.opcode in ("dot", "convolution")]
    types |= {sum_type(op, op.shape.type) for op in products if op.shape.type.is_float}
    cuts = filter(None, (factor_cut(op, profile) for op in products))
    return max([0.0, *(cut.unit for cut in cuts), *map(unit_roundoff, types)])


def underflow(profile: Profile, x: Array) -> float:
    element = type_of(x)
    is_flushed = profile.flushes_subnormals and is_inexact(element) and element.finfo.nexp >= 8
    return float(element.finfo.smallest_normal) if is_flushed else 0.0


@dataclass
class StepNotes:
    """What the steps of one check have in common, over all devices, loops and branches."""

    wants_evidence: bool
    wants_allowances: bool
    allowances: list[Allowance] = field(default_factory=list)
    needs_liberties: bool = False
    """Some step is right only with a sum or a product that is less than `careful`."""


@dataclass
class StepJudge(IntervalInterpreter):
    found: StepNotes = field(default_factory=lambda: StepNotes(False, False))

    @cached_property
    def _observers(self) -> list[IntervalInterpreter]:
        return []

    def bound(
        self, op: Instruction, operands: Sequence[Any], profile: Profile | None = None
    ) -> Any:
        observer = self
        if profile:
            observer = next((x for x in self._observers if x.profile == profile), None)
            if not observer:
                observer = IntervalInterpreter(
                    self.module, self.device, self.rendezvous, profile=profile
                )
                observer.most_updates = self.most_updates
                self._observers.append(observer)
        try:
            return observer.apply(op, operands)
        except BrokenPromiseError:
            raise
        except UndecidableError:
            return unknown_value(op.shape)

    def judge(
        self, op: Instruction, seen: Any, operands: Any, actual: Any, place: str
    ) -> StepOutcome:
        """`seen` is what the op may have read: with excess precision, more than was returned."""
        # Devices meet in a collective, so each must evaluate it as often as the others.
        together = communicates(op) and self.rendezvous.devices > 1
        expected = self.plain.apply(op, operands)
        is_equal = same_bits([actual], [expected])
        bound = self.bound(op, seen) if together or self.outward or not is_equal else expected
        spreads = self._spreads(op, operands, expected, careful(self.profile)) if together else None
        if is_equal:
            return StepOutcome(bound, True, True, (), Support())
        mismatches = mismatches_in([bound], [actual], place)
        residual = None if mismatches else worst_residual(op, operands, actual, expected)
        if residual and residual.error > residual.allowed:
            text = "{0}: off by {1:.1e}, where {3:.1e} is allowed".format(*residual)
            mismatches = (Mismatch(place, 0, 0, (text,)),)
        if mismatches:
            return StepOutcome(bound, False, False, mismatches, Support(1.0, 0.0, Gap(op, "wrong")))
        if self.found.wants_allowances and not together and not _has_inside(op):
            self._note_allowances(op, seen, operands, actual)
        leaves = list(zip(flatten(bound), flatten(actual), flatten(expected), strict=True))
        fits = [by_bound(*leaf) for leaf in leaves if leaf[1] is not None]
        if all(fit.holds for fit in fits):
            return StepOutcome(bound, False, True, (), _support(fits))
        if residual and (residual.error <= residual.honest or op.opcode == "custom-call"):
            gap = None if residual.error <= residual.honest else Gap(op, "beyond rounding")
            return StepOutcome(
                bound, False, False, (), Support(residual.error, residual.honest, gap)
            )
        if not self.found.wants_evidence:
            return StepOutcome(bound, False, False, (), Support())
        support = self._by_rounding(op, operands, expected, leaves, careful(self.profile), spreads)
        if support.gap and not together and careful(self.profile) != self.profile:
            support = self._by_rounding(op, operands, expected, leaves, self.profile, None)
            self.found.needs_liberties |= not support.gap
        return StepOutcome(bound, False, False, (), support)

    def _note_allowances(self, op: Instruction, seen: Any, operands: Any, actual: Any) -> None:
        """Of a large op, a first piece has to do."""
        (at, some_seen), (_, some) = next(pieces(op, seen)), next(pieces(op, operands))

        def fits(profile: Profile) -> bool:
            bound = self.bound(op, some if profile.rounds_each_op else some_seen, profile)
            return not mismatches_in([bound], [actual[at] if op.shape.is_array else actual])

        self.found.allowances = needed(self.profile, fits, self.found.allowances)

    def _spreads(self, op: Instruction, operands: Any, expected: Any, profile: Profile) -> Any:
        if not self.found.wants_evidence or op.opcode in ("send-done", "recv-done"):
            return None
        spreads = [x if x is None else Spread(x, underflow(profile, x)) for x in flatten(expected)]
        size = sum(x.shape.size for x in (op, *op.operands))
        for number in range(RUNS if size < LARGE // 8 else FEW_RUNS):
            run = Noisy(self.module, self.device, self.rendezvous, profile=profile, number=number)
            given = [
                x.shape.nest(run.shaken(leaf, salt=x.name) for leaf in flatten(value))
                if self.outward and x.opcode not in ("parameter", "constant")
                else value
                for x, value in zip(op.operands, operands, strict=True)
            ]
            for spread, value in zip(spreads, flatten(run.apply(op, given)), strict=True):
                if spread:
                    spread.add(value)
        return spreads

    def _by_rounding(
        self, op: Instruction, operands: Any, expected: Any, leaves: Any, profile: Any, spreads: Any
    ) -> Support:
        reached = [op, *op.operands, *(x for callee in op.called for x in callee.walk())]
        unit, fits = coarsest_unit(reached, profile), []
        for n, (bound, actual, wanted) in enumerate(leaves):
            if actual is None or (fit := by_bound(bound, actual, wanted)).holds:
                continue
            element = type_of(actual)
            is_open = bool((is_unspecified(bound) & differs(actual, wanted)).any())
            if _is_choice(op, element) and not is_open:
                continue
            if spreads := spreads or self._spreads(op, operands, expected, profile):
                limit = small(unit, element) if is_inexact(element) else 0
                # One op cannot be chaotic. Where its terms cancel, they are the measure.
                is_sum = not _has_inside(op) and (
                    profile == careful(profile) or spreads[n].is_residue
                )
                is_cancelled = is_sum and spreads[n].noise > limit / 4 and _adds(op)
                fit = spreads[n].fit(actual, limit, terms_unit=unit * is_cancelled)
            if not fit.holds:
                is_open |= RULES[op.opcode].family == "random"
                gap = Gap(op, "unspecified" if is_open else "beyond rounding")
                return Support(error_of(actual, wanted), fit.resolution, gap)
            fits.append(fit)
        return _support(fits)


def _adds(op: Instruction) -> bool:
    is_linear = RULES[op.opcode].family in ("linalg", "reduction", "collective", "indexing")
    return is_linear or op.opcode in ("add", "subtract", "fma")


def _has_inside(op: Instruction) -> bool:
    return RULES[op.opcode].family == "control" and bool(op.called)


def _support(fits: Sequence[Fit]) -> Support:
    return Support().joined(*(Support(fit.error, fit.resolution) for fit in fits))
