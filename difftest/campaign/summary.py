"""Sums up a campaign: its causes, its totals, and what keeps it from being a success."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..findings.catalogue import Catalogue
from ..findings.causes import Cause
from ..findings.records import Finding
from ..generate.guidance import Feature
from .state import State


@dataclass(frozen=True)
class Report:
    state: State
    known: list[Cause]
    """Every cause in the folder, whether or not this campaign met it, the worst first."""
    resumed: bool = False
    warnings: Sequence[str] = ()
    """These tell of damaged files, and of mutes that match nothing."""
    lost: int = 0
    """The number of modules that showed a finding whose own module is damaged."""
    earlier: Sequence[State] = ()
    """The folder's other campaigns, where the whole folder is summed up."""

    @staticmethod
    def of(state: State, catalogue: Catalogue, counts: Counter[str] | None = None) -> "Report":
        counts = counts or state.counts
        lost = sum(counts[name] for name in catalogue.lost(counts))
        return Report(state, catalogue.causes(counts), warnings=catalogue.warnings(), lost=lost)

    @property
    def interrupted(self) -> bool:
        return not self.state.finished

    @property
    def verdicts(self) -> Counter[str]:
        return self.state.verdicts

    @property
    def modules(self) -> int:
        return self.verdicts.total()

    @property
    def seconds(self) -> float:
        return self.state.seconds

    @property
    def coverage(self) -> Counter[Feature]:
        """The number of modules that had each feature."""
        return self.state.coverage()

    @property
    def causes(self) -> list[Cause]:
        return [cause for cause in self.known if cause.count and not cause.muted]

    @property
    def muted(self) -> list[Cause]:
        return [cause for cause in self.known if cause.count and cause.muted]

    @property
    def findings(self) -> list[Finding]:
        """The most general finding of each cause."""
        return [cause.finding for cause in self.causes]

    def first_met(self, cause: Cause) -> float:
        """Returns the seconds into the campaign, or 0 if an earlier campaign found the cause."""
        origins = [example.finding.origin or {} for example in cause.examples]
        own = [o["seconds"] for o in origins if o.get("seed") == self.state.settings["seed"]]
        return min(self.seconds, *own) if len(own) == len(origins) else 0

    def doubts(self) -> list[str]:
        """Lists the reasons why a lack of findings would not show that the backend is right."""
        state, verdicts = self.state, self.verdicts
        found = state.loose_ends()
        for other in self.earlier:
            found += [f"with seed {other.settings['seed']}, {x}" for x in other.loose_ends()]
        if self.lost:
            found.append(f"{self.lost:,} modules showed a finding that was lost")
        if not state.settings:
            return found
        if self.interrupted:
            limit = f" of {state.most_modules:,}" if state.most_modules else ""
            found.append(f"the campaign has not finished, after {self.modules:,}{limit} modules")
        unjudged = verdicts["unsupported"] + verdicts["inconclusive"]
        if 2 * unjudged > self.modules:
            found.append(f"{unjudged:,} of {self.modules:,} modules were refused or inconclusive")
        elif not verdicts["pass"]:
            found.append("no module passed")
        return found

    def unusual_counts(self) -> dict[str, int]:
        counts = {
            "regressions": sum(cause.is_regression for cause in self.causes),
            "known": sum(bool(cause.known) for cause in self.causes),
            "refused": self.state.refusals.total(),
            "muted": len(self.muted),
            "awaiting triage": len(self.state.pending) + len(self.state.again),
            "lost": self.lost,
            "unconfirmed": self.state.unconfirmed.total(),
            "errors": self.state.errors.total(),
            "workers replaced": self.state.workers_lost,
        }
        return {name: count for name, count in counts.items() if count}

    def coverage_by_kind(self) -> dict[str, dict[str, int]]:
        table: dict[str, dict[str, int]] = {}
        for (kind, name), count in sorted(self.coverage.items()):
            table.setdefault(kind, {})[name] = count
        return table

    def to_json(self) -> dict[str, Any]:
        state = self.state
        return {
            "modules": self.modules,
            "passed": self.verdicts["pass"],
            "inconclusive": self.verdicts["inconclusive"],
            "findings": [cause.to_json() for cause in self.causes],
            "muted": [cause.to_json() for cause in self.muted],
            "pending": len(state.pending) + len(state.again),
            "lost": self.lost,
            "doubts": self.doubts(),
            "warnings": list(self.warnings),
            "unconfirmed": state.unconfirmed,
            "errors": state.errors,
            "refusals": dict(state.refusals.most_common()),
            "lacking": state.guidance.lacking(),
            "backend": state.settings.get("backend"),
            "device": state.device,
            "seed": state.settings.get("seed"),
            "seconds": self.seconds,
            "triage_seconds": state.triage_seconds,
            "workers_lost": state.workers_lost,
            "resumed": self.resumed,
            "interrupted": self.interrupted,
            "coverage": self.coverage_by_kind(),
        }
