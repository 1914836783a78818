"""The findings of a folder, kept so that each cause has one at the top."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...ir import InputError
from ...ir.outputs import write_output
from .baseline import BASELINE, Baseline
from .causes import Cause, Instance, grouped
from .damage import DAMAGED, Repairs, salvaged
from .mutes import MUTED, listed_mutes, without_file_parts
from .records import (
    FINDING_NAME,
    FORMAT_VERSION,
    SUFFIXES,
    Evidence,
    Finding,
    NewerFormatError,
    is_finding,
    load_finding,
    read_json,
    save_finding,
    write_json,
)

REPEATS = "repeats"


def _usual_setup(folder: Path) -> dict[str, Any]:
    """That of the folder's latest campaign, or else of some finding."""
    states = sorted(folder.glob("campaigns/*/state.json"), key=lambda p: -p.stat().st_mtime_ns)
    for path in (*states, *folder.glob("*.json")):
        stored = salvaged(path) if path.name != BASELINE else {}
        found = (
            stored | settings if isinstance(settings := stored.get("settings"), dict) else stored
        )
        if "backend" in found:
            return {key: found[key] for key in ("backend", "device", "options") if key in found}
    return {}


def _examples_in(repairs: Repairs) -> dict[str, Instance]:
    folder, found, setup = repairs.folder, {}, _usual_setup(repairs.folder)
    for place in (folder / REPEATS, folder):
        for path in sorted(place.glob("*.hlo")):
            is_ours = is_finding(path) or FINDING_NAME.fullmatch(path.stem)
            read = is_ours and repairs.finding(path, setup)
            if read and not (read[0].rebuilt and path.stem in found):  # Else it is half moved.
                found[path.stem] = Instance.of(*read)
    for record in (*folder.glob("*.json"), *folder.glob(f"{REPEATS}/*.json")):
        modules = (place / f"{record.stem}.hlo" for place in (folder, folder / REPEATS))
        if FINDING_NAME.fullmatch(record.stem) and not any(map(Path.exists, modules)):
            repairs.lose(record.with_suffix(".hlo"))
    return found


def _muted_examples(path: Path) -> dict[str, Instance]:
    """The findings at this path, if it is one."""
    try:
        if path.is_dir():
            return _examples_in(Repairs(path, may_write=False))
        return {path.stem: Instance.of(load_finding(path))} if path.is_file() else {}
    except OSError:
        return {}  # A title may be too long for a file's name.


class Catalogue:
    """Opening one sets its damaged files aside, unless it may not `repair`."""

    def __init__(self, folder: Path, mutes: Sequence[str] = (), repair: bool = True) -> None:
        self.folder, self.repairs = folder, Repairs(folder, repair)
        self._here = _examples_in(self.repairs)
        self._elsewhere: dict[str, Instance] = {}
        listed = {f"{folder / MUTED}:{n}": line for n, line in listed_mutes(folder).items()}
        self._globs = {
            (where, line): self._read_mute(line, folder) for where, line in listed.items()
        }
        self._globs |= {("--mute", mute): self._read_mute(mute) for mute in mutes}
        self._groups, self.baseline = self._regrouped(), self._stored_baseline()

    def _read_mute(self, mute: str, *places: Path) -> list[str]:
        """The globs that it stands for. A path may start from these places too."""
        if (name := without_file_parts(mute)) in self._here:
            return [name]
        found = next(filter(None, (_muted_examples(p / mute) for p in (*places, Path()))), {})
        self._elsewhere |= found
        return list(found) or [name]

    def _stored_baseline(self) -> Baseline | None:
        try:
            return Baseline.stored_in(self.folder)
        except NewerFormatError:
            raise
        except InputError:
            self.repairs.set_aside(self.folder / BASELINE, "give --baseline again")
            return None

    def _regrouped(self) -> list[Cause]:
        globs = [glob for each in self._globs.values() for glob in each]
        return grouped((self._elsewhere | self._here).values(), globs)

    @property
    def findings(self) -> list[Finding]:
        return [example.finding for example in self._here.values()]

    def lost(self, names: Iterable[str]) -> list[str]:
        """Those of these findings that went with their modules."""
        return [name for name in names if name not in self._here and self.repairs.has_lost(name)]

    def warnings(self) -> list[str]:
        place = self.folder / DAMAGED
        return [f"{note} (see {place})" for note in self.repairs.notes()] + [
            f"{where}: {mute!r} matches no finding"
            for (where, mute), globs in self._globs.items()
            if not any(cause.answers_to(glob) for cause in self._groups for glob in globs)
        ]

    def causes(self, counts: Mapping[str, int]) -> list[Cause]:
        """The worst first. `counts` is by finding's name."""

        def counted(cause: Cause) -> Cause:
            names = [example.finding.name for example in cause.examples]
            comparison = self.baseline and self.baseline.comparison(names)
            return replace(cause, count=sum(counts.get(n, 0) for n in names), comparison=comparison)

        return sorted(map(counted, self._groups), key=lambda cause: cause.rank)

    def add(self, evidence: Evidence) -> None:
        name = evidence.finding.name
        earlier = self._here.get(name)
        if not earlier or earlier.finding.rebuilt:
            example = Instance.of(evidence.finding, evidence.case.module)
            place = self._place(any(cause.explains(example.signature) for cause in self._groups))
            place = Path(earlier.finding.file).parent if earlier else place
            self._here[name] = replace(example, finding=save_finding(evidence, place))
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
        for suffix in (s for s in SUFFIXES[:-1] if old.with_suffix(s).exists()):
            write_output(new.with_suffix(suffix), old.with_suffix(suffix).read_bytes())
        finding = example.finding.at(new)
        stored = read_json(old.with_suffix(".json"), FORMAT_VERSION)
        write_json(
            new.with_suffix(".json"), {**stored, **asdict(finding), "version": FORMAT_VERSION}
        )
        for suffix in (".hlo", ".md", *SUFFIXES):
            old.with_suffix(suffix).unlink(missing_ok=True)
        self._here[finding.name] = replace(example, finding=finding)
