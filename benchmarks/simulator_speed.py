"""The simulator's CPU time on the bundled matmul and attention, as a ratio to another checkout's.

`python benchmarks/simulator_speed.py FOLDER` needs that checkout in `FOLDER/hlocheck`. It fails if
this one is more than 1.5 times slower on any workload.
"""

import os
import subprocess
import sys
import time
import timeit

import numpy as np

from hlocheck import gpu
from hlocheck.difftest.bench.workloads import load_workload

MOST = 1.5
WORKLOADS = {
    "matmul, 256 a side": ("matmul_epilogue_bf16", {4096: 256}, 7),
    "matmul, 131 a side": ("matmul_epilogue_bf16", {4096: 131}, 7),
    "matmul, 512 a side": ("matmul_epilogue_bf16", {4096: 512}, 2),
    "attention, 2 x 128 x 64": ("attention_bf16", {8: 1, 16: 2, 2048: 128}, 7),
    "attention, 3 x 77 x 64": ("attention_bf16", {8: 1, 16: 3, 2048: 77}, 7),
    "attention, 4 x 512 x 64": ("attention_bf16", {8: 1, 16: 4, 2048: 512}, 2),
}


def least_seconds(name: str, sizes: dict[int, int], runs: int) -> float:
    module, random = load_workload(name).resized(sizes), np.random.default_rng(0)
    shapes = (parameter.shape for parameter in module.entry.parameters)
    args = [random.standard_normal(shape.dims).astype(shape.type.dtype) for shape in shapes]
    program = gpu.compile(module, gpu.Simulator())
    return min(timeit.Timer(lambda: program.run(*args), timer=time.process_time).repeat(runs, 1))


def main() -> int:
    own = [least_seconds(*workload) for workload in WORKLOADS.values()]
    if not sys.argv[1:]:
        print(*own)
        return 0
    environment = os.environ | {"PYTHONPATH": sys.argv[1]}
    others = subprocess.check_output([sys.executable, __file__], env=environment, text=True)
    ratios = np.array(own) / [float(seconds) for seconds in others.split()]
    for name, seconds, ratio in zip(WORKLOADS, own, ratios, strict=True):
        print(f"{name:24} {seconds:6.3f} s  {ratio:.2f} times the other's")
    return int(ratios.max() > MOST)


if __name__ == "__main__":
    sys.exit(main())
