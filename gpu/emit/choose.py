"""Picks the emitter for a fusion, by its dominant op."""

from collections.abc import Callable
from typing import Any

from ...ir import Computation, Instruction
from ..lower.contraction import contraction_of
from ..lower.reduction import reduced_length, reduces_minor_axis
from ..options import Options
from .kernel import Step
from .loop import emit_loop, emit_update_slice
from .matmul import emit_tiled_matmul
from .reduction import emit_column_reduction, emit_row_reduction
from .scan import emit_block_scan, emit_serial_scan, scan_axis
from .scatter import emit_scatter
from .sort import emit_sort
from .triangular import emit_cholesky, emit_triangular_solve

KernelEmitter = Callable[[Computation, Any, Options], list[Step]]

_OWN_EMITTERS: dict[str, KernelEmitter] = {
    "dynamic-update-slice": emit_update_slice,
    "scatter": emit_scatter,
    "sort": emit_sort,
    "cholesky": emit_cholesky,
    "triangular-solve": emit_triangular_solve,
}
TAKE_EPILOGUES = frozenset(["reduce", "reduce-window", "dot", "convolution"])
HEROES = TAKE_EPILOGUES | frozenset(_OWN_EMITTERS)
"""Ops that decide how a kernel's threads are laid out. A fusion holds one at most."""

_SHORT = 16
"""One thread does a reduction or a scan of this length."""
_MANY_ROWS = 4096


def updated_in_place(op: Instruction) -> tuple[Instruction, ...]:
    """The operands that must be in the output's buffers before the kernel starts."""
    count = {"dynamic-update-slice": 1, "scatter": len(op.operands) // 2}.get(op.opcode, 0)
    return op.operands[:count]


def _emitter(hero: Instruction, options: Options) -> KernelEmitter:
    if hero.opcode in _OWN_EMITTERS:
        return _OWN_EMITTERS[hero.opcode]
    if hero.opcode == "reduce":
        fitting = "row" if reduces_minor_axis(hero) else "column"
        choice = options.reduction or ("loop" if reduced_length(hero) <= _SHORT else fitting)
        return {"row": emit_row_reduction, "column": emit_column_reduction}.get(choice, emit_loop)
    if hero.opcode == "reduce-window":
        if (axis := scan_axis(hero)) is None:
            return emit_loop
        shape = hero.operands[0].shape
        side_by_side = axis < shape.rank - 1 and shape.size // shape.dims[axis] >= _MANY_ROWS
        choice = options.scan or (
            "serial" if side_by_side or shape.dims[axis] <= _SHORT else "block"
        )
        return {"serial": emit_serial_scan, "block": emit_block_scan}.get(choice, emit_loop)
    choice = options.matmul or ("tiled" if min(contraction_of(hero).sizes[1:]) >= 8 else "loop")
    return emit_tiled_matmul if choice == "tiled" else emit_loop


def emit_fusion(fusion: Computation, options: Options) -> list[Step]:
    hero = next((op for op in fusion.instructions if op.opcode in HEROES), None)
    return (_emitter(hero, options) if hero else emit_loop)(fusion, hero, options)
