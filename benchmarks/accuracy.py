"""The reference's worst error against mpmath, in ULP: `python benchmarks/accuracy.py [STRIDE]`.

Takes every STRIDE-th f16 and bf16 value (all, by default) and a sample of f32 and f64. A binary op
pairs each value with a drawn one. Exits 1 if an error through f32 exceeds 1 ULP.
"""

import math
import sys

import mpmath
import numpy as np

from hlocheck import ir, ref

FUNCTIONS = {
    **{
        name: getattr(mpmath, name)
        for name in "acos acosh asin asinh atanh cosh erf log sinh sqrt tan tanh".split()
    },
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    "cosine": mpmath.cos,
    "sine": mpmath.sin,
    "exponential": mpmath.exp,
    "exponential-minus-one": mpmath.expm1,
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "log-plus-one": mpmath.log1p,
    "logistic": lambda x: 1 / (1 + mpmath.exp(-x)),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "atan2": mpmath.atan2,
    "power": mpmath.power,
}
BINARY = ("atan2", "power")
TYPES = ("f16", "bf16", "f32", "f64")
# Past this their results have long overflowed or saturated, and mpmath takes long to say so.
SATURATING = dict.fromkeys(
    "cosh erf exp2 exponential exponential-minus-one logistic sinh tanh".split(), 1e4
)


def arguments(element, stride):
    """Zeros, infinities and NaNs have no error to measure; the corpus holds those cases."""
    generator, size = np.random.default_rng(0), element.dtype.itemsize
    if element.bits == 16:
        values = np.arange(0, 1 << 16, stride, dtype=np.uint16).view(element.dtype)
    else:
        count = 4000 // stride
        anywhere = generator.integers(0, 256, count * size, np.uint8).view(element.dtype)
        usual = generator.standard_normal(count) * 2.0 ** generator.integers(-8, 8, count)
        values = np.concatenate([anywhere, usual.astype(element.dtype)])
    return values[np.isfinite(values.astype(float)) & (values != 0)]


def error_in_ulps(got, exact, info):
    if isinstance(exact, mpmath.mpc):
        return 0 if math.isnan(got) else math.inf
    if math.isnan(got):
        return math.inf
    if math.isinf(got):
        return 0 if abs(exact) > float(info.max) and (exact > 0) == (got > 0) else math.inf
    exponent = max(mpmath.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp
    return float(mpmath.ldexp(abs(got - exact), info.nmant - exponent))


def worst_error(opcode, type_name, stride=1):
    element = ir.element_type(type_name)
    with np.errstate(all="ignore"), mpmath.workprec(80):
        operands = [arguments(element, stride)]
        if opcode in BINARY:
            drawn = np.random.default_rng(1).standard_normal(operands[0].size) * 3
            operands.append(drawn.astype(element.dtype))
        b = ir.Builder()
        b.op(opcode, *[b.parameter(ir.Shape(element, x.shape)) for x in operands])
        columns = [x.astype(float).tolist() for x in (ref.run(b.module(), *operands), *operands)]
        limit = SATURATING.get(opcode, math.inf)
        return max(
            error_in_ulps(
                got,
                FUNCTIONS[opcode](*(mpmath.mpf(max(-limit, min(x, limit))) for x in xs)),
                element.finfo,
            )
            for got, *xs in zip(*columns, strict=True)
        )


if __name__ == "__main__":
    stride, failed = int(sys.argv[1]) if sys.argv[1:] else 1, False
    print(f"{'':24}" + "".join(f"{name:>8}" for name in TYPES))
    for opcode in FUNCTIONS:
        errors = [worst_error(opcode, name, stride) for name in TYPES]
        failed |= max(errors[:3]) > 1
        print(f"{opcode:24}" + "".join(f"{error:8.3f}" for error in errors), flush=True)
    sys.exit(failed)
