"""Dots and convolutions in tiles, with a prologue for each factor and an epilogue for the sums."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ...ir import Instruction
from ..analysis.indexing import Index
from ..analysis.products import Contraction, contraction_of
from ..analysis.tiling import FusionRegion, Tracer, UnfitError, Visit, axis, place, require_only_at
from ..codegen.kernel import power_of_two_at_least
from ..options import Options
from ..targets import VECTOR_BYTES, WARP
from .base import Scheme, ceil_div, require_placed
from .cost import Work, instructions_for, sector_bytes
from .factors import Engine, Factor, engine_for, factor_of

_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (32, 32), (16, 16))
_MOST_PROLOGUE_CODE = 2048
_MOST_EPILOGUE_CODE = 1024
_OTHER_REGISTERS = 56


@dataclass(frozen=True, eq=False)
class Epilogue:
    """The sums pass through shared memory, so that neighbouring threads store neighbours."""

    product: Contraction
    batch: Index
    row: Index
    column: Index
    outputs: Mapping[Instruction, Index]
    visits: list[Visit]
    is_transposed: bool
    """Whether neighbouring threads run down the columns."""
    width: int

    def count(self, work: Work) -> None:
        order = (self.row, self.column) if self.is_transposed else (self.column, self.row)
        size, fastest = self.product.op.shape.size, order[0]
        work.compute(self.visits, size, order, {fastest: self.width})
        work.local_bytes += 2 * size * self.product.accumulator.dtype.itemsize
        for op, position in self.outputs.items():
            work.store(op, position, order)


def epilogue_of(
    region: FusionRegion,
    product: Contraction,
    axes: tuple[Index, Index, Index],
    outputs: list[Instruction],
    stops: Collection[Instruction],
) -> Epilogue:
    """`axes` are the product's batch, row and column."""
    hero, position = product.op, product.output_position(*axes)
    places = require_placed(outputs, place(region, {hero: position}), hero)
    visits = Tracer(region, stops).trace(places.items())
    require_only_at(visits, {hero: position}, "the tile that computes it")
    accesses = [*places.items(), *((v.op, v.position) for v in visits if v.op not in region.inside)]

    def moved(*order: Index) -> float:
        return sum(sector_bytes(at, op.shape.type.dtype.itemsize, order) for op, at in accesses)

    _, row, column = axes
    is_transposed = moved(row, column) < moved(column, row)
    code = sum(instructions_for(v.op) for v in visits if v.op in region.inside)
    width = min(4, VECTOR_BYTES // product.accumulator.dtype.itemsize)
    while width > 1 and (
        product.sizes[2 - is_transposed] % width or width * code > _MOST_EPILOGUE_CODE
    ):
        width //= 2
    return Epilogue(product, *axes, places, visits, is_transposed, width)


@dataclass(frozen=True, eq=False)
class MatmulScheme(Scheme):
    factors: tuple[Factor, Factor]
    epilogue: Epilogue
    tile: tuple[int, int, int]
    """A block's rows and columns, and the depth of one stage."""
    warp_tile: tuple[int, int]
    stages: int

    @property
    def engine(self) -> Engine:
        return self.factors[0].engine

    @property
    def name(self) -> str:
        kind = "matmul" if self.epilogue.product.op.opcode == "dot" else "convolution"
        return f"{self.engine.name}_tensor_{kind}" if self.engine.is_tensor else "tiled_matmul"

    def __str__(self) -> str:
        tile = "x".join(map(str, self.tile))
        return f"{self.name.replace('_', ' ')}, tiles of {tile}, {self.stages} stages"


def _warp_tile(engine: Engine, rows: int, columns: int) -> tuple[int, int]:
    least_columns = 16 if engine.is_tensor else 8
    for _ in range(2 if engine.is_tensor and rows * columns <= 64 * 64 else 3):
        if rows > max(columns, 16) or (columns == least_columns and rows > 16):
            rows //= 2
        elif columns > least_columns:
            columns //= 2
    return rows, columns


def _scheme(
    region: FusionRegion,
    factors: tuple[Factor, Factor],
    epilogue: Epilogue,
    rows: int,
    columns: int,
    options: Options,
) -> MatmulScheme | None:
    engine, target = factors[0].engine, options.machine
    batches, height, breadth, length = epilogue.product.sizes
    warp_tile = _warp_tile(engine, rows, columns)
    threads = rows * columns // (warp_tile[0] * warp_tile[1]) * WARP
    down, across = ceil_div(height, rows), ceil_div(breadth, columns)
    work = Work(region, batches * down * across, threads)
    is_copied = bool(target.tensor_rate) and all(factor.source for factor in factors)
    depth = engine.chunk * (8 if is_copied and engine.is_tensor else 4)
    depth = min(depth, max(2 * engine.chunk, power_of_two_at_least(length)))
    code = sum(f.code(region) * n for f, n in zip(factors, (rows, columns), strict=True))
    while code * depth // threads > _MOST_PROLOGUE_CODE and depth > 2 * engine.chunk:
        depth //= 2
    slabs = ceil_div(length, depth)
    stage_bytes = (rows + columns) * depth * engine.itemsize
    stages = options.matmul_stages or (3 if is_copied and slabs > 2 else 2)
    stages = max(2, min(stages, target.shared_bytes // stage_bytes))
    work.shared_bytes = max(
        stages * stage_bytes, rows * columns * engine.accumulator.dtype.itemsize
    )
    work.registers = _OTHER_REGISTERS + engine.registers(*warp_tile) * (
        1 if engine.is_tensor else 2
    )
    if not work.resident_blocks(target):
        return None
    factors[0].count(work, batches * height * length * across)
    factors[1].count(work, batches * breadth * length * down)
    engine.count(work, work.blocks * rows * columns * slabs * depth, *warp_tile)
    epilogue.count(work)
    work.round_trips = max(work.round_trips, 1 + slabs / (stages - 1 if is_copied else 1))
    block = {epilogue.batch: 1, epilogue.row: rows, epilogue.column: columns}
    return MatmulScheme(work, block, factors, epilogue, (rows, columns, depth), warp_tile, stages)


def matmul_schemes(
    region: FusionRegion, hero: Instruction, options: Options
) -> Iterator[MatmulScheme]:
    if any(op.shape.is_tuple for op in region.outputs):
        raise UnfitError("a product's epilogue cannot end in a variadic op")
    product, engine = contraction_of(hero), engine_for(hero, options)
    batch, row, column, depth = map(axis, ("batch", "row", "column", "depth"), product.sizes)
    epilogue = epilogue_of(region, product, (batch, row, column), list(region.outputs), [hero])
    left, right = (
        factor_of(region, product.read(side, batch, outer, depth), outer, depth, engine, ())
        for side, outer in enumerate((row, column))
    )
    if options.matmul_tile:
        tiles = [(n, n) for n in (128, 64, 32, 16) if n <= options.matmul_tile]
    else:
        most_rows, most_columns = (max(16, power_of_two_at_least(n)) for n in product.sizes[1:3])
        tiles = dict.fromkeys((min(m, most_rows), min(n, most_columns)) for m, n in _TILES)
    for rows, columns in tiles:
        if scheme := _scheme(region, (left, right), epilogue, rows, columns, options):
            yield scheme
            if options.matmul_tile:
                return
