"""Dots and convolutions, both seen as batches of matrix products."""

import math
from abc import ABC, abstractmethod

from ...ir import Instruction
from ...ir.ops.linalg import dot_axes
from ...ir.types import C64, C128, F32, F64, PRED, U32, U64, ElementType
from .indexing import Index, Indices, delinearize, linearize, placed, unflatten
from .maps import Read, Symbols, maps, window_source

FULL_PRECISION = "{highest,highest}"
"""The `operand_precision` of the dots that the compiler makes for ops that promise more."""
TF32_ALGORITHM = "dot_tf32_tf32_f32"
FP8_NAMES = {"f8e4m3fn": "e4m3", "f8e5m2": "e5m2"}
"""The 8-bit floats that tensor cores have, as PTX calls them."""
_LEAST_FOR_TF32 = 1 << 27
"""Multiply-adds. Fewer take about as long as a launch, so rounding them would buy nothing."""


def product_type(*types: ElementType) -> ElementType:
    """Return the accumulator's type, given the result's type and then the factors'."""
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
    depth_dims: list[int]

    def __init__(self, op: Instruction) -> None:
        self.op = op
        self.accumulator = product_type(op.shape.type, *(x.shape.type for x in op.operands))

    @abstractmethod
    def read(self, side: int, batch: Index, outer: Index, depth: Index) -> Read:
        """A factor from a row of the left operand (0), or from a column of the right (1)."""

    @abstractmethod
    def output_index(self, batch: Index, row: Index, column: Index) -> Indices: ...

    @abstractmethod
    def coordinates(self, index: Indices) -> tuple[Index, Index, Index]:
        """The inverse of `output_index`."""

    def output_position(self, batch: Index, row: Index, column: Index) -> Index:
        return linearize(self.output_index(batch, row, column), self.op.shape.dims)


class _Dot(Contraction):
    def __init__(self, op: Instruction) -> None:
        super().__init__(op)
        self.axes = dot_axes(op, 0), dot_axes(op, 1)
        lhs, rhs = (
            [[x.shape.dims[a] for a in group] for group in axes]
            for x, axes in zip(op.operands, self.axes, strict=True)
        )
        self.groups, self.depth_dims = (lhs[0], lhs[1], rhs[1]), lhs[2]
        self.sizes = math.prod(lhs[0]), math.prod(lhs[1]), math.prod(rhs[1]), math.prod(lhs[2])

    def read(self, side: int, batch: Index, outer: Index, depth: Index) -> Read:
        x = self.op.operands[side]
        pairs = zip((batch, outer, depth), self.axes[side], strict=True)
        parts = (unflatten(position, x.shape.dims, axes) for position, axes in pairs)
        return Read(x, placed(x.shape.rank, *parts))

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
        kernel = op.operands[1].shape
        self.by_batch = op.attr("batch_group_count") > 1
        groups = op.attr("feature_group_count") * op.attr("batch_group_count")
        self.pixel_axes = (self.labels.output[0], *self.labels.output[2:])
        self.pixel_dims = [op.shape.dims[axis] for axis in self.pixel_axes]
        self.depth_dims = [*(w.size for w in self.window), kernel.dims[self.labels.kernel[0]]]
        columns = kernel.dims[self.labels.kernel[1]] // groups
        self.sizes = groups, math.prod(self.pixel_dims), columns, math.prod(self.depth_dims)

    def read(self, side: int, batch: Index, outer: Index, depth: Index) -> Read:
        return (self._weight if side else self._input)(batch, outer, depth)

    def _input(self, batch: Index, row: Index, depth: Index) -> Read:
        (image, *pixel), (*tap, feature) = (
            delinearize(row, self.pixel_dims),
            delinearize(depth, self.depth_dims),
        )
        axes, dims = self.labels.input, self.op.operands[0].shape.dims
        guards, source = window_source(
            self.window, pixel, tap, tuple(dims[axis] for axis in axes[2:])
        )
        if self.by_batch:
            image += batch * self.pixel_dims[0]
        else:
            feature += batch * self.depth_dims[-1]
        index = placed(len(dims), (axes, (image, feature, *source)))
        return Read(self.op.operands[0], index, guards)

    def _weight(self, batch: Index, column: Index, depth: Index) -> Read:
        *tap, feature = delinearize(depth, self.depth_dims)
        tap = [
            k * -1 + (w.size - 1) if w.reversed else k
            for k, w in zip(tap, self.window, strict=True)
        ]
        index = (feature, batch * self.sizes[2] + column, *tap)
        return Read(self.op.operands[1], placed(len(index), (self.labels.kernel, index)))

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


@maps("dot convolution")
def _product(op: Instruction, index: Indices, symbols: Symbols) -> list[Read]:
    product = contraction_of(op)
    batch, *outers = product.coordinates(index)
    depth = symbols.step(*product.depth_dims)
    return [product.read(side, batch, outer, depth) for side, outer in enumerate(outers)]


def may_use_fp8(op: Instruction, setting: bool) -> bool:
    """Say whether a product may use Hopper's 8-bit instructions, given the option `fp8`."""
    if not setting or op.opcode not in ("dot", "convolution"):
        return False
    is_fp8 = all(x.shape.type.name in FP8_NAMES for x in op.operands)
    is_highest = "highest" in str(op.attr("operand_precision")).lower()
    return is_fp8 and not is_highest and contraction_of(op).accumulator is F32


def may_use_tf32(op: Instruction, setting: bool | None) -> bool:
    """Say whether a product's f32 factors may be rounded to TF32, given the option `tf32`."""
    if op.opcode not in ("dot", "convolution"):
        return False
    if setting is False or any(x.shape.type is not F32 for x in (op, *op.operands)):
        return False
    algorithm = op.attr("algorithm") or "unset"
    if algorithm != "unset":
        return algorithm == TF32_ALGORITHM
    if "highest" in str(op.attr("operand_precision")).lower():
        return False
    return setting or math.prod(contraction_of(op).sizes) >= _LEAST_FOR_TF32
