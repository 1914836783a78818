"""The findings of a folder, kept so that each cause has one at the top."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from ...corpus.case import write_atomically
from ...ir import InputError
from .causes import Cause, Instance, grouped
from .records import (
    FORMAT_VERSION,
    SUFFIXES,
    Evidence,
    is_finding,
    load_finding,
    read_json,
    save_finding,
    write_json,
)

REPEATS, MUTED = "repeats", "muted.txt"


def _examples_in(folder: Path) -> dict[str, Instance]:
    paths = [*sorted(folder.glob(f"{REPEATS}/*.hlo")), *sorted(folder.glob("*.hlo"))]
    return {path.stem: Instance.of(load_finding(path)) for path in paths if is_finding(path)}


def _listed_mutes(folder: Path) -> list[str]:
    path = folder / MUTED
    try:
        lines = path.read_text("utf-8").splitlines() if path.is_file() else []
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    return [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]


def _muted_examples(mute: str) -> dict[str, Instance]:
    """The findings at this path, if it is one."""
    path = Path(mute)
    try:
        if path.is_dir():
            return _examples_in(path)
        return {path.stem: Instance.of(load_finding(path))} if path.is_file() else {}
    except OSError:
        return {}  # A title may be too long for a file's name.


class Catalogue:
    def __init__(self, folder: Path, mutes: Sequence[str] = ()) -> None:
        self.folder, self.mutes = folder, [*mutes, *_listed_mutes(folder)]
        self._elsewhere = {k: v for mute in self.mutes for k, v in _muted_examples(mute).items()}
        self.mutes += self._elsewhere
        self._here = _examples_in(folder)
        self._groups = self._regrouped()

    def _regrouped(self) -> list[Cause]:
        return grouped((self._elsewhere | self._here).values(), self.mutes)

    @property
    def names(self) -> list[str]:
        return list(self._here)

    def causes(self, counts: Mapping[str, int]) -> list[Cause]:
        """`counts` is by finding's name."""
        return [
            Cause(c.examples, sum(counts.get(e.finding.name, 0) for e in c.examples), c.muted)
            for c in self._groups
        ]

    def add(self, evidence: Evidence) -> None:
        name = evidence.finding.name
        if name not in self._here:
            example = Instance.of(evidence.finding, evidence.case.module)
            is_repeat = any(cause.explains(example.signature) for cause in self._groups)
            finding = save_finding(evidence, self._place(is_repeat))
            self._here[name] = Instance(finding, example.signature)
            self.tidy()

    def _place(self, is_repeat: bool) -> Path:
        return self.folder / REPEATS if is_repeat else self.folder

    def tidy(self) -> None:
        """A finding may be more general than earlier ones, and show that they are one fault."""
        for cause in self._regrouped():
            for n, example in enumerate(cause.examples):
                finding, place = example.finding, self._place(n > 0)
                is_ours = finding.origin and finding.name in self._here
                if is_ours and Path(finding.file).parent != place:
                    self._move(example, place)
        self._groups = self._regrouped()

    def _move(self, example: Instance, place: Path) -> None:
        """Copy, then delete: a finding that is in both places for a moment is still one."""
        old = Path(example.finding.file)
        new = place / old.name
        finding = example.finding.at(new)
        for suffix in (s for s in SUFFIXES[:-1] if old.with_suffix(s).exists()):
            write_atomically(new.with_suffix(suffix), old.with_suffix(suffix).read_bytes())
        stored = read_json(old.with_suffix(".json"), FORMAT_VERSION)
        write_json(
            new.with_suffix(".json"), {**stored, **asdict(finding), "version": FORMAT_VERSION}
        )
        for suffix in (".hlo", *SUFFIXES):
            old.with_suffix(suffix).unlink(missing_ok=True)
        self._here[finding.name] = Instance(finding, example.signature)
