"""How many bytes a per-device program's collectives move."""

from typing import NamedTuple

from ...ir import Instruction


class Traffic(NamedTuple):
    instruction: str
    opcode: str
    shape: str
    bytes: int
    """Sent by all devices together, each time that it runs."""
    purpose: str


def bytes_sent(op: Instruction, devices: int) -> int:
    """Count the bytes that all devices send in ring algorithms, or 0 if the op is no collective."""
    given, opcode = sum(x.shape.nbytes for x in op.operands), op.opcode.removesuffix("-start")
    if opcode == "collective-permute":
        return given * sum(source != target for source, target in op.attr("source_target_pairs"))
    sizes = [len(group) for group in op.attr("replica_groups") or ()] or [devices]
    match opcode:
        case "all-gather":
            return given * sum(size * (size - 1) for size in sizes)
        case "all-reduce":
            return given * sum(2 * (size - 1) for size in sizes)
        case "reduce-scatter" | "all-to-all" | "collective-broadcast" | "collective-reduce":
            return given * sum(size - 1 for size in sizes)
    return 0
