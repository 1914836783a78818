"""Rebuilds a module, instruction by instruction."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .builder import Builder
from .module import Computation, Instruction, Module

Rewrite = Callable[[Builder, Instruction], Instruction | None]
"""Takes an instruction whose operands and callees are already rebuilt, and which is not yet in
the builder. It returns the replacement, or None to keep it."""


def rewrite_computation(
    computation: Computation,
    rewrite: Rewrite,
    callee: Callable[[Computation], Computation] = lambda c: c,
) -> Computation:
    builder = Builder(computation.name)
    values: dict[Instruction, Instruction] = {}
    for op in computation.instructions:
        operands = tuple([values[operand] for operand in op.operands])
        attributes = dict(op.attributes)
        for key, value in attributes.items() if op.called else ():
            if isinstance(value, Computation):
                attributes[key] = callee(value)
            elif key in ("branch_computations", "called_computations"):
                attributes[key] = tuple(map(callee, value))
        pending = Instruction(op.name, op.opcode, op.shape, operands, attributes, op.location)
        builder.origin = op
        values[op] = rewrite(builder, pending) or builder.adopt(pending)
    return replace(builder.build(values[computation.root]), location=computation.location)


def rewrite_module(
    module: Module,
    rewrite: Rewrite,
    finish: Callable[[Computation], Computation] = lambda c: c,
    without: Sequence[str] = (),
) -> Module:
    """Rewrite every computation that the entry reaches, callees first."""
    done: dict[Computation, Computation] = {}
    for computation in module.entry.reachable:
        done[computation] = finish(rewrite_computation(computation, rewrite, done.__getitem__))
    return module.with_entry(done[module.entry], without)
