"""A bitonic network, in the form whose comparisons all point the same way.

Rows are padded to a power of two in thought only: a pair with a missing element is skipped. Steps
that stay within a tile run in shared memory; each longer one is a launch of its own.
"""

from collections.abc import Callable

from ...ir import Computation, Instruction
from ..analysis.indexing import Index, Indices, linearize, placed, unflatten
from ..codegen.code import within
from ..codegen.elements import Elements, unsupported
from ..codegen.kernel import Kernel, block_size, power_of_two_at_least
from ..codegen.scalars import ctype
from ..options import Options
from .steps import Step

_SHARED_BYTES = 48 * 1024


class _Network:
    def __init__(self, fusion: Computation, hero: Instruction) -> None:
        self.e, self.hero = Elements.of_fusion(fusion), hero
        self.dims, (self.axis,) = hero.operands[0].shape.dims, hero.attr("dimensions")
        self.length = self.dims[self.axis]
        self.rows = hero.operands[0].shape.size // self.length
        self.padded = power_of_two_at_least(self.length)
        self.count = len(hero.operands)

    def exists(self, slot: Index) -> tuple[str, str]:
        return within(slot // self.padded, self.rows), within(slot % self.padded, self.length)

    def index(self, slot: Index) -> Indices:
        code, others = self.e.code, [axis for axis in range(len(self.dims)) if axis != self.axis]
        row, along = (
            code.narrowed(slot // self.padded, self.rows),
            code.narrowed(slot % self.padded, self.length),
        )
        return placed(len(self.dims), unflatten(row, self.dims, others), ([self.axis], [along]))

    def address(self, slot: Index) -> Index:
        return linearize(self.index(slot), self.dims)

    def compare_and_swap(
        self,
        pair: Index,
        first: Index,
        read: Callable[[int, Index], str],
        write: Callable[[int, Index, str], None],
    ) -> None:
        """Emit one comparison of the step that the variables `span` and `merged` describe."""
        code, last = self.e.code, 2 * pair.high + 1
        low = code.index(
            f"({pair}) * 2{'LL' * (last >> 31 > 0)} - (({pair}) & (span - 1))", 0, last
        )
        high = code.index(f"{low} ^ (2 * span == merged ? merged - 1 : span)", 0, last)
        with code.when(*self.exists(first + high)):
            values = [(read(n, high), read(n, low)) for n in range(self.count)]
            with code.when(
                self.e.call(self.hero.attr("to_apply"), [v for both in values for v in both])
            ):
                for n, (from_high, from_low) in enumerate(values):
                    write(n, low, from_high)
                    write(n, high, from_low)


def _tile_kernel(net: _Network, tile: int, is_first: bool) -> Kernel:
    e, code, threads = net.e, net.e.code, tile // 2
    blocks = -(-net.rows * net.padded // tile)
    first, thread = (
        code.index("blockIdx.x", 0, blocks - 1) * tile,
        e.kernel.thread_in_block(threads),
    )
    for n, operand in enumerate(net.hero.operands):
        code.line(f"__shared__ {ctype(operand.shape.type)} tile{n}[{tile}];")
    with code.loop(tile, thread, threads) as own, code.when(*net.exists(first + own)):
        for n, operand in enumerate(net.hero.operands):
            value = (
                e.at(operand, net.index(first + own))
                if is_first
                else e.kernel.read_output(n, net.address(first + own))
            )
            code.line(f"tile{n}[{own}] = {value};")
    # A later pass finishes a merge that began in global memory, so it has no mirrored step.
    start, stop = (2, min(tile, net.padded)) if is_first else (2 * tile, 2 * tile)
    code.line("#pragma unroll 1")
    with code.block(f"for (int merged = {start}; merged <= {stop}; merged *= 2)"):
        code.line("#pragma unroll 1")
        with code.block(f"for (int span = min(merged, {tile}) / 2; span; span /= 2)"):
            code.line("__syncthreads();")
            net.compare_and_swap(
                thread,
                first,
                lambda n, slot: code.read("auto", f"tile{n}[{slot}]"),
                lambda n, slot, value: code.line(f"tile{n}[{slot}] = {value};"),
            )
    code.line("__syncthreads();")
    with code.loop(tile, thread, threads) as own, code.when(*net.exists(first + own)):
        for n in range(net.count):
            e.kernel.store(n, net.address(first + own), f"tile{n}[{own}]")
    return e.kernel.finish("sort_tiles", blocks, threads)


def _global_kernel(net: _Network) -> Kernel:
    kernel, pairs = net.e.kernel, net.rows * net.padded // 2
    blocks, pair = kernel.each(pairs, block_size(pairs))
    net.compare_and_swap(
        pair,
        Index(),
        lambda n, slot: kernel.read_output(n, net.address(slot)),
        lambda n, slot, value: kernel.store(n, net.address(slot), value),
    )
    return kernel.finish("sort_step", blocks, block_size(pairs), integers=("merged", "span"))


def emit_sort(fusion: Computation, hero: Instruction, options: Options) -> list[Step]:
    net = _Network(fusion, hero)
    tile = options.sort_tile or max(2, min(1024, power_of_two_at_least(net.rows * net.padded)))
    while tile * sum(x.shape.type.dtype.itemsize + 1 for x in hero.operands) > _SHARED_BYTES:
        tile //= 2
    if tile < 2 or net.padded >> 30 > 1:
        raise unsupported(hero, "its rows are too long or too many")
    steps = [Step(_tile_kernel(net, tile, is_first=True))]
    if net.padded > tile:
        across = _global_kernel(_Network(fusion, hero))
        finish = _tile_kernel(_Network(fusion, hero), tile, is_first=False)
        for level in range(tile.bit_length(), net.padded.bit_length()):
            spans = range(level - 1, tile.bit_length() - 2, -1)
            steps += [*(Step(across, (1 << level, 1 << span)) for span in spans), Step(finish)]
    return steps
