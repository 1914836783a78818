"""Questions about one instruction that several stages ask."""

from ...ir import Instruction, WindowDim
from ...ir.builder import has_effect
from ...ir.ops import RULES
from . import marks


def is_collective(op: Instruction) -> bool:
    return RULES[op.opcode].family == "collective" and not op.opcode.endswith("-id")


def is_ordered(op: Instruction) -> bool:
    """Say whether the host or another device can tell if and when the op runs."""
    return (
        has_effect(op)
        or is_collective(op)
        or any(is_collective(i) for c in op.called for i in c.walk())
    )


def updated_in_place(op: Instruction) -> tuple[Instruction, ...]:
    """The operands that must be in the output's buffers before the kernel starts."""
    count = {"dynamic-update-slice": 1, "scatter": len(op.operands) // 2}.get(op.opcode, 0)
    return op.operands[:count]


def scan_axis(op: Instruction) -> int | None:
    dims, window = op.operands[0].shape.dims, op.attr("window")
    axes = [axis for axis, w in enumerate(window) if w != WindowDim(1)]
    if len(axes) != 1 or op.attr("backend_config") == marks.IN_ORDER:
        return None
    w, size = window[axes[0]], dims[axes[0]]
    plain = w._replace(low=0, high=0) == WindowDim(size)
    return axes[0] if plain and sorted((w.low, w.high)) == [0, size - 1] else None
