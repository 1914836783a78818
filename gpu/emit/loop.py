"""One thread per element, or per vector of elements."""

from ...ir import Computation, Instruction
from ..analysis.indexing import Index, delinearize, linearize
from ..analysis.maps import clamped_starts
from ..codegen.code import within
from ..codegen.elements import Elements
from ..codegen.kernel import Kernel, block_size
from ..options import Options
from ..schemes.loop import LoopScheme
from .steps import Step


def emit_loop(e: Elements, scheme: LoopScheme) -> Kernel:
    kernel, code, region = e.kernel, e.code, scheme.region
    blocks, threads, repeats = scheme.work.blocks, scheme.work.threads, scheme.repeats
    width = kernel.vector_width = scheme.width
    count = kernel.outputs[0].size // width

    def compute(items: list[Index]) -> None:
        runs = [[item * width + lane for lane in range(width)] for item in items]
        e.compute_and_store(region, [(op, run) for op in region.outputs for run in runs])

    if repeats == 1:
        compute([kernel.each(count, threads)[1]])
        return kernel.finish("loop", blocks, threads, stores_once=True)
    block, thread = code.index("blockIdx.x", 0, blocks - 1), kernel.thread_in_block(threads)
    span = threads * repeats
    if full := count // span:
        with code.when(within(block, full)):
            first = code.narrowed(block, full) * span + thread
            compute([first + n * threads for n in range(repeats)])
    if full < blocks:
        with (
            code.when(f"{block} == {full}"),
            code.loop(count, thread + full * span, threads) as item,
        ):
            compute([item])
    return kernel.finish("interleaved_loop", blocks, threads, stores_once=True)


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
