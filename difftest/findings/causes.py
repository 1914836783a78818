"""Groups findings by cause, and ranks the causes."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ...ir import Module, load
from .baseline import BaselineComparison
from .harm import Audience, harm, reach_of
from .known import KnownFault, recognised
from .records import Finding
from .signatures import Signature

_DEATHS = ("crash", "hang")
"""Unrelated faults end a process alike, so a mute covers these only in the same op and line."""


@dataclass(frozen=True)
class Instance:
    """A finding, with what is needed to group and rank it."""

    finding: Finding
    signature: Signature
    reach: Audience
    known: KnownFault | None

    @staticmethod
    def of(finding: Finding, module: Module | None = None) -> "Instance":
        module = module or load(finding.file)
        passes = None if finding.flaky or finding.rebuilt else finding.passes
        signature = Signature.of(
            module, finding.backend, finding.failure, finding, passes, finding.also_fails_as
        )
        reach = reach_of(module, finding.also_fails_as)
        return Instance(
            finding, signature, reach, recognised(signature, finding.device, finding.options)
        )

    def answers_to(self, mute: str) -> bool:
        """Says whether the mute is its name or one of its titles, or a glob on one."""
        name, titles = self.finding.name, [self.signature.title, self.signature.short_title]
        titles.append(f"{titles[0]}, {name}")
        # A stored list of mutes may have `N` for the line number in a crash's title.
        titles += [re.sub(r"(\.[a-z]+):\d+", r"\1:N", title) for title in titles]
        return any(x == mute or fnmatch.fnmatchcase(x, mute) for x in (name, *titles))

    def mutes(self, other: Signature) -> bool:
        """Says whether muting this finding mutes the other failure too."""
        return self.signature.explains(other, strictly=self.finding.failure in _DEATHS)


@dataclass
class Cause:
    """One fault. Its first example is the most general."""

    examples: list[Instance] = field(default_factory=list)
    count: int = 0
    """The number of generated modules that showed it."""
    muted: bool = False
    title: str = ""
    """It is unique in the folder."""
    comparison: BaselineComparison | None = None

    @property
    def finding(self) -> Finding:
        return self.examples[0].finding

    @property
    def reach(self) -> Audience:
        return min(example.reach for example in self.examples)

    @property
    def known(self) -> KnownFault | None:
        """The matching known fault, unless the baseline has it and passes this finding."""
        known, seen = self.examples[0].known, self.comparison
        is_right = seen and seen.verdicts.get(self.finding.name) == "pass"
        return None if known and seen and is_right and seen.device in known.fails_on else known

    @property
    def is_regression(self) -> bool:
        return bool(self.comparison and self.comparison.is_regression)

    @property
    def rank(self) -> tuple[Any, ...]:
        """A sort key, which puts first what is most worth a maintainer's time."""
        worst = min(harm(e.finding, e.reach) for e in self.examples)
        return *worst, not self.is_regression, bool(self.known), -self.count, self.title

    def facts(self) -> dict[str, str]:
        """Returns what every form of report says about this cause, beside its verdict."""
        finding = self.finding
        facts = {
            "Types and ops": str(self.reach),
            "Known as": str(self.known or ""),
            "Regression" if self.is_regression else "Baseline": str(self.comparison or ""),
            "Hidden by turning off": ", ".join(finding.passes),
            "Also fails as": ", ".join(finding.also_fails_as),
            "Options": ", ".join(f"{name}={value}" for name, value in finding.options.items()),
            "Flaky": "it did not fail on every run" * finding.flaky,
        }
        return {name: text for name, text in facts.items() if text}

    def repeated(self, failure: Signature, is_thrifty: bool = False) -> Instance | None:
        """Returns the example that a new failure repeats, or None if it needs a reduction.

        Some repeats are reduced all the same, in case they are another fault in the same ops. Their
        number grows as the logarithm of the count, and is nil if the campaign `is_thrifty`.
        """
        loose = [e for e in self.examples if e.signature.explains(failure)]
        strict = [e for e in loose if e.signature.explains(failure, strictly=True)]
        if self.muted:
            # Every campaign keeps the first failure that a mute absorbs, as an example.
            loose = [e for e in loose if self.count and e.mutes(failure)]
        if not loose:
            return None
        doublings = self.count.bit_length()
        if failure.complaint and (strict or self.finding.failure == "unsupported"):
            allowance = 0
        else:
            allowance = doublings // 2 if strict else 1 + 2 * doublings
        return (strict or loose)[0] if is_thrifty or len(self.examples) >= allowance else None

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self.finding),
            "name": self.finding.name,
            "cause": self.title,
            "count": self.count,
            "examples": [example.finding.file for example in self.examples[1:]],
            "reach": str(self.reach),
            "known": self.known and self.known.to_json(),
            "regression": self.comparison and self.comparison.is_regression,
            "baseline": self.comparison and asdict(self.comparison),
        }


def _generality(example: Instance) -> tuple[Any, ...]:
    finding, signature = example.finding, example.signature
    size = (0, 0) if signature.complaint else (len(signature.needs), len(signature.facts))
    return size, example.reach, finding.origin["seconds"] if finding.origin else -1, finding.name


def _clusters(examples: Iterable[Instance], is_cured: Mapping[str, bool]) -> list[list[Instance]]:
    def joins(example: Instance, cluster: list[Instance]) -> bool:
        cures = {is_cured.get(e.finding.name) for e in (example, *cluster)}
        is_known_alike = example.known and example.known is cluster[0].known
        is_explained = any(e.signature.explains(example.signature) for e in cluster)
        return not cures >= {True, False} and bool(is_known_alike or is_explained)

    clusters: list[list[Instance]] = []
    for example in sorted(examples, key=_generality):
        cluster = next((c for c in clusters if joins(example, c)), None)
        if cluster is None:
            clusters.append(cluster := [])
        cluster.append(example)
    return clusters


def grouped(
    examples: Iterable[Instance], mutes: Sequence[str] = (), is_cured: Mapping[str, bool] = {}
) -> list[Cause]:
    """Sorts findings into causes. `mutes` are globs on names and titles.

    `is_cured` says, by name, whether another version gets a finding right. A finding that it cures
    is never grouped with one that it does not.
    """
    causes: list[Cause] = []
    for cluster in _clusters(examples, is_cured):
        named = [e for e in cluster if any(map(e.answers_to, mutes))]
        muted = cluster if named else []
        if any(e.finding.failure in _DEATHS for e in cluster):
            muted = [e for e in cluster if e in named or any(n.mutes(e.signature) for n in named)]
        causes += [Cause(muted, muted=True)] if muted else []
        causes += map(Cause, _clusters([e for e in cluster if e not in muted], is_cured))
    titles = Counter(cause.examples[0].signature.title for cause in causes)
    for cause in causes:
        title = cause.examples[0].signature.title
        cause.title = f"{title}, {cause.finding.name}" if titles[title] > 1 else title
    return causes
