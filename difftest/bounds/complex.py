"""Bounds on complex functions: a disc around the reference's value, where the function is smooth.

Errors are relative to the modulus, as is usual. Infinities, NaNs, branch cuts and moduli near the
ends of the type's range are left unknown, because implementations differ there.
"""

from collections.abc import Callable

import numpy as np

from ...ir.types import C128, ElementType
from ...ref.numerics import Array
from ...ref.ops.elementwise import arithmetic
from .interpreter import IntervalInterpreter
from .interval import Interval, around, unit_roundoff, unless

_ULPS = 32
"""The error of a complex function, which is made of a few real ones that each err by a few ULPs."""

_LN2, _ZERO = np.array(np.log(2)), np.array(0.0)


def _to_ray(z: Array, start: float, direction: complex) -> Array:
    """Return the distance to the half-line that leaves `start × direction` away from the origin."""
    turned = z / direction
    return np.hypot(np.maximum(start - turned.real, 0), turned.imag)


def _to_poles(z: Array) -> Array:
    """Return the distance to the nearest odd multiple of iπ/2."""
    return np.hypot(z.real, np.abs(np.remainder(z.imag, np.pi) - np.pi / 2))


_CLEARANCE: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["log", "log2", "sqrt", "rsqrt", "cbrt"], lambda z: _to_ray(z, 0, -1)),
    **dict.fromkeys(
        ["asin", "acos", "atanh"], lambda z: np.minimum(_to_ray(z, 1, 1), _to_ray(z, 1, -1))
    ),
    "asinh": lambda z: np.minimum(_to_ray(z, 1, 1j), _to_ray(z, 1, -1j)),
    "acosh": lambda z: _to_ray(z, -1, -1),
    "log-plus-one": lambda z: _to_ray(z, 1, -1),
    "tanh": _to_poles,
    "tan": lambda z: _to_poles(1j * z),
    "logistic": lambda z: 2 * _to_poles(z / 2),
}
"""How far a point is from the function's cuts and poles. The other functions have none."""

_CANCELS = frozenset(
    [
        "log",
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atanh",
        "atan2",
        "log-plus-one",
        "exponential-minus-one",
    ]
)
"""Near their zeros away from the origin, these functions have only an absolute accuracy."""


def _value(opcode: str, *arguments: Array) -> Array:
    return arithmetic(opcode, C128, *(np.asarray(z, np.complex128) for z in arguments))


Disc = tuple[Array, Array]


def _analytic(opcode: str, z: Array, radius: Array) -> Disc:
    """Bound a function by Cauchy's estimate, from its largest change on a circle clear of poles."""
    value = _value(opcode, z)
    reach = (
        np.minimum(_CLEARANCE[opcode](z) / 4, 0.25 * np.maximum(np.abs(z), 1))
        if opcode in _CLEARANCE
        else np.full(z.shape, 0.25)
    )
    reach = np.minimum(reach, 0.25) if opcode in ("tan", "tanh", "logistic") else reach
    # So small a circle keeps these functions nearly linear; eight points and a factor of 2 cover
    # it.
    change = np.max(
        [np.abs(_value(opcode, z + reach * 1j ** (n / 2)) - value) for n in range(8)], 0
    )
    return value, np.where(radius < reach / 2, 2 * change * radius / reach, np.inf)


def _product(a: Disc, b: Disc) -> Disc:
    return a[0] * b[0], np.abs(a[0]) * b[1] + a[1] * np.abs(b[0]) + a[1] * b[1]


def _step(opcode: str, unit: float, *operands: Disc) -> Disc:
    """Apply one function to discs, and add its own error."""
    (z, radius), other = operands[0], operands[-1]
    if opcode == "multiply":
        value, spread = _product(*operands)
    elif opcode == "divide":
        floor = np.abs(other[0]) - other[1]
        value = _value(opcode, z, other[0])
        spread = np.where(floor > 0, (radius + np.abs(value) * other[1]) / floor, np.inf)
    elif opcode == "add":
        value, spread = z + other[0], radius + other[1]
    elif opcode == "sign":
        value, spread = (
            _value(opcode, z),
            np.where(
                radius == 0, 0, np.where(radius < np.abs(z) / 2, 2 * radius / np.abs(z), np.inf)
            ),
        )
    elif opcode == "power":
        return _step(
            "exponential", unit, _step("multiply", unit, other, _step("log", unit, operands[0]))
        )
    elif opcode == "exp2":
        return _step("exponential", unit, _step("multiply", unit, operands[0], (_LN2, _ZERO)))
    elif opcode == "log2":
        return _step("multiply", unit, _step("log", unit, operands[0]), (1 / _LN2, _ZERO))
    elif opcode == "atan2":
        squares = _step("add", unit, *(_step("multiply", unit, x, x) for x in operands))
        ratio = _step(
            "divide",
            unit,
            _step("add", unit, other, (1j * z, radius)),
            _step("sqrt", unit, squares),
        )
        value, spread = _step("log", unit, ratio)
        return -1j * value, spread
    else:
        value, spread = _analytic(opcode, z, radius)
    scale = (
        np.abs(value)
        + spread
        + (np.minimum(np.abs(z), 1) if opcode != "log" else 1) * (opcode in _CANCELS)
    )
    if opcode == "logistic":  # 1 + exp(-z) cancels near the poles.
        scale = scale * (1 + np.abs(value))
    return value, spread + (4 if opcode in ("add", "multiply") else _ULPS) * unit * scale


def _is_tame(modulus: Array, element: ElementType) -> Array:
    """Say whether a number's square neither overflows nor underflows."""
    limit = 2.0 ** (element.finfo.maxexp // 2 - 4)
    return (modulus < limit) & ((modulus > 1 / limit) | (modulus == 0))


def complex_op(run: IntervalInterpreter, opcode: str, *operands: Interval) -> Interval:
    element, unit = operands[0].type, unit_roundoff(operands[0].type)
    discs = [x.ball() for x in operands]
    if opcode == "abs":
        centre = np.abs(discs[0][0])
        radius, result = discs[0][1] + 8 * unit * (centre + discs[0][1]), element.component
    else:
        (centre, radius), result = _step(opcode, unit, *discs), element
    tame = _is_tame(np.abs(centre), element) & np.isfinite(radius)
    for x, (z, _) in zip(operands, discs, strict=True):
        tame = tame & x.is_finite & _is_tame(np.abs(z), element)
    if opcode in _CLEARANCE:  # Next to a pole, what is squared is the distance from it.
        tame = tame & _is_tame(_CLEARANCE[opcode](discs[0][0]), element)
    if opcode not in ("multiply", "abs", "sign", "divide"):
        radius = radius + float(element.finfo.smallest_normal)
    return unless(~tame, around(result, centre, radius, run.outward))
