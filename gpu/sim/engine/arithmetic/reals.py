"""Floating-point instructions."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ...ptx.forms import F32, F64, PAIRS, ROUNDINGS, U16, Form, Operation
from . import floats
from .approximations import FUNCTIONS, approximation, fast_quotient, full_quotient
from .floats import Array, bits_of
from .small_floats import FORMATS, on_pairs


def _extreme(largest: bool, propagates_nan: bool, a: Array, b: Array) -> Array:
    """-0 counts as less than +0."""
    pair = (np.maximum, np.minimum) if propagates_nan else (np.fmax, np.fmin)
    tied = bits_of(a) & bits_of(b) if largest else bits_of(a) | bits_of(b)
    return np.where(a == b, tied.view(a.dtype), pair[not largest](a, b))


def extreme(form: Form, name: str) -> Callable[..., Array]:
    """`min` or `max` of any number of operands."""
    choose = partial(_extreme, name == "max", bool(form.take("NaN")))
    if form.take("xorsign"):
        form.require("abs")
        return lambda a, b: choose(abs(a), abs(b)) * np.copysign(1, a) * np.copysign(1, b)
    if form.take("abs"):
        return lambda *operands: reduce(choose, map(np.abs, operands))
    return lambda *operands: reduce(choose, operands)


_NEAREST = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
}
_DIRECTED: dict[str, tuple[int, Callable[..., Array]]] = {
    "add": (2, floats.add),
    "sub": (2, lambda a, b, mode: floats.add(a, -b, mode)),
    "mul": (2, floats.multiply),
    "div": (2, floats.divide),
    "sqrt": (1, floats.square_root),
    "rcp": (1, lambda a, mode: 1 / a if mode == "rn" else floats.divide(np.ones_like(a), a, mode)),
    "fma": (3, floats.fma),
    "mad": (3, floats.fma),
}
_EXACT = {
    # These two are additions on hardware, which leave an f64 NaN its sign.
    "neg": (1, lambda a: np.where(np.isnan(a), a, -a) if a.dtype == F64 else -a),
    "abs": (1, lambda a: np.where(np.isnan(a), a, np.abs(a)) if a.dtype == F64 else np.abs(a)),
    "copysign": (2, lambda a, b: np.copysign(b, a)),
}
_CLASSES: dict[str, Callable[..., Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "notanumber": np.isnan,
    "number": lambda a: ~np.isnan(a),
    "normal": lambda a: np.isfinite(a) & (floats.flush(a) == a),
    "subnormal": lambda a: np.isfinite(a) & (floats.flush(a) != a),
}


def with_modes(form: Form, reads: list[np.dtype[Any]], compute: Callable[..., Array]) -> Operation:
    """Apply `.ftz` and `.sat`."""
    flushes, saturates = form.take("ftz"), form.take("sat")
    if not (flushes or saturates):
        return Operation(reads, compute)

    def flushed(x: Array) -> Array:
        return floats.flush(x) if flushes and x.dtype in (F32, F64) else x

    def modal(*operands: Array) -> Array:
        result = flushed(compute(*map(flushed, operands)))
        return floats.saturate(result) if saturates and result.dtype.kind == "f" else result

    return Operation(reads, modal)


def float_operation(form: Form, sources: int) -> Operation:
    name, dtype = form.name, form.dtype
    if name == "div" and dtype == F32 and (kind := form.take("approx full")):
        count, compute = 2, fast_quotient if kind == "approx" else full_quotient
    elif name in FUNCTIONS and name != "div" and form.take("approx"):
        count, compute = 1, partial(approximation, name, dtype == F64 and "ftz" in form.modifiers)
    elif name in _DIRECTED:
        mode, (count, compute) = form.take(ROUNDINGS) or "rn", _DIRECTED[name]
        compute = (
            _NEAREST[name] if mode == "rn" and name in _NEAREST else partial(compute, mode=mode)
        )
    elif name in ("min", "max"):
        count, compute = 3 if (sources, dtype) == (3, F32) else 2, extreme(form, name)
    elif name == "testp":
        count, compute = 1, _CLASSES[form.one_of(_CLASSES)]
    elif name in _EXACT:
        count, compute = _EXACT[name]
    else:
        raise form.unknown()
    reads, modal = with_modes(form, [dtype] * count, compute)
    if dtype == F64 or name in ("testp", "copysign"):
        return Operation(reads, modal)
    return Operation(reads, lambda *operands: floats.with_hardware_nans(modal(*operands)))


def paired_operation(form: Form) -> Operation:
    """An `f32x2` instruction does to each half what the `f32` one does."""
    if form.name not in ("add", "sub", "mul", "fma"):
        raise form.unknown()
    pair, form.types = form.dtype, ["f32"]
    reads, single = float_operation(form, 0)

    def compute(*operands: Array) -> Array:
        halves = (np.ascontiguousarray(x).view(F32) for x in np.broadcast_arrays(*operands))
        return single(*halves).view(pair)

    return Operation([pair] * len(reads), compute)


def mixed_operation(form: Form) -> Operation:
    """All the operands but the last have 16 bits, and are widened to f32 first."""
    if form.name not in ("add", "sub", "fma"):
        raise form.unknown()
    small = FORMATS[form.types.pop()]
    reads, single = float_operation(form, 0)
    return Operation(
        [U16] * len(reads[1:]) + [F32],
        lambda *xs: single(*(small.decode(x).astype(F32) for x in xs[:-1]), xs[-1]),
    )


_IN_F64: dict[str, tuple[int, Callable[..., Array]]] = {
    # Exact, or marked as inexact, so that rounding to 16 bits is the only rounding.
    "add": (2, floats.sum_to_odd),
    "sub": (2, lambda a, b: floats.sum_to_odd(a, -b)),
    "mul": (2, np.multiply),
    "fma": (3, lambda a, b, c: floats.sum_to_odd(a * b, c)),
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    "ex2": (1, np.exp2),
    "tanh": (1, np.tanh),
}


def _through_f32(operate: Any, widen: Any, narrow: Any, a: Array, b: Array) -> Array:
    return narrow(operate(widen(a), widen(b)))


def half_operation(form: Form) -> Operation:
    small = FORMATS[form.types[0].removesuffix("x2")]
    if form.name in ("min", "max"):
        count, exact = 2, extreme(form, form.name)
    elif form.name in _IN_F64:
        form.take("approx" if form.name in FUNCTIONS else "rn")
        count, exact = _IN_F64[form.name]
    else:
        raise form.unknown()
    flushed = small.flush if form.take("ftz") else np.asarray
    limited = {"sat": floats.saturate, "relu": floats.relu, None: np.asarray}[form.take("sat relu")]

    def rounded_once(*operands: Array) -> Array:
        return flushed(small.encode(limited(exact(*(small.decode(flushed(x)) for x in operands)))))

    compute = rounded_once
    if form.name in ("add", "sub", "mul") and flushed is limited:
        # An f32 has over twice the bits of either type, so rounding to it first changes nothing.
        compute = partial(
            _through_f32, _NEAREST[form.name], *floats.HALVES[form.types[0].removesuffix("x2")]
        )

    return Operation([form.dtype] * count, on_pairs(compute) if form.types[0] in PAIRS else compute)
