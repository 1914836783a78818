"""Running totals, which HLO writes as a reduce-window as long as its operand."""

from collections.abc import Sequence

from ...ir import Computation, Instruction
from ..analysis.indexing import Index, Indices, linearize, placed, unflatten
from ..analysis.predicates import scan_axis
from ..codegen.code import within
from ..codegen.elements import Elements
from ..codegen.kernel import block_size
from ..codegen.scalars import ctype
from ..lower.reduction import inits_of
from ..options import Options
from ..targets import WARP
from .steps import Step


class _Scan:
    def __init__(self, fusion: Computation, hero: Instruction) -> None:
        self.e, self.fusion, self.hero = Elements.of_fusion(fusion), fusion, hero
        self.axis, self.dims = scan_axis(hero) or 0, hero.operands[0].shape.dims
        self.length = self.dims[self.axis]
        self.rows = hero.operands[0].shape.size // self.length
        self.backwards = hero.attr("window")[self.axis].low == 0
        self.types = [leaf.type for leaf in hero.shape.leaves()]

    def index(self, row: Index, step: Index) -> Indices:
        others = [axis for axis in range(len(self.dims)) if axis != self.axis]
        along = step * -1 + (self.length - 1) if self.backwards else step
        return placed(len(self.dims), unflatten(row, self.dims, others), ([self.axis], [along]))

    def load(self, index: Indices) -> list[str]:
        return [self.e.at(x, index) for x in self.hero.operands[: len(self.types)]]

    def join(self, earlier: Sequence[str], later: Sequence[str]) -> list[str]:
        pair = (later, earlier) if self.backwards else (earlier, later)
        return self.e.combine(self.hero.attr("to_apply"), *pair)

    def store(self, index: Indices, values: Sequence[str]) -> None:
        self.e.store_epilogue(self.fusion, self.hero, values, linearize(index, self.dims))


def emit_serial_scan(fusion: Computation, hero: Instruction, _: Options) -> list[Step]:
    """A thread per row, for when there are many rows side by side."""
    scan = _Scan(fusion, hero)
    e, threads = scan.e, block_size(scan.rows)
    blocks, row = e.kernel.each(scan.rows, threads)
    totals = e.variables(scan.types, inits_of(e, hero))
    with e.code.loop(scan.length) as step:
        index = scan.index(row, step)
        values = scan.join(e.current(totals), scan.load(index))
        e.code.assign(totals, values)
        scan.store(index, values)
    return [Step(e.kernel.finish("serial_scan", blocks, threads))]


def emit_block_scan(fusion: Computation, hero: Instruction, options: Options) -> list[Step]:
    """A block per row. Each warp scans 32 elements by shuffles, then adds what came before them."""
    scan = _Scan(fusion, hero)
    e, code = scan.e, scan.e.code
    threads = max(WARP, options.row_threads or block_size(scan.length))
    row, thread = code.index("blockIdx.x", 0, scan.rows - 1), e.kernel.thread_in_block(threads)
    lane, warp = thread % WARP, thread // WARP
    shared = [code.fresh("shared") for _ in scan.types]
    for element, array in zip(scan.types, shared, strict=True):
        code.line(f"__shared__ {ctype(element)} {array}[{threads // WARP}];")
    carry = e.variables(scan.types, inits_of(e, hero))
    with code.loop(-(-scan.length // threads)) as chunk:
        step, own = chunk * threads + thread, e.variables(scan.types)
        with code.when(within(step, scan.length)):
            code.assign(own, scan.load(scan.index(row, code.narrowed(step, scan.length))))
        for distance in (1, 2, 4, 8, 16):
            earlier = [code.read("auto", f"shuffle({slot}, {lane - distance})") for slot in own]
            with code.when(f"{lane} >= {distance}"):
                code.assign(own, scan.join(earlier, e.current(own)))
        with code.when(f"{lane} == {WARP - 1}"):
            code.assign([f"{array}[{warp}]" for array in shared], own)
        code.line("__syncthreads();")
        with code.loop(threads // WARP) as other:
            with code.when(f"{other} == {warp}"):
                code.assign(own, scan.join(e.current(carry), e.current(own)))
            code.assign(
                carry, scan.join(e.current(carry), e.current([f"{a}[{other}]" for a in shared]))
            )
        code.line("__syncthreads();")
        with code.when(within(step, scan.length)):
            scan.store(scan.index(row, code.narrowed(step, scan.length)), e.current(own))
    return [Step(e.kernel.finish("block_scan", scan.rows, threads))]
