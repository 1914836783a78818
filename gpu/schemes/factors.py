"""How the factors of a matrix product reach shared memory, and what multiplies them there."""

from collections.abc import Collection
from dataclasses import dataclass

from ...ir import Instruction
from ...ir.types import BF16, F16, F32, TYPES, U32, ElementType
from ..analysis.indexing import ZERO, Index
from ..analysis.maps import Read
from ..analysis.products import contraction_of, may_use_tf32
from ..analysis.tiling import FusionRegion, Tracer, Visit, lane_stride, moves_in_runs
from ..options import Options
from ..targets import VECTOR_BYTES, WARP, Target
from .cost import Work, instructions_for, sector_bytes

GROUP_ROWS = 64
"""The rows of one `wgmma`."""
_ONLY_MOVES = frozenset("reshape transpose slice broadcast reverse".split())


@dataclass(frozen=True)
class Engine:
    """`fma`, or the type that tensor cores multiply."""

    name: str
    stored: ElementType
    """The type of the factors in shared memory."""
    accumulator: ElementType

    @property
    def is_tensor(self) -> bool:
        return self.name != "fma"

    @property
    def itemsize(self) -> int:
        return self.stored.dtype.itemsize

    @property
    def chunk(self) -> int:
        """The factors in 16 bytes. A step of the product takes two chunks of depth."""
        return VECTOR_BYTES // self.itemsize

    def count(self, work: Work, products: float, warp_rows: int, warp_columns: int) -> None:
        """Add the work of so many multiply-adds, in warp tiles of this size."""
        if self.is_tensor:
            work.tensor_products += products * self.itemsize / 2
            work.instructions += products * self.itemsize / 64
            work.local_bytes += products * self.itemsize * (1 / warp_rows + 1 / warp_columns)
            return
        scale = (4 if self.stored.is_complex else 1) * (2 if self.stored.component.bits > 32 else 1)
        work.instructions += products * scale
        work.local_bytes += products * self.itemsize * (4 / warp_rows + 4 / warp_columns)

    def count_by_warpgroups(
        self, work: Work, products: float, columns: int, target: Target
    ) -> None:
        """The same through `wgmma`, in steps of 64 rows by so many columns."""
        share = target.tensor_rate / target.warpgroup_rate
        work.tensor_products += products * self.itemsize / 2 * share
        work.local_bytes += products * self.itemsize * (1 / GROUP_ROWS + 1 / columns)

    def registers(self, rows: int, columns: int) -> int:
        """The registers that hold the sums of a warp's tile."""
        return rows * columns // WARP * max(1, self.accumulator.dtype.itemsize // 4)


def _fits_bf16(element: ElementType) -> bool:
    return element is BF16 or (
        element.is_float and element.bits <= 8 and element.name != "f8e8m0fnu"
    )


def engine_for(op: Instruction, options: Options) -> Engine:
    accumulator, types = contraction_of(op).accumulator, [x.shape.type for x in op.operands]
    if options.machine.tensor_rate and options.matmul != "tiled":
        if accumulator is F32 and all(map(_fits_bf16, types)):
            return Engine("bf16", BF16, F32)
        if accumulator is F32 and types == [F16, F16]:
            return Engine("f16", F16, F32)
        if accumulator is U32 and all(t.kind == "signed" and t.bits <= 8 for t in types):
            return Engine("s8", TYPES["s8"], U32)
        if may_use_tf32(op, options.tf32):
            return Engine("tf32", F32, F32)
    return Engine("fma", accumulator, accumulator)


@dataclass(frozen=True, eq=False)
class Factor:
    """One side of a product, as a matrix for each batch."""

    read: Read
    outer: Index
    depth: Index
    engine: Engine
    visits: list[Visit]
    along_depth: bool
    """Whether it is contiguous along its depth, rather than along its other side."""
    run: int
    """How many neighbours along a chunk one thread stages."""
    source: Visit | None
    """The input from which it can be copied as it is, a chunk at a time."""

    @property
    def is_transposed(self) -> bool:
        """Whether the factor's chunks run along `outer`, which only 16-bit `ldmatrix` can undo."""
        return _is_transposed(self.engine, self.along_depth)

    def code(self, region: FusionRegion) -> int:
        """The instructions for each element, on its way to shared memory."""
        inside = [visit.op for visit in self.visits if visit.op in region.inside]
        return 0 if self.source else 2 + sum(map(instructions_for, inside))

    def count(self, work: Work, elements: float) -> None:
        """Add the work of staging so many elements."""
        before = work.instructions
        order = (self.depth, self.outer) if self.along_depth else (self.outer, self.depth)
        work.compute(self.visits, elements, order)
        if self.source:
            work.instructions = before + elements / self.engine.chunk
        work.local_bytes += elements * self.engine.itemsize


def _is_transposed(engine: Engine, along_depth: bool) -> bool:
    return not along_depth and engine.is_tensor and engine.itemsize == 2


def factor_of(
    region: FusionRegion,
    read: Read,
    outer: Index,
    depth: Index,
    engine: Engine,
    stops: Collection[Instruction],
) -> Factor:
    visits = Tracer(region, stops).trace([(read.operand, read.position)])
    loads = [visit for visit in visits if visit.op not in region.inside]

    def moved(*order: Index) -> float:
        return sum(sector_bytes(v.position, v.op.shape.type.dtype.itemsize, order) for v in loads)

    along_depth = outer == ZERO or (moved(depth) <= moved(outer) and depth != ZERO)
    along = outer if _is_transposed(engine, along_depth) else depth
    run, is_gathered = engine.chunk, not along_depth and along is depth
    widest = max((visit.op.shape.type.dtype.itemsize for visit in loads), default=1)

    def suits(run: int) -> bool:
        is_aligned = all(moves_in_runs(visit.position, along, run) for visit in loads)
        return is_aligned and run * widest <= VECTOR_BYTES

    while run > 1 and not is_gathered and not suits(run):
        run //= 2
    is_copy = (
        len(loads) == 1
        and loads[0].op.shape.type is engine.stored
        and all(v.op.opcode in _ONLY_MOVES for v in visits if v is not loads[0])
        and lane_stride(loads[0].position, along, engine.chunk) == 1
        and all(lane_stride(index, along, engine.chunk) == 0 for index, _ in read.guards)
    )
    return Factor(
        read, outer, depth, engine, visits, along_depth, run, loads[0] if is_copy else None
    )
