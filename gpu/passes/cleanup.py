"""Dead code and common subexpressions."""

from collections.abc import Hashable
from functools import cache

import numpy as np

from ...ir import Builder, Computation, Instruction, Module
from ...ir.builder import has_effect, without_dead_code
from ...ir.ops import RULES
from ...ir.rewrite import rewrite_module

_COSMETIC = frozenset(["metadata", "sharding", "frontend_attributes"])


def is_collective(op: Instruction) -> bool:
    return RULES[op.opcode].family == "collective" and not op.opcode.endswith("-id")


def is_ordered(op: Instruction) -> bool:
    """Whether the host or another device can tell if and when it runs."""
    return (
        has_effect(op)
        or is_collective(op)
        or any(is_collective(i) for c in op.called for i in c.walk())
    )


def eliminate_dead_code(module: Module) -> Module:
    return rewrite_module(module, lambda *_: None, lambda c: without_dead_code(c, is_ordered))


def eliminate_common_subexpressions(module: Module) -> Module:
    seen: dict[Hashable, Instruction] = {}

    def attributes(op: Instruction) -> Hashable:
        return frozenset(
            (
                name,
                meaning(value)
                if name == "to_apply"
                else value.tobytes()
                if name == "value"
                else value,
            )
            for name, value in op.attributes.items()
            if name not in _COSMETIC
        )

    @cache
    def meaning(reducer: Computation) -> Hashable:
        """JAX gives each reduce a copy of its own."""
        numbers = {op: n for n, op in enumerate(reducer.instructions)}
        if any(
            op.opcode == "constant" and not isinstance(op.attr("value"), np.ndarray)
            for op in numbers
        ):
            return reducer
        steps = (
            (op.opcode, op.shape, attributes(op), *map(numbers.get, op.operands)) for op in numbers
        )
        return numbers[reducer.root], *steps

    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        if is_ordered(op) or (
            op.opcode == "constant" and not isinstance(op.attr("value"), np.ndarray)
        ):
            return None
        key = (b, op.opcode, op.shape, op.operands, attributes(op))
        if key not in seen:
            seen[key] = b.adopt(op)
        return seen[key]

    return rewrite_module(module, rewrite)
