"""Replays a folder's findings on a second version or backend, to tell which are regressions."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...ir import HloError, InputError
from ..backends import get_backend
from ..backends.base import traits_of
from .damage import salvaged
from .records import FORMAT_VERSION, Finding, read_json, replay, write_json

BASELINE = "baseline.json"


@dataclass(frozen=True)
class Comparison:
    """What the baseline makes of one cause."""

    backend: str
    device: str
    verdicts: dict[str, str]
    """By finding's name: `pass`, how it fails, or why there is no answer."""

    @property
    def is_regression(self) -> bool:
        return "pass" in self.verdicts.values()

    def __str__(self) -> str:
        place, verdicts = f"{self.backend} ({self.device})", list(self.verdicts.values())
        if not self.is_regression:
            return f"{' or '.join(dict.fromkeys(verdicts))} on {place}"
        right = [name for name, verdict in self.verdicts.items() if verdict == "pass"]
        is_mixed = len(right) < len(verdicts)
        return f"right on {place}" + f", but only {', '.join(right)} of its examples" * is_mixed


@dataclass(frozen=True)
class Baseline:
    backend: str
    options: dict[str, Any]
    device: str
    verdicts: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(backend: str, options: Mapping[str, Any]) -> "Baseline":
        """Raises if it cannot run here."""
        executor = get_backend(backend, **options)
        executor.require_available()
        return Baseline(backend, dict(options), executor.device)

    @staticmethod
    def stored_in(folder: Path) -> "Baseline | None":
        if not (folder / BASELINE).exists():
            return None
        stored = read_json(folder / BASELINE, FORMAT_VERSION)
        try:
            options, verdicts = dict(stored["options"]), dict(stored["verdicts"])
            return Baseline(stored["backend"], options, stored["device"], verdicts)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder / BASELINE} is damaged: {error!r}") from None

    @staticmethod
    def last_given(folder: Path) -> "Baseline | None":
        stored = salvaged(folder / BASELINE)
        return Baseline.of(stored["backend"], stored["options"]) if "options" in stored else None

    def _verdict(self, finding: Finding) -> str:
        options = self.options
        may_die = finding.failure in ("crash", "hang")
        if may_die and not traits_of(get_backend(self.backend, **options)).has_own_process:
            options = {**options, "isolated": True}
        try:
            verdict = replay(finding, self.backend, options)
        except HloError:
            return "error"
        return verdict.failure or verdict.verdict

    def judge(self, findings: Iterable[Finding], folder: Path) -> Iterator[int]:
        """Counts them off. The verdicts take the place of any earlier baseline's."""
        try:
            for done, finding in enumerate(findings, start=1):
                self.verdicts[finding.name] = self._verdict(finding)
                yield done
        finally:
            self.save(folder)

    def save(self, folder: Path) -> None:
        write_json(folder / BASELINE, {"version": FORMAT_VERSION, **asdict(self)})

    def comparison(self, names: Iterable[str]) -> Comparison | None:
        verdicts = {name: self.verdicts[name] for name in names if name in self.verdicts}
        return Comparison(self.backend, self.device, verdicts) if verdicts else None
