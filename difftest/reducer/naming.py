"""Gives a reduced module names that say what things now are, not what they were cut from."""

from collections import Counter
from dataclasses import replace

from ...ir import Builder, Computation, Instruction, Module
from ...ir.manual import SHARDY_BODY
from ...ir.rewrite import rewrite_module

_STEMS = {"constant": "c", "get-tuple-element": "element"}
_ROLES = {"sort": "comparator", "conditional": "branch", "scatter": "combiner"}


def _role(caller: Instruction, callee: Computation) -> str:
    if callee.name.startswith(SHARDY_BODY):
        return SHARDY_BODY
    if caller.opcode == "while":
        return "body" if callee is caller.attr("body") else "condition"
    if caller.opcode == "select-and-scatter":
        return "chooser" if callee is caller.attr("select") else "combiner"
    return _ROLES.get(caller.opcode, "reducer" if "reduce" in caller.opcode else "callee")


def plainly_named(module: Module) -> Module:
    """Parameters are `p0`, `p1`, …, and any other instruction is named for its opcode."""
    roles = {c: _role(op, c) for op in module.entry.walk() for c in op.called}
    taken: Counter[str] = Counter()

    def fresh(stem: str) -> str:
        taken[stem] += 1
        return f"{stem}.{taken[stem] - 1}" if taken[stem] > 1 else stem

    # The entry comes first, so that it has the plainest.
    names = {
        op: f"p{op.attr('number')}"
        if op.opcode == "parameter"
        else fresh(_STEMS.get(op.opcode, op.opcode))
        for computation in reversed(module.entry.reachable)
        for op in computation.instructions
    }
    stems = iter([roles.get(computation, "main") for computation in module.entry.reachable])

    def rename(b: Builder, op: Instruction) -> Instruction:
        assert b.origin
        return b.copy(replace(op, name=names[b.origin]), op.operands)

    return rewrite_module(module, rename, lambda c: replace(c, name=fresh(next(stems))))
