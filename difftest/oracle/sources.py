"""Where in the user's program an instruction came from, by its metadata."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ...ir import Instruction, Module

_LIBRARY = re.compile(r"^.*[/\\](site|dist)-packages[/\\]")
_OWN_FOLDERS = tuple(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("ir", "difftest"))


def _field(text: str, name: str) -> str | None:
    found = re.search(rf'\b{name}=(?:"((?:[^"\\]|\\.)*)"|(\d+))', text)
    return found and (found[1] or found[2])


def _row(tables: str, table: str, number: str | None) -> str:
    rows = re.search(rf"^{table}\s*\n((?:[ \t]*\d.*\n?)*)", tables, re.M)
    found = rows and number and re.search(rf"^\s*{number} (.*)", rows[1], re.M)
    return found[1].strip() if found else ""


def _frames(module: Module, op: Instruction) -> Iterator[tuple[str, str, str]]:
    """Each one's file, line and function, the innermost first."""
    metadata, tables = str(op.attr("metadata") or ""), module.stack_frames
    number = int(_field(metadata, "stack_frame_id") or 0)
    if not _row(tables, "StackFrames", str(number)) and (file := _field(metadata, "source_file")):
        yield file, _field(metadata, "source_line") or "", ""
    while frame := _row(tables, "StackFrames", str(number)):
        place = _row(tables, "FileLocations", _field(frame, "file_location_id"))
        yield (
            _row(tables, "FileNames", _field(place, "file_name_id")).strip('"'),
            _field(place, "line") or "",
            _row(tables, "FunctionNames", _field(place, "function_name_id")).strip('"'),
        )
        # XLA prints one more than the parent's number.
        number = min(int(_field(frame, "parent_frame_id") or 0), number) - 1


def _split(module: Module, op: Instruction) -> tuple[str, list[str]]:
    """The user's innermost line, and the libraries' frames beneath it."""
    frames = [frame for frame in _frames(module, op) if not frame[0].startswith(_OWN_FOLDERS)]
    user = next((n for n, frame in enumerate(frames) if not _LIBRARY.search(frame[0])), 0)
    beneath = [
        f"{_LIBRARY.sub('', file)}:{line} ({function})" for file, line, function in frames[:user]
    ]
    return ":".join(filter(None, frames[user][:2])) if frames else "", beneath[::-1]


def source_of(module: Module, op: Instruction) -> str | None:
    """Such as `model.py:12 (jit(f)/tanh)`."""
    place, name = _split(module, op)[0], _field(str(op.attr("metadata") or ""), "op_name")
    return place + (f" ({name})" if name else "") if place else name


def stack_of(module: Module, op: Instruction) -> tuple[str, ...]:
    return tuple(_split(module, op)[1])


def describe(module: Module, op: Instruction) -> str:
    source = source_of(module, op)
    return (
        repr(op)
        + (f", at {op.location}" if op.location else "")
        + (f", from {source}" if source else "")
    )
