"""Reads from an instruction's metadata where in the user's program it came from."""

import os
import re
import sysconfig
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ...ir import Instruction, Module
from .frames import Frame, Frames, op_name

_LIBRARY = re.compile(r"^.*[/\\](site|dist)-packages[/\\]")
_OWN_FOLDERS = tuple(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("ir", "difftest"))

_NOBODYS = (*_OWN_FOLDERS, "<frozen ", sysconfig.get_path("scripts") + os.sep)
"""Frames that only start a program or trace it."""
_MOST_LEAVES_SHOWN = 3

_frames = lru_cache(1)(Frames)


def _split(module: Module, op: Instruction) -> tuple[Frame | None, list[Frame]]:
    """Return the user's innermost frame, and the frames of the libraries beneath it."""
    frames = [x for x in _frames(module).of(op) if not x.file.startswith(_NOBODYS)]
    user = next((n for n, frame in enumerate(frames) if not _LIBRARY.search(frame.file)), 0)
    return frames[user] if frames else None, frames[:user][::-1]


def user_frame(module: Module, op: Instruction) -> Frame | None:
    return _split(module, op)[0]


def source_of(module: Module, op: Instruction) -> str | None:
    """Describe where an instruction came from, as in `model.py:12 (jit(f)/tanh)`."""
    place, name = ":".join(filter(None, (user_frame(module, op) or ())[:2])), op_name(op)
    return place + (f" ({name})" if name else "") if place else name or None


def stack_of(module: Module, op: Instruction) -> tuple[str, ...]:
    frames = _split(module, op)[1]
    return tuple(f"{_LIBRARY.sub('', file)}:{line} ({function})" for file, line, function in frames)


def describe(module: Module, op: Instruction) -> str:
    source = source_of(module, op)
    return (
        (repr(op) if len(op.shape.leaves()) <= _MOST_LEAVES_SHOWN else f"%{op.name} = {op.opcode}")
        + (f", at {op.location}" if op.location else "")
        + (f", from {source}" if source else "")
    )


def original(module: Module, op: Instruction) -> Instruction:
    """Find the original instruction by its place in the text, which copies and passes preserve."""
    ops = list(module.entry.walk())
    by_place = (x for x in ops if op.location and x.location == op.location)
    found = next(by_place, None) or next((x for x in ops if x.name == op.name), op)
    where = {"metadata": op.attr("metadata")} if op.attr("metadata") else {}
    return replace(found, attributes={**found.attributes, **where})
