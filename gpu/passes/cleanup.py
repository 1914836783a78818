"""Dead code and common subexpressions."""

from collections.abc import Hashable

from ...ir import Builder, Instruction, Module
from ...ir.builder import without_dead_code
from ...ir.rewrite import rewrite_module
from ..analysis.predicates import is_ordered
from ..analysis.structure import attributes_key


def eliminate_dead_code(module: Module) -> Module:
    return rewrite_module(module, lambda *_: None, lambda c: without_dead_code(c, is_ordered))


def eliminate_common_subexpressions(module: Module) -> Module:
    seen: dict[Hashable, Instruction] = {}

    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        if is_ordered(op):
            return None
        key = (b, op.opcode, op.shape, op.operands, attributes_key(op))
        if key not in seen:
            seen[key] = b.adopt(op)
        return seen[key]

    return rewrite_module(module, rewrite)
