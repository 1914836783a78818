"""Dots and convolutions as batched matrix products, tiled through shared memory."""

from collections.abc import Callable

from ...ir import Computation, Instruction
from ..indexing import Index, delinearize, linearize
from ..lower.contraction import contraction_of
from ..options import Options
from .code import within
from .elements import Elements
from .kernel import Step
from .scalars import ctype

_SIDE = 16
"""A block is 16 × 16 threads, and each step takes this much of the contracted dimension."""


def emit_tiled_matmul(fusion: Computation, hero: Instruction, options: Options) -> list[Step]:
    e = Elements.of_fusion(fusion)
    code, product = e.code, contraction_of(hero)
    batches, rows, columns, depth = product.sizes
    tile = options.matmul_tile or next((t for t in (64, 32) if min(rows, columns) >= 2 * t), _SIDE)
    share, element = tile // _SIDE, ctype(product.accumulator)
    grid = (batches, -(-rows // tile), -(-columns // tile))
    blocks = grid[0] * grid[1] * grid[2]
    batch, tile_row, tile_column = delinearize(code.index("blockIdx.x", 0, blocks - 1), grid)
    thread = e.kernel.thread_in_block(_SIDE * _SIDE)
    y, x = thread // _SIDE, thread % _SIDE
    code.line(f"__shared__ {element} left[{_SIDE}][{tile + 1}], right[{_SIDE}][{tile + 1}];")
    code.line(f"{element} sums[{share}][{share}] = {{}};")

    def stage(
        array: str,
        first: Index,
        size: int,
        start: Index,
        along_depth: bool,
        read: Callable[..., str],
    ) -> None:
        """Copy a slab, with neighbouring threads on whichever side is contiguous in memory."""
        with code.loop(share, unroll=share) as n:
            outer, inner = (n * _SIDE + y, x) if along_depth else (n * _SIDE + x, y)
            value = code.variable(element)
            with code.when(within(first + outer, size), within(start + inner, depth)):
                at = code.narrowed(first + outer, size), code.narrowed(start + inner, depth)
                code.line(f"{value} = {read(e, batch, *at)};")
            code.line(f"{array}[{inner}][{outer}] = {value};")

    with code.loop(-(-depth // _SIDE)) as slab:
        stage("left", tile_row * tile, rows, slab * _SIDE, product.depth_is_minor[0], product.left)
        stage(
            "right",
            tile_column * tile,
            columns,
            slab * _SIDE,
            product.depth_is_minor[1],
            product.right,
        )
        code.line("__syncthreads();")
        with code.loop(_SIDE, unroll=_SIDE if depth > 256 else 2) as k:
            lefts = [code.read(element, f"left[{k}][{y + i * _SIDE}]") for i in range(share)]
            rights = [code.read(element, f"right[{k}][{x + j * _SIDE}]") for j in range(share)]
            for i, a in enumerate(lefts):
                for j, b in enumerate(rights):
                    code.line(f"sums[{i}][{j}] = {product.multiply_add(a, b, f'sums[{i}][{j}]')};")
        code.line("__syncthreads();")
    with code.loop(share, unroll=share) as i, code.loop(share, unroll=share) as j:
        row, column = tile_row * tile + i * _SIDE + y, tile_column * tile + j * _SIDE + x
        with code.when(within(row, rows), within(column, columns)):
            index = product.output_index(
                batch, code.narrowed(row, rows), code.narrowed(column, columns)
            )
            value = product.rounded(e, code.read(element, f"sums[{i}][{j}]"))
            e.store_epilogue(fusion, hero, [value], linearize(index, hero.shape.dims))
    return [Step(e.kernel.finish("tiled_matmul", blocks, _SIDE * _SIDE))]
