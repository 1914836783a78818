"""`cvt`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...ptx.forms import DTYPES, F32, F64, PAIRS, ROUNDINGS, U16, U32, Form, Operation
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


def _to_f16(x: Array) -> Array:
    return np.where(np.isnan(x), np.uint16(0x7FFF), x.astype(np.float16).view(U16))


_DIRECT: dict[str, Callable[[Array], Array]] = {
    # The commonest need no f64 between. Widening a bf16 is a shift, which keeps a NaN's bits.
    "cvt.f32.bf16": floats.from_bfloat16,
    "cvt.f32.f16": lambda x: floats.with_hardware_nans(x.view(np.float16).astype(F32)),
    "cvt.rn.bf16.f32": floats.to_bfloat16,
    "cvt.rn.f16.f32": _to_f16,
}


def _rounding(form: Form, target: str, source: str) -> Callable[[Array], Array]:
    """From a float's value, or an integer, to the target."""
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
    if flushes and source == "f32":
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


def conversion(form: Form) -> Operation:
    if len(form.types) != 2 or any(name[1:].isdecimal() and name[0] == "b" for name in form.types):
        raise form.unknown()
    target, source = form.types
    if target == "tf32" and source == "f32":
        return Operation([F32], partial(floats.to_tf32, mode=form.one_of("rna rn rz")))
    if convert := _DIRECT.get(form.opcode.replace("x2", "")):
        form.modifiers.clear()
    else:
        convert = _scalar(form, target.removesuffix("x2"), source.removesuffix("x2"))
    if target not in PAIRS and source not in PAIRS:
        return Operation([form.dtype], convert)
    if target in PAIRS and source in PAIRS:
        return Operation([form.dtype], on_pairs(convert))
    if source != "f32":
        raise form.unknown()
    dtype = DTYPES[target]
    shift = 16 if dtype == U32 else 8
    return Operation([F32, F32], lambda a, b: convert(a).astype(dtype) << shift | convert(b))
