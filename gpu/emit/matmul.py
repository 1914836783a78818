"""Dots and convolutions as batched matrix products, on tensor cores where they can be."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir import Instruction
from ..analysis.indexing import Index, delinearize
from ..codegen.code import within
from ..codegen.elements import Elements
from ..codegen.kernel import Kernel
from ..codegen.scalars import ctype
from ..lower.contraction import rounded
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


def emit_epilogue(
    e: Elements,
    scheme: Scheme,
    epilogue: Epilogue,
    sums: str,
    batch: Index,
    sides: tuple[Side, Side],
    is_transposed: bool,
    known: Callable[[Index], dict[Instruction, Any]] = lambda _: {},
) -> None:
    """Finish and store a block's sums. `known` gives other ops' values for a row of the block."""
    code, product, width, threads = e.code, epilogue.product, epilogue.width, scheme.work.threads
    slow, fast = sides[::-1] if is_transposed else sides
    element, e.kernel.vector_width = ctype(product.accumulator), width
    tile = code.let(
        "auto",
        f"SumTile<{element}, {fast.size}, {int(is_transposed)}>{{({element}*)dynamic_shared}}",
    )
    code.line("__syncthreads();")
    code.line(f"{tile}.store({sums}, {sides[0].warp_first}, {sides[1].warp_first});")
    code.line("__syncthreads();")
    per_line, thread = fast.size // width, e.kernel.thread_in_block(threads)
    unroll = 2 if len(epilogue.visits) <= _SHORT_EPILOGUE else 1
    with code.loop(slow.size * per_line // threads, unroll=unroll) as step:
        item = step * threads + thread
        line, place = item // per_line, item % per_line * width
        lines, vectors = slow.axis.high + 1, (fast.axis.high + 1) // width
        vector = (fast.first + place) // width
        with code.when(within(slow.first + line, lines), within(vector, vectors)):
            totals = code.read("auto", f"load_vector<{width}>({tile}.at({line}, {place}))")
            at = {epilogue.batch: batch, slow.axis: code.narrowed(slow.first + line, lines)}
            lanes = []
            for lane in range(width):
                bound = known(place + lane if is_transposed else line)
                bound[product.op] = rounded(e, product, f"{totals}.at[{lane}]")
                along = code.narrowed(vector, vectors) * width + lane
                lanes.append((Elements(e.kernel, bound), at | {fast.axis: along}))
            stores = []
            for op, position in epilogue.outputs.items():
                positions = [position.substitute(values) for _, values in lanes]
                pairs = zip(lanes, positions, strict=True)
                stores.append(
                    (op, positions, [frame.at_position(op, p) for (frame, _), p in pairs])
                )
            for op, positions, values in stores:
                e.store(scheme.region, op, positions, values)


def emit_matmul(e: Elements, scheme: MatmulScheme, has_async_copies: bool) -> Kernel:
    code, work, epilogue = e.code, scheme.work, scheme.epilogue
    (rows, columns, depth), (batches, height, breadth, length) = scheme.tile, epilogue.product.sizes
    down = ceil_div(height, rows)
    together = math.gcd(down, _ROWS_TOGETHER)
    grid = batches, down // together, ceil_div(breadth, columns), together
    batch, band, across, own = delinearize(code.index("blockIdx.x", 0, work.blocks - 1), grid)
    warp, warps_across = (
        e.kernel.thread_in_block(work.threads) // WARP,
        columns // scheme.warp_tile[1],
    )
    sides = (
        Side(
            epilogue.row,
            (band * together + own) * rows,
            rows,
            warp // warps_across * scheme.warp_tile[0],
        ),
        Side(epilogue.column, across * columns, columns, warp % warps_across * scheme.warp_tile[1]),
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
