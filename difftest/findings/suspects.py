"""Works out which ops of a reduced module may be at fault, and what is unusual about them."""

import re
from collections.abc import Iterator, Sequence

from ...ir import Computation, Instruction, Module, Shape
from ...ir.ops import RULES
from ...ir.types import PRED, ElementType
from ..transform.shardings import is_annotation

_WIRING = frozenset(
    "parameter constant tuple get-tuple-element call fusion async-start async-done".split()
)
_REPAIRS = frozenset("broadcast reshape copy convert iota".split())
"""These often stay in a reduced module only to give another op its operand."""
_SIZING = frozenset("set-dimension-size dynamic-reshape get-dimension-size".split())
"""These stay only to make an operand dynamic, or to show its size."""
_SLICING = ("dynamic-slice", "dynamic-update-slice")
_VARIADIC = ("reduce", "reduce-window", "scatter")
_LARGE = 128


def _working(computation: Computation) -> Iterator[Instruction]:
    """Yields the ops, with those in loops, branches and calls but not those in reducers."""
    for op in computation.instructions:
        if op.opcode not in _WIRING and not is_annotation(op):
            yield op
        if RULES[op.opcode].family == "control":
            for callee in op.called:
                yield from _working(callee)


def essential_ops(module: Module) -> list[Instruction]:
    ops = list(_working(module.entry))
    ops = [op for op in ops if op.opcode not in _SIZING] or ops
    return [op for op in ops if op.opcode not in _REPAIRS] or ops or [module.entry.root]


def is_known_at_compile_time(op: Instruction) -> bool:
    return op.opcode in ("constant", "iota") or (
        op.opcode in _REPAIRS and all(map(is_known_at_compile_time, op.operands))
    )


def working_type(op: Instruction) -> ElementType:
    """Returns the type of the op's data, as opposed to that of a predicate or an index."""
    arrays = (leaf.type for x in (*op.operands, op) for leaf in x.shape.leaves() if leaf.is_array)
    return min(arrays, key=lambda element: element is PRED, default=PRED)


def kind_of(element: ElementType) -> str:
    return "integer" if element.is_integer else element.kind


def index_operands(op: Instruction) -> Sequence[Instruction]:
    if op.opcode in _SLICING:
        return op.operands[1 + _SLICING.index(op.opcode) :]
    return [op.operands[len(op.operands) // 2]] if op.opcode in ("gather", "scatter") else []


def arrays_of(op: Instruction) -> list[Shape]:
    return [leaf for x in (op, *op.operands) for leaf in x.shape.leaves() if leaf.is_array]


def edge_cases_of(op: Instruction) -> Iterator[str]:
    """Names what is unusual. The reducer tries to remove it, so what is left is likely needed."""
    leaves = arrays_of(op)
    window, padding = op.attr("window"), op.attr("padding")
    edges = [(w.low, w.high) for w in window] + [dim[:2] for dim in padding]
    present = {
        "odd type": any(
            leaf.type is not PRED and (leaf.type.bits < 32 or leaf.type.kind == "unsigned")
            for leaf in leaves
        ),
        "unsigned index": any(x.shape.type.kind == "unsigned" for x in index_operands(op)),
        "empty": any(not leaf.size for leaf in leaves),
        "large": any(leaf.size > _LARGE for leaf in leaves),
        "dynamic": any(leaf.is_dynamic for leaf in leaves),
        "constant": any(x.shape.dims and is_known_at_compile_time(x) for x in op.operands),
        "cropped": any(min(edge) < 0 for edge in edges),
        "dilated": any(w.base_dilation * w.window_dilation > 1 for w in window)
        or any(dim[2] for dim in padding),
        "reversed": any(w.reversed for w in window),
        "algorithm": op.opcode == "dot" and "algorithm" in op.attributes,
        "variadic": op.opcode in _VARIADIC and len(op.shape.elements) > 1,
        re.sub(r"\W", "", op.attr("custom_call_target") or ""): op.opcode == "custom-call",
        "grouped": op.attr("feature_group_count") * op.attr("batch_group_count") > 1,
    }
    return (name for name, is_present in present.items() if is_present)


def suspect_ops(module: Module, wrong_op: str | None) -> list[Instruction]:
    """Returns the essential ops that lead to the culprit, or all of them if there is no culprit."""
    ops = essential_ops(module)
    culprit = next((x for x in module.entry.walk() if repr(x) == wrong_op), None)
    if not culprit or is_annotation(culprit) or holds_other_ops(culprit):
        return ops
    found = [culprit]
    for op in found:
        found += [x for x in dict.fromkeys(op.operands) if x not in found]
    return [op for op in found if op in ops or op is culprit]


def holds_other_ops(op: Instruction) -> bool:
    return op.opcode != "constant" and RULES[op.opcode].family == "control"


def without_witness(ops: list[Instruction]) -> list[Instruction]:
    """Drops the ops that only make an earlier op's wrong dynamic size visible."""

    def is_dynamic(op: Instruction) -> bool:
        return any(leaf.is_dynamic for leaf in op.shape.leaves())

    witnesses = [op for op in ops if any(map(is_dynamic, op.operands)) and not is_dynamic(op)]
    shown = (x for op in witnesses for x in op.operands if is_dynamic(x))
    makers = [x for x in shown if x in ops or x.opcode in ("dynamic-reshape", *_REPAIRS)]
    if not makers:
        return ops
    return list(dict.fromkeys([*(op for op in ops if op not in witnesses), *makers]))
