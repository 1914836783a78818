"""Says which of the user's instructions and lines a wrong kernel computes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from ...ir import Instruction, Module
from ..backends.base import Backend
from ..transform.sources import describe, original, user_frame

_MOST_NAMED = 8


@runtime_checkable
class HasOrigins(Protocol):
    """A backend whose compiler renames instructions and drops their source lines."""

    def origins(self, op: Instruction) -> list[Instruction]:
        """Return the calls that lead to a kernel instruction's origin, and then the origin itself.

        The list is empty if the origin is not known.
        """
        ...


def _at_its_call(module: Module, inlined: Module, path: Sequence[Instruction]) -> Instruction:
    """Pick the copy of an instruction that belongs to this call, since calls may share a body."""
    *calls, op = (original(module, x) for x in path)
    copies = [x for x in inlined.entry.walk() if op.location and x.location == op.location]
    frames = [user_frame(module, call) for call in reversed(calls)]
    at_call = (x for frame in frames for x in copies if user_frame(inlined, x) == frame)
    return original(module, next(at_call, copies[0])) if copies else op


def _lines(inlined: Module, ops: Sequence[Instruction]) -> str:
    lines: dict[str, set[int]] = defaultdict(set)
    for frame in filter(None, (user_frame(inlined, op) for op in ops)):
        if frame.file and frame.line:
            lines[frame.file].add(int(frame.line))
    return " and ".join(f"{file}:{', '.join(map(str, sorted(n)))}" for file, n in lines.items())


def wrong_kernel(
    module: Module, inlined: Module, backend: Backend, fusion: Instruction
) -> tuple[Instruction, str]:
    """Return the last of the module's instructions that this kernel computes, and a description."""
    body = [x for x in fusion.attr("calls").instructions if x.opcode not in ("parameter", "tuple")]
    paths = [backend.origins(x) for x in body] if isinstance(backend, HasOrigins) else []
    ops = [_at_its_call(module, inlined, path) for path in paths if path and path[-1].operands]
    ops = ops or [original(module, x) for x in body]
    names = list(dict.fromkeys(f"%{op.name}" for op in ops))
    rest = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    what = _lines(inlined, ops) or ", ".join(names[:_MOST_NAMED]) + rest
    return ops[
        -1
    ], f"the first wrong kernel computes {what}; it ends in {describe(inlined, ops[-1])}"
