"""A thread for each element, or for a few, of outputs that are all of one size."""

from dataclasses import dataclass

from ..analysis.tiling import FusionRegion, Tracer, UnfitError, axis, moves_in_runs, size_of
from ..codegen.kernel import block_size
from ..options import Options
from .base import HEROES, Scheme, ceil_div, vector_width
from .cost import Work, instructions_for


@dataclass(frozen=True, eq=False)
class LoopScheme(Scheme):
    width: int
    repeats: int
    """Where vectors cannot be wide, a thread takes several, a block's length apart."""

    def __str__(self) -> str:
        return f"loop, {self.repeats} x {self.width} elements to a thread"


def loop_scheme(region: FusionRegion, options: Options) -> LoopScheme:
    size = size_of(region.outputs[0])
    if any(size_of(op) != size for op in region.outputs):
        raise UnfitError("its outputs would differ in size")
    element, code = axis("element", size), sum(map(instructions_for, region.members))
    visits = Tracer(region).trace((op, element) for op in region.outputs)
    loads = [visit for visit in visits if visit.op not in region.inside and visit.op.shape.size > 1]
    width = most = 1 if region.having(*HEROES) else vector_width(region, options, 0, size, code)

    def suits(width: int) -> bool:
        fits = (not v.scope and moves_in_runs(v.position, element, width) for v in loads)
        return size % width == 0 and bool(options.vector_width or all(fits))

    while width > 1 and not suits(width):
        width //= 2
    items, repeats = size // width, most // width
    threads = block_size(ceil_div(items, repeats))
    work = Work(region, ceil_div(items, threads * repeats), threads)
    work.compute(visits, size, (element,), {element: most}, width)
    for op in region.outputs:
        work.store(op, element, (element,))
    return LoopScheme(work, {element: threads * most}, width, repeats)
