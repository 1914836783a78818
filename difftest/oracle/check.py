"""Runs a backend, and asks of each array that it gives: is it allowed, and is it right?"""

import itertools
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...ir import Instruction, Module, UnsupportedError
from ...ir.values import flatten
from ...ref.numerics import Array, type_of
from ..backends.base import Backend, traits_of
from ..bounds import Profile, UndecidableError
from ..bounds.interval import BrokenPromiseError, is_inexact
from ..evidence.compare import (
    Mismatch,
    by_bound,
    compare,
    distance,
    far_mismatch,
    mismatches_in,
    narrow_share,
    same_bits,
)
from ..evidence.expectation import Expectation
from ..evidence.freedoms import freedoms
from ..evidence.kernels import judge_kernels
from ..evidence.noise import LOUD, careful
from ..evidence.nonfinite import NonFinite
from ..evidence.partitioned import Partitioned
from ..evidence.policy import Effort
from ..evidence.running import run_backend
from ..evidence.spread import Fit, small
from ..evidence.step import StepNotes, Support
from ..evidence.stepwise import Steps, judge_steps
from ..process.progress import doing
from ..transform.sources import describe, original
from .sharded import is_run_sharded, require_one_meaning, with_copies
from .verdict import Verdict

_CHEAP_RUNS = 300
_CHEAP_SECONDS = 3
_FINE = 1e-4
"""A large result that is held this closely has little left to hide."""
_TIERS = {"steps": "stepwise", "rounding": "statistical"}


@dataclass
class Leaf:
    """One array of the result, as one device gave it."""

    device: int
    number: int
    actual: Array
    reference: Array
    fit: Fit
    evidence: str | None = None
    is_wrong: bool = False
    is_residue: bool = False
    noise: float = 0.0
    """How far honest rounding moves it, where that has been worked out."""
    support: Support | None = None
    """What the steps say of the copy's array."""

    @property
    def is_open(self) -> bool:
        return not (self.evidence or self.is_wrong)

    @cached_property
    def is_newly_non_finite(self) -> bool:
        """However right each step may be, that is no right result."""
        return sum(NonFinite.of(self.actual)) > sum(NonFinite.of(self.reference))


