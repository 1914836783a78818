"""The temporary folder in which a job's processes leave what they record."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...ir import InputError, Module, Shape
from ...ir.outputs import write_output
from ...ir.values import array_leaves

DEFAULT_CALLS, DEFAULT_BYTES = 8, 1 << 30


class RecordedCall(NamedTuple):
    file: Path
    number: int
    """It was the program's nth call in its process."""
    place: str
    test: str

    def arrays(self, module: Module) -> tuple[list[Any], list[Any]]:
        """The arguments, and a result for each copy that the devices held."""
        data, position = np.fromfile(self.file, np.uint8), 0

        def take(shape: Shape) -> Any:
            nonlocal position
            if not shape.is_array:
                return None
            start, position = position, position + shape.size * shape.type.dtype.itemsize
            if position > data.size:
                raise InputError(f"the recorded arrays do not fit the module {module.name}")
            return data[start:position].copy().view(shape.type.dtype).reshape(shape.dims)

        def value(shape: Shape) -> Any:
            return shape.nest([take(leaf) for leaf in shape.leaves()])

        args, root = [value(p.shape) for p in module.entry.parameters], module.entry.root.shape
        results = [value(root)]
        while position < data.size and any(x.size for x in array_leaves(root)):
            results.append(value(root))
        return args, results


@dataclass
class RecordedProgram:
    name: str
    place: str = ""
    test: str = ""
    file: Path | None = None
    """The file that holds the program's HLO text."""
    setting: dict[str, Any] = field(default_factory=dict)
    """The program's `options`, `platform`, `profile` and `device`, and the job's `python` and
    `flags`."""
    calls: list[RecordedCall] = field(default_factory=list)
    problem: str = ""
    """Why the recorder could not record it, if it said."""


@dataclass(frozen=True)
class Spool:
    folder: Path

    def environment(self) -> dict[str, str]:
        """The variables with which every Python that a job starts loads the recorder."""
        paths = filter(None, [str(self.folder), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths)}

    def _events(self) -> Iterator[dict[str, Any]]:
        for path in sorted(self.folder.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # A process that is killed may leave half a line.
                    yield json.loads(line)

    def programs(self) -> list[RecordedProgram]:
        """Return each distinct program, and an entry without calls for any that was missed."""
        found: dict[str, RecordedProgram] = {}
        # A forked process may log calls of a program that its parent has logged.
        for event in sorted(self._events(), key=lambda event: event["event"] != "program"):
            kind, key = event.pop("event"), event.pop("key")
            where = event.pop("place"), event.pop("test")
            if kind == "program" and key not in found:
                path = self.folder / f"{key}.hlo"
                found[key] = RecordedProgram(event.pop("name"), *where, path, event)
            elif kind == "call" and key in found:
                call = RecordedCall(self.folder / event["file"], event["number"], *where)
                found[key].calls.append(call)
            elif kind == "problem":
                missed = RecordedProgram(event["name"], *where)
                found.setdefault(key or event["name"], missed).problem = event["reason"]
        blind = self.folder / "blind"
        for reason in set(blind.read_text("utf-8").splitlines()) if blind.exists() else ():
            found[reason] = RecordedProgram("(a whole process)", problem=reason)
        return list(found.values())


@contextmanager
def open_spool(calls: int = DEFAULT_CALLS, max_bytes: float = DEFAULT_BYTES) -> Iterator[Spool]:
    with tempfile.TemporaryDirectory(prefix="hlocheck-watch-", ignore_cleanup_errors=True) as name:
        folder, here = Path(name).resolve(), Path(__file__).resolve().parent
        settings = {"source": str(here.parent), "calls": calls, "max_bytes": max_bytes}
        write_output(folder / "settings.json", json.dumps(settings))
        write_output(folder / "ledger", b"")
        shutil.copyfile(here / "startup.py", folder / "sitecustomize.py")
        yield Spool(folder)
