"""What all schemes share, and which ops one thread may compute alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ...ir import Instruction
from ..analysis.indexing import Index
from ..analysis.maps import reduced_length
from ..analysis.predicates import scan_axis
from ..analysis.products import contraction_of
from ..analysis.tiling import FusionRegion, Tile, UnfitError, tile_of
from ..options import Options
from ..targets import VECTOR_BYTES
from .cost import Work

SHORT = 16
"""One thread can do a reduction or a scan of this length."""
OWN_KERNELS = frozenset("dynamic-update-slice scatter sort cholesky triangular-solve".split())
HEROES = OWN_KERNELS | frozenset(["reduce", "reduce-window", "dot", "convolution"])
"""Ops that can decide how a kernel's threads are laid out."""

_ENOUGH_FOR_VECTORS = 1 << 14
"""Below this many elements, more threads matter more than wider ones."""
_MOST_UNROLLED_CODE = 1024
"""The size is in simple instructions. Lanes are unrolled, so this bounds the time to compile."""


@dataclass(frozen=True, eq=False)
class Scheme:
    """One way to lay a fusion out over blocks and threads."""

    work: Work
    block: Mapping[Index, int]
    """How far one block reaches along the axes that it does not cover whole."""

    @property
    def region(self) -> FusionRegion:
        return self.work.region

    def tiles(self) -> list[tuple[Instruction, Tile]]:
        """What one block reads of each input."""
        return [(x, tile_of(at, x.shape.dims, self.block)) for x, at in self.work.loads]


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def is_serial(op: Instruction, options: Options) -> bool:
    """Say whether each element may be computed by one thread alone."""
    if op.opcode == "reduce":
        return options.reduction == "loop" or (
            not options.reduction and reduced_length(op) <= SHORT
        )
    if op.opcode == "reduce-window":
        return options.scan == "loop" or scan_axis(op) is None
    if op.opcode in ("dot", "convolution"):
        if options.matmul:
            return options.matmul == "loop"
        _, rows, columns, depth = contraction_of(op).sizes
        narrow = min(rows, columns)
        return not (min(narrow, depth) >= 8 or (narrow > 1 and depth >= 64))
    return op.opcode not in OWN_KERNELS


def cooperative(region: FusionRegion, options: Options) -> list[Instruction]:
    """The ops that threads must compute together."""
    return [op for op in region.members if op.opcode in HEROES and not is_serial(op, options)]


def itemsizes(region: FusionRegion, least: int) -> list[int]:
    """Return the element sizes of the inputs and outputs that have at least this many elements."""
    shapes = (leaf for op in (*region.inputs, *region.outputs) for leaf in op.shape.leaves())
    return [s.type.dtype.itemsize for s in shapes if s.size >= least] or [4]


def vector_width(
    region: FusionRegion, options: Options, length: int, points: int, code: int
) -> int:
    """Elements per access, dividing `length`. The widest large array moves 16 bytes."""
    width = VECTOR_BYTES // max(itemsizes(region, points)) if points >= _ENOUGH_FOR_VECTORS else 1
    width = options.vector_width or width
    while width > 1 and (length % width or width * code > _MOST_UNROLLED_CODE):
        width //= 2
    return width


def require_placed(
    outputs: Iterable[Instruction], places: Mapping[Instruction, Index], hero: Instruction
) -> dict[Instruction, Index]:
    for op in outputs:
        if op not in places:
            raise UnfitError(f"the elements of %{op.name} do not match those of %{hero.name}")
    return {op: places[op] for op in outputs}
