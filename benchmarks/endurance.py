"""Whether memory stays flat: `python benchmarks/endurance.py [STEPS [PROGRAMS]]`.

Runs one compiled step of Adam 40,000 times on the simulator, or 800,000 times on a GPU, and then
compiles and runs 5,000 different programs. Exits with 1 if memory grew. Needs Linux.
"""

import gc
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np

from hlocheck import gpu, ir

SIZE = 64
MOST_GROWTH_MEGABYTES = 16


def adam_step():
    """Draws weights toward a target, with the gradient clipped by its norm."""
    b = ir.Builder("adam")
    weights, mean, variance, target = (b.parameter(f"f32[{SIZE}]") for _ in range(4))

    def times(factor, x):
        return b.op("multiply", b.full(factor, x.shape), x)

    def rows_total(x):
        adder = ir.parse("a = f32[] parameter(0)\nb = f32[] parameter(1)\nc = add(a, b)").entry
        return b.op("reduce", x, b.constant(0, "f32"), dimensions=[0], to_apply=adder)

    error = b.op("subtract", weights, target)
    loss = rows_total(b.op("multiply", error, error))
    clip = b.op("rsqrt", b.op("maximum", loss, b.constant(1, "f32")))
    gradient = b.op("multiply", error, b.broadcast(clip, [SIZE]))
    mean = b.op("add", times(0.9, mean), times(0.1, gradient))
    square = b.op("multiply", gradient, gradient)
    variance = b.op("add", times(0.999, variance), times(0.001, square))
    scale = b.op("rsqrt", b.op("add", variance, b.full(1e-6, variance.shape)))
    weights = b.op("subtract", weights, times(0.003, b.op("multiply", mean, scale)))
    return b.module(b.op("tuple", weights, mean, variance, loss))


def held(device):
    """Megabytes on the host and on the GPU, and open files."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_gpu = 0 if device.is_simulated else -device.cupy.cuda.runtime.memGetInfo()[0]
    return np.array(
        [pages * resource.getpagesize() / 2**20, on_gpu / 2**20, len(os.listdir("/proc/self/fd"))]
    )


def stays_flat(device, what, count, work):
    """Measures from the end of the first quarter, by when the bounded caches are full."""
    started, samples = time.process_time(), []
    for quarter in range(4):
        for n in range(quarter * count // 4, (quarter + 1) * count // 4):
            work(n)
        samples.append(held(device))
    host, on_gpu, files = samples[-1] - samples[0]
    print(
        f"{count:,} {what} on {device.name}, {time.process_time() - started:.0f} s of CPU time; "
        f"MB after each quarter: {', '.join(f'{sample[0]:.1f}' for sample in samples)}; "
        f"growth {host:.1f} MB, {on_gpu:.1f} MB on the GPU, {files:.0f} files",
        flush=True,
    )
    return max(host, on_gpu) < MOST_GROWTH_MEGABYTES and files <= 0


def train(device, steps):
    program, place = gpu.compile(adam_step(), device), np if device.is_simulated else device.cupy
    target = place.linspace(-1, 1, SIZE, dtype=np.float32)
    state = [place.zeros(SIZE, np.float32) for _ in range(4)]

    def step(_):
        state[:] = program.run(*state[:3], target)

    flat = stays_flat(device, "steps", steps, step)
    print(f"the loss went from {float((target**2).sum()):.3g} to {float(state[3]):.3g}")
    return flat and float(state[3]) < float((target**2).sum())


def compile_many(device, programs):
    def one(n):
        size = n % 50 + 1
        text = f"x = s32[{size}] parameter(0)\nc = s32[{size}] broadcast(s32[] constant({n}))"
        program = gpu.compile(ir.parse(f"{text}\nr = add(x, c)"), device, cache=False)
        assert program.run(np.ones(size, np.int32)).tolist() == [n + 1] * size

    return stays_flat(device, "programs", programs, one)


if __name__ == "__main__":
    device, counts = gpu.get_device(), list(map(int, sys.argv[1:]))
    steps, programs = counts + [40_000 if device.is_simulated else 800_000, 5000][len(counts) :]
    sys.exit(not all([train(device, steps), compile_many(device, programs)]))
