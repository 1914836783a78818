"""`cvt`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...ptx.forms import DTYPES, F32, F64, PAIRS, ROUNDINGS, U8, U16, U32, Form, Operation
from . import floats
from .floats import Array
from .small_floats import FORMATS, on_pairs

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _float_to_integer(x: Array, dtype: np.dtype[Any], from_f64: bool) -> Array:
    limits, wide = np.iinfo(dtype), x.astype(F64)
    result = np.where((wide > limits.min) & (wide < float(limits.max)), wide, 0).astype(dtype)
    result[wide <= limits.min], result[wide >= float(limits.max)] = limits.min, limits.max
    if from_f64 or dtype.itemsize == 8:  # For these, the manual gives NaN the top bit alone.
        floats.bits_of(result)[np.isnan(wide)] = 1 << 8 * dtype.itemsize - 1
    return result


_DIRECT: dict[str, Callable[[Array], Array]] = {
    # The commonest need no f64 between. Widening a bf16 is a shift, which keeps a NaN's bits.
    "cvt.f32.bf16": floats.from_bfloat16,
    "cvt.f32.f16": lambda x: floats.with_hardware_nans(floats.from_float16(x)),
    "cvt.rn.bf16.f32": floats.to_bfloat16,
    "cvt.rn.f16.f32": floats.to_float16,
}


def _rounding(form: Form, target: str, source: str) -> Callable[[Array], Array]:
    """Returns a function that rounds a float's value, or an integer, to the target type."""
    mode, dtype = form.take(ROUNDINGS) or "rn", DTYPES[target]
    from_integer = source[0] in "su"
    if small := FORMATS.get(target):
        encode = partial(small.encode, mode=mode, saturates=bool(form.take("satfinite")))
        return lambda x: encode(floats.integer_to_odd(x) if from_integer else x.astype(F64))
    if dtype.kind != "f":
        return lambda x: _float_to_integer(x, dtype, source == "f64")
    if from_integer:
        return lambda x: floats.from_integer(x, dtype, mode)
    if dtype == F32 and source != "f64":
        return lambda x: floats.with_hardware_nans(x.astype(F32))
    return lambda x: floats.narrow(x.astype(F64), dtype, mode)


def _scalar(form: Form, target: str, source: str) -> Callable[[Array], Array]:
    if not {target, source}.isdisjoint(PAIRS | {"tf32", "pred"}):
        raise form.unknown()
    flushes, saturates = form.take("ftz"), form.take("sat")
    if target[0] in "su" and source[0] in "su":
        low = max(np.iinfo(DTYPES[source]).min, np.iinfo(DTYPES[target]).min)
        high = min(np.iinfo(DTYPES[source]).max, np.iinfo(DTYPES[target]).max)
        return lambda x: (np.clip(x, low, high) if saturates else x).astype(DTYPES[target])
    stages: list[Callable[[Array], Array]] = [FORMATS[source].decode] if source in FORMATS else []
    if flushes and source == "f32" and target != "f16":  # A card does not flush for an f16.
        stages.append(floats.flush)
    if whole := form.take(_TO_WHOLE):
        stages.append(_TO_WHOLE[whole])
    if saturates and target[0] not in "su":
        stages.append(floats.saturate)
    if form.take("relu"):
        stages.append(floats.relu)
    stages.append(_rounding(form, target, source))
    if flushes and target == "f32":
        stages.append(floats.flush)

    def convert(x: Array) -> Array:
        for stage in stages:
            x = stage(x)
        return x

    return convert if stages[1:] else stages[0]


def _packed(form: Form) -> Operation:
    """`cvt.pack` saturates two integers, and shifts them into the low end of a third operand."""
    form.require("sat")
    target = form.take("u2 s2 u4 s4") or form.types.pop(0)
    bits, s32 = int(target[1:]), DTYPES["s32"]
    if form.types != ["s32", "b32"][: 1 + (bits < 16)] or bits > 16:
        raise form.unknown()
    form.types, low = ["b32", "s32"], -(1 << bits - 1) if target[0] == "s" else 0

    def compute(a: Array, b: Array, *rest: Array) -> Array:
        first, second = (x.clip(low, low + (1 << bits) - 1) & (1 << bits) - 1 for x in (a, b))
        return first << bits | second | (rest[0] << 2 * bits if rest else 0)

    return Operation([s32] * (2 + (bits < 16)), compute)


def _to_tf32(form: Form) -> Callable[[Array], Array]:
    mode, low = form.one_of("rna rn rz"), floats.relu if form.take("relu") else np.asarray
    largest = np.uint32(0x7F7FE000).view(F32) if form.take("satfinite") else np.inf
    return lambda x: floats.to_tf32(low(x).clip(-largest, largest), mode)


def _scales(form: Form, target: str, source: str) -> Operation:
    """A `ue8m0` is the exponent of an f32 alone, so that 0 stands for 2^-127."""
    if target == "bf16x2":
        form.require("rn")
        values = (np.arange(256, dtype=U16) << 7).clip(0x40) | np.eye(1, 256, 255, U16)[0] * 0x7F
        return Operation([U16], on_pairs(values.take))
    is_upward, top = form.one_of("rz rp") == "rp", 254 if form.take("satfinite") else 255

    def convert(x: Array) -> Array:
        size = np.abs(x)
        exponent = size.view(U32) + is_upward * (size > 2.0**-127) * np.uint32(0x7FFFFF) >> 23
        return np.where(np.isnan(x), 255, np.minimum(exponent, top)).astype(U8)

    if source == "bf16x2":
        return Operation([U32], on_pairs(lambda x: convert(floats.from_bfloat16(x))))
    return Operation([F32, F32], lambda a, b: convert(a).astype(U16) << 8 | convert(b))


def conversion(form: Form) -> Operation:
    if form.take("pack"):
        return _packed(form)
    if len(form.types) != 2 or any(name[1:].isdecimal() and name[0] == "b" for name in form.types):
        raise form.unknown()
    target, source = form.types
    if target == "tf32" and source == "f32":
        return Operation([F32], _to_tf32(form))
    if (target, source) in (("ue8m0x2", "f32"), ("ue8m0x2", "bf16x2"), ("bf16x2", "ue8m0x2")):
        return _scales(form, target, source)
    if "ue8m0x2" in form.types:
        raise form.unknown()
    if convert := _DIRECT.get(form.opcode.replace("x2", "")):
        form.modifiers.clear()
    else:
        convert = _scalar(form, target.removesuffix("x2"), source.removesuffix("x2"))
    if target not in PAIRS and source not in PAIRS:
        return Operation([form.dtype], convert)
    if source == "e2m1x2" and target in PAIRS:
        return Operation([U8], lambda x: on_pairs(convert)((x & 15) | (x >> 4).astype(U16) << 8))
    if target in PAIRS and source in PAIRS and target != "e2m1x2":
        return Operation([form.dtype], on_pairs(convert))
    if source != "f32":
        raise form.unknown()
    dtype = DTYPES[target]
    shift = 4 * dtype.itemsize
    return Operation([F32, F32], lambda a, b: convert(a).astype(dtype) << shift | convert(b))
