"""One thread per element, or per vector of elements."""

from ...ir import Computation, Instruction
from ...ir.ops.elementwise import BINARY_KINDS, UNARY_KINDS
from ...ir.values import flatten
from ..indexing import delinearize, linearize
from ..lower.indexing import clamped_starts
from ..options import Options
from .elements import Elements
from .kernel import VECTOR_BYTES, Step, block_size

_ENOUGH_FOR_VECTORS = 1 << 14
"""Below this many elements, more threads matter more than wider ones."""
_MOST_UNROLLED_CODE = 512
_LONG_FUNCTIONS = frozenset("power sine cosine tan remainder atan2".split())


def _code_size(op: Instruction) -> int:
    """Roughly, in simple instructions. Lanes are unrolled, so this bounds the time to compile."""
    if op.opcode not in UNARY_KINDS and op.opcode not in BINARY_KINDS:
        return 4 if op.opcode in ("pad", "concatenate", "gather", "map") else 1
    if op.opcode in (
        "add",
        "subtract",
        "multiply",
        "negate",
        "real",
        "imag",
        "complex",
        "and",
        "or",
        "xor",
    ):
        return 1
    element = op.operands[0].shape.type
    scale = (8 if element.is_complex else 1) * (4 if element.component.bits == 64 else 1)
    return scale * (32 if op.opcode in _LONG_FUNCTIONS else 6)


def vector_width(fusion: Computation, options: Options, length: int, work: int) -> int:
    """Elements per thread along a run of `length`, so that the narrowest big buffer moves 16
    bytes.
    """
    shapes = [p.shape for p in fusion.parameters] + fusion.root.shape.leaves()
    sizes = [s.type.dtype.itemsize for s in shapes if s.size >= work]
    width = VECTOR_BYTES // min(sizes, default=4) if work >= _ENOUGH_FOR_VECTORS else 1
    width, cost = options.vector_width or width, sum(map(_code_size, fusion.instructions))
    while width > 1 and (length % width or width * cost > _MOST_UNROLLED_CODE):
        width //= 2
    return width


def emit_loop(fusion: Computation, hero: Instruction | None, options: Options) -> list[Step]:
    e = Elements.of_fusion(fusion)
    kernel = e.kernel
    size = kernel.outputs[0].size
    width = kernel.vector_width = 1 if hero else vector_width(fusion, options, size, size)
    threads = block_size(size // width)
    blocks, item = kernel.each(size // width, threads)
    positions = [item * width + lane for lane in range(width)]
    lanes = [flatten(e.at_position(fusion.root, position)) for position in positions]
    for number, values in enumerate(zip(*lanes, strict=True)):
        kernel.store_run(number, positions[0], values)
    overwritable = frozenset(
        number
        for number, addresses in kernel.addresses_read.items()
        if addresses <= set(positions)
        and kernel.inputs[number].size == size
        and all(kernel.inputs[number].nbytes == output.nbytes for output in kernel.outputs)
    )
    return [Step(kernel.finish("loop", blocks, threads, overwritable=overwritable))]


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
