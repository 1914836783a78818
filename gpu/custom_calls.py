"""Users' own CUDA kernels for custom calls."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..ir import Instruction

Extent = int | Sequence[int]


class CustomKernel(NamedTuple):
    source: str
    name: str
    launch: Callable[[Instruction], tuple[Extent, Extent]]


CUSTOM_KERNELS: dict[str, CustomKernel] = {}


def register_custom_call(
    target: str, source: str, kernel: str, launch: Callable[[Instruction], tuple[Extent, Extent]]
) -> None:
    """Have an `extern "C"` kernel compute the custom calls to `target`.

    It gets a pointer to each array of the operands and then of the result, all dense and row-major.
    `launch(instruction)` gives its grid and block.
    """
    CUSTOM_KERNELS[target] = CustomKernel(source, kernel, launch)
