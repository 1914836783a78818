"""A thread for each element, or vector of elements, of outputs that are all of one size."""

from dataclasses import dataclass

from ..cost import Work, instructions_for
from ..emit.kernel import block_size
from ..options import Options
from ..tiling import Region, Tracer, UnfitError, axis, size_of
from .base import HEROES, Scheme, ceil_div, vector_width


@dataclass(frozen=True, eq=False)
class LoopScheme(Scheme):
    width: int

    def __str__(self) -> str:
        return f"loop, {self.width} to a thread"


def loop_scheme(region: Region, options: Options) -> LoopScheme:
    size = size_of(region.outputs[0])
    if any(size_of(op) != size for op in region.outputs):
        raise UnfitError("its outputs would differ in size")
    code = sum(map(instructions_for, region.members))
    width = 1 if region.having(*HEROES) else vector_width(region, options, size, size, code)
    items = size // width
    item, lane, threads = axis("item", items), axis("lane", width), block_size(items)
    position, work = item * width + lane, Work(region, ceil_div(items, threads), threads)
    visits = Tracer(region).trace((op, position) for op in region.outputs)
    work.compute(visits, size, (lane, item), {lane: width})
    for op in region.outputs:
        work.store(op, position, (lane, item))
    return LoopScheme(work, {item: threads}, width)