class Check:
    """The backend runs `subject`, which by default is the expectation's own module."""

    def __init__(
        self, expected: Expectation, backend: Backend, subject: Module | None = None
    ) -> None:
        self.expected, self.backend = expected, backend
        self.subject = subject or expected.module
        self.results: list[Any] | None = None
        """Of the run that was judged. A partitioned one has a result for each replica."""
        self.bounds: list[Any] | None = None
        """None if they were not needed."""
        self.notes = StepNotes(wants_evidence=False, wants_allowances=expected.policy.thorough)
        self._judged_run = 1
        self._ahead: list[Any] | Verdict | None = None

    def describe(self, op: Instruction) -> str:
        """An instruction of the module or of a copy, with where it came from."""
        return describe(self.expected.inlined, original(self.expected.module, op))

    # Is it allowed?

    @property
    def _blank(self) -> Verdict:
        backend = self.backend
        return Verdict("inconclusive", backend.name, backend.device, tier=self.expected.first_tier)

    def first_verdict(self) -> Verdict:
        """By the first tier's bounds alone, so it is never a pass."""
        expected, blank = self.expected, self._blank
        try:
            if not expected.is_large:  # The backend should not run what has no meaning.
                self.bounds = expected.bounds
            if expected.has_loop:
                expected.reference  # noqa: B018 - nor what never ends
            return self._over_runs(blank)
        except UnsupportedError as error:
            return replace(blank, verdict="unsupported", message=str(error))
        except UndecidableError as error:
            self.results = None
            return replace(blank, message=str(error))

    def _run(self, blank: Verdict) -> list[Any] | Verdict:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            return ahead
        doing(f"running {self.backend.name}")
        expected = self.expected
        backend = with_copies(self.backend, self.subject, expected.device_args)
        return run_backend(backend, self.subject, expected.device_args, blank, expected.is_hang)

    def run_ahead(self) -> None:
        """Make the first run now, so that a limit of the backend's is met before the long work."""
        self._ahead = self._run(self._blank)

    def _over_runs(self, blank: Verdict) -> Verdict:
        """Of runs that are allowed but differ, the furthest out is kept."""
        policy = self.expected.policy
        is_cheap = policy.thorough and traits_of(self.backend).is_cheap_to_repeat
        most, deadline = policy.repeat or (_CHEAP_RUNS if is_cheap else 1), np.inf
        for run in itertools.count(1):
            results = self._run(blank)
            if isinstance(results, Verdict):
                return replace(results, runs=run)
            if self.results is None or not same_bits(results, self.results):
                mismatches = self._outside_bounds(results)
                if self.results is None or mismatches or self._is_further(results):
                    self.results, self._judged_run = results, run
                if mismatches:
                    require_one_meaning(self.expected.module, self.expected.device_args)
                    return self._wrong(blank, blank.tier, mismatches)
            del results
            if run == 1 and not policy.repeat:
                deadline = time.monotonic() + _CHEAP_SECONDS
            if run >= most or time.monotonic() > deadline:
                return replace(blank, runs=run)
        raise AssertionError

    def _wrong(self, blank: Verdict, tier: str, mismatches: tuple[Mismatch, ...] = ()) -> Verdict:
        facts = {"tier": tier, "mismatches": mismatches, "runs": self._judged_run}
        return replace(blank, verdict="fail", failure="wrong result", **facts)

    def _for_each(self, values: list[Any], results: list[Any]) -> list[Any]:
        is_sharded = is_run_sharded(self.subject, self.expected.device_args)
        has_copies = is_sharded or isinstance(self.backend, Partitioned)
        return values * (len(results) or 1) if has_copies else values

    def _outside_bounds(self, results: list[Any]) -> tuple[Mismatch, ...]:
        expected = self.expected
        if self.bounds is None:
            is_equal = same_bits(results, self._for_each(expected.reference, results))
            if is_equal and not expected.policy.has_tolerance:
                return ()
            self.bounds = expected.bounds
        bounds = self._for_each(self.bounds, results)
        if len(bounds) != len(results):
            return (Mismatch("result", 1, 1, (f"got results for {len(results)} devices",)),)
        holder = "on device" if expected.device_args[1:] else "in copy"
        return mismatches_in(bounds, results, expected.names, holder)

    def _is_further(self, results: list[Any]) -> bool:
        near, far = (
            distance(x, self._for_each(self.expected.reference, x))
            for x in (self.results or results, results)
        )
        return far > near

    @cached_property
    def steps(self) -> Steps | None:
        e, backend = self.expected, self.backend
        if e.lacks_room:
            return None
        if isinstance(backend, Partitioned):
            return backend.steps(e.device_args, self.notes)
        try:
            return judge_steps(
                e.module, self.subject, e.device_args, backend, e.profile, self.notes
            )
        except BrokenPromiseError as error:
            e.doubt = str(error)
            return None

    @cached_property
    def kernels(self) -> Steps | None:
        e = self.expected
        if self.subject is not e.module:
            return None
        return judge_kernels(e.module, e.device_args, self.backend, e.profile)

    def shows(self, steps: Steps) -> bool:
        """Whether what went wrong in another run went wrong in the judged one too."""
        results = self.results or []
        away = distance(results, self._for_each(self.expected.reference, results))
        theirs = self._for_each(steps.results, results) if not steps.results[1:] else steps.results
        return away > 0 and distance(results, theirs) < away / 2

    # Is it right?

    @cached_property
    def leaves(self) -> list[Leaf]:
        """With what the bounds say of them. Empty if the result has not even the right form."""
        expected, results, found = self.expected, self.results or [], []
        references = self._for_each(expected.reference, results)
        bounds = self._for_each(self.bounds, results) if self.bounds else None
        if [len(flatten(x)) for x in results] != [len(flatten(x)) for x in references]:
            return []
        for device, (result, reference) in enumerate(zip(results, references, strict=True)):
            allowed = flatten(bounds[device]) if bounds else itertools.repeat(None)
            rows = zip(flatten(result), flatten(reference), allowed, strict=False)
            for number, (actual, wanted, bound) in enumerate(rows):
                if wanted is not None:
                    found.append(self._leaf(device, number, np.asarray(actual), wanted, bound))
        return found

    def _leaf(self, device: int, number: int, actual: Array, wanted: Array, bound: Any) -> Leaf:
        is_wrong = bound is not None and compare("", bound, actual) is not None
        if is_wrong and (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            return Leaf(device, number, actual, wanted, Fit(False, 1.0, 0.0), is_wrong=True)
        fit = by_bound(bound, actual, wanted)
        evidence = ("bounds" if fit.error else "equal") if fit.holds else None
        evidence = "tolerance" if self.expected.policy.has_tolerance else evidence
        return Leaf(device, number, actual, wanted, fit, None if is_wrong else evidence, is_wrong)

    def _spread(self, leaf: Leaf, profile: Profile, gain: float = 1) -> Any:
        spreads = self.expected.spreads(profile, gain)
        return spreads[leaf.device % len(spreads)][leaf.number]

    def _by_rounding(self, leaf: Leaf, profile: Profile, centre: Array | None = None) -> None:
        if not is_inexact(element := type_of(leaf.reference)):
            return
        spread, unit = self._spread(leaf, profile), self.expected.unit(profile)
        leaf.noise, limit = spread.noise, small(unit, element)
        fit = spread.fit(leaf.actual, limit, centre)
        may_be_residue = spread.is_residue and self.expected.policy.thorough
        if may_be_residue and spread.grows_into(self._spread(leaf, self.expected.profile, LOUD)):
            leaf.is_residue = True
            fit = spread.fit(leaf.actual, limit, centre, min(unit, 2.0**-8))
        if leaf.evidence or leaf.is_wrong:
            resolution = min(
                leaf.fit.resolution, max(fit.resolution, fit.error * bool(leaf.evidence))
            )
            leaf.fit = leaf.fit._replace(error=fit.error, resolution=resolution)
        elif fit.holds or centre is None:
            leaf.fit, leaf.evidence = fit, "rounding" if fit.holds else None

    def weigh(self) -> None:
        """What needs no further run of the backend."""
        policy = self.expected.policy
        for leaf in () if policy.has_tolerance else self.leaves:
            element = type_of(leaf.reference)
            is_vague = is_inexact(element) and leaf.fit.resolution > 2 * narrow_share(element)
            if leaf.is_open or (policy.thorough and is_vague):
                self._by_rounding(leaf, careful(self.expected.profile))

    def _copy_of(self, leaf: Leaf) -> Array:
        assert self.steps
        results = self.steps.results
        return np.asarray(flatten(results[leaf.device % len(results)])[leaf.number])

    def _is_as_copy(self, leaf: Leaf) -> bool:
        return same_bits([leaf.actual], [self._copy_of(leaf)])

    def _by_steps(self, steps: Steps) -> None:
        for leaf in self.leaves if steps.supports else ():
            leaf.support = support = steps.supports[leaf.number]
            if support.gap and support.gap.kind == "wrong":
                # The backend does get this wrong at times, so being near is not enough.
                leaf.evidence = None if leaf.evidence == "rounding" else leaf.evidence
            elif leaf.is_open and not (support.gap or leaf.is_newly_non_finite):
                if self._is_as_copy(leaf):
                    resolution = max(support.resolution, leaf.fit.resolution)
                    error = leaf.fit.error if leaf.fit.error <= resolution else support.error
                    leaf.fit, leaf.evidence = Fit(True, error, resolution), "steps"
                else:
                    self._by_rounding(leaf, self._shown_profile(), self._copy_of(leaf))

    def _convict(self, steps: Steps) -> None:
        """The arrays behind a wrong step: those that are far off, or else all that differ."""
        gaps = [support.gap and support.gap.kind for support in steps.supports]
        behind = [x for x in self.leaves if x.fit.error and (not gaps or gaps[x.number] == "wrong")]
        for leaf in [x for x in behind if x.is_open] or behind:
            leaf.is_wrong = True

    def _shown_profile(self) -> Profile:
        """Narrow sums and TF32 count as honest once the steps show that the backend uses them."""
        is_lenient = not self.steps or self.notes.needs_liberties
        return self.expected.profile if is_lenient else careful(self.expected.profile)

    def _beyond_any_rounding(self) -> list[Mismatch]:
        """The one bound that is not sound. It leaves alone what a step could explain."""
        expected, found, free = self.expected, [], None
        for leaf in self.leaves:
            if not leaf.is_open or (leaf.support and (leaf.support.gap or self._is_as_copy(leaf))):
                continue
            spread = self._spread(leaf, expected.profile, LOUD)
            if not (wrong := spread.far_out(leaf.actual)).any():
                continue
            free = free or freedoms(expected.module, expected.device_args, expected.profile)
            if not free[leaf.device % len(free)][leaf.number]:
                leaf.is_wrong, name = True, expected.names[leaf.number]
                found.append(far_mismatch(name, leaf.actual, leaf.reference, wrong))
        return found

    @property
    def is_worth_stepping(self) -> bool:
        """For a result that has evidence: steps can still show a fault that rounding hides."""
        differing = [leaf for leaf in self.leaves if leaf.evidence != "equal"]
        return any(x.fit.resolution > _FINE or not self.expected.is_large for x in differing)

    def verdict(self) -> Verdict:
        """With no blame and no explanation yet."""
        verdict, expected = self.first_verdict(), self.expected
        if verdict.verdict != "inconclusive" or self.results is None:
            return verdict
        if expected.policy.effort is Effort.BOUNDS:
            return verdict
        self.weigh()
        is_thorough = expected.policy.thorough and not expected.policy.has_tolerance
        self.notes.wants_evidence = any(leaf.is_open for leaf in self.leaves)
        if self.notes.wants_evidence or (is_thorough and self.is_worth_stepping):
            if (steps := self.steps) and steps.culprit and self.shows(steps):
                self._convict(steps)
                return self._wrong(verdict, "stepwise")
            if (profile := self._shown_profile()) != careful(profile):
                for leaf in (leaf for leaf in self.leaves if leaf.is_open):
                    self._by_rounding(leaf, profile)
            if steps:
                self._by_steps(steps)
        if is_thorough and any(leaf.is_open for leaf in self.leaves):
            if (kernels := self.kernels) and kernels.culprit and self.shows(kernels):
                for leaf in self.leaves:
                    leaf.is_wrong = leaf.is_open
                return self._wrong(verdict, "per-kernel")
            if mismatches := self._beyond_any_rounding():
                return self._wrong(verdict, "statistical", tuple(mismatches))
        evidence = {leaf.evidence for leaf in self.leaves}
        tiers = [tier for kind, tier in _TIERS.items() if kind in evidence]
        outcome = "inconclusive" if None in evidence else "pass"
        return replace(verdict, verdict=outcome, tier=(tiers or [verdict.tier])[0])
