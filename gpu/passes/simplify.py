"""Algebraic simplification. Every rewrite keeps every bit of every result, but for NaN payloads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Module
from ...ir.ops.elementwise import is_elementwise
from ...ir.rewrite import rewrite_module
from ...ir.types import F32, F64, PRED, ElementType
from ..analysis.maps import reduced_length
from ..analysis.monoids import combining_opcodes, identity

Rule = Callable[[Builder, Instruction], Instruction | None]
_RULES: dict[str, list[Rule]] = {}


def _rule(opcodes: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for opcode in opcodes.split():
            _RULES.setdefault(opcode, []).append(rule)
        return rule

    return register


def _splatted(x: Instruction) -> Instruction | None:
    """The scalar that fills `x`."""
    x = x.operands[0] if x.opcode == "broadcast" else x
    return x if x.shape.is_scalar else None


def scalar_constant(x: Instruction) -> Any:
    scalar = _splatted(x)
    return scalar.attr("value") if scalar and scalar.opcode == "constant" else None


def _holds(x: Instruction, number: Any) -> bool:
    value = scalar_constant(x)
    return value is not None and value.tobytes() == np.array(number, value.dtype).tobytes()


@_rule("get-tuple-element")
def _element_of_tuple(b: Builder, op: Instruction) -> Instruction | None:
    return b.element(op.operands[0], op.attr("index")) if op.operands[0].opcode == "tuple" else None


@_rule("constant")
def _splat(b: Builder, op: Instruction) -> Instruction | None:
    value = op.attr("value")
    if value is None or not op.shape.dims or not op.shape.size:
        return None
    first = value.reshape(-1)[:1]
    return (
        b.broadcast(b.constant(first.reshape(())), op.shape.dims)
        if value.tobytes() == first.tobytes() * value.size
        else None
    )


@_rule("reshape transpose reverse slice broadcast dynamic-slice gather")
def _move_of_splat(b: Builder, op: Instruction) -> Instruction | None:
    scalar = _splatted(op.operands[0])
    return b.broadcast(scalar, op.shape.dims) if scalar else None


@_rule("reshape slice dynamic-slice convert bitcast-convert concatenate")
def _same_shape(_: Builder, op: Instruction) -> Instruction | None:
    return op.operands[0] if op.shape == op.operands[0].shape else None


@_rule("reshape")
def _reshape(b: Builder, op: Instruction) -> Instruction | None:
    x = op.operands[0]
    while x.opcode == "reshape":
        x = x.operands[0]
    return b.reshape(x, op.shape.dims)


@_rule("transpose")
def _transpose(b: Builder, op: Instruction) -> Instruction | None:
    x, order = op.operands[0], op.attr("dimensions")
    if x.opcode == "transpose":
        x, order = x.operands[0], [x.attr("dimensions")[axis] for axis in order]
    real = [axis for axis in order if x.shape.dims[axis] != 1]
    return b.reshape(x, op.shape.dims) if real == sorted(real) else b.transpose(x, order)


@_rule("broadcast")
def _broadcast(b: Builder, op: Instruction) -> Instruction | None:
    x, axes = op.operands[0], op.attr("dimensions")
    if x.opcode == "broadcast":
        x, axes = x.operands[0], [axes[axis] for axis in x.attr("dimensions")]
    if x.opcode == "iota":
        return b.iota(x.shape.type, op.shape.dims, axes[x.attr("iota_dimension")])
    if x.shape.size == op.shape.size and list(axes) == sorted(axes):
        return b.reshape(x, op.shape.dims)
    return b.broadcast(x, op.shape.dims, axes)


@_rule("slice")
def _slice_of_slice(b: Builder, op: Instruction) -> Instruction | None:
    x = op.operands[0]
    if x.opcode != "slice" or op.shape.size == 0:
        return None
    ranges = [
        range(*inner)[slice(*outer)]
        for inner, outer in zip(x.attr("slice"), op.attr("slice"), strict=True)
    ]
    return b.op("slice", x.operands[0], slice=[(r[0], r[-1] + 1, r.step) for r in ranges])


@_rule("pad")
def _empty_pad(_: Builder, op: Instruction) -> Instruction | None:
    return None if any(map(any, op.attr("padding"))) else op.operands[0]


@_rule("dynamic-update-slice")
def _whole_update(_: Builder, op: Instruction) -> Instruction | None:
    return op.operands[1] if op.operands[1].shape == op.shape else None


@_rule("add multiply maximum minimum and or xor subtract divide")
def _neutral_operand(_: Builder, op: Instruction) -> Instruction | None:
    element, (x, y) = op.shape.type, op.operands
    # Complex values may have infinite parts, and tiny types cannot hold the identities.
    if element.is_complex or element.bits < 8:
        return None
    if element.is_float and element.bits == 8:
        return None
    if op.opcode in ("subtract", "divide"):
        return x if _holds(y, int(op.opcode == "divide")) else None
    neutral = identity(op.opcode, element)
    return x if _holds(y, neutral) else y if _holds(x, neutral) else None


@_rule("not reverse")
def _involution(_: Builder, op: Instruction) -> Instruction | None:
    x = op.operands[0]
    return (
        x.operands[0]
        if x.opcode == op.opcode and x.attr("dimensions") == op.attr("dimensions")
        else None
    )


@_rule("select")
def _known_select(_: Builder, op: Instruction) -> Instruction | None:
    condition, on_true, on_false = op.operands
    known = scalar_constant(condition)
    return (
        on_true
        if on_true is on_false
        else None
        if known is None
        else on_true
        if known
        else on_false
    )


def _is_lossless(source: ElementType, target: ElementType) -> bool:
    if source.is_float:
        return target in (F32, F64) and target.bits > source.bits
    if source.is_integer or source is PRED:
        return (
            target.is_integer
            and target.limits[0] <= source.limits[0]
            and source.limits[1] <= target.limits[1]
        )
    return False


@_rule("convert")
def _convert_of_widened(b: Builder, op: Instruction) -> Instruction | None:
    x = op.operands[0]
    if x.opcode == "convert" and _is_lossless(x.operands[0].shape.type, x.shape.type):
        return b.convert(x.operands[0], op.shape.type)
    return None


@_rule("reduce")
def _reduce_of_one(b: Builder, op: Instruction) -> Instruction | None:
    opcodes = combining_opcodes(op.attr("to_apply"))
    if not opcodes or op.shape.is_tuple or reduced_length(op) != 1:
        return None
    sides = b.broadcast(op.operands[1], op.shape.dims), b.reshape(op.operands[0], op.shape.dims)
    return b.op(opcodes[0], *(sides[x.attr("number")] for x in op.attr("to_apply").root.operands))


@_rule("dot convolution")
def _product_of_widened(b: Builder, op: Instruction) -> Instruction | None:
    """Narrow factors can use tensor cores, and their products are exact either way."""
    if any(x.opcode != "convert" or x.shape.type is not op.shape.type for x in op.operands):
        return None
    narrow = [x.operands[0] for x in op.operands]
    types = tuple(x.shape.type.name for x in (*narrow, op))
    is_exact = types in (("bf16", "bf16", "f32"), ("f16", "f16", "f32"), ("s8", "s8", "s32"))
    return b.copy(op, narrow) if is_exact else None


def _rewrite(b: Builder, op: Instruction) -> Instruction | None:
    for rule in _RULES.get(op.opcode, ()):
        if simpler := rule(b, op):
            return simpler
    if is_elementwise(op) and op.shape.dims and all(scalars := [_splatted(x) for x in op.operands]):
        return b.broadcast(b.copy(op, filter(None, scalars), op.shape.with_dims(())), op.shape.dims)
    return None


def simplify(module: Module) -> Module:
    return rewrite_module(module, _rewrite)
