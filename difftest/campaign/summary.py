"""What a campaign has come to."""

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
    interrupted: bool = False
    warnings: Sequence[str] = ()
    """Of damaged files, and of mutes that match nothing."""
    lost: int = 0
    """The modules that showed a finding whose own module is damaged."""

    @staticmethod
    def of(state: State, catalogue: Catalogue) -> "Report":
        lost = sum(state.counts[name] for name in catalogue.lost(state.counts))
        return Report(
            state, catalogue.causes(state.counts), warnings=catalogue.warnings(), lost=lost
        )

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
        """For each kind of thing and each such thing, the modules that had it."""
        return self.state.coverage()

    @property
    def causes(self) -> list[Cause]:
        return [cause for cause in self.known if cause.count and not cause.muted]

    @property
    def muted(self) -> list[Cause]:
        return [cause for cause in self.known if cause.count and cause.muted]

    @property
    def findings(self) -> list[Finding]:
        """One for each cause."""
        return [cause.finding for cause in self.causes]

    def first_met(self, cause: Cause) -> float:
        """The seconds into the campaign; 0 for a cause that an earlier one found."""
        origins = [example.finding.origin or {} for example in cause.examples]
        own = [o["seconds"] for o in origins if o.get("seed") == self.state.settings["seed"]]
        return min(self.seconds, *own) if len(own) == len(origins) else 0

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
