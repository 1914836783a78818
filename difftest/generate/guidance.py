"""What a campaign has learnt so far, which steers the modules that come next."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Feature = tuple[str, str]
"""A kind of thing and one such thing, such as `("opcodes", "add")`."""


@dataclass
class Guidance:
    seen: Counter[Feature] = field(default_factory=Counter)
    """The modules that had each feature."""

    def learn(self, features: Iterable[Feature], verdict: str) -> None:
        self.seen.update(features)

    def lacking(self) -> list[str]:
        """What the backend has been seen not to support."""
        return []

    def to_json(self) -> dict[str, Any]:
        return {"seen": [[*feature, count] for feature, count in self.seen.items()]}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Guidance":
        return Guidance(Counter({(kind, name): n for kind, name, n in stored.get("seen", ())}))
