"""What a campaign has come to."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..findings import Finding
from ..generate.guidance import Feature
from .causes import Cause
from .state import State


@dataclass(frozen=True)
class Report:
    state: State
    known: list[Cause]
    """Every cause in the folder, whether or not this campaign met it."""
    resumed: bool = False
    interrupted: bool = False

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
            "pending": len(state.pending),
            "unconfirmed": state.unconfirmed,
            "errors": state.errors,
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
