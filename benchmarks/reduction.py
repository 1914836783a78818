"""Buries each of XLA's known faults in a module of 300 instructions, and times `hlocheck reduce`.

python benchmarks/reduction.py [NAME...]      (needs jaxlib 0.10.2, which has the faults)
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from hlocheck import corpus, ir
from hlocheck.corpus.case import Case, save_case
from hlocheck.corpus.runner import BUNDLED
from hlocheck.ir.builder import scalar_computation
from hlocheck.ir.types import F32

FAULTS = """atan2_of_folded_zeros constant_unsigned_index_with_top_bit_set
    convolution_crop_low_pad_high integer_power_with_large_exponent
    scatter_s8_index_into_longer_operand sum_of_large_broadcast
    update_with_shifted_slice_of_itself""".split()


def filler(b, pool, source):
    x, y = source.choice(pool[-4:]), source.choice(pool)
    opcode = source.choice(["add", "subtract", "maximum", "minimum", "tanh", "reverse", "reduce"])
    if opcode == "reduce":
        least, reducer = b.constant(-np.inf, F32), scalar_computation("maximum", F32)
        rows = b.op("reduce", x, least, dimensions=[1], to_apply=reducer)
        return b.op("subtract", y, b.broadcast(rows, x.shape.dims, [0]))
    if opcode == "reverse":
        return b.op("reverse", x, dimensions=[source.randrange(2)])
    return b.op(opcode, x) if opcode == "tanh" else b.op(opcode, x, y)


def buried(case, size=300, seed=0):
    """The fault's arguments wait on the work before it, and the work after it uses its results."""
    b, source = ir.Builder(), random.Random(seed)
    originals = [b.parameter(p.shape) for p in case.module.entry.parameters]
    pool = [b.parameter("f32[8,8]") for _ in range(3)]
    noise = np.random.default_rng(seed).standard_normal((3, 8, 8)).astype(np.float32)
    while len(b.instructions) < size // 2:
        pool.append(filler(b, pool, source))
    corner = b.reshape(b.op("slice", pool[-1], slice=[(0, 1, 1)] * 2), [])
    is_calm = b.compare(b.op("abs", corner), "LT", b.constant(1e30, F32))
    arguments = [
        b.op("select", b.broadcast(is_calm, x.shape.dims), x, b.op("negate", x)) for x in originals
    ]
    results = []
    for leaf in b.leaves(b.inline(case.module.entry, arguments)):
        shifted = b.op("add", b.convert(leaf, F32), b.broadcast(corner, leaf.shape.dims))
        results += [leaf, shifted]
    while len(b.instructions) < size:
        pool.append(filler(b, pool, source))
    unused = [x for x in pool if not any(x in op.operands for op in b.instructions)]
    module = b.module(b.op("tuple", *unused, *results))
    return Case(module, [[*case.device_args[0], *noise]])


def main(names):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "buried.hlo")
            save_case(path, buried(corpus.load_case(BUNDLED / "reports" / f"{name}.hlo")))
            command = [sys.executable, "-m", "hlocheck.difftest.cli", "reduce", path, "--json"]
            command += ["--inputs", path.with_suffix(".npz"), "--backend", "xla", "--out", folder]
            started = time.monotonic()
            found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            seconds = time.monotonic() - started
            script = subprocess.run([sys.executable, found["script"]], capture_output=True)
        print(
            f"{name}: {found['original_instructions']} -> {found['instructions']} instructions "
            f"in {seconds:.0f} s; the script says {script.stderr.decode().strip()[-150:]!r}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or FAULTS)
