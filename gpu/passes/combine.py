"""Combines small all-reduces that do not depend on each other into one."""

from collections.abc import Hashable

from ...ir import Builder, Computation, Instruction, Module
from ..analysis.monoids import monoid_opcodes
from ..analysis.predicates import is_ordered

_MOST_BYTES = 1 << 20


def _kind(op: Instruction) -> Hashable:
    """Equal for all-reduces that can share a launch; None for anything else."""
    if op.opcode != "all-reduce" or not op.shape.is_array or op.shape.is_dynamic:
        return None
    opcodes = monoid_opcodes(op.attr("to_apply"))
    mode = "channel_id" in op.attributes, op.attr("use_global_device_ids")
    return (opcodes[0], op.shape.type, op.attr("replica_groups"), mode) if opcodes else None


def _combine(computation: Computation) -> Computation:
    b = Builder(computation.name)
    values: dict[Instruction, Instruction] = {}
    batch: list[Instruction] = []
    # Users of the batch wait behind it, so that a later all-reduce can still join.
    waiting: dict[Instruction, None] = {}

    def copy(op: Instruction) -> None:
        values[op] = b.copy(op, [values[x] for x in op.operands])

    def flush() -> None:
        if len(batch) > 1:
            b.origin = batch[0]
            flat = [b.reshape(values[op.operands[0]], [op.shape.size]) for op in batch]
            joined = b.op("concatenate", *flat, dimensions=[0])
            total, start = b.copy(batch[0], [joined], joined.shape), 0
            for op in batch:
                values[op] = b.reshape(
                    b.slice(total, 0, start, start + op.shape.size), op.shape.dims
                )
                start += op.shape.size
        for op in waiting:
            if op not in values:
                copy(op)
        batch.clear()
        waiting.clear()

    for op in computation.instructions:
        depends = any(x in waiting for x in op.operands)
        if is_ordered(op):
            fits = sum(other.shape.nbytes for other in (*batch, op)) <= _MOST_BYTES
            if depends or not fits or (batch and _kind(op) != _kind(batch[0])):
                flush()
            depends = bool(_kind(op))
            batch += [op] * depends
        if depends:
            waiting[op] = None
        else:
            copy(op)
    flush()
    return b.build(values[computation.root])


def combine_all_reduces(module: Module) -> Module:
    """Combine the entry's all-reduces. Elsewhere, a peer may be in another branch's all-reduce."""
    return module.with_entry(_combine(module.entry))
