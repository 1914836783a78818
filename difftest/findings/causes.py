"""Groups findings by cause."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ...ir import Module, load
from .records import Finding
from .signatures import Signature


@dataclass(frozen=True)
class Instance:
    finding: Finding
    signature: Signature

    @staticmethod
    def of(finding: Finding, module: Module | None = None) -> "Instance":
        module = module or load(finding.file)
        passes = None if finding.flaky else finding.passes
        return Instance(
            finding,
            Signature.of(
                module,
                finding.backend,
                finding.failure,
                finding,
                passes,
                finding.also_fails_as,
            ),
        )


@dataclass
class Cause:
    """One fault. Its first example is the most general."""

    examples: list[Instance] = field(default_factory=list)
    count: int = 0
    """The campaign's modules that showed it."""
    muted: bool = False

    @property
    def finding(self) -> Finding:
        return self.examples[0].finding

    @property
    def title(self) -> str:
        return self.examples[0].signature.title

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
        }


def _generality(example: Instance) -> tuple[Any, ...]:
    finding, signature = example.finding, example.signature
    found_at = finding.origin["seconds"] if finding.origin else -1
    return signature.generality, found_at, finding.name


def grouped(examples: Iterable[Instance], mutes: Sequence[str] = ()) -> list[Cause]:
    """`mutes` are globs on names and titles."""
    causes: list[Cause] = []
    for example in sorted(examples, key=_generality):
        cause = next((c for c in causes if c.explains(example.signature)), None)
        if cause is None:
            causes.append(cause := Cause())
        cause.examples.append(example)
        names = (example.finding.name, example.signature.title)
        cause.muted |= any(
            name == mute or fnmatch.fnmatchcase(name, mute) for name in names for mute in mutes
        )
    return causes
