"""All that a campaign must remember in order to go on."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ..generate.guidance import Feature, Guidance

BATCH = 16
"""Modules are handed out in runs of this many numbers, which start at a multiple of it."""
EPOCH = 8 * BATCH
"""Modules are steered by all the epochs before the last, whichever workers ran them and when."""
_MOST_SAMPLES = 512


class Feedback(NamedTuple):
    """What one module adds to the guidance."""

    verdict: str
    features: frozenset[Feature] = frozenset()


@dataclass
class State:
    settings: dict[str, Any]
    handling: dict[str, Any] = field(default_factory=dict)
    device: str = ""
    most_modules: int | None = None
    most_seconds: float | None = None
    finished: bool = False
    seconds: float = 0.0
    triage_seconds: float = 0.0
    """This is summed over the workers."""
    workers_lost: int = 0
    verdicts: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    """The number of modules that showed each finding, by its name."""
    unconfirmed: Counter[str] = field(default_factory=Counter)
    """The number of failures of each kind that did not happen again."""
    errors: Counter[str] = field(default_factory=Counter)
    """The number of modules on which hlocheck itself broke, by message."""
    refusals: Counter[str] = field(default_factory=Counter)
    """The number of refusals that were not taken for findings, by message."""
    pending: list[int] = field(default_factory=list)
    """The modules that failed, and await triage."""
    again: list[int] = field(default_factory=list)
    """The modules whose saved failure was damaged, and which are to be checked once more."""
    timeline: list[list[float]] = field(default_factory=list)
    """Rows of seconds, modules, failures and features seen."""
    learnt: int = 0
    """The modules below this number are checked, and `guidance` has their feedback."""
    feedback: dict[int, Feedback] = field(default_factory=dict)
    """The feedback of the checked modules from `learnt` on."""
    guidance: Guidance = field(default_factory=Guidance)
    earlier_guidance: Guidance = field(default_factory=Guidance)
    """The guidance as it was one epoch before."""

    def is_checked(self, number: int) -> bool:
        return (number < self.learnt or number in self.feedback) and number not in self.again

    def loose_ends(self) -> list[str]:
        """Describes the failures that are neither findings nor known to be harmless."""
        counts = {
            "failures await triage": len(self.pending) + len(self.again),
            "failures did not happen again, and are in unconfirmed/": self.unconfirmed.total(),
            "modules could not be checked, and are in errors/": self.errors.total(),
        }
        return [f"{count:,} {words}" for words, count in counts.items() if count]

    def uncheck(self, number: int) -> None:
        self.pending.remove(number)
        self.verdicts -= Counter(["fail" if self.verdicts["fail"] else "unsupported"])
        if not self.feedback.pop(number, None):
            self.again.append(number)

    def guidance_for(self, number: int) -> Guidance:
        """Workers that run far ahead of a slow one take what there is, and do not wait."""
        return self.earlier_guidance if number < self.learnt + EPOCH else self.guidance

    def batches(self) -> Iterator[list[int]]:
        yield from [[number] for number in self.again]
        for first in itertools.count(self.learnt, BATCH):
            last = min(first + BATCH, self.most_modules or first + BATCH)
            if first >= last:
                return
            if numbers := [n for n in range(first, last) if not self.is_checked(n)]:
                yield numbers

    def add(self, number: int, feedback: Feedback) -> None:
        self.verdicts[feedback.verdict] += 1
        if number in self.again:
            self.again.remove(number)
            return
        self.feedback[number] = feedback
        while all(n in self.feedback for n in range(self.learnt, self.learnt + EPOCH)):
            # Tasks in flight still refer to the old one.
            self.earlier_guidance, self.guidance = self.guidance, copy.deepcopy(self.guidance)
            for n in range(self.learnt, self.learnt + EPOCH):
                verdict, features = self.feedback.pop(n)
                self.guidance.learn(features, verdict)
            self.learnt += EPOCH

    def coverage(self) -> Counter[Feature]:
        later = Counter(f for feedback in self.feedback.values() for f in feedback.features)
        return self.guidance.seen + later

    def sample(self) -> None:
        """Add a row to the timeline. Rows thin out as it grows, so that its size is bounded."""
        failures = self.verdicts["fail"] + self.verdicts["unsupported"] - self.refusals.total()
        row = [round(self.seconds, 2), self.verdicts.total(), failures, len(self.coverage())]
        rows = self.timeline
        if len(rows) > 1 and rows[-1][0] - rows[-2][0] < self.seconds / _MOST_SAMPLES:
            rows.pop()
        rows.append(row)
        if len(rows) > _MOST_SAMPLES:
            del rows[1:-1:2]

    def to_json(self) -> dict[str, Any]:
        return {
            **{f.name: getattr(self, f.name) for f in fields(self) if f.name != "feedback"},
            "lessons": {n: [verdict, list(seen)] for n, (verdict, seen) in self.feedback.items()},
            "guidance": self.guidance.to_json(),
            "earlier_guidance": self.earlier_guidance.to_json(),
        }

    @staticmethod
    def salvaged(stored: Mapping[str, Any]) -> "State":
        """Builds a state from the start of a damaged file. The guidance starts afresh."""
        blank = {**State({}).to_json(), "settings": stored["settings"]}
        has_tallies = "pending" in stored
        wanted = itertools.takewhile(
            lambda k: k != ("learnt" if has_tallies else "finished"), blank
        )
        state = State.from_json(blank | {name: stored[name] for name in wanted if name in stored})
        state.learnt = state.verdicts.total()
        return state

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "State":
        given = {f.name: stored[f.name] for f in fields(State) if f.name in stored}
        for name in ("verdicts", "counts", "unconfirmed", "errors", "refusals"):
            given[name] = Counter(given.get(name, {}))
        for name in ("guidance", "earlier_guidance"):
            given[name] = Guidance.from_json(given[name])
        given["feedback"] = {
            int(n): Feedback(verdict, frozenset(map(tuple, seen)))
            for n, (verdict, seen) in stored["lessons"].items()
        }
        return State(**given)
