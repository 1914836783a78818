"""Groups findings by cause, and ranks the causes."""

import fnmatch
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ...ir import Module, load
from .baseline import Comparison
from .harm import Audience, harm, reach_of
from .known import KnownFault, recognised
from .records import Finding
from .signatures import Signature


@dataclass(frozen=True)
class Instance:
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


@dataclass
class Cause:
    """One fault. Its first example is the most general."""

    examples: list[Instance] = field(default_factory=list)
    count: int = 0
    """The campaign's modules that showed it."""
    muted: bool = False
    title: str = ""
    """No other cause of its folder has it."""
    comparison: Comparison | None = None

    @property
    def finding(self) -> Finding:
        return self.examples[0].finding

    @property
    def reach(self) -> Audience:
        return min(example.reach for example in self.examples)

    @property
    def known(self) -> KnownFault | None:
        """A baseline that has the corpus's fault, and not this one, shows them to be two."""
        known, seen = self.examples[0].known, self.comparison
        is_right = seen and seen.verdicts.get(self.finding.name) == "pass"
        return None if known and seen and is_right and seen.device in known.fails_on else known

    @property
    def is_regression(self) -> bool:
        return bool(self.comparison and self.comparison.is_regression)

    @property
    def rank(self) -> tuple[Any, ...]:
        """Less is more worth a maintainer's time."""
        worst = min(harm(e.signature, e.reach) for e in self.examples)
        return *worst, not self.is_regression, bool(self.known), -self.count, self.title

    def facts(self) -> dict[str, str]:
        """What every form of report says of it, beside its verdict."""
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

    def answers_to(self, mute: str) -> bool:
        """Whether this is, or is a glob on, one of its titles or its findings' names."""
        names = [self.title]
        for example in self.examples:
            names += [example.finding.name, example.signature.title, example.signature.short_title]
        return any(name == mute or fnmatch.fnmatchcase(name, mute) for name in names)

    def explains(self, signature: Signature) -> bool:
        return any(example.signature.explains(signature) for example in self.examples)

    def may_recognise(self, backend: str, failure: str) -> bool:
        return any(
            (e.finding.backend, e.finding.failure) == (backend, failure) for e in self.examples
        )

    def has_sort(self, signature: Signature) -> bool:
        """Whether it has all the edge cases of one of the examples."""
        return any(
            example.signature.edge_cases <= signature.edge_cases for example in self.examples
        )

    def wants_reduced(self, signature: Signature) -> bool:
        """Whether a repeat is worth a reduction, in case it is another fault in the same ops.

        The allowance grows as the logarithm of the count, so a frequent fault costs little.
        """
        if signature.complaint:
            return False
        doublings = self.count.bit_length()
        return len(self.examples) < (
            doublings // 2 if self.has_sort(signature) else 1 + 2 * doublings
        )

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
    found_at = finding.origin["seconds"] if finding.origin else -1
    return signature.generality, example.reach, found_at, finding.name


def _takes(cause: Cause, example: Instance) -> bool:
    is_known_alike = cause.known and example.known and cause.known.case == example.known.case
    return bool(is_known_alike) or cause.explains(example.signature)


def grouped(examples: Iterable[Instance], mutes: Sequence[str] = ()) -> list[Cause]:
    """`mutes` are globs on names and titles."""
    causes: list[Cause] = []
    for example in sorted(examples, key=_generality):
        cause = next((c for c in causes if _takes(c, example)), None)
        if cause is None:
            causes.append(cause := Cause(title=example.signature.title))
        cause.examples.append(example)
    titles = Counter(cause.title for cause in causes)
    for cause in causes:
        if titles[cause.title] > 1:
            cause.title += f", {cause.finding.name}"
        cause.muted = any(map(cause.answers_to, mutes))
    return causes
