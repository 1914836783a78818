"""What the simulator's checks cost, on causal attention of 8 x 1024 x 64 in Triton for an H100.

It fails if the run with all checks takes more than twice the CPU time of the run with none.
"""

import sys
import time
from unittest import mock

import torch
import triton
import triton.language as tl

from hlocheck import difftest
from hlocheck.gpu.sim import launching

HEADS, LENGTH, DEPTH, TILE = 8, 1024, 64, 64


@triton.jit
def attention(q, k, v, out, LENGTH: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr):
    head = tl.program_id(1) * LENGTH * DEPTH + tl.arange(0, DEPTH)[None, :]
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    queries = tl.load(q + head + rows * DEPTH)
    top, mass = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, DEPTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        columns = start + tl.arange(0, TILE)
        at = head + columns[:, None] * DEPTH
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) / 8
        scores = tl.where(columns[None, :] <= rows, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shrink, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
        total = tl.dot(weights.to(tl.float16), tl.load(v + at), total * shrink[:, None])
        mass, top = mass * shrink + tl.sum(weights, 1), higher
    tl.store(out + head + rows * DEPTH, total / mass[:, None])


def seconds(grid):
    q, k, v = torch.randn(3, HEADS, LENGTH, DEPTH, generator=torch.manual_seed(0)).half()
    start = time.process_time()
    attention[grid](q, k, v, torch.empty_like(q), LENGTH, DEPTH, TILE)
    return time.process_time() - start


if __name__ == "__main__":
    checks = dict.fromkeys(["BoundsCheck", "RaceCheck", "UninitialisedCheck"], lambda *_: None)
    with difftest.simulate("H100"):
        seconds((1, 1))
        checked = seconds((LENGTH // TILE, HEADS))
        with mock.patch.multiple(launching, **checks):
            bare = seconds((LENGTH // TILE, HEADS))
    print(f"{checked:.1f} s with the checks and {bare:.1f} s without: {checked / bare:.2f} times")
    sys.exit(checked > 2 * bare)
