"""Reads `muted.txt` as people write it."""

import re
from pathlib import Path

from ...ir.readers.contents import read_text

MUTED = "muted.txt"


def listed_mutes(folder: Path) -> dict[int, str]:
    """Returns the mutes by line number. A `#` after a space starts a comment."""
    path = folder / MUTED
    text = read_text(path) if path.is_file() else ""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip().strip("\"'“”‘’") for line in text.splitlines())
    return {number: line for number, line in enumerate(lines, start=1) if line}


def without_file_parts(mute: str) -> str:
    """Turn the path of any file of a finding into its name, wherever the finding now is."""
    found = re.fullmatch(r"(?:.*[/\\])?([^/\\]+)\.(?:hlo|json|npz|py|md)", mute)
    return found[1] if found and ": " not in mute else mute
