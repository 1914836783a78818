"""Measures a backend's transcendentals against the reference, for the ULP table of its profile.

python benchmarks/backend_ulps.py xla [PYTHON]
"""

import sys

import numpy as np

from hlocheck import ir, ref
from hlocheck.difftest.backends import get_backend
from hlocheck.difftest.bounds.interval import spacing
from hlocheck.ref.ops.elementwise import TRANSCENDENTAL

COUNT = 40_000


def samples(element, seed):
    """Half are near 1, where most functions bend; half cover the type's normal range."""
    generator, info = np.random.default_rng(seed), element.finfo
    exponents = np.concatenate(
        [
            generator.uniform(-6, 7, COUNT // 2),
            generator.uniform(info.minexp + 1, info.maxexp - 1, COUNT // 2),
        ]
    )
    return (np.exp2(exponents) * generator.choice([-1, 1], COUNT)).astype(element.dtype)


def worst_error(backend, opcode, element):
    b = ir.Builder()
    args = [samples(element, seed) for seed in range(1 + (opcode in ("power", "atan2")))]
    module = b.module(b.op(opcode, *(b.parameter(f"{element}[{COUNT}]") for _ in args)))
    exact = ref.run(module, *args, f64=True)
    try:
        actual = backend.run(module, [args])[0].astype(float)
    except ir.HloError:
        return "refused"
    normal = (abs(exact) > 4 * element.finfo.smallest_normal) & (abs(exact) < element.finfo.max)
    errors = np.where(
        normal, np.nan_to_num(abs(actual - exact) / spacing(exact, element), nan=np.inf), 0
    )
    at = errors.argmax()
    return f"{errors[at]:.3g} at {', '.join(f'{float(x[at]):.6g}' for x in args)}"


if __name__ == "__main__":
    options = {"python": sys.argv[2]} if sys.argv[2:] else {}
    backend = get_backend(sys.argv[1], **options)
    print(f"worst ULP error on {backend.device}")
    with np.errstate(all="ignore"):
        for opcode in sorted({*TRANSCENDENTAL, "sqrt"}):
            types = map(ir.element_type, ["f16", "f32", "f64"])
            print(f"{opcode:<22}", *(f"{t}: {worst_error(backend, opcode, t):<32}" for t in types))
