"""Pads bounded dynamic arrays to their bounds, and carries their sizes as scalars.

Padding holds anything, so it is masked wherever it could reach a real element. At a computation's
boundary a dynamic array is the tuple (data, size of each dynamic dimension).
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...ir import Builder, Computation, Instruction, Module, Shape, WindowDim
from ...ir.module import ENTRY_ATTRIBUTES
from ...ir.ops.elementwise import is_elementwise
from ...ir.ops.linalg import dot_axes
from ...ir.registry import registrar
from ...ir.types import PRED, S32
from ...ir.values import flatten
from ..analysis.monoids import identity, monoid_opcodes
from ..codegen.elements import unsupported
from ..lower.expanders import able_to_hold_zero, apply, compare, pad_axis, take, window_at, write_at
from ..lower.sorting import comparator_builder

Sizes = dict[int, Instruction]

RESIZING = ("set-dimension-size", "get-dimension-size", "dynamic-reshape")


@dataclass
class Padded:
    data: Instruction
    sizes: Sizes = field(default_factory=dict)

    def size(self, b: Builder, axis: int) -> Instruction:
        return self.sizes.get(axis) or b.constant(self.data.shape.dims[axis], S32)


def is_dynamic(module: Module) -> bool:
    return any(
        op.shape.is_dynamic
        or op.opcode in RESIZING
        or op.attr("custom_call_target") in ("PadToStatic", "SliceToDynamic")
        for op in module.entry.walk()
    )


def _boundary_shape(shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(map(_boundary_shape, shape.elements))
    return Shape.one_or_tuple([Shape(shape.type, shape.dims), *[Shape(S32)] * len(shape.dynamic)])


def _pack(b: Builder, op: Instruction, shape: Shape, value: Any) -> Instruction:
    if shape.is_tuple:
        return b.op(
            "tuple", *(_pack(b, op, s, v) for s, v in zip(shape.elements, value, strict=True))
        )
    if not shape.dynamic.issuperset(value.sizes):
        raise unsupported(op, f"a dynamic array is passed as {shape}")
    return b.one_or_tuple([value.data, *(value.size(b, axis) for axis in sorted(shape.dynamic))])


def _unpack(b: Builder, shape: Shape, x: Instruction) -> Any:
    if shape.is_tuple:
        return tuple(_unpack(b, s, b.element(x, n)) for n, s in enumerate(shape.elements))
    data, *sizes = b.leaves(x)
    return Padded(data, dict(zip(sorted(shape.dynamic), sizes, strict=True)))


def _smallest(b: Builder, *all_sizes: Sizes) -> Sizes:
    result: Sizes = {}
    for sizes in all_sizes:
        for axis, size in sizes.items():
            result[axis] = (
                size if result.get(axis, size) is size else b.op("minimum", result[axis], size)
            )
    return result


def _renumbered(sizes: Sizes, axes: Sequence[int], first: int = 0) -> Sizes:
    """The sizes of `axes`, once those become consecutive dimensions."""
    return {n: sizes[axis] for n, axis in enumerate(axes, first) if axis in sizes}


def _is_real(b: Builder, dims: Sequence[int], sizes: Sizes, axes: Sequence[int]) -> Instruction:
    real = b.full(True, Shape(PRED, tuple(dims)))
    for axis in sizes.keys() & set(axes):
        real = b.op("and", real, compare(b, b.iota(S32, dims, axis), "LT", sizes[axis]))
    return real


def _masked(
    b: Builder, x: Instruction, sizes: Sizes, axes: Sequence[int], fill: Any
) -> Instruction:
    return (
        apply(b, "select", _is_real(b, x.shape.dims, sizes, axes), x, fill)
        if sizes.keys() & set(axes)
        else x
    )


def _window_count(b: Builder, size: Instruction, w: WindowDim) -> Instruction:
    last = apply(
        b, "maximum", apply(b, "multiply", apply(b, "subtract", size, 1), w.base_dilation), -1
    )
    room = apply(b, "add", last, w.low + w.high - (w.size - 1) * w.window_dilation + w.stride)
    return apply(b, "divide", apply(b, "maximum", room, 0), w.stride)


Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}

_rule = registrar(_RULES)


def _static(
    b: Builder, op: Instruction, *operands: Padded | Instruction, **changes: Any
) -> Instruction:
    def plain(shape: Shape) -> Shape:
        return Shape(shape.type, shape.dims, tuple(map(plain, shape.elements)))

    return b.copy(
        op, [x.data if isinstance(x, Padded) else x for x in operands], plain(op.shape), **changes
    )


def _results(b: Builder, op: Instruction, result: Instruction, sizes: Sizes) -> Any:
    return op.shape.nest(Padded(leaf, sizes) for leaf in b.leaves(result))


@_rule("map")
def _elementwise(b: Builder, op: Instruction, *operands: Padded) -> Padded:
    return Padded(_static(b, op, *operands), _smallest(b, *(x.sizes for x in operands)))


@_rule("broadcast")
def _broadcast(b: Builder, op: Instruction, x: Padded) -> Padded:
    return Padded(
        _static(b, op, x), {op.attr("dimensions")[axis]: size for axis, size in x.sizes.items()}
    )


@_rule("transpose")
def _transpose(b: Builder, op: Instruction, x: Padded) -> Padded:
    return Padded(_static(b, op, x), _renumbered(x.sizes, op.attr("dimensions")))


@_rule("slice")
def _slice(b: Builder, op: Instruction, x: Padded) -> Padded:
    sizes = {}
    for axis, size in x.sizes.items():
        start, limit, stride = op.attr("slice")[axis]
        sizes[axis] = _window_count(
            b, apply(b, "minimum", size, limit), WindowDim(1, stride, -start)
        )
    return Padded(_static(b, op, x), sizes)


@_rule("reverse")
def _reverse(b: Builder, op: Instruction, x: Padded) -> Padded:
    data = _static(b, op, x)
    for axis in x.sizes.keys() & set(op.attr("dimensions")):
        bound = data.shape.dims[axis]
        data = window_at(
            b,
            pad_axis(b, data, axis, 2 * bound),
            axis,
            apply(b, "subtract", bound, x.sizes[axis]),
            bound,
        )
    return Padded(data, x.sizes)


@_rule("pad")
def _pad(b: Builder, op: Instruction, x: Padded, value: Padded) -> Padded:
    sizes = {}
    for axis, size in x.sizes.items():
        low, high, interior = op.attr("padding")[axis]
        sizes[axis] = _window_count(b, size, WindowDim(1, 1, low, high, interior + 1))
    return Padded(
        _static(b, op, _masked(b, x.data, x.sizes, list(x.sizes), value.data), value), sizes
    )


@_rule("concatenate")
def _concatenate(b: Builder, op: Instruction, *operands: Padded) -> Padded:
    (axis,), data = op.attr("dimensions"), _static(b, op, *operands)
    sizes = _smallest(b, *(x.sizes for x in operands))
    if axis in sizes:
        sizes[axis] = operands[0].size(b, axis)
        for x in operands[1:]:
            data, sizes[axis] = (
                write_at(b, data, x.data, axis, sizes[axis]),
                b.op("add", sizes[axis], x.size(b, axis)),
            )
    return Padded(data, sizes)


def _reflow(b: Builder, op: Instruction, x: Padded, sizes: Sizes) -> Padded:
    """Give the real elements, in row-major order, new dynamic dimensions."""
    dims, old = op.shape.dims, x.data.shape.dims
    position = source = b.full(0, Shape(S32, dims))
    for axis, bound in enumerate(dims):
        position = b.op(
            "add", apply(b, "multiply", position, sizes.get(axis, bound)), b.iota(S32, dims, axis)
        )
    for axis in reversed(range(len(old))):
        offset = apply(
            b,
            "multiply",
            apply(b, "remainder", position, x.size(b, axis)),
            math.prod(old[axis + 1 :]),
        )
        source, position = (
            b.op("add", source, offset),
            apply(b, "divide", position, x.size(b, axis)),
        )
    return Padded(take(b, b.reshape(x.data, [math.prod(old)]), source), sizes)


@_rule("dynamic-reshape")
def _dynamic_reshape(b: Builder, op: Instruction, x: Padded, *sizes: Padded) -> Padded:
    return _reflow(b, op, x, {axis: sizes[axis].data for axis in op.shape.dynamic})


@_rule("reshape")
def _reshape(b: Builder, op: Instruction, x: Padded) -> Padded:
    """Dimensions that merge or split into each other keep their product."""
    old, new, sizes = x.data.shape.dims, op.shape.dims, {}
    cuts = sorted(
        {math.prod(old[:n]) for n in range(len(old) + 1)}
        & {math.prod(new[:n]) for n in range(len(new) + 1)}
    )
    spans = itertools.pairwise(cuts)
    if any(old[axis] <= 1 for axis in x.sizes) or 0 in old:
        raise unsupported(op, "it has a dynamic dimension of bound 1, or an empty one")
    for low, high in spans:
        sources, targets = (
            [a for a, n in enumerate(dims) if n > 1 and low <= math.prod(dims[:a]) < high]
            for dims in (old, new)
        )
        if x.sizes.keys() & set(sources):
            count = b.constant(1, S32)
            for axis in sources:
                count = b.op("multiply", count, x.size(b, axis))
            target = min(op.shape.dynamic & set(targets) or targets)
            sizes[target] = apply(b, "divide", count, high // low // new[target])
    return _reflow(b, op, x, sizes)


@_rule("get-dimension-size")
def _get_dimension_size(b: Builder, op: Instruction, x: Padded) -> Padded:
    return Padded(x.size(b, op.attr("dimensions")[0]))


@_rule("set-dimension-size")
def _set_dimension_size(b: Builder, op: Instruction, x: Padded, size: Padded) -> Padded:
    axes = op.attr("dimensions")
    return Padded(_masked(b, x.data, x.sizes, axes, 0), {**x.sizes, axes[0]: size.data})


@_rule("custom-call")
def _custom_call(b: Builder, op: Instruction, x: Padded, *sizes: Padded) -> Any:
    axes, target = range(x.data.shape.rank), op.attr("custom_call_target")
    if target == "PadToStatic":
        return Padded(_masked(b, x.data, x.sizes, axes, 0)), *(
            Padded(x.size(b, axis)) for axis in axes
        )
    if target == "SliceToDynamic":
        data = x.data
        for axis, bound in enumerate(op.shape.dims):
            data = pad_axis(b, data, axis, bound)
        return Padded(data, {axis: sizes[axis].data for axis in op.shape.dynamic})
    raise unsupported(op, f"custom call {target!r} has dynamic operands")


@_rule("reduce reduce-window")
def _reduce(b: Builder, op: Instruction, *operands: Padded) -> Any:
    arrays, inits = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    sizes, rank = _smallest(b, *(x.sizes for x in arrays)), arrays[0].data.shape.rank
    axes = op.attr("dimensions") if op.opcode == "reduce" else range(rank)
    opcodes = monoid_opcodes(op.attr("to_apply"))
    fills = [
        identity(opcodes[n], x.data.shape.type) if opcodes else x.data for n, x in enumerate(inits)
    ]
    result = _static(
        b,
        op,
        *(_masked(b, x.data, sizes, axes, f) for x, f in zip(arrays, fills, strict=True)),
        *inits,
    )
    if op.opcode == "reduce":
        return _results(
            b, op, result, _renumbered(sizes, [axis for axis in range(rank) if axis not in axes])
        )
    return _results(
        b,
        op,
        result,
        {a: _window_count(b, size, op.attr("window")[a]) for a, size in sizes.items()},
    )


@_rule("dot")
def _dot(b: Builder, op: Instruction, *operands: Padded) -> Padded:
    axes = [dot_axes(op, side) for side in (0, 1)]
    batch, inner = (
        _smallest(b, *(_renumbered(x.sizes, a[n]) for x, a in zip(operands, axes, strict=True)))
        for n in (0, 2)
    )
    masked, sizes, first = [], batch, len(axes[0][0])
    for x, (_, free, contracted) in zip(operands, axes, strict=True):
        masked.append(
            _masked(
                b,
                able_to_hold_zero(b, x.data),
                {contracted[n]: size for n, size in inner.items()},
                contracted,
                0,
            )
        )
        sizes, first = sizes | _renumbered(x.sizes, free, first), first + len(free)
    return Padded(_static(b, op, *masked), sizes)


@_rule("convolution")
def _convolution(b: Builder, op: Instruction, x: Padded, kernel: Padded) -> Padded:
    labels = op.attr("dim_labels")
    if kernel.sizes or labels.input[1] in x.sizes or op.attr("batch_group_count") > 1:
        raise unsupported(op, "only the input's batch and spatial dimensions may be dynamic")
    places = zip(
        labels.input, labels.output, [WindowDim(1)] * 2 + list(op.attr("window")), strict=True
    )
    sizes = {
        output: _window_count(b, x.sizes[axis], w) for axis, output, w in places if axis in x.sizes
    }
    return Padded(
        _static(
            b, op, _masked(b, able_to_hold_zero(b, x.data), x.sizes, labels.input[2:], 0), kernel
        ),
        sizes,
    )


@_rule("sort")
def _sort(b: Builder, op: Instruction, *arrays: Padded) -> Any:
    sizes = _smallest(b, *(x.sizes for x in arrays))
    operands = [
        *(x.data for x in arrays),
        _is_real(b, arrays[0].data.shape.dims, sizes, op.attr("dimensions")),
    ]
    inner, (*values, left, right) = comparator_builder([x.shape.type for x in operands])
    less = inner.inline(op.attr("to_apply"), values)
    inner.op("and", left, inner.op("or", inner.op("not", right), less))
    return _results(
        b, op, b.op("sort", *operands, **{**op.attributes, "to_apply": inner.build()}), sizes
    )


@_rule("gather")
def _gather(b: Builder, op: Instruction, x: Padded, indices: Padded) -> Padded:
    if x.sizes:
        raise unsupported(op, "only its indices may be dynamic")
    sources = [
        axis for axis in range(indices.data.shape.rank) if axis != op.attr("index_vector_dim")
    ]
    targets = [axis for axis in range(op.shape.rank) if axis not in op.attr("offset_dims")]
    sizes = {targets[n]: size for n, size in _renumbered(indices.sizes, sources).items()}
    return Padded(_static(b, op, x, indices), sizes)


@_rule("dynamic-update-slice")
def _dynamic_update_slice(
    b: Builder, op: Instruction, x: Padded, update: Padded, *starts: Padded
) -> Padded:
    if update.sizes:
        raise unsupported(op, "its update is dynamic")
    return Padded(_static(b, op, x, update, *starts), x.sizes)


def _callee(
    op: Instruction, computation: Computation, parameter: Shape, result: Shape
) -> Computation:
    b = Builder(computation.name)
    value = _pad_body(
        b, computation, [_unpack(b, parameter, b.parameter(_boundary_shape(parameter)))]
    )
    return b.build(_pack(b, op, result, value))


def _pad_instruction(b: Builder, op: Instruction, operands: list[Any]) -> Any:
    if op.opcode == "tuple":
        return tuple(operands)
    if op.opcode == "get-tuple-element":
        return operands[0][op.attr("index")]
    if op.opcode == "while":
        state = op.attr("body").parameters[0].shape
        condition, body = (
            _callee(op, op.attr("condition"), state, Shape(PRED)),
            _callee(op, op.attr("body"), state, state),
        )
        return _unpack(
            b,
            state,
            b.op("while", _pack(b, op, state, operands[0]), condition=condition, body=body),
        )
    if op.opcode == "conditional":
        shapes = [branch.parameters[0].shape for branch in op.branches]
        arguments = [_pack(b, op, shape, x) for shape, x in zip(shapes, operands[1:], strict=True)]
        branches = [
            _callee(op, branch, shape, op.shape)
            for branch, shape in zip(op.branches, shapes, strict=True)
        ]
        return _unpack(
            b,
            op.shape,
            b.op("conditional", operands[0].data, *arguments, branch_computations=branches),
        )
    resizes = op.opcode in RESIZING
    if (
        resizes
        or op.attr("custom_call_target") in ("PadToStatic", "SliceToDynamic")
        or any(x.sizes for x in flatten(tuple(operands)))
    ):
        rule = _elementwise if is_elementwise(op) else _RULES.get(op.opcode)
        if rule is None:
            raise unsupported(op, "it has a dynamic operand")
        return rule(b, op, *operands)
    pairs = zip(op.operands, operands, strict=True)
    packed = [b.pack(x.shape, (leaf.data for leaf in flatten(v))) for x, v in pairs]
    if op.opcode.endswith("-done"):  # It must follow its start itself, not a copy of that tuple.
        packed = [operands[0][-1].data.operands[0]]
    return _results(b, op, _static(b, op, *packed), {})


def _pad_body(b: Builder, computation: Computation, arguments: Sequence[Any]) -> Any:
    values = dict(zip(computation.parameters, arguments, strict=True))
    for op in computation.instructions:
        if op not in values:
            b.origin = op
            values[op] = _pad_instruction(b, op, [values[x] for x in op.operands])
    return values[computation.root]


def pad_dynamic_shapes(module: Module) -> Module:
    """The entry then returns (its result, the size of every dimension of every array in it)."""
    if not is_dynamic(module):
        return module
    b, entry = Builder(module.entry.name), module.entry
    arguments = [
        _unpack(b, p.shape, b.parameter(_boundary_shape(p.shape), p.name)) for p in entry.parameters
    ]
    leaves = flatten(_pad_body(b, entry, arguments))
    sizes = b.op("tuple", *(x.size(b, axis) for x in leaves for axis in range(x.data.shape.rank)))
    b.op("tuple", b.pack(entry.root.shape, (x.data for x in leaves)), sizes)
    return module.with_entry(b.build(), without=ENTRY_ATTRIBUTES)
