"""What a campaign is asked to do."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from . import trials


@dataclass(frozen=True)
class Settings(trials.TrialSettings):
    folder: Path = Path("findings")
    shrink_seconds: float = 60
    timeout: int = 120
    """A module that takes more seconds than this has hung."""
    mute: tuple[str, ...] = ()
    """Globs on a cause's title or a finding's name, and paths of findings or folders of them."""
    refusals: bool | None = None
    """Whether a refusal is a finding. By default the backend says."""
    prepare: Callable[[], object] | None = None
    """An importable function that each worker calls first, for instance to patch the compiler."""

    def is_finding(self, failure: str) -> bool:
        wants_refusals = (
            self.traits.refusals_are_findings if self.refusals is None else self.refusals
        )
        return wants_refusals or failure != "unsupported"

    def identity(self) -> dict[str, Any]:
        """Returns, as JSON data, the fields that decide which modules are made and what runs
        them."""
        own = {f.name: getattr(self, f.name) for f in fields(trials.TrialSettings)}
        if self.rare is None:  # A campaign from before there was this field keeps its folder.
            del own["rare"]
        if not self.sharded:
            del own["sharded"]
        return json.loads(json.dumps({**own, "options": dict(self.options)}, default=str))

    def handling(self) -> dict[str, Any]:
        """Returns the fields that say what to do with a failure. A resume may change them."""
        names = ("shrink_seconds", "timeout", "mute", "refusals")
        return {name: getattr(self, name) for name in names}

    def updated(self, stored: Mapping[str, Any]) -> "Settings":
        return replace(
            self, **{k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        )
