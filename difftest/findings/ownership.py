"""Tells the files that hlocheck wrote from the user's own, which may have the same names."""

import itertools
import json
import os
import re
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Any

FINDING_NAME = re.compile(r"([a-z-]+)-[0-9a-f]{10}")
SCRIPT_HEADER = "# A reproducer made by hlocheck."
_KEY = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_CAMPAIGN_NAME = re.compile(r"\d+-[0-9a-f]{8}")


def contents(path: Path, most: int = -1) -> bytes:
    """Returns the start of a regular file, or nothing if there is none that can be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(most)
    return b""


def salvaged(path: Path, most: int = -1) -> dict[str, Any]:
    """Returns the members of a JSON object that are whole, up to where it is cut off or spoilt."""
    found, at, text = {}, 0, contents(path, most).decode("utf-8-sig", "replace")
    with suppress(ValueError, RecursionError):
        while key := _KEY.match(text, at):
            value, at = json.JSONDecoder().raw_decode(text, key.end())
            if at < len(text):  # A number at the very end may have lost digits.
                found[key[1]] = value
    return found


def starts_with_keys(path: Path, *keys: str) -> bool:
    """Says whether a JSON file has a format version and these keys, even if its end is damaged."""
    stored = salvaged(path, 1 << 16)
    return isinstance(stored.get("version"), int) and stored.keys() >= set(keys)


def is_finding(path: Path, counted: Container[str] = ()) -> bool:
    """Says whether this is one of a finding's files. Its name alone is never enough.

    Its record must show it, or its script, or a campaign must have `counted` it.
    """
    header = contents(path.with_suffix(".py"), len(SCRIPT_HEADER))
    is_vouched_for = path.stem in counted or header == SCRIPT_HEADER.encode()
    return starts_with_keys(path.with_suffix(".json"), "failure", "opcodes") or bool(
        is_vouched_for and FINDING_NAME.fullmatch(path.stem)
    )


def state_files(folder: Path) -> list[Path]:
    """Returns the `state.json` of each of the folder's campaigns, the latest first."""

    def is_ours(path: Path) -> bool:
        copies = path, path.with_name("settings.json")
        is_vouched_for = path.with_name("lock").exists() or any(
            starts_with_keys(copy) for copy in copies
        )
        return is_vouched_for and bool(_CAMPAIGN_NAME.fullmatch(path.parent.name))

    paths = filter(is_ours, folder.glob("campaigns/*/state.json"))
    return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)


def own_path(path: Path, is_ours: Callable[[Path], bool]) -> Path:
    """Returns `path`, unless the user has a file there. Then `report.html` is `report-2.html`."""
    others = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(x for x in itertools.chain([path], others) if not os.path.lexists(x) or is_ours(x))
