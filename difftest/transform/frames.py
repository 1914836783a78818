"""The source frames that instructions name in their metadata."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ...ir import Instruction, Module

_FRAME_ID = re.compile(r"(?<=\bstack_frame_id=)\d+")
_OP_NAME = re.compile(r'(?<=\bop_name=")(?:[^"\\]|\\.)*')


class Frame(NamedTuple):
    file: str
    line: str
    function: str = ""


def _field(text: str, name: str) -> str:
    found = re.search(rf'\b{name}=(?:"((?:[^"\\]|\\.)*)"|(\d+))', text)
    return (found[1] or found[2] or "") if found else ""


def _metadata(op: Instruction) -> str:
    return str(op.attr("metadata") or "")


def op_name(op: Instruction) -> str:
    return _field(_metadata(op), "op_name")


class Frames:
    """A module's tables of stack frames.

    `text` prints them, with any frames that `inlined` added.
    """

    def __init__(self, module: Module) -> None:
        self._text, self._added = module.stack_frames, {}

    @cached_property
    def _tables(self) -> dict[str, dict[str, str]]:
        found = re.findall(r"^(\w+)\s*\n((?:[ \t]*\d.*\n?)*)", self._text, re.M)
        return {name: dict(re.findall(r"^\s*(\d+) (.*)", rows, re.M)) for name, rows in found}

    @property
    def text(self) -> str:
        return "\n".join([self._text, *(f"{n} {row}" for row, n in self._added.items())])

    def _row(self, table: str, number: str) -> str:
        return self._tables.get(table, {}).get(number, "").strip()

    def _places(self, op: Instruction) -> Iterator[str]:
        number = int(_field(_metadata(op), "stack_frame_id") or 0)
        while frame := self._row("StackFrames", str(number)):
            yield _field(frame, "file_location_id")
            # XLA prints one more than the parent's number.
            number = min(int(_field(frame, "parent_frame_id") or 0), number) - 1

    def of(self, op: Instruction) -> list[Frame]:
        """Return an instruction's frames, the innermost first."""
        frames = [
            Frame(
                self._row("FileNames", _field(place, "file_name_id")).strip('"'),
                _field(place, "line"),
                self._row("FunctionNames", _field(place, "function_name_id")).strip('"'),
            )
            for place in (self._row("FileLocations", n) for n in self._places(op))
        ]
        file, line = (_field(_metadata(op), name) for name in ("source_file", "source_line"))
        return frames or [Frame(file, line)] * bool(file)

    def inlined(self, call: Instruction, op: Instruction) -> str:
        """Return the metadata of a callee's op at this call.

        JAX shares a body between its calls, so the body's frames and names start at the call.
        """
        outer, inner = _metadata(call), _metadata(op)
        if not outer or "source_file" in inner:
            return inner
        number = _field(outer, "stack_frame_id")
        for place in reversed(list(self._places(op))) if number else ():
            row, rows = (
                f"{{file_location_id={place} parent_frame_id={int(number) + 1}}}",
                self._tables["StackFrames"],
            )
            number = self._added.setdefault(row, str(len(rows) + 1))
            rows[number] = row
        name = op_name(op)
        if not name.startswith(op_name(call)):
            name = "/".join(filter(None, [op_name(call), name]))
        return _FRAME_ID.sub(number, _OP_NAME.sub(lambda _: name, outer))
