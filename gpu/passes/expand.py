"""Runs the expanders, and removes the ops on empty arrays, which no emitter has to handle."""

from ...ir import Builder, Instruction, Module
from ...ir.rewrite import rewrite_module
from ..lower.expanders import EXPANDERS
from ..options import Options

_STRUCTURAL = frozenset(
    """parameter tuple get-tuple-element while conditional custom-call infeed outfeed send
    send-done recv recv-done""".split()
)


def _without_empty(b: Builder, op: Instruction) -> Instruction | None:
    if op.opcode in _STRUCTURAL:
        return None
    if all(leaf.size == 0 for leaf in op.shape.leaves()):
        return b.zeros(op.shape)
    if all(x.shape.size for x in op.operands):
        return None
    count = len(op.operands) // 2
    if op.opcode in ("reduce", "reduce-window", "pad"):
        values = zip(op.operands[count:], op.shape.leaves(), strict=True)
        return b.pack(op.shape, (b.broadcast(value, shape.dims) for value, shape in values))
    if op.opcode == "select-and-scatter":
        return b.broadcast(op.operands[2], op.shape.dims)
    if op.opcode == "concatenate":
        return b.copy(op, [x for x in op.operands if x.shape.size])
    if op.opcode in ("dot", "dot-general", "convolution", "ragged-dot", "scaled-dot", "fft"):
        return b.zeros(op.shape)
    # An empty vector of start indices just means that there is no dimension to start in.
    if op.opcode == "gather" and op.operands[0].shape.size == 0:
        return b.zeros(op.shape)
    if op.opcode == "scatter" and op.operands[-1].shape.size == 0:
        return b.one_or_tuple(op.operands[:count])
    if op.opcode == "dynamic-update-slice" and op.operands[1].shape.size == 0:
        return op.operands[0]
    return None


def expand(module: Module, options: Options) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        return EXPANDERS[op.opcode](b, op, options) if op.opcode in EXPANDERS else None

    def remove_empty(module: Module) -> Module:
        has_empty = any(leaf.size == 0 for op in module.entry.walk() for leaf in op.shape.leaves())
        return rewrite_module(module, _without_empty) if has_empty else module

    return remove_empty(rewrite_module(remove_empty(module), rewrite))
