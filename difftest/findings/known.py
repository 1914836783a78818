"""The one table of known faults: how each version of a backend does on the bundled corpus.

`tools/known_faults.py` measures it, and a test fails if it lacks a case.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...corpus.runner import BUNDLED
from ...ir import load, parse
from .signatures import Signature

TABLE = Path(__file__).with_suffix(".json")
_VERSION = re.compile(r"\d+(?:\.\d+)+")


def _version(device: str) -> tuple[int, ...]:
    return tuple(map(int, found[0].split("."))) if (found := _VERSION.search(device)) else ()


@dataclass(frozen=True)
class KnownFault:
    case: str
    """The name of its case in the corpus."""
    fails_on: tuple[str, ...]
    right_on: tuple[str, ...]
    """Both hold descriptions of devices, which include the compiler's version."""
    signatures: tuple[Signature, ...]
    flags: frozenset[str]
    """The XLA flags without which the case passes."""

    def may_be_on(self, device: str) -> bool:
        """Says whether the nearest measured version on either side of this one has the fault."""
        place, version = _VERSION.sub("", device), _version(device)
        tried = [d for d in (*self.fails_on, *self.right_on) if _VERSION.sub("", d) == place]
        tried.sort(key=_version)
        before = [d for d in tried if _version(d) <= version][-1:]
        after = [d for d in tried if _version(d) >= version][:1]
        return any(d in self.fails_on for d in before + after)

    def to_json(self) -> dict[str, Any]:
        return {"case": self.case, "fails_on": self.fails_on, "right_on": self.right_on}

    def __str__(self) -> str:
        right = f"; right on {' and '.join(self.right_on)}" * bool(self.right_on)
        return f"{self.case}, which fails on {' and '.join(self.fails_on)}{right}"


def measured(backend: str) -> list[dict[str, Any]]:
    """Returns a row for each case and device. Unless it passed, it has `failure` or `unjudged`."""
    return [row for row in json.loads(TABLE.read_bytes()) if row["backend"] == backend]


def _signature(row: dict[str, Any]) -> Signature:
    module = parse(row["module"]) if "module" in row else load(BUNDLED / f"{row['case']}.hlo")
    names = ("device", "wrong_op", "diagnostic", "signal", "nature")
    shown: Any = SimpleNamespace(**{name: row.get(name, "") for name in names})
    backend, passes, complaint = row["backend"], row.get("passes"), row.get("complaint", "")
    return Signature.of(module, backend, row["failure"], shown, passes, complaint=complaint)


@cache
def known_faults(backend: str) -> list[KnownFault]:
    by_case = defaultdict(list)
    for row in measured(backend):
        if "unjudged" not in row:
            by_case[row["case"]].append(row)
    return [
        KnownFault(
            case,
            tuple(row["device"] for row in rows if "failure" in row),
            tuple(row["device"] for row in rows if "failure" not in row),
            tuple(_signature(row) for row in rows if "failure" in row),
            frozenset(flag for row in rows for flag in row.get("flags", ())),
        )
        for case, rows in by_case.items()
        if any("failure" in row for row in rows)
    ]


def recognised(found: Signature, device: str, options: Collection[str] = ()) -> KnownFault | None:
    """Returns the known fault that explains a failure and differs from it least, if any does."""
    matches = [
        (len(known.facts ^ found.facts) + (known.passes != found.passes), fault)
        for fault in known_faults(found.backend)
        # A complaint identifies its fault, whichever flag led to it.
        if fault.may_be_on(device) and (found.complaint or fault.flags.issubset(options))
        for known in fault.signatures
        if known.explains(found, strictly=True)
    ]
    return min(matches, key=lambda match: match[0])[1] if matches else None
