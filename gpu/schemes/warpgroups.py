"""Hopper's products: one thread copies tiles by TMA, and warpgroups multiply them with `wgmma`.

The grid is persistent: each block takes tile after tile, so the next one's copies overlap with the
epilogue of the last.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...ir import Instruction
from ...ir.types import F32
from ..analysis.indexing import INT_MAX, ZERO, Index
from ..analysis.products import FP8_NAMES, may_use_fp8
from ..analysis.tiling import FusionRegion, axis, linear_stride
from ..codegen.kernel import MAX_DIRECT_ARGUMENTS, power_of_two_at_least
from ..devices.base import TiledTensor
from ..options import Options
from ..targets import VECTOR_BYTES, WARPGROUP
from .base import ceil_div
from .cost import Work
from .factors import GROUP_ROWS, Engine, Factor, factor_of
from .matmul import MatmulScheme

PANEL_BYTES = 128
SLAB = 16, 64
"""The sums that a warp passes through shared memory at a time."""
_TILES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
_MOST_STAGES, _BARRIER_BYTES = 6, 128
_REGISTERS = 168


class Boxes(NamedTuple):
    """A factor as a tensor of three dimensions. The last stands for all that moves whole boxes."""

    tensor: TiledTensor[Instruction]
    corner: tuple[Index, ...]
    """The coordinates of the box that starts at given values of the factor's axes."""


@dataclass(frozen=True, eq=False)
class WarpgroupScheme(MatmulScheme):
    """A product by warpgroups. Its work is counted as a block for each tile."""

    boxes: tuple[Boxes, Boxes]
    blocks: int

    @property
    def promotes(self) -> bool:
        """Whether each stage is summed apart, because the instruction keeps too few bits."""
        return self.engine.name in FP8_NAMES.values()

    @property
    def name(self) -> str:
        return f"{'fp8' if self.promotes else self.engine.name}_warpgroup_matmul"


def _boxes(factor: Factor, outer_tile: int) -> Boxes | None:
    if not factor.source or factor.read.guards or ZERO in (factor.outer, factor.depth):
        return None
    (x, rest, *_), itemsize = factor.source, factor.engine.itemsize
    panel, sides = PANEL_BYTES // itemsize, []
    # Each axis, with its extent in a box and in a tile.
    depth = factor.depth, panel, panel
    outer = factor.outer, panel if factor.is_transposed else outer_tile, outer_tile
    numbers: dict[Index, Index] = {}
    for along, box, tile in (outer, depth) if factor.is_transposed else (depth, outer):
        extent, first = along.high + 1, along
        if linear_stride(rest, along) is None and extent % tile == 0:  # It may be, within each box.
            number, inner = (
                axis(f"{along}_{n}", size) for n, size in enumerate((extent // box, box))
            )
            rest = rest.substitute({along: number * box + inner})
            numbers[number], along, extent, first = along // box, inner, box, ZERO
        if (stride := linear_stride(rest, along)) is None:
            return None
        rest -= along * stride
        sides.append((extent, stride * itemsize, box, first))
    extents, strides, box, corner = zip(*sides, strict=True)
    step = math.gcd(rest.constant, *rest.terms.values()) or extents[1] * strides[1] // itemsize
    if strides[0] != itemsize or strides[1] < 0 or rest.low < 0 or not rest.is_known:
        return None
    strides, dims = (strides[1], step * itemsize), (*extents, rest.high // step + 1)
    if any(n % VECTOR_BYTES or n >> 40 for n in strides) or max(dims) > INT_MAX - 256:
        return None
    tensor = TiledTensor(x, itemsize, dims, strides, (*box, 1), PANEL_BYTES)
    return Boxes(tensor, (*corner, (rest // step).substitute(numbers)))


def _scheme(
    plain: MatmulScheme, factors: tuple[Factor, Factor], rows: int, columns: int, options: Options
) -> WarpgroupScheme | None:
    engine, target, epilogue = factors[0].engine, options.machine, plain.epilogue
    left, right = map(_boxes, factors, (rows, columns))
    if not (left and right) or (columns > 128 and engine.name in FP8_NAMES.values()):
        return None
    batches, height, breadth, length = epilogue.product.sizes
    down, across = ceil_div(height, rows), ceil_div(breadth, columns)
    work = Work(plain.region, batches * down * across, (1 + rows // GROUP_ROWS) * WARPGROUP)
    depth, stage_bytes = PANEL_BYTES // engine.itemsize, (rows + columns) * PANEL_BYTES
    others = rows * SLAB[1] * engine.accumulator.dtype.itemsize + _BARRIER_BYTES
    stages = min(
        options.matmul_stages or _MOST_STAGES, (target.shared_bytes - others) // stage_bytes
    )
    work.shared_bytes, work.registers = stages * stage_bytes + others, _REGISTERS
    factors[0].count(work, batches * height * length * across)
    factors[1].count(work, batches * breadth * length * down)
    work.instructions, slabs = 0, ceil_div(length, depth)
    engine.count_by_warpgroups(work, work.blocks * rows * columns * slabs * depth, columns, target)
    epilogue.count(work)
    work.round_trips = max(work.round_trips, 1 + slabs / stages)
    blocks = min(work.blocks, options.matmul_blocks or target.multiprocessors)
    block = {epilogue.batch: 1, epilogue.row: rows, epilogue.column: columns}
    tiles = (rows, columns, depth), (SLAB[0], columns)
    return WarpgroupScheme(work, block, factors, epilogue, *tiles, stages, (left, right), blocks)


def _as_fp8(region: FusionRegion, factor: Factor) -> Factor:
    element = factor.read.operand.shape.type
    engine = Engine(FP8_NAMES[element.name], element, F32)
    return factor_of(region, factor.read, factor.outer, factor.depth, engine, ())


def warpgroup_schemes(plain: MatmulScheme, options: Options) -> Iterator[WarpgroupScheme]:
    """List Hopper's schemes for the product that `plain` computes with `mma.sync`.

    TF32 products keep `mma.sync`, so that their factors are rounded.
    """
    region, product, (left, right) = plain.region, plain.epilogue.product, plain.factors
    is_wanted = options.matmul == "warpgroup" or (
        not options.matmul and min(product.sizes[1:]) >= GROUP_ROWS
    )
    if not (is_wanted and options.machine.warpgroup_rate and plain.engine.itemsize <= 2):
        return
    if not plain.engine.is_tensor or len(region.inputs) > MAX_DIRECT_ARGUMENTS // 2:
        return
    if may_use_fp8(product.op, options.fp8):
        left, right = _as_fp8(region, left), _as_fp8(region, right)
    most = [max(GROUP_ROWS, power_of_two_at_least(n)) for n in product.sizes[1:3]]
    if options.matmul_tile:
        most = [max(GROUP_ROWS, options.matmul_tile)] * 2
    for rows, columns in dict.fromkeys((min(m, most[0]), min(n, most[1])) for m, n in _TILES):
        if scheme := _scheme(plain, (left, right), rows, columns, options):
            yield scheme
            if options.matmul_tile:
                return
