"""Sets damaged files aside, keeps a note of each, and rebuilds what can be rebuilt."""

import json
import re
import zipfile
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ...ir import HloError, InputError, LimitError, Module, load
from ...ir.outputs import write_output
from .records import (
    FINDING_NAME,
    FORMAT_VERSION,
    SUFFIXES,
    Finding,
    NewerFormatError,
    load_finding,
    opcodes_of,
    write_json,
)

DAMAGED, _NOTES = "damaged", "notes.txt"
_KEY = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_OPTIONAL = {"culprit": str, "wrong_op": str, "origin": dict}
_REBUILT = "its record was damaged, and was rebuilt without the verdict; replay it to see that"


def salvaged(path: Path) -> dict[str, Any]:
    """The members of a JSON object that are whole, up to where it is cut off or spoilt."""
    found, at = {}, 0
    with suppress(OSError, ValueError, RecursionError):
        text = path.read_text("utf-8-sig", "replace")
        while key := _KEY.match(text, at):
            value, at = json.JSONDecoder().raw_decode(text, key.end())
            if at < len(text):  # A number at the very end may have lost digits.
                found[key[1]] = value
    return found


class Repairs:
    """Of one folder. Where it may not or cannot write, the notes are only kept in memory."""

    def __init__(self, folder: Path, may_write: bool = True) -> None:
        self.folder, self.may_write = folder, may_write
        self._unwritten: list[str] = []

    def _written(self) -> list[str]:
        path = self.folder / DAMAGED / _NOTES
        return path.read_text("utf-8", "replace").splitlines() if path.is_file() else []

    def notes(self) -> list[str]:
        return [*self._written(), *self._unwritten]

    def place_of(self, path: Path) -> Path:
        # Not `.hlo`, since the folder's `.hlo` files are a corpus.
        return self.folder / DAMAGED / f"{'-'.join(path.relative_to(self.folder).parts)}.bad"

    def set_aside(self, path: Path, outcome: str, *with_it: Path) -> bool:
        """Says whether the files are out of the way."""
        name = path.relative_to(self.folder).as_posix()
        note = f"{name} was {'damaged' if path.exists() else 'missing'}; {outcome}"
        with suppress(OSError, InputError):
            if self.may_write:
                lines = "".join(f"{line}\n" for line in dict.fromkeys([*self._written(), note]))
                write_output(self.folder / DAMAGED / _NOTES, lines.encode())
                for each in filter(Path.exists, (path, *with_it)):
                    each.replace(self.place_of(each))
                return True
        self._unwritten.append(note)
        return False

    def lose(self, path: Path) -> None:
        """Set aside all the files of the finding whose module this was."""
        others = (path.with_suffix(suffix) for suffix in (*SUFFIXES, ".md") if suffix != ".hlo")
        self.set_aside(path, "the finding is lost, but its script may still show it", *others)

    def has_lost(self, name: str) -> bool:
        """Whether the finding of this name has gone with its module."""
        return any(re.match(rf"(\w+/)?{re.escape(name)}\.hlo ", note) for note in self.notes())

    def finding(self, path: Path, fallback: dict[str, Any]) -> tuple[Finding, Module] | None:
        """`fallback` has the backend, device and options for a record that has lost its own."""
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
