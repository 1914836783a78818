"""Runs a backend, and takes its result through the tiers until one of them decides."""

import itertools
import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...ir import Module, UnsupportedError
from ..backends.base import Backend, traits_of
from ..bounds import UndecidableError
from .compare import Mismatch, distance, same_bits
from .expectation import Expectation
from .kernels import judge_kernels
from .stepwise import Steps, judge_steps
from .verdict import (
    ENOUGH_TIGHT,
    WELL_HELD,
    Verdict,
    held_to,
    mismatches_in,
    run_backend,
    tight_share,
)

_CHEAP_RUNS = 300
_CHEAP_SECONDS = 3


class Hearing:
    """One check. The backend runs `subject`, which by default is the expectation's own module."""

    def __init__(
        self, expected: Expectation, backend: Backend, subject: Module | None = None
    ) -> None:
        self.expected, self.backend = expected, backend
        self.subject = subject or expected.module
        self.results: list[Any] | None = None
        """Of the run that was judged."""

    @cached_property
    def steps(self) -> Steps | None:
        e = self.expected
        return judge_steps(e.module, e.device_args, self.backend, e.profile, self.subject)

    @cached_property
    def kernels(self) -> Steps | None:
        e = self.expected
        if self.subject is not e.module:
            return None
        return judge_kernels(e.module, e.device_args, self.backend, e.profile)

    def first_verdict(self) -> Verdict:
        """By the first tier alone."""
        blank = Verdict(
            "inconclusive", self.backend.name, self.backend.device, tier=self.expected.first_tier
        )
        try:
            self.expected.bounds  # noqa: B018 - the backend must not run what has no meaning
        except UnsupportedError as error:
            return replace(blank, verdict="unsupported", message=str(error))
        except UndecidableError as error:
            return replace(blank, message=str(error))
        return self._over_runs(blank)

    def verdict(self) -> Verdict:
        """With no blame yet."""
        verdict, policy = self.first_verdict(), self.expected.policy
        if verdict.verdict in ("fail", "unsupported") or self.results is None:
            return verdict
        if policy.has_tolerance:
            return replace(verdict, verdict="pass")
        if verdict and not policy.thorough:
            return verdict
        if verdict.tight_fraction >= WELL_HELD and same_bits(self.results, self.expected.reference):
            return verdict
        return self._by_later_tiers(verdict, self.results)

    def _over_runs(self, blank: Verdict) -> Verdict:
        """By the first tier. Of runs that pass but differ, the furthest out is kept."""
        expected, policy = self.expected, self.expected.policy
        is_cheap = policy.thorough and traits_of(self.backend).is_cheap_to_repeat
        verdict, deadline = blank, np.inf
        for run in itertools.count(1):
            results = run_backend(self.backend, self.subject, expected.device_args, blank)
            if isinstance(results, Verdict):
                return replace(results, runs=run)
            if self.results is None or not same_bits(results, self.results):
                verdict = held_to(expected.bounds, results, blank)
                if self.results is None or verdict.failure or self._is_further(results):
                    self.results = results
            if run == 1 and not policy.repeat:
                deadline = time.monotonic() + _CHEAP_SECONDS
            is_last = run >= (policy.repeat or (_CHEAP_RUNS if is_cheap else 1))
            if verdict.failure or is_last or time.monotonic() > deadline:
                return replace(verdict, runs=run)
        raise AssertionError

    def _is_further(self, results: list[Any]) -> bool:
        reference = self.expected.reference
        return distance(results, reference) > distance(self.results or results, reference)

    def shows(self, steps: Steps) -> bool:
        """Whether what went wrong in another run went wrong in the judged one too."""
        results = self.results or []
        return same_bits(results, steps.results) or (
            distance(results, steps.results) < distance(results, self.expected.reference) / 2
        )

    def _by_later_tiers(self, verdict: Verdict, results: list[Any]) -> Verdict:
        def failed(tier: str, mismatches: tuple[Mismatch, ...] = ()) -> Verdict:
            changes = {"failure": "wrong result", "tier": tier, "mismatches": mismatches}
            return replace(verdict, verdict="fail", **changes)

        shares, thorough = {"intervals": verdict.tight_fraction}, self.expected.policy.thorough
        if steps := self.steps:
            if steps.culprit and self.shows(steps):
                return failed("stepwise")
            if not steps.culprit and same_bits(results, steps.results):
                shares["stepwise"] = steps.tight_fraction
        is_settled = shares.get("stepwise", 0) >= ENOUGH_TIGHT
        if thorough and shares.get("stepwise", 0) < WELL_HELD:
            if (kernels := self.kernels) and self.shows(kernels):
                if kernels.culprit:
                    return failed("per-kernel")
                if steps and not steps.culprit:  # The copy vouches for the passes.
                    shares["per-kernel"] = min(kernels.tight_fraction, steps.tight_fraction)
            bounds = self.expected.noisy.bounds()
            if bounds and mismatches_in(bounds, results):
                bounds = self.expected.noisy.bounds(on_appeal=True)
            mismatches = mismatches_in(bounds, results) if bounds else ()
            if bounds and not mismatches:
                shares["statistical"] = tight_share(bounds, results)
            if mismatches and not is_settled:
                return failed("statistical", mismatches)
        tier = max(shares, key=lambda name: min(shares[name], WELL_HELD))
        if shares[tier] < ENOUGH_TIGHT:
            return replace(verdict, message=self.expected.doubt)
        return replace(verdict, verdict="pass", tier=tier, tight_fraction=shares[tier])
