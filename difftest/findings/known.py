"""The faults that the bundled corpus shows. `tools/known_faults.py` measures the table."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...corpus.runner import BUNDLED
from ...ir import load, parse
from .signatures import FOLDED, Signature

_VERSION = re.compile(r"\d+(?:\.\d+)+")
_INCIDENTAL = {"large", "constant", "odd type", "dilated", "reversed"}
"""The edge cases that a reduction often leaves though the fault does not need them."""


def _version(device: str) -> tuple[int, ...]:
    return tuple(map(int, found[0].split("."))) if (found := _VERSION.search(device)) else ()


@dataclass(frozen=True)
class KnownFault:
    case: str
    """Its name in the corpus."""
    fails_on: tuple[str, ...]
    right_on: tuple[str, ...]
    """Devices, which name their versions."""
    signatures: tuple[Signature, ...]
    flags: frozenset[str]
    """Those of XLA's without which the case is right."""

    def may_be_on(self, device: str) -> bool:
        """Whether the nearest version on either side of this device's has it."""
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


def _signature(row: dict[str, Any]) -> Signature:
    module = parse(row["module"]) if "module" in row else load(BUNDLED / f"{row['case']}.hlo")
    said = {name: row.get(name, "") for name in ("wrong_op", "signal", "nature")}
    shown: Any = SimpleNamespace(diagnostic="", **said)
    signature = Signature.of(module, row["backend"], row["failure"], shown, row.get("passes"))
    return replace(signature, complaint=row.get("complaint", ""))


@cache
def known_faults(backend: str) -> list[KnownFault]:
    by_case = defaultdict(list)
    for row in json.loads(Path(__file__).with_suffix(".json").read_bytes()):
        if row["backend"] == backend:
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


def _could_be(known: Signature, found: Signature) -> bool:
    """To call a new fault known would bury it, so this asks for more than grouping does."""
    is_pinned = bool(known.death) or known.shares_a_pass(found)
    if is_pinned and known.opcodes == found.opcodes:
        found = replace(found, edge_cases=found.edge_cases | (known.edge_cases & _INCIDENTAL))
    if not known.explains(found):
        return False
    if known.lost_between_devices and known.lost_between_devices == found.lost_between_devices:
        return True
    if known.complaint:  # A verifier says the same of many faults.
        return not known.opcodes.keys().isdisjoint(found.opcodes)
    has_no_other_op = found.opcodes.keys() <= known.opcodes.keys()
    return (
        (known.edge_cases ^ found.edge_cases) <= _INCIDENTAL
        and (FOLDED in found.details or FOLDED not in known.details or bool(known.death))
        and (not known.rare_types or not known.rare_types.isdisjoint(found.rare_types))
        and known.conversions <= found.conversions
        and known.takes_extremes <= found.takes_extremes
        and (has_no_other_op or bool(known.death) or known.shares_a_pass(found))
    )


def _likeness(known: Signature, found: Signature) -> int:
    """0 if it is another fault."""
    if not _could_be(known, found):
        return 0
    shared = {*known.details, *known.opcodes} & {*found.details, *found.opcodes}
    return 1 + len(shared) + (known.opcodes == found.opcodes) + (known.passes == found.passes)


def recognised(
    signature: Signature, device: str, options: Collection[str] = ()
) -> KnownFault | None:
    likeness = {
        n: max(_likeness(known, signature) for known in fault.signatures)
        for n, fault in enumerate(known_faults(signature.backend))
        # A crash says which it is, however it was reached.
        if fault.may_be_on(device) and (signature.complaint or fault.flags.issubset(options))
    }
    best = max(likeness, key=likeness.__getitem__, default=None)
    return known_faults(signature.backend)[best] if best is not None and likeness[best] else None
