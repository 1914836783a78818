"""A persistent product on Hopper. The first warpgroup fetches tiles, and the others multiply."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..analysis.indexing import ZERO, Index
from ..codegen.elements import Elements
from ..codegen.kernel import Kernel
from ..devices.base import TiledTensor
from ..schemes.base import ceil_div
from ..schemes.factors import GROUP_ROWS
from ..schemes.warpgroups import PANEL_BYTES, SLAB, WarpgroupScheme
from ..targets import VECTOR_BYTES, WARP, WARPGROUP
from .matmul import Side, store_sums, sum_tile, tile_corner
from .pipeline import declare_sums, panel_tile
from .wgmma import ALIGN_SHARED, Operand, finish_products, start_products

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
"""Three warpgroups start with 168 each, of which the first hands most on to the others."""


class _WarpgroupEmitter:
    def __init__(self, e: Elements, scheme: WarpgroupScheme) -> None:
        self.e, self.code, self.scheme = e, e.code, scheme
        self.rows, self.columns, self.depth = scheme.tile
        self.slabs = ceil_div(scheme.epilogue.product.sizes[3], self.depth)
        self.stage_bytes = (self.rows + self.columns) * PANEL_BYTES
        self.sums_offset = scheme.stages * self.stage_bytes
        self.thread = e.kernel.thread_in_block(scheme.work.threads)

    @contextmanager
    def _each_tile(self) -> Iterator[tuple[Index, Index, Index]]:
        block = self.code.index("blockIdx.x", 0, self.scheme.blocks - 1)
        with self.code.loop(self.scheme.work.blocks, block, self.scheme.blocks) as number:
            yield tile_corner(self.scheme, number)

    def _offset(self, side: int) -> Index:
        stage = Index.symbol(self.code.read("int", "ring.stage"), 0, self.scheme.stages - 1)
        return stage * self.stage_bytes + side * self.rows * PANEL_BYTES

    def _produce(self) -> None:
        code, scheme = self.code, self.scheme
        with self._each_tile() as (batch, *firsts), code.loop(self.slabs) as slab:
            code.line(f"ring.claim({self.stage_bytes});")
            for side, (factor, boxes) in enumerate(zip(scheme.factors, scheme.boxes, strict=True)):
                tensor, offset = boxes.tensor, self._offset(side)
                geometry = tensor.element_size, tensor.dims, tensor.strides, tensor.box
                number = tensor.memory.attr("number")
                name = self.e.kernel.tensor_map(TiledTensor(number, *geometry, tensor.swizzle))
                box = tensor.box[0 if factor.is_transposed else 1]
                for first in range(0, scheme.tile[side], box):
                    values = {scheme.epilogue.batch: batch, factor.depth: slab * self.depth}
                    values[factor.outer] = firsts[side] + first
                    corner = ", ".join(str(index.substitute(values)) for index in boxes.corner)
                    target = f"dynamic_shared + ({offset + first * PANEL_BYTES})"
                    code.line(f"ring.copy({target}, {name}, {corner});")
            code.line("ring.advance();")

    def _operand(self, side: int, first: Index) -> Operand:
        factor, outer = self.scheme.factors[side], self.scheme.tile[side]
        rows, length = (self.depth, outer) if factor.is_transposed else (outer, self.depth)
        chunks = length * factor.engine.itemsize // VECTOR_BYTES
        tile = panel_tile(rows, chunks, factor.is_transposed, self._offset(side))
        return Operand(factor, tile, first)

    def _multiply(self, first_row: Index) -> str:
        code, engine, shape = self.code, self.scheme.engine, (SLAB[0], self.columns)
        sums, steps = declare_sums(code, engine, *shape), self.depth // (2 * engine.chunk)
        part = declare_sums(code, engine, *shape) if self.scheme.promotes else sums
        with code.loop(self.slabs) as slab:
            code.line("ring.await();")
            operands = self._operand(0, first_row), self._operand(1, ZERO)
            start_products(code, part, self.columns, *operands, steps, self.scheme.promotes)
            if self.scheme.promotes:
                finish_products(code, part)
                code.line("ring.advance(); ring.release();")
                with code.loop(self.columns // 2, unroll=self.columns // 2) as n:
                    code.line(f"{sums}[0][{n // 4}][{n % 4}] += {part}[0][{n // 4}][{n % 4}];")
            else:  # One stage's products stay in flight while the next are started.
                code.line(f"await_products<1>(); if ({slab} > 0) ring.release();")
                code.line("ring.advance();")
        if not self.scheme.promotes:
            finish_products(code, sums)
            code.line("ring.release();")
        return sums

    def _consume(self) -> None:
        code, scheme, epilogue = self.code, self.scheme, self.scheme.epilogue
        # Through a shuffle, the compiler knows that it is the same for the whole warp.
        warp = code.index(f"shuffle({self.thread // WARP - 4}, 0)", 0, self.rows // SLAB[0] - 1)
        slab_bytes = SLAB[0] * SLAB[1] * scheme.engine.accumulator.dtype.itemsize
        with self._each_tile() as (batch, row, column):
            sums = self._multiply(warp // 4 * GROUP_ROWS)
            with code.loop(self.columns // SLAB[1]) as part:
                sides = (
                    Side(epilogue.row, row + warp * SLAB[0], SLAB[0], ZERO),
                    Side(epilogue.column, column + part * SLAB[1], SLAB[1], ZERO),
                )
                offset, is_transposed = warp * slab_bytes + self.sums_offset, epilogue.is_transposed
                tile = sum_tile(code, epilogue, sides, is_transposed, offset)
                code.line("__syncwarp();")
                for n in range(self.columns // SLAB[1]):  # Registers need constant indices.
                    store = f"store_part<{n * SLAB[1] // 8}, {SLAB[1] // 8}>"
                    code.line(f"if ({part} == {n}) {tile}.{store}({sums}, 0, 0);")
                code.line("__syncwarp();")
                store_sums(self.e, scheme, epilogue, tile, batch, sides, is_transposed, WARP)

    def emit(self) -> Kernel:
        code, scheme, work = self.code, self.scheme, self.scheme.work
        barriers = f"shared_address(dynamic_shared + {work.shared_bytes - 16 * scheme.stages})"
        trades = self.rows > GROUP_ROWS
        code.line(ALIGN_SHARED)
        code.line(f"Ring<{scheme.stages}> ring{{{barriers}, 0, 0}};")
        code.line(f"if (threadIdx.x == 0) ring.start({self.rows // SLAB[0]});")
        code.line("__syncthreads();")
        with code.block(f"if (threadIdx.x < {WARPGROUP})"):
            code.line(f"give_up_registers<{_PRODUCER_REGISTERS}>();" * trades)
            with code.when("threadIdx.x == 0"):
                self._produce()
        with code.block("else"):
            code.line(f"take_registers<{_CONSUMER_REGISTERS}>();" * trades)
            self._consume()
        features = ["persistent_grid"] * (scheme.blocks < work.blocks)
        kernel = self.e.kernel.finish(
            scheme.name, scheme.blocks, work.threads, (), True, work.shared_bytes, features
        )
        return replace(kernel, is_roomy=True)


def emit_warpgroup_matmul(e: Elements, scheme: WarpgroupScheme) -> Kernel:
    return _WarpgroupEmitter(e, scheme).emit()
