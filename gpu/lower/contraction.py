"""Dots and convolutions, both seen as batches of matrix products."""

import math
from abc import ABC, abstractmethod

from ...ir import Instruction
from ...ir.ops.linalg import dot_axes
from ...ir.types import C64, C128, F32, F64, PRED, U32, U64, ElementType
from ..emit.elements import Elements, emits
from ..emit.scalars import converted
from ..indexing import Index, Indices, delinearize, linearize, placed, unflatten
from .reduction import window_source


def product_type(*types: ElementType) -> ElementType:
    """What sums of products accumulate in, given the result's type and then the factors'."""
    if types[0] is PRED:
        return PRED
    double = any(t.component is F64 for t in types)
    if any(t.is_complex for t in types):
        return C128 if double else C64
    if any(t.is_float for t in types):
        return F64 if double else F32
    return U64 if types[0].bits == 64 else U32


class Contraction(ABC):
    sizes: tuple[int, int, int, int]
    """Batches, rows, columns, and the depth that is summed over."""
    depth_is_minor: tuple[bool, bool]
    """For each operand, whether its depth rather than its other side is contiguous."""

    def __init__(self, op: Instruction) -> None:
        self.op = op
        self.accumulator = product_type(op.shape.type, *(x.shape.type for x in op.operands))

    @abstractmethod
    def left(self, e: Elements, batch: Index, row: Index, depth: Index) -> str: ...

    @abstractmethod
    def right(self, e: Elements, batch: Index, column: Index, depth: Index) -> str: ...

    @abstractmethod
    def output_index(self, batch: Index, row: Index, column: Index) -> Indices: ...

    @abstractmethod
    def coordinates(self, index: Indices) -> tuple[Index, Index, Index]:
        """The inverse of `output_index`."""

    def factor(self, e: Elements, side: int, index: Indices) -> str:
        x = self.op.operands[side]
        return e.let(self.accumulator, converted(x.shape.type, self.accumulator, e.at(x, index)))

    def multiply_add(self, a: str, b: str, total: str) -> str:
        if self.accumulator.is_complex:
            return f"complex_add(complex_multiply({a}, {b}), {total})"
        if self.accumulator.is_float:
            return f"fma({a}, {b}, {total})"
        return f"({a} & {b}) | {total}" if self.accumulator is PRED else f"{a} * {b} + {total}"

    def rounded(self, e: Elements, total: str) -> str:
        return e.let(self.op.shape.type, converted(self.accumulator, self.op.shape.type, total))


class _Dot(Contraction):
    def __init__(self, op: Instruction) -> None:
        super().__init__(op)
        self.axes = dot_axes(op, 0), dot_axes(op, 1)
        lhs, rhs = (
            [[x.shape.dims[a] for a in group] for group in axes]
            for x, axes in zip(op.operands, self.axes, strict=True)
        )
        self.groups = lhs[0], lhs[1], rhs[1]
        self.sizes = math.prod(lhs[0]), math.prod(lhs[1]), math.prod(rhs[1]), math.prod(lhs[2])
        self.depth_is_minor = (
            op.operands[0].shape.rank - 1 in self.axes[0][2],
            op.operands[1].shape.rank - 1 in self.axes[1][2],
        )

    def _side(self, e: Elements, side: int, *positions: Index) -> str:
        dims = self.op.operands[side].shape.dims
        parts = (
            unflatten(position, dims, axes)
            for position, axes in zip(positions, self.axes[side], strict=True)
        )
        return self.factor(e, side, placed(len(dims), *parts))

    def left(self, e: Elements, batch: Index, row: Index, depth: Index) -> str:
        return self._side(e, 0, batch, row, depth)

    def right(self, e: Elements, batch: Index, column: Index, depth: Index) -> str:
        return self._side(e, 1, batch, column, depth)

    def output_index(self, batch: Index, row: Index, column: Index) -> Indices:
        return tuple(
            i
            for pair in zip((batch, row, column), self.groups, strict=True)
            for i in delinearize(*pair)
        )

    def coordinates(self, index: Indices) -> tuple[Index, Index, Index]:
        rest = iter(index)
        batch, row, column = (linearize([next(rest) for _ in dims], dims) for dims in self.groups)
        return batch, row, column


class _Convolution(Contraction):
    """A batch is a group, a row an output pixel, and the depth a window of input features."""

    def __init__(self, op: Instruction) -> None:
        super().__init__(op)
        self.labels, self.window = op.attr("dim_labels"), op.attr("window")
        x, kernel = (operand.shape for operand in op.operands)
        self.by_batch = op.attr("batch_group_count") > 1
        groups = op.attr("feature_group_count") * op.attr("batch_group_count")
        self.pixel_axes = (self.labels.output[0], *self.labels.output[2:])
        self.pixel_dims = [op.shape.dims[axis] for axis in self.pixel_axes]
        self.tap_dims = [*(w.size for w in self.window), kernel.dims[self.labels.kernel[0]]]
        columns = kernel.dims[self.labels.kernel[1]] // groups
        self.sizes = groups, math.prod(self.pixel_dims), columns, math.prod(self.tap_dims)
        self.depth_is_minor = (
            self.labels.input[1] == x.rank - 1,
            self.labels.kernel[1] != kernel.rank - 1,
        )

    def left(self, e: Elements, batch: Index, row: Index, depth: Index) -> str:
        (image, *pixel), (*tap, feature) = (
            delinearize(row, self.pixel_dims),
            delinearize(depth, self.tap_dims),
        )
        axes, dims = self.labels.input, self.op.operands[0].shape.dims
        conditions, source = window_source(
            self.window, pixel, tap, tuple(dims[axis] for axis in axes[2:])
        )
        if self.by_batch:
            image += batch * self.pixel_dims[0]
        else:
            feature += batch * self.tap_dims[-1]
        (value,) = e.variables([self.accumulator])
        with e.code.when(*conditions):
            e.code.assign(
                [value], [self.factor(e, 0, placed(len(dims), (axes, (image, feature, *source))))]
            )
        return value

    def right(self, e: Elements, batch: Index, column: Index, depth: Index) -> str:
        *tap, feature = delinearize(depth, self.tap_dims)
        tap = [
            k * -1 + (w.size - 1) if w.reversed else k
            for k, w in zip(tap, self.window, strict=True)
        ]
        index = (feature, batch * self.sizes[2] + column, *tap)
        return self.factor(e, 1, placed(len(index), (self.labels.kernel, index)))

    def output_index(self, batch: Index, row: Index, column: Index) -> Indices:
        feature = ([self.labels.output[1]], [batch * self.sizes[2] + column])
        return placed(
            self.op.shape.rank, unflatten(row, self.op.shape.dims, self.pixel_axes), feature
        )

    def coordinates(self, index: Indices) -> tuple[Index, Index, Index]:
        group, column = delinearize(index[self.labels.output[1]], (self.sizes[0], self.sizes[2]))
        return group, linearize([index[axis] for axis in self.pixel_axes], self.pixel_dims), column


def contraction_of(op: Instruction) -> Contraction:
    return _Dot(op) if op.opcode == "dot" else _Convolution(op)


@emits("dot convolution")
def _serial_product(e: Elements, op: Instruction, index: Indices) -> str:
    product = contraction_of(op)
    batch, row, column = product.coordinates(index)
    (total,) = e.variables([product.accumulator])
    with e.code.loop(product.sizes[3], unroll=4 if product.sizes[3] >= 64 else 1) as depth:
        factors = product.left(e, batch, row, depth), product.right(e, batch, column, depth)
        e.code.assign([total], [product.multiply_add(*factors, total)])
    return product.rounded(e, total)
