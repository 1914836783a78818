"""Writes a finding as a bug report that is ready to paste. Text from a module stays text."""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from markdown_it.token import Token
from mdformat.renderer import MDRenderer

from ...corpus.case import load_inputs
from ...ir import HloError, Module, load
from ...ir.outputs import write_output
from ...ir.values import flatten
from ...ref.numerics import native
from ..transform.privacy import with_file_names_only, without_paths, without_source_paths
from .causes import Cause, Instance, grouped
from .ownership import contents
from .records import Finding

_MOST_VALUES = 64
_LONGEST_MODULE, _LONGEST_SCRIPT, _LONGEST_MESSAGE = 16_000, 36_000, 4_000
"""These count characters. GitHub takes 65,536 in one issue."""
_SEAL = "\n<!-- hlocheck updates this file until somebody edits it: {} -->\n"


def _rendered(token: Token) -> str:
    return MDRenderer().render([token], {}, {}, finalize=False)


def _code(text: str) -> str:
    """Quote text as a code span, in which GitHub makes no link, mention or formula."""
    return _rendered(Token("code_inline", "code", 0, content=" ".join(text.split())))


def _fenced(text: str, language: str = "text") -> str:
    return _rendered(Token("fence", "code", 0, content=f"{text.strip()}\n", info=language))


def _inputs(path: Path, module: Module) -> Iterator[str]:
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
    module = load(path)

    def quoted(text: str) -> str:
        return without_paths(text, module).replace("\0", "\ufffd")

    yield f"# {_code(quoted(cause.title))}"
    facts = {"Found on": f"{finding.backend} ({finding.device or 'an unknown device'})"}
    facts |= {name: text for name, text in cause.facts().items() if name != "Types and ops"}
    yield "\n".join(f"- **{name}:** {_code(quoted(text))}" for name, text in facts.items())
    yield "## What happens"
    if finding.failure == "wrong result":
        yield "*Allowed* is the range that a right implementation may give, rounding included."
    yield _fenced(quoted(finding.message)[:_LONGEST_MESSAGE])
    text = str(with_file_names_only(module)).replace("\0", "\ufffd")
    yield "## Module"
    yield _fenced(text) if len(text) <= _LONGEST_MODULE else f"It is in {_code(path.name)}."
    try:
        inputs = "\n".join(_inputs(path, module))[:_LONGEST_MESSAGE]
    except HloError:
        inputs = "They cannot be read."
    if inputs:
        yield from ("## Inputs", _fenced(inputs))
    yield "## To reproduce"
    source = without_source_paths(contents(script).decode(errors="replace"), module)
    if source and len(source) <= _LONGEST_SCRIPT:
        yield "This script prints `right`, or says what is wrong and fails."
        yield f"<details><summary>Script</summary>\n\n{_fenced(source, 'python')}\n\n</details>"
    elif source:
        yield f"Run {_code(script.name)}, which is too long to show."
    yield "With hlocheck and the finding's files:"
    yield _fenced(quoted(finding.replay.replace(str(path.with_suffix("")), path.stem)), "sh")


def _sealed(text: bytes) -> bytes:
    return text + _SEAL.format(hashlib.sha256(text).hexdigest()[:12]).encode()


def write_bug_report(cause: Cause) -> Path:
    """Writes it beside the finding, unless a file is there that hlocheck did not leave so."""
    path = Path(cause.finding.file).with_suffix(".md")
    old = contents(path)
    if not path.exists() or old == _sealed(old[: -len(_sealed(b""))]):
        text = _sealed(("\n\n".join(_sections(cause)) + "\n").encode(errors="replace"))
        if text != old:
            write_output(path, text)
    return path


def write_lone_bug_report(finding: Finding) -> Path:
    return write_bug_report(grouped([Instance.of(finding)])[0])
