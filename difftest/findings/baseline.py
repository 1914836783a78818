"""Replays a folder's findings on a second version or backend, to tell which are regressions."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...ir import HloError, InputError
from ..backends import get_backend
from ..backends.base import traits_of
from .ownership import own_path, salvaged, starts_with_keys
from .records import FORMAT_VERSION, Finding, read_json, replay, write_json


def baseline_file(folder: Path) -> Path:
    return own_path(folder / "baseline.json", lambda x: starts_with_keys(x, "backend", "options"))


@dataclass(frozen=True)
class BaselineComparison:
    """The baseline's verdicts on the examples of one cause."""

    backend: str
    device: str
    verdicts: dict[str, str]
    """For each finding's name: `pass`, how it fails, or why there is no answer."""

    @property
    def is_regression(self) -> bool:
        return "pass" in self.verdicts.values()

    def __str__(self) -> str:
        outcomes = ["right"] if self.is_regression else dict.fromkeys(self.verdicts.values())
        return f"{' or '.join(outcomes)} on {self.backend} ({self.device})"


@dataclass(frozen=True)
class Baseline:
    backend: str
    options: dict[str, Any]
    device: str
    verdicts: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(backend: str, options: Mapping[str, Any]) -> "Baseline":
        """Make a baseline, or raise an error if its backend cannot run on this machine."""
        executor = get_backend(backend, **options)
        executor.require_available()
        return Baseline(backend, dict(options), executor.device)

    @staticmethod
    def stored_in(folder: Path) -> "Baseline | None":
        if not (path := baseline_file(folder)).exists():
            return None
        stored = read_json(path, FORMAT_VERSION)
        try:
            options, verdicts = dict(stored["options"]), dict(stored["verdicts"])
            return Baseline(stored["backend"], options, stored["device"], verdicts)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error!r}") from None

    @staticmethod
    def last_given(folder: Path) -> "Baseline | None":
        stored = salvaged(baseline_file(folder))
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
        """Yields how many are done. The verdicts replace those of any earlier baseline."""
        try:
            for done, finding in enumerate(findings, start=1):
                self.verdicts[finding.name] = self._verdict(finding)
                yield done
        finally:
            self.save(folder)

    def save(self, folder: Path) -> None:
        write_json(baseline_file(folder), {"version": FORMAT_VERSION, **asdict(self)})

    @property
    def cures(self) -> dict[str, bool]:
        """Say, by name, whether the baseline gets each finding right.

        Unclear verdicts are left out.
        """
        unclear = ("error", "inconclusive", "unsupported")
        return {name: x == "pass" for name, x in self.verdicts.items() if x not in unclear}

    def comparison(self, names: Iterable[str]) -> BaselineComparison | None:
        verdicts = {name: self.verdicts[name] for name in names if name in self.verdicts}
        return BaselineComparison(self.backend, self.device, verdicts) if verdicts else None
