"""Rewrites a module to compute in f64, which tells rounding from faults."""

from dataclasses import replace
from typing import Any

from ..ir import Builder, Instruction, Module, Shape
from ..ir.library import with_definitions
from ..ir.module import ENTRY_ATTRIBUTES
from ..ir.rewrite import rewrite_module
from ..ir.types import C128, F64
from .numerics import widest

_READS_BITS = frozenset(
    "bitcast bitcast-convert stochastic-convert rng-bit-generator custom-call infeed".split()
)


def _wide_shape(shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(map(_wide_shape, shape.elements))
    return replace(shape, type={"float": F64, "complex": C128}.get(shape.type.kind, shape.type))


def wide_value(value: Any, shape: Shape) -> Any:
    if shape.is_tuple:
        return tuple(map(wide_value, value, shape.elements))
    return widest(value) if shape.type.is_float or shape.type.is_complex else value


def in_f64(module: Module) -> Module:
    """Change every float to f64, except around the ops whose meaning depends on the type."""

    def converted(b: Builder, x: Instruction, shape: Shape) -> Instruction:
        pairs = zip(b.leaves(x), shape.leaves(), strict=True)
        leaves = [
            leaf if leaf.shape == want else b.op("convert", leaf, shape=want)
            for leaf, want in pairs
        ]
        return b.pack(shape, leaves)

    def widen(b: Builder, op: Instruction) -> Instruction:
        shape = _wide_shape(op.shape)
        if op.opcode == "constant":
            return b.copy(op, (), shape, value=wide_value(op.attr("value"), op.shape))
        original = b.origin or op
        moves_only = op.opcode == "bitcast" and original.operands[0].shape.type is op.shape.type
        if op.opcode not in _READS_BITS or moves_only:
            return b.copy(op, op.operands, shape)
        operands = [
            converted(b, x, o.shape) for x, o in zip(op.operands, original.operands, strict=True)
        ]
        return converted(b, b.copy(op, operands), shape)

    return rewrite_module(with_definitions(module), widen, without=ENTRY_ATTRIBUTES)
