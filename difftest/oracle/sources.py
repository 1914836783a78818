"""Where in the user's program an instruction came from, by its metadata."""

import re

from ...ir import Instruction, Module


def _field(text: str, name: str) -> str | None:
    found = re.search(rf'\b{name}=(?:"((?:[^"\\]|\\.)*)"|(\d+))', text)
    return found and (found[1] or found[2])


def _row(tables: str, table: str, number: str | None) -> str:
    rows = re.search(rf"^{table}\s*\n((?:[ \t]*\d.*\n?)*)", tables, re.M)
    found = rows and number and re.search(rf"^\s*{number} (.*)", rows[1], re.M)
    return found[1].strip() if found else ""


def source_of(module: Module, op: Instruction) -> str | None:
    """Such as `model.py:12 (jit(f)/tanh)`."""
    metadata, tables = str(op.attr("metadata") or ""), module.stack_frames
    file, line = _field(metadata, "source_file"), _field(metadata, "source_line")
    if frame := _row(tables, "StackFrames", _field(metadata, "stack_frame_id")):
        place = _row(tables, "FileLocations", _field(frame, "file_location_id"))
        file = _row(tables, "FileNames", _field(place, "file_name_id")).strip('"')
        line = _field(place, "line")
    name = _field(metadata, "op_name")
    if not file:
        return name
    return file + (f":{line}" if line else "") + (f" ({name})" if name else "")


def describe(module: Module, op: Instruction) -> str:
    source = source_of(module, op)
    return (
        repr(op)
        + (f", at {op.location}" if op.location else "")
        + (f", from {source}" if source else "")
    )
