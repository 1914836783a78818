"""Sets damaged files aside, keeps a note of each, and rebuilds what can be rebuilt."""

import re
import zipfile
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ...ir import HloError, InputError, LimitError, Module, load
from ...ir.outputs import write_output
from .ownership import FINDING_NAME, contents, own_path, salvaged
from .records import (
    FORMAT_VERSION,
    SUFFIXES,
    Finding,
    NewerFormatError,
    load_finding,
    opcodes_of,
    write_json,
)

DAMAGED = "damaged"
_NOTES = re.compile(rb"(.+ was (damaged|missing); .+\n)+")
_OPTIONAL = {"culprit": str, "wrong_op": str, "origin": dict}
_REBUILT = "its record was damaged, and was rebuilt without the verdict; replay it to see that"


class Repairs:
    """The repairs of one folder. Where it may not or cannot write, notes stay in memory."""

    def __init__(self, folder: Path, may_write: bool = True) -> None:
        self.folder, self.may_write = folder, may_write
        self._unwritten: list[str] = []

    @property
    def _notes_file(self) -> Path:
        path = self.folder / DAMAGED / "notes.txt"
        return own_path(path, lambda x: bool(_NOTES.fullmatch(contents(x))))

    def _written(self) -> list[str]:
        return contents(self._notes_file).decode(errors="replace").splitlines()

    def notes(self) -> list[str]:
        return [*self._written(), *self._unwritten]

    def place_of(self, path: Path) -> Path:
        # The suffix changes because every `.hlo` file under the folder is read as a case.
        name = f"{'-'.join(path.relative_to(self.folder).parts)}.bad"
        return own_path(self.folder / DAMAGED / name, lambda _: False)

    def set_aside(self, path: Path, outcome: str, *with_it: Path) -> bool:
        """Moves files to `damaged/`, notes the outcome, and says whether they could be moved."""
        name = path.relative_to(self.folder).as_posix()
        note = f"{name} was {'damaged' if path.exists() else 'missing'}; {outcome}"
        with suppress(OSError, InputError):
            if self.may_write:
                lines = "".join(f"{line}\n" for line in dict.fromkeys([*self._written(), note]))
                write_output(self._notes_file, lines.encode())
                for each in filter(Path.exists, (path, *with_it)):
                    each.replace(self.place_of(each))
                return True
        self._unwritten.append(note)
        return False

    def lose(self, path: Path) -> None:
        """Sets aside the files of a finding whose module is gone. Its bug report stays."""
        others = (path.with_suffix(suffix) for suffix in SUFFIXES if suffix != ".hlo")
        self.set_aside(path, "the finding is lost, but its script may still show it", *others)

    def has_lost(self, name: str) -> bool:
        """Says whether the finding of this name was set aside for lack of its module."""
        return any(re.match(rf"(\w+/)?{re.escape(name)}\.hlo ", note) for note in self.notes())

    def finding(self, path: Path, fallback: dict[str, Any]) -> tuple[Finding, Module] | None:
        """Reads a finding. A rebuilt record takes its backend and options from `fallback`."""
        record, arrays = path.with_suffix(".json"), path.with_suffix(".npz")
        try:
            module = load(path)
        except LimitError:
            raise
        except HloError:
            if path.exists():  # Otherwise a running campaign has just moved it.
                self.lose(path)
            return None
        if arrays.exists() and not zipfile.is_zipfile(arrays):
            self.set_aside(arrays, "only the finding's script still has its inputs")
        try:
            return load_finding(path), module
        except NewerFormatError:
            raise
        except InputError:
            finding = _rebuilt(path, module, fallback)
        # With no record at all, a running campaign may be about to write one.
        if record.exists() and self.set_aside(record, "the finding was rebuilt from its module"):
            write_json(record, {"version": FORMAT_VERSION, **asdict(finding)})
        return finding, module


def _rebuilt(path: Path, module: Module, fallback: dict[str, Any]) -> Finding:
    named = FINDING_NAME.fullmatch(path.stem)
    failure = named[1].replace("-", " ") if named else "wrong result"
    size = sum(1 for _ in module.entry.walk())
    blank = asdict(Finding(failure, opcodes_of(module), size, None, _REBUILT, "", "", **fallback))
    kept = {
        name: value
        for name, value in salvaged(path.with_suffix(".json")).items()
        if name in {f.name for f in fields(Finding)}
        and isinstance(value, _OPTIONAL.get(name) or type(blank[name]))
    }
    return Finding(**{**blank, **kept, "rebuilt": True}).at(path)
