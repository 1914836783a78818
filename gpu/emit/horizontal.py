"""Independent kernels in one launch. Each gets a range of the blocks."""

from collections import Counter
from collections.abc import Sequence
from textwrap import indent

from ..codegen.kernel import Kernel


def side_by_side(parts: Sequence[tuple[Kernel, Sequence[int]]]) -> Kernel:
    """Join kernels into one. Each comes with the numbers that its buffers have in the whole."""
    threads, first = max(kernel.threads for kernel, _ in parts), 0
    lines, buffers, overwritable = [], {}, set[tuple[int, int]]()
    for kernel, numbers in parts:
        buffers |= {numbers[n]: element for n, element in kernel.buffers}
        overwritable |= {(numbers[old], numbers[new]) for old, new in kernel.overwritable}
        parameters = "".join(f", {element}* b{n}" for n, element in kernel.buffers)
        arguments = "".join(f", b{numbers[n]}" for n, _ in kernel.buffers)
        # Warps that have ended do not hold up a barrier.
        own = f" && threadIdx.x < {kernel.threads}" * (kernel.threads < threads)
        lines += [
            f"  if (blockIdx.x - {first}u < {kernel.blocks}u{own})",
            f"  [](const uint3 blockIdx{parameters}) {{",
            indent(kernel.body, "  "),
            f"  }}({{blockIdx.x - {first}u, 0, 0}}{arguments});",
        ]
        first += kernel.blocks
    users = Counter(numbers[n] for kernel, numbers in parts for n, _ in kernel.buffers)
    return Kernel(
        "horizontal",
        "\n".join(lines),
        tuple(sorted(buffers.items())),
        first,
        threads,
        overwritable=frozenset(pair for pair in overwritable if users[pair[0]] == 1),
        shared_bytes=max(kernel.shared_bytes for kernel, _ in parts),
        parts=frozenset(name for kernel, _ in parts for name in (kernel.emitter, *kernel.parts)),
    )
