"""A right and a wrong Triton softmax, checked with no GPU. It needs the extra `kernels`."""

import torch
import triton
import triton.language as tl

from hlocheck import difftest


@triton.jit
def right_kernel(x, out, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + column
    row = tl.load(x + at, mask=column < width, other=float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), mask=column < width)


@triton.jit
def wrong_kernel(x, out, width, BLOCK: tl.constexpr):
    """Its load has no mask. The values come out right, so `allclose` would not notice."""
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + column
    row = tl.where(column < width, tl.load(x + at), float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), mask=column < width)


def softmax_with(kernel):
    def softmax(x):
        out, (rows, width) = torch.empty_like(x), x.shape
        kernel[(rows,)](x, out, width, BLOCK=triton.next_power_of_2(width))
        return out

    return softmax


def main():
    x = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0))
    verdicts = [
        difftest.compare(softmax_with(kernel), lambda x: torch.softmax(x, -1), x)
        for kernel in (right_kernel, wrong_kernel)
    ]
    print(*verdicts, sep="\n\n")
    return verdicts


if __name__ == "__main__":
    main()
