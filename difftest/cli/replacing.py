"""Keeps an output from replacing a file of the user's that was named by accident.

`--html *.hlo`, or `--out weights.npz` in place of `--inputs`, would otherwise destroy that file.
"""

import zipfile
from pathlib import Path
from typing import NamedTuple

from ...ir import InputError
from ...ir.outputs import is_standard_stream


class _Kind(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    start: bytes
    """What hlocheck's own files of this kind start with."""


_PAGE = _Kind("a page", (".html", ".htm"), b"<!doctype html>")
_JUNIT = _Kind("JUnit XML", (".xml",), b"<?xml")
_OUT = {
    "run": _Kind("a case", (".npz",), b"PK"),
    "partition": _Kind("an HLO module", (".hlo",), b"HloModule "),
}


def _is_of_kind(path: Path, kind: _Kind) -> bool:
    if zipfile.is_zipfile(path):
        try:
            with zipfile.ZipFile(path) as archive:
                return kind is _OUT["run"] and "structure.npy" in archive.namelist()
        except zipfile.BadZipFile:
            return False
    with path.open("rb") as file:
        return file.read(len(kind.start)) in (b"", kind.start) or path.suffix in kind.suffixes


def require_replaceable(command: str, option: str, path: Path) -> None:
    """Raise if the option names an existing file of another kind than the one that it writes."""
    kind = {"html": _PAGE, "junit": _JUNIT, "out": _OUT.get(command)}.get(option)
    if kind and path.is_file() and not is_standard_stream(path) and not _is_of_kind(path, kind):
        raise InputError(
            f"--{option} would replace {path}, which is not {kind.name}; "
            "choose another name, or delete the file first"
        )
