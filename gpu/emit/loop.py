"""One thread per element, or per vector of elements."""

from ...ir import Computation, Instruction
from ..indexing import delinearize, linearize
from ..maps import clamped_starts
from ..options import Options
from ..schemes.loop import LoopScheme
from .elements import Elements
from .kernel import Kernel, Step, block_size


def emit_loop(e: Elements, scheme: LoopScheme) -> Kernel:
    kernel, region, threads = e.kernel, scheme.region, scheme.work.threads
    width = kernel.vector_width = scheme.width
    blocks, item = kernel.each(kernel.outputs[0].size // width, threads)
    e.compute_and_store(
        region, {op: [item * width + n for n in range(width)] for op in region.outputs}
    )
    return kernel.finish("loop", blocks, threads, stores_once=True)


def emit_update_slice(fusion: Computation, hero: Instruction, _: Options) -> list[Step]:
    """Writes only the update: the output already holds the operand."""
    e, update = Elements.of_fusion(fusion), hero.operands[1]
    if update.shape.size == 0:
        return []
    threads = block_size(update.shape.size)
    blocks, item = e.kernel.each(update.shape.size, threads)
    index = delinearize(item, update.shape.dims)
    starts = clamped_starts(e, hero.operands[2:], hero.shape.dims, update.shape.dims)
    place = linearize([i + start for i, start in zip(index, starts, strict=True)], hero.shape.dims)
    e.kernel.store(0, place, e.at(update, index))
    return [Step(e.kernel.finish("update_slice", blocks, threads))]
