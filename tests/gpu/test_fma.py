import math
from fractions import Fraction

import numpy as np
import pytest

from hlocheck import difftest, gpu, ir, ref


def nearest(exact, info):
    """Rounds to nearest even, in fractions."""
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(size / unit) * unit
    return (math.inf if rounded > float(info.max) else float(rounded)) * (-1 if exact < 0 else 1)


def hard_operands(element, count=600):
    """Any bits at all; then sums that cancel; then short products, with a far smaller addend."""
    source, info = np.random.default_rng(0), element.finfo
    x, y, z = source.integers(0, 256, (3, count * element.dtype.itemsize), np.uint8).view(
        element.dtype
    )
    a, b = source.standard_normal((2, count)).astype(element.dtype)
    half = 2 ** (info.nmant // 2 + 1)
    c, d = source.integers(half, 2 * half, (2, count)).astype(element.dtype)
    tiny = (source.choice([-1, 1], count) * float(info.smallest_subnormal)).astype(element.dtype)
    columns = np.concatenate([[x, y, z], [a, b, -a * b], [c, d, tiny], [a * tiny, b, tiny]], 1)
    return columns[:, np.isfinite(columns.astype(float)).all(0)]


@pytest.mark.parametrize("name", ["f8e5m2", "f16", "bf16", "f32", "f64"])
def test_fma_rounds_once(device, name):
    element = ir.element_type(name)
    with np.errstate(all="ignore"):
        operands = hard_operands(element)
    b = ir.Builder()
    module = b.module(b.op("fma", *(b.parameter(ir.Shape(element, x.shape)) for x in operands)))
    rows = (map(Fraction, row) for row in operands.astype(float).T.tolist())
    wanted = [nearest(x * y + z, element.finfo) for x, y, z in rows]
    assert ref.run(module, *operands).astype(float).tolist() == wanted
    assert gpu.compile(module, device=device).run(*operands).astype(float).tolist() == wanted


@pytest.mark.parametrize("backend", ["xla", "iree"])
@pytest.mark.parametrize("op", ["fma(x, x, x)", "exp2(x)", "log2(x)"])
def test_a_compiler_that_lacks_a_new_opcode_refuses_it(backend, op):
    pytest.importorskip({"xla": "jaxlib", "iree": "iree.compiler"}[backend])
    module = ir.parse(f"x = f32[3] parameter(0)\ny = f32[3] {op}")
    verdict = difftest.check(module, np.float32([0.3, 1, 5]), backend=backend).verdict
    assert verdict in ("pass", "unsupported")
