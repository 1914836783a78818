"""How each element type is held in C++, and converted."""

from typing import Any

import numpy as np

from ...ir.types import BF16, F16, F32, F64, PRED, ElementType


def ctype(element: ElementType) -> str:
    if element in (PRED, F32, F64):
        return {PRED: "bool", F32: "float", F64: "double"}[element]
    if element.is_complex:
        return element.name
    return f"{'s' if element.kind == 'signed' else 'u'}{max(element.bits, 8)}"


def is_narrow_float(element: ElementType) -> bool:
    return element.is_float and element.bits < 32


def working_type(element: ElementType) -> ElementType:
    return F32 if is_narrow_float(element) else element


def integer_ops(element: ElementType) -> str:
    return f"Int<{ctype(element)}, {element.bits}>"


def _codec(element: ElementType) -> tuple[str, str]:
    if element in (F16, BF16) or element.name == "f8e8m0fnu":
        name = element.name if element.bits == 16 else "e8m0"
        return f"from_{name}", f"to_{name}"
    info = element.finfo
    if element.name.endswith("fnuz"):
        specials = "kNanForNegativeZero"
    else:
        specials = (
            "kNone"
            if element.bits < 8
            else "kNanOnly"
            if element.name.endswith("fn")
            else "kInfinityAndNan"
        )
    minifloat = f"Minifloat<{info.nexp}, {info.nmant}, {1 - info.minexp}, {specials}>"
    return f"{minifloat}::decode", f"{minifloat}::encode"


def decoded(element: ElementType, x: str) -> str:
    """A stored value as its working type."""
    return f"{_codec(element)[0]}({x})" if is_narrow_float(element) else x


def encoded(element: ElementType, x: str) -> str:
    return f"{_codec(element)[1]}({x})" if is_narrow_float(element) else x


def from_memory(element: ElementType, x: str) -> str:
    """An integer of under 8 bits lies in the low bits of its byte."""
    return f"{integer_ops(element)}::wrap({x})" if element.is_integer and element.bits < 8 else x


def to_memory(element: ElementType, x: str) -> str:
    return (
        f"s8({x} & {(1 << element.bits) - 1})"
        if element.kind == "signed" and element.bits < 8
        else x
    )


def to_bits(element: ElementType, x: str) -> str:
    """An unsigned integer with the value's bits. Not for c128."""
    if element.bits >= 32 and not element.is_integer:
        return f"bit_cast<u{element.bits}>({x})"
    return f"{integer_ops(element)}::bits({x})" if element.is_integer else f"u32({x})"


def from_bits(element: ElementType, bits: str) -> str:
    """The value in the low bits of an unsigned integer."""
    if element.is_integer:
        return f"{integer_ops(element)}::wrap({bits})"
    if element.bits >= 32:
        return f"bit_cast<{ctype(element)}>(u{element.bits}({bits}))"
    return (
        f"(u8({bits}) != 0)"
        if element is PRED
        else f"{ctype(element)}(({bits}) & {(1 << element.bits) - 1})"
    )


def literal(element: ElementType, value: Any) -> str:
    array: Any = np.array(value, element.dtype)
    if element.is_complex:
        real, imag = (literal(element.component, part) for part in (array.real, array.imag))
        return f"{element}{{{real}, {imag}}}"
    return from_bits(
        element, f"{int(array.view(f'u{array.itemsize}')):#x}{'ull' if element.bits == 64 else 'u'}"
    )


def converted(source: ElementType, target: ElementType, x: str) -> str:
    if source is target:
        return x
    if target.is_complex:
        parts = (f"{x}.re", f"{x}.im") if source.is_complex else (x, None)
        real, imag = (converted(source.component, target.component, p) if p else "0" for p in parts)
        return f"{target}{{{real}, {imag}}}"
    if source.is_complex:
        return (
            f"({x}.re != 0 || {x}.im != 0)"
            if target is PRED
            else converted(source.component, target, f"{x}.re")
        )
    x = decoded(source, x)
    if target is PRED:
        return f"({x} != 0)"
    if target.is_integer:
        return f"{integer_ops(target)}::{'saturate' if source.is_float else 'wrap'}({x})"
    if is_narrow_float(target) and source.bits >= 32 and source is not F32:
        wide = "double" if source is F64 or source.bits == 32 else ctype(source)
        return encoded(target, f"to_odd({wide}({x}))")
    return encoded(target, f"{ctype(working_type(target))}({x})")
