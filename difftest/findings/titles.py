"""Gives a finding its title. Users mute findings by title, so the wording is stored data."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from ...ir import Instruction
from ...ir.types import S32
from ..process.crashes import STRAY_ACCESS
from .suspects import holds_other_ops, index_operands, is_known_at_compile_time, working_type

_FOLDED = "of constants"
_EDGE_WORDS = {"odd type": "", "unsigned index": "", "constant": "constant operand"}
"""Edge cases that a title words differently, or leaves out because it names the types."""
_MOST_NAMED = 5


def _types_of(ops: Sequence[Instruction]) -> str:
    names = []
    for op in ops:
        old, new = working_type(op), op.shape.type
        is_changed = op.shape.is_array and new is not old and op.opcode != "compare"
        old = op.operands[0].shape.type if op.opcode == "convert" else old
        names.append(f"{old} to {new}" if is_changed or op.opcode == "convert" else old.name)
    return ", ".join(dict.fromkeys(names))


def _particulars(op: Instruction) -> Iterator[str]:
    if op.called and not holds_other_ops(op) and op.opcode != "sort":
        root = op.called[-1].root
        if root.opcode not in ("parameter", "tuple"):
            yield f"by {root.opcode}"
    yield from (f"{x.shape.type} index" for x in index_operands(op) if x.shape.type is not S32)
    if op.operands and all(map(is_known_at_compile_time, op.operands)):
        yield _FOLDED


def where_it_complained(ops: Sequence[Instruction]) -> str:
    """Returns the bracketed part of the title of a crash or refusal that states its cause."""
    opcodes = sorted({op.opcode for op in ops})
    return f"{' '.join(opcodes)}; {_types_of(ops)}" if len(opcodes) <= _MOST_NAMED else ""


def circumstances(
    ops: Sequence[Instruction],
    named: Collection[str],
    edge_cases: Collection[str],
    nature: str | None,
    death: str,
    passes: Collection[str],
) -> str:
    """Returns the bracketed part of any other title. The part before it has the `named` opcodes."""
    details = [_types_of(ops), nature, *dict.fromkeys(x for op in ops for x in _particulars(op))]
    unsaid = {*edge_cases} - ({"constant"} if _FOLDED in details else set())
    details += [_EDGE_WORDS.get(case, case) for case in sorted(unsaid)]
    counts = sorted(Counter(op.opcode for op in ops).items())
    details += [f"after {opcode}" for opcode, _ in counts if opcode not in named]
    details += [f"{n}× {opcode}" for opcode, n in counts if n > 1]
    parts = list(filter(None, details))[:_MOST_NAMED]
    parts.append("bad memory access" if death == STRAY_ACCESS else death)
    parts.append(f"in {' and '.join(sorted(passes)[:2])}" if passes else "")
    return "; ".join(filter(None, parts))
