"""JAX's own kernels that do not call LAPACK."""

import math

from ..module import Instruction
from ..types import F64
from .table import defines
from .terms import Term

_STEPS = 12
"""From this argument up, the asymptotic series are exact in f64."""
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def _series(z: Term, coefficients: list[float]) -> Term:
    """Sum a series in powers of 1 / z², starting from the first power."""
    total, square = z.like(0), z * z
    for coefficient in reversed(coefficients):
        total = (total + coefficient) / square
    return total


def _reflected(x: Term) -> tuple[Term, Term, Term]:
    """Return whether x < 0.5, then 1 - x if so or else x, and π times its distance from a pole."""
    is_low = x.test("LT", 0.5)
    return is_low, (x.like(1) - x).where(is_low, x), (x - x.apply("round-nearest-even")) * math.pi


@defines("cpu_lgamma_ffi cu_lgamma_ffi hip_lgamma_ffi")
def _lgamma(_: Instruction, x: Term) -> list[Term]:
    x = x.to(F64)
    is_low, z, angle = _reflected(x)
    is_small = z.test("LT", _STEPS)
    product = math.prod((z + n for n in range(1, _STEPS)), start=z).where(is_small, 1)
    far = (z + _STEPS).where(is_small, z)
    series = _series(far, [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]) * far
    value = (far - 0.5) * (far.apply("log") - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    value = (value - product.apply("log")).where(((z - 1) * (z - 2)).test("NE", 0), 0)
    mirrored = x.like(math.log(math.pi)) - angle.apply("sine").apply("abs").apply("log") - value
    return [mirrored.where(is_low, value).where(x.apply("abs").test("NE", math.inf), math.inf)]


@defines("cpu_digamma_ffi cu_digamma_ffi hip_digamma_ffi")
def _digamma(_: Instruction, x: Term) -> list[Term]:
    x = x.to(F64)
    is_low, z, angle = _reflected(x)
    one, far = x.like(1), z + _STEPS
    value = (
        far.apply("log")
        - one / (far * 2)
        - _series(far, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)])
    )
    for n in range(_STEPS):
        value -= one / (z + n)
    mirrored = (value - x.like(math.pi) / angle.apply("tan")).where(angle.test("NE", 0), math.nan)
    return [mirrored.where(is_low, value).where(x.test("NE", 0), x.like(-1) / x)]


@defines("cu_threefry2x32_ffi hip_threefry2x32_ffi")
def _threefry(_: Instruction, first: Term, second: Term, x: Term, y: Term) -> list[Term]:
    keys = [first, second, first.each("xor", second).each("xor", 0x1BD11BDA)]
    x, y = x + first, y + second
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x += y
            y = (
                y.each("shift-left", bits)
                .each("or", y.each("shift-right-logical", 32 - bits))
                .each("xor", x)
            )
        x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + block
    return [x, y]
