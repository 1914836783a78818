"""A finding as a bug report, ready to paste. Whatever comes from a module stays text."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...corpus.case import load_inputs
from ...ir import HloError, load
from ...ir.outputs import write_output
from ...ir.values import flatten
from ...ref.numerics import native
from .causes import Cause, Instance, grouped
from .records import Finding

_MOST_VALUES = 64
_LONGEST_MODULE, _LONGEST_SCRIPT, _LONGEST_MESSAGE = 16_000, 36_000, 4_000
"""In characters. GitHub takes 65,536 in one issue."""


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>&|~$@#!]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _inputs(path: Path) -> Iterator[str]:
    module = load(path)
    device_args = load_inputs(path.with_suffix(".npz"), module)
    for device, args in enumerate(device_args):
        for parameter, value in zip(module.entry.parameters, args, strict=True):
            place = f"%{parameter.name}{f' on device {device}' * (len(device_args) > 1)}"
            for x in (np.asarray(x) for x in flatten(value) if x is not None):
                shown = f"{x.size:,} values, in {path.stem}.npz"
                if x.size <= _MOST_VALUES:
                    as_text: Any = {"all": str}  # The shortest digits that give the same number.
                    shown = np.array2string(
                        native(x), sys.maxsize, separator=", ", formatter=as_text
                    )
                yield f"{place} = {' '.join(shown.split())}"


def _sections(cause: Cause) -> Iterator[str]:
    finding = cause.finding
    path, script = Path(finding.file), Path(finding.file).with_suffix(".py")
    yield f"# {_escaped(cause.title)}"
    facts = {"Found on": f"{finding.backend} ({finding.device or 'an unknown device'})"}
    facts |= {name: text for name, text in cause.facts().items() if name != "Types and ops"}
    yield "\n".join(f"- **{name}:** {_escaped(text)}" for name, text in facts.items())
    yield "## What happens"
    if finding.failure == "wrong result":
        yield "*Allowed* is the range that a right implementation may give, rounding included."
    yield _fenced(finding.message[:_LONGEST_MESSAGE])
    text = path.read_text("utf-8", "replace")
    yield "## Module"
    yield _fenced(text) if len(text) <= _LONGEST_MODULE else f"It is in {_escaped(path.name)}."
    try:
        inputs = "\n".join(_inputs(path))[:_LONGEST_MESSAGE]
    except HloError:
        inputs = "They cannot be read."
    if inputs:
        yield from ("## Inputs", _fenced(inputs))
    yield "## To reproduce"
    source = script.read_text("utf-8", "replace") if script.exists() else ""
    if source and len(source) <= _LONGEST_SCRIPT:
        yield "This script prints `right`, or says what is wrong and fails."
        yield f"<details><summary>Script</summary>\n\n{_fenced(source, 'python')}\n\n</details>"
    elif source:
        yield f"Run {_escaped(script.name)}, which is too long to show."
    yield "With hlocheck and the finding's files:"
    yield _fenced(finding.replay.replace(str(path.with_suffix("")), path.stem), "sh")


def write_bug_report(cause: Cause) -> Path:
    """Beside the finding, unless the same is there already."""
    path = Path(cause.finding.file).with_suffix(".md")
    text = ("\n\n".join(_sections(cause)) + "\n").encode(errors="replace")
    if not path.is_file() or path.read_bytes() != text:
        write_output(path, text)
    return path


def write_lone_bug_report(finding: Finding) -> Path:
    return write_bug_report(grouped([Instance.of(finding)])[0])
