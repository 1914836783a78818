"""The findings of a folder, kept so that each cause has one at the top."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from ...ir import InputError
from ...ir.outputs import write_output
from .baseline import Baseline, baseline_file
from .causes import Cause, Instance, grouped
from .damage import DAMAGED, Repairs
from .mutes import MUTED, listed_mutes, without_file_parts
from .ownership import is_finding, salvaged, state_files
from .records import (
    FORMAT_VERSION,
    SUFFIXES,
    Evidence,
    Finding,
    NewerFormatError,
    load_finding,
    read_json,
    save_finding,
    write_json,
)

REPEATS = "repeats"


def _examples_in(repairs: Repairs) -> dict[str, Instance]:
    folder, found = repairs.folder, {}
    states = list(map(salvaged, state_files(folder)))
    counted = {name for x in states if isinstance(x.get("counts"), dict) for name in x["counts"]}
    modules = dict.fromkeys(
        path.with_suffix(".hlo")
        for place in (folder / REPEATS, folder)
        for path in sorted([*place.glob("*.hlo"), *place.glob("*.json")])
        if is_finding(path, counted)
    )
    # A damaged record takes its backend from the latest campaign, or else from another finding.
    setups = itertools.chain(
        (x | x["settings"] for x in states if isinstance(x.get("settings"), dict)),
        (salvaged(path.with_suffix(".json")) for path in modules),
    )
    setup = next((x for x in setups if "backend" in x), {})
    setup = {key: setup[key] for key in ("backend", "device", "options") if key in setup}
    for path in modules:
        if not any((place / path.name).exists() for place in (folder, folder / REPEATS)):
            repairs.lose(path)
        elif read := repairs.finding(path, setup):  # noqa: SIM102
            if not (read[0].rebuilt and path.stem in found):  # Otherwise it is half moved.
                found[path.stem] = Instance.of(*read)
    return found


def _muted_examples(path: Path) -> dict[str, Instance]:
    """Returns the findings in the file or folder that a mute names, if it names one."""
    try:
        if path.is_dir():
            return _examples_in(Repairs(path, may_write=False))
        return {path.stem: Instance.of(load_finding(path))} if path.is_file() else {}
    except OSError:
        return {}  # A title may be too long for a file's name.


class Catalogue:
    """Opening a folder sets its damaged findings aside, unless `repair` is false."""

    def __init__(self, folder: Path, mutes: Sequence[str] = (), repair: bool = True) -> None:
        self.folder, self.repairs = folder, Repairs(folder, repair)
        self._here = _examples_in(self.repairs)
        self._elsewhere: dict[str, Instance] = {}
        listed = {f"{folder / MUTED}:{n}": line for n, line in listed_mutes(folder).items()}
        self._globs = {
            (where, line): self._read_mute(line, folder) for where, line in listed.items()
        }
        self._globs |= {("--mute", mute): self._read_mute(mute) for mute in mutes}
        self.baseline = self._stored_baseline()
        self._groups = self._regrouped()

    def _read_mute(self, mute: str, *places: Path) -> list[str]:
        """Returns the globs that a mute stands for. A relative path may start from `places`."""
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
            self.repairs.set_aside(baseline_file(self.folder), "give --baseline again")
            return None

    def _regrouped(self) -> list[Cause]:
        globs = [glob for each in self._globs.values() for glob in each]
        cures = self.baseline.cures if self.baseline else {}
        return grouped((self._elsewhere | self._here).values(), globs, cures)

    @property
    def findings(self) -> list[Finding]:
        return [example.finding for example in self._here.values()]

    def lost(self, names: Iterable[str]) -> list[str]:
        """Returns those of the named findings whose modules are damaged or gone."""
        return [name for name in names if name not in self._here and self.repairs.has_lost(name)]

    def warnings(self) -> list[str]:
        place, examples = self.folder / DAMAGED, (self._elsewhere | self._here).values()
        return [f"{note} (see {place})" for note in self.repairs.notes()] + [
            f"{where}: {mute!r} matches no finding"
            for (where, mute), globs in self._globs.items()
            if not any(example.answers_to(glob) for example in examples for glob in globs)
        ]

    def causes(self, counts: Mapping[str, int]) -> list[Cause]:
        """Returns the causes, worst first. `counts` has the modules that showed each finding."""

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
            is_repeat = any(x.signature.explains(example.signature) for x in self._here.values())
            place = self._place(is_repeat)
            place = Path(earlier.finding.file).parent if earlier else place
            self._here[name] = replace(example, finding=save_finding(evidence, place))
            self.tidy()

    def _place(self, is_repeat: bool) -> Path:
        return self.folder / REPEATS if is_repeat else self.folder

    def tidy(self) -> None:
        """Leaves each cause's most general finding at the top, and moves the rest to `repeats/`."""
        for cause in self._regrouped():
            for n, example in enumerate(e for e in cause.examples if e.finding.name in self._here):
                finding, place = example.finding, self._place(n > 0)
                if finding.origin and Path(finding.file).parent != place:
                    self._move(example, place)
        self._groups = self._regrouped()

    def _move(self, example: Instance, place: Path) -> None:
        """Copies and then deletes, since a finding that is in both places counts only once."""
        old = Path(example.finding.file)
        new = place / old.name
        for suffix in (s for s in SUFFIXES[:-1] if old.with_suffix(s).exists()):
            write_output(new.with_suffix(suffix), old.with_suffix(suffix).read_bytes())
        finding = example.finding.at(new)
        stored = read_json(old.with_suffix(".json"), FORMAT_VERSION)
        write_json(
            new.with_suffix(".json"), {**stored, **asdict(finding), "version": FORMAT_VERSION}
        )
        if old.with_suffix(".md").is_file() and not new.with_suffix(".md").exists():
            old.with_suffix(".md").rename(new.with_suffix(".md"))  # It may hold the user's notes.
        for suffix in (".hlo", *SUFFIXES):
            old.with_suffix(suffix).unlink(missing_ok=True)
        self._here[finding.name] = replace(example, finding=finding)
