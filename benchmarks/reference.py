"""The reference's speed beside its peers, in one run: `python benchmarks/reference.py [DUMP.hlo]`.

Each figure is the least CPU time of a few runs. Needs the `xla` extra.
"""

import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib import _hlo
from jaxlib.mlir import ir as mlir_ir
from jaxlib.mlir.dialects import stablehlo

from hlocheck import ir, ref


def seconds(function, *args, runs=5):
    times = []
    for _ in range(runs):
        start = time.process_time()
        function(*args)
        times.append(time.process_time() - start)
    return min(times)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def scatter_add(x, rows):
    result = x.copy()
    np.add.at(result, rows, x)
    return result


def workloads(size):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((size, size), np.float32)
    rows = generator.integers(0, size, size, np.int32)
    return {
        "softmax": (jax.nn.softmax, softmax, [x]),
        "matmul": (jnp.matmul, np.matmul, [x, x.T.copy()]),
        "argmax": (lambda x: jnp.argmax(x, -1), lambda x: np.argmax(x, -1), [x]),
        "argsort": (jnp.argsort, lambda x: np.argsort(x, kind="stable"), [x]),
        "cumsum": (lambda x: jnp.cumsum(x, -1), lambda x: np.cumsum(x, -1), [x]),
        "gather": (lambda x, rows: x[rows], lambda x, rows: x[rows], [x, rows]),
        "scatter-add": (lambda x, rows: x.at[rows].add(x), scatter_add, [x, rows]),
    }


def against_numpy():
    ratios = []
    for name, (traced, plain, args) in workloads(1024).items():
        module = ir.from_jax(traced, *args)
        np.testing.assert_allclose(ref.run(module, *args), plain(*args), rtol=1e-3, atol=1e-3)
        ratios.append(seconds(ref.run, module, *args) / seconds(plain, *args))
        print(f"{name:12} {ratios[-1]:6.2f}× NumPy's time")
    print(f"{'geomean':12} {statistics.geometric_mean(ratios):6.2f}×")


def against_stablehlo():
    """At full size, matmul would take the StableHLO interpreter many minutes."""
    ratios = []
    for name, size in (("softmax", 1024), ("matmul", 128), ("argmax", 1024)):
        traced, _, args = workloads(size)[name]
        with mlir.make_ir_context():
            program = mlir_ir.Module.parse(jax.jit(traced).lower(*args).as_text())
            inputs = [mlir_ir.DenseElementsAttr.get(x) for x in args]
            theirs = seconds(stablehlo.eval_module, program, inputs, runs=1)
        ratios.append(theirs / seconds(ref.run, ir.from_jax(traced, *args), *args))
        print(f"{name:12} {ratios[-1]:6,.0f}× the StableHLO interpreter's speed at {size}×{size}")
    print(f"{'geomean':12} {statistics.geometric_mean(ratios):6,.0f}×")


if __name__ == "__main__":
    against_numpy()
    against_stablehlo()
    for path in sys.argv[1:]:
        text = Path(path).read_text()
        ratio = seconds(ir.parse, text, runs=3) / seconds(_hlo.hlo_module_from_text, text, runs=3)
        print(f"parsing {Path(path).name}: {ratio:.1f}× the time of XLA's parser")
