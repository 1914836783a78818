"""Collectives as kernels over memory that peers share.

Their first buffers are the abort word, this device's flags, and each peer's flags. Their integers
are this device's rank and the launch's number.
"""

from ...ir import Computation, Shape
from ...ir.types import U32, element_type
from ..analysis.indexing import Index
from ..codegen.elements import Elements
from ..codegen.kernel import Kernel, KernelBuilder, block_size
from ..codegen.scalars import ctype
from ..targets import VECTOR_BYTES

MAX_BLOCKS = 16
"""Blocks wait for each other across devices, so all of them must be resident at once."""
_THREADS = 256
_INTEGERS = ("rank", "epoch")


def _pick(first: int, count: int, which: str) -> str:
    return (
        "".join(f"{which} == {n} ? b{first + n} : " for n in range(count - 1))
        + f"b{first + count - 1}"
    )


def _barrier(kernel: KernelBuilder, peers: int) -> None:
    kernel.code.line(
        f"peer_barrier({_pick(2, peers, 'threadIdx.x')}, b1, b0, rank, {peers}, epoch);"
    )


def _finish(kernel: KernelBuilder, name: str, blocks: int, threads: int) -> Kernel:
    buffers = tuple(
        (n, ctype(shape.type)) for n, shape in enumerate([*kernel.inputs, *kernel.outputs])
    )
    return Kernel(name, "\n".join(kernel.code.lines), buffers, blocks, threads, _INTEGERS)


def _flags(peers: int) -> list[Shape]:
    return [Shape(U32)] * (2 + peers)


def emit_barrier(peers: int) -> Kernel:
    kernel = KernelBuilder(_flags(peers), [])
    _barrier(kernel, peers)
    return _finish(kernel, "barrier", 1, block_size(peers))


def emit_one_shot_all_reduce(shape: Shape, reducer: Computation, peers: int) -> Kernel:
    """Then come each peer's staging area, the input, this device's staging area and the output.

    A block stages its share of the input, waits for its peers to, and reduces theirs in rank order,
    so every device gets the same bits. Launches alternate between two staging areas: a device can
    be only one launch ahead of another, so it never overwrites what a peer still reads.
    """
    e = Elements(KernelBuilder(_flags(peers) + [shape] * (peers + 1), [shape] * 2))
    kernel, first, width = e.kernel, 2 + peers, VECTOR_BYTES // shape.type.dtype.itemsize
    while shape.size % width:
        width //= 2
    kernel.vector_width, vectors = width, shape.size // width
    threads = block_size(max(vectors, peers), _THREADS)
    blocks = min(MAX_BLOCKS, -(-vectors // threads))
    start = kernel.thread_in_grid(blocks, threads)

    def load(number: int, vector: Index) -> list[str]:
        return [kernel.load(number, vector * width + lane) for lane in range(width)]

    with e.code.loop(vectors, start, blocks * threads) as vector:
        kernel.store_run(0, vector * width, load(first + peers, vector))
    _barrier(kernel, peers)
    with e.code.loop(vectors, start, blocks * threads) as vector:
        totals = load(first, vector)
        for peer in range(1, peers):
            totals = [
                e.call(reducer, pair)
                for pair in zip(totals, load(first + peer, vector), strict=True)
            ]
        kernel.store_run(1, vector * width, totals)
    return _finish(kernel, "one_shot_all_reduce", blocks, threads)


def emit_one_shot_ragged(source: Shape, output: Shape, table: Shape, peers: int) -> Kernel:
    """Takes each peer's staged output, then the input and the first three tables. It uses no flags.

    A block copies one update straight to its receiver, in the widest words that rows allow.
    """
    row_bytes = source.nbytes // source.dims[0]
    word = next(n for n in (16, 8, 4, 2, 1) if row_bytes % n == 0)
    words = Shape(element_type("c128" if word == 16 else f"u{8 * word}"))
    kernel = KernelBuilder([words] * (peers + 1) + [table] * 3, [])
    code, per_row = kernel.code, row_bytes // word
    update = code.index("blockIdx.x", 0, table.size - 1)
    start, size, place = (code.let("s64", kernel.load(peers + 1 + n, update)) for n in range(3))
    fits = [
        f"{first} >= 0 && {first} <= {rows} - {size}"
        for first, rows in ((start, source.dims[0]), (place, output.dims[0]))
    ]
    target = code.let("auto", _pick(0, peers, f"({update // (table.size // peers)})"))
    with (
        code.when(f"{size} > 0", *fits),
        code.block(f"for (s64 i = threadIdx.x; i < {size} * {per_row}; i += {_THREADS})"),
    ):
        code.line(f"{target}[{place} * {per_row} + i] = b{peers}[{start} * {per_row} + i];")
    return _finish(kernel, "one_shot_ragged", table.size, _THREADS)
