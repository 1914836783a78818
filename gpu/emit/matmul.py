"""Dots and convolutions as batched matrix products, on tensor cores where they can be."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir import Instruction
from ..analysis.indexing import ZERO, Index, delinearize
from ..codegen.code import Code, within
from ..codegen.elements import Elements, at_positions
from ..codegen.kernel import Kernel
from ..codegen.scalars import ctype
from ..lower.contraction import rounded_together
from ..schemes.base import Scheme, ceil_div
from ..schemes.matmul import Epilogue, MatmulScheme
from ..targets import WARP
from .pipeline import Stager, declare_sums, multiply, pipeline

_ROWS_TOGETHER = 8
"""Blocks that run at once take this many tiles down before moving across, to share the cache."""
_SHORT_EPILOGUE = 16


class Side(NamedTuple):
    """The rows or the columns of a block's sums."""

    axis: Index
    first: Index
    size: int
    warp_first: Index
    """Within the block."""


Sides = tuple[Side, Side]


def sum_tile(
    code: Code, epilogue: Epilogue, sides: Sides, is_transposed: bool, offset: Index = ZERO
) -> str:
    element, width = ctype(epilogue.product.accumulator), sides[not is_transposed].size
    base = f"({element}*)(dynamic_shared + ({offset}))"
    return code.let("auto", f"SumTile<{element}, {width}, {int(is_transposed)}>{{{base}}}")


def store_sums(
    e: Elements,
    scheme: Scheme,
    epilogue: Epilogue,
    tile: str,
    batch: Index,
    sides: Sides,
    is_transposed: bool,
    threads: int,
    known: Callable[[Index], dict[Instruction, Any]] = lambda _: {},
) -> None:
    """Have this many threads finish and store a tile of sums.

    `known` gives a row's other values.
    """
    code, product, width = e.code, epilogue.product, epilogue.width
    slow, fast = sides[::-1] if is_transposed else sides
    e.kernel.vector_width = width
    per_line, thread = fast.size // width, e.kernel.thread_in_block(scheme.work.threads) % threads
    unroll = 2 if len(epilogue.visits) <= _SHORT_EPILOGUE else 1
    with code.loop(slow.size * per_line // threads, unroll=unroll) as step:
        item = step * threads + thread
        line, place = item // per_line, item % per_line * width
        lines, vectors = slow.axis.high + 1, (fast.axis.high + 1) // width
        vector = (fast.first + place) // width
        with code.when(within(slow.first + line, lines), within(vector, vectors)):
            totals = code.read("auto", f"load_vector<{width}>({tile}.at({line}, {place}))")
            sums = rounded_together(e, product, [f"{totals}.at[{n}]" for n in range(width)])
            frames = [
                Elements(
                    e.kernel, known(place + n if is_transposed else line) | {product.op: total}
                )
                for n, total in enumerate(sums)
            ]
            at = {epilogue.batch: batch, slow.axis: code.narrowed(slow.first + line, lines)}
            first, stores = code.narrowed(vector, vectors) * width, []
            for op, position in epilogue.outputs.items():
                positions = [position.substitute(at | {fast.axis: first + n}) for n in range(width)]
                stores.append((op, positions, at_positions(op, frames, positions)))
            for op, positions, values in stores:
                e.store(scheme.region, op, positions, values)


def emit_epilogue(
    e: Elements,
    scheme: Scheme,
    epilogue: Epilogue,
    sums: str,
    batch: Index,
    sides: Sides,
    is_transposed: bool,
    known: Callable[[Index], dict[Instruction, Any]] = lambda _: {},
) -> None:
    """Finish and store a whole block's sums."""
    tile = sum_tile(e.code, epilogue, sides, is_transposed)
    e.code.line("__syncthreads();")
    e.code.line(f"{tile}.store({sums}, {sides[0].warp_first}, {sides[1].warp_first});")
    e.code.line("__syncthreads();")
    store_sums(e, scheme, epilogue, tile, batch, sides, is_transposed, scheme.work.threads, known)


def tile_corner(scheme: MatmulScheme, number: Index) -> tuple[Index, Index, Index]:
    """The batch, the first row and the first column of a tile."""
    (rows, columns, _), (batches, height, breadth, _) = scheme.tile, scheme.epilogue.product.sizes
    down = ceil_div(height, rows)
    together = math.gcd(down, _ROWS_TOGETHER)
    grid = batches, down // together, ceil_div(breadth, columns), together
    batch, band, across, own = delinearize(number, grid)
    return batch, (band * together + own) * rows, across * columns


def emit_matmul(e: Elements, scheme: MatmulScheme, has_async_copies: bool) -> Kernel:
    code, work, epilogue = e.code, scheme.work, scheme.epilogue
    (rows, columns, depth), length = scheme.tile, epilogue.product.sizes[3]
    batch, row, column = tile_corner(scheme, code.index("blockIdx.x", 0, work.blocks - 1))
    warp, warps_across = (
        e.kernel.thread_in_block(work.threads) // WARP,
        columns // scheme.warp_tile[1],
    )
    sides = (
        Side(epilogue.row, row, rows, warp // warps_across * scheme.warp_tile[0]),
        Side(epilogue.column, column, columns, warp % warps_across * scheme.warp_tile[1]),
    )
    stagers, offset = [], 0
    for factor, side in zip(scheme.factors, sides, strict=True):
        stagers.append(
            Stager(
                e,
                factor,
                side.size,
                depth,
                offset,
                work.threads,
                {epilogue.batch: batch},
                side.first,
                has_async_copies,
            )
        )
        offset += scheme.stages * stagers[-1].tile_bytes
    sums = declare_sums(code, scheme.engine, *scheme.warp_tile)
    with pipeline(code, stagers, ceil_div(length, depth), scheme.stages) as (_, stage):
        left, right = (
            (s.tile(stage), side.warp_first) for s, side in zip(stagers, sides, strict=True)
        )
        multiply(code, scheme.engine, sums, left, right, min(depth, length))
    emit_epilogue(e, scheme, epilogue, sums, batch, sides, epilogue.is_transposed)
    return e.kernel.finish(
        scheme.name, work.blocks, work.threads, stores_once=True, shared_bytes=work.shared_bytes
    )
