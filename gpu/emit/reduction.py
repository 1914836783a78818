"""Row and column reductions. Threads accumulate privately, then merge by warp shuffles."""

import math
from collections.abc import Sequence

from ...ir import Computation, Instruction
from ...ir.types import PRED
from ..indexing import Index
from ..lower.monoids import identity, monoid_opcodes
from ..lower.reduction import inits_of, reduced_elements, reduced_length
from ..options import Options
from .code import within
from .elements import Elements
from .kernel import Step, power_of_two_at_least
from .loop import vector_width
from .scalars import ctype, literal

WARP = 32
_BLOCK = 256


class Accumulator:
    """A thread's partial result. The init value is applied once, at the end.

    Without a known identity to start from, a last slot says whether there is a result yet.
    """

    def __init__(self, e: Elements, op: Instruction) -> None:
        self.e, self.op, self.reducer = e, op, op.attr("to_apply")
        self.types = [leaf.type for leaf in op.shape.leaves()]
        opcodes = monoid_opcodes(self.reducer)
        self.flagged = opcodes is None
        if opcodes:
            self.empty = [
                literal(t, identity(o, t)) for o, t in zip(opcodes, self.types, strict=True)
            ]
        else:
            self.types.append(PRED)
            self.empty = [f"{ctype(t)}{{}}" for t in self.types]
        self.slots = e.variables(self.types, self.empty)

    def _merged(self, left: Sequence[str], right: Sequence[str]) -> list[str]:
        if not self.flagged:
            return self.e.combine(self.reducer, left, right)
        both = self.e.combine(self.reducer, left[:-1], right[:-1])
        choices = zip(self.types, both, left, right, strict=False)
        merged = [
            self.e.let(t, f"{right[-1]} ? {left[-1]} ? {ab} : {b} : {a}") for t, ab, a, b in choices
        ]
        return [*merged, self.e.let(PRED, f"{left[-1]} || {right[-1]}")]

    def merge(self, other: Sequence[str]) -> None:
        self.e.code.assign(self.slots, self._merged(self.e.current(self.slots), other))

    def add(self, values: Sequence[str]) -> None:
        self.merge([*values, "true"] if self.flagged else values)

    def merge_lanes(self, lanes: int) -> None:
        """The first of each group of neighbouring lanes ends up with the group's result."""
        for step in range(lanes.bit_length() - 1):
            self.merge(
                [
                    self.e.code.read("auto", f"shuffle({s}, threadIdx.x ^ {1 << step})")
                    for s in self.slots
                ]
            )

    def pass_through_shared(
        self, size: int, writes: str, place: Index, reads: str, source: Index
    ) -> None:
        """Threads for which `writes` holds hand over their results; the rest start afresh."""
        code = self.e.code
        arrays = [code.fresh("shared") for _ in self.slots]
        for element, array in zip(self.types, arrays, strict=True):
            code.line(f"__shared__ {ctype(element)} {array}[{size}];")
        with code.when(writes):
            code.assign([f"{array}[{place}]" for array in arrays], self.slots)
        code.line("__syncthreads();")
        code.assign(self.slots, self.empty)
        with code.when(reads):
            code.assign(self.slots, [f"{array}[{source}]" for array in arrays])

    def result(self) -> list[str]:
        inits = inits_of(self.e, self.op)
        merged = self._merged(
            [*inits, "true"] if self.flagged else inits, self.e.current(self.slots)
        )
        return merged[: len(inits)]


def emit_row_reduction(fusion: Computation, hero: Instruction, options: Options) -> list[Step]:
    """Neighbouring threads read neighbouring elements of one row."""
    e = Elements.of_fusion(fusion)
    code, rows, length = e.code, hero.shape.leaves()[0].size, reduced_length(hero)
    width = e.kernel.vector_width = vector_width(fusion, options, length, rows * length)
    per_row = options.row_threads or min(
        _BLOCK, power_of_two_at_least(math.ceil(length / width / 4))
    )
    threads = max(per_row, min(_BLOCK, power_of_two_at_least(max(WARP, rows * per_row))))
    blocks = -(-rows * per_row // threads)
    thread = e.kernel.thread_in_block(threads)
    row, part = e.kernel.thread_in_grid(blocks, threads) // per_row, thread % per_row
    total = Accumulator(e, hero)
    unroll = 4 if length >= 8 * width * per_row else 1
    with code.when(within(row, rows)), code.loop(length // width, part, per_row, unroll) as step:
        for lane in range(width):
            total.add(reduced_elements(e, hero, code.narrowed(row, rows), step * width + lane))
    e.kernel.vector_width = 1
    total.merge_lanes(min(per_row, WARP))
    if per_row > WARP:
        warps = per_row // WARP
        first = thread // per_row * warps
        total.pass_through_shared(
            threads // WARP,
            f"{thread % WARP} == 0",
            thread // WARP,
            f"{part} < {warps}",
            first + part,
        )
        total.merge_lanes(warps)
    with code.when(f"{part} == 0", within(row, rows)):
        e.store_epilogue(fusion, hero, total.result(), code.narrowed(row, rows))
    return [Step(e.kernel.finish("row_reduction", blocks, threads))]


def emit_column_reduction(fusion: Computation, hero: Instruction, _: Options) -> list[Step]:
    """A warp reads 32 neighbouring columns, and a block's warps take turns down them."""
    e = Elements.of_fusion(fusion)
    code, columns, length = e.code, hero.shape.leaves()[0].size, reduced_length(hero)
    warps, blocks = _BLOCK // WARP, -(-columns // WARP)
    first, thread = code.index("blockIdx.x", 0, blocks - 1) * WARP, e.kernel.thread_in_block(_BLOCK)
    column, total = first + thread % WARP, Accumulator(e, hero)
    unroll = 4 if length >= 8 * warps else 1
    with (
        code.when(within(column, columns)),
        code.loop(length, thread // WARP, warps, unroll) as step,
    ):
        total.add(reduced_elements(e, hero, code.narrowed(column, columns), step))
    # Transposed, a column's parts are neighbouring lanes. This pitch puts them in different banks.
    pitch = WARP + WARP // warps
    total.pass_through_shared(
        warps * pitch,
        "",
        thread // WARP * pitch + thread % WARP,
        "",
        thread % warps * pitch + thread // warps,
    )
    total.merge_lanes(warps)
    column = first + thread // warps
    with code.when(f"{thread % warps} == 0", within(column, columns)):
        e.store_epilogue(fusion, hero, total.result(), code.narrowed(column, columns))
    return [Step(e.kernel.finish("column_reduction", blocks, _BLOCK))]
