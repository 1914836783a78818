"""Reads format version 1, which held some facts only in sentences. Nothing else reads those."""

import itertools
import re
import shlex
from collections.abc import Mapping
from typing import Any

from ..backends.options import parse_options

_WRONG_OP = re.compile(r"the first wrong instruction\b.*? is (%.*?)(?:, (?:at|from) .*)?$", re.M)
_DEATH = re.compile(r"[\w -]+ died \((.*?)\)|the process (?:was killed by|exited with) (.*)")
_PYTHON_STACK = re.compile(
    r"(?m)^(the process (was k|exited)|Fatal Python error|Stack \(|Extension modules|  File ).*\n?"
)


def symptoms_in(failure: str | None, message: str) -> dict[str, Any]:
    """The fields of a verdict that its message then stood for."""
    if failure == "wrong result":
        return {"wrong_op": found[1] if (found := _WRONG_OP.match(message)) else None}
    death = _DEATH.match(message)
    signal = (death[1] or death[2]) if death else ""
    return {
        "diagnostic": _PYTHON_STACK.sub("", message),
        "signal": "SIGSEGV" if "Segmentation" in signal else signal,
    }


def upgraded_finding(stored: Mapping[str, Any]) -> dict[str, Any]:
    # The first line is the verdict's heading.
    found = symptoms_in(stored["failure"], stored["message"].partition("\n")[2])
    if "backend" not in stored:
        words = shlex.split(stored["replay"])
        found["backend"] = words[words.index("--backend") + 1]
        found["options"] = parse_options(b for a, b in itertools.pairwise(words) if a == "--option")
    return {**found, **stored}
