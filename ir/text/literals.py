"""Reads and prints the values of constants."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..scanner import Scanner
from ..shapes import Shape
from ..types import F32, F64, PRED, ElementType

_SCALAR = re.compile(r"\([^()]*(?:\(\w*\)[^()]*)*\)|[\w.+\-]+(?:\(\w*\))?")
_ELIDED = re.compile(r"\{\s*\.\.\.\s*\}")
_MOST_EMPTY_ROWS = 1 << 20
_MOST_ZEROS = 1 << 16
_NAN_PAYLOAD = re.compile(r"(-?)nan\((0x[0-9a-fA-F]+)\)")


def read_literal(scanner: Scanner, shape: Shape) -> Any:
    """Read an array, a tuple of literals, or None for `{...}`."""
    if scanner.match(_ELIDED):
        return None
    if shape.is_tuple:
        scanner.expect("(")
        values = []
        for element in shape.elements:
            if values:
                scanner.expect(",")
            if not scanner.sees("(") and scanner.sees_shape():
                scanner.shape()
            values.append(read_literal(scanner, element))
        scanner.expect(")")
        return None if any(value is None for value in values) else tuple(values)
    if not shape.is_array or min(shape.dims, default=0) < 0:
        scanner.fail(f"a constant cannot have shape {shape}")
    start = scanner.position
    if shape.dims and shape.size and not scanner.sees("{"):
        return _first_element_only(scanner, shape)
    text = scanner.raw_value() if shape.dims else ""
    if shape.dims:
        words = _SCALAR.findall(text)
        _check_nesting(scanner, text, len(words), shape, start)
    else:
        words = [(scanner.match(_SCALAR) or scanner.fail_expected(f"a {shape.type} value"))[0]]
    try:
        value = _convert(words, shape.type).reshape(shape.dims)
    except (ValueError, OverflowError) as error:
        scanner.fail(f"bad {shape.type} constant: {error}", start)
    value.flags.writeable = False
    return value


def _first_element_only(scanner: Scanner, shape: Shape) -> NDArray[Any]:
    """XLA reads a bare number as the first element of an array, and leaves the rest 0."""
    if shape.nbytes > scanner.limits.max_array_bytes:
        scanner.fail(
            scanner.limits.refusal("max_array_bytes", f"a constant of {shape} is too large")
        )
    try:
        value = np.zeros(shape.dims, shape.type.dtype)
    except (ValueError, MemoryError) as error:
        scanner.fail(f"cannot hold a constant of {shape}: {error}")
    value.flat[0] = read_literal(scanner, Shape(shape.type))
    value.flags.writeable = False
    return value


def _check_nesting(scanner: Scanner, text: str, count: int, shape: Shape, start: int) -> None:
    if count != shape.size:
        scanner.fail(f"{shape} needs {shape.size} values, but the constant has {count}", start)
    found = re.sub(r"[\s,]", "", _SCALAR.sub("x", text))
    expected = "x"
    for size in reversed(shape.dims):
        expected = f"{{{expected * min(size, len(found))}}}"[: len(found) + 1]
    if found != expected and not (count == 0 and found == "{}"):
        scanner.fail(f"the constant's braces do not follow its shape, {shape}", start)


def _convert(words: list[str], element: ElementType) -> NDArray[Any]:
    if element.is_complex:
        pairs = [word[1:-1].split(",") if word[0] == "(" else [] for word in words]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("write each value as (real, imaginary)")
        parts = [part.strip() for pair in pairs for part in pair]
        return _convert(parts, element.component).view(element.dtype)
    if element.is_float:
        return _convert_floats(words, element)
    values = [int({"true": 1, "false": 0}.get(word, word)) for word in words]
    low, high = element.limits
    for value in (min(values, default=0), max(values, default=0)):
        if not low <= value <= high:
            raise ValueError(f"{value} is out of range")
    return np.array(values, np.int64 if low else np.uint64).astype(element.dtype)


def _convert_floats(words: list[str], element: ElementType) -> NDArray[Any]:
    payloads = {i: m for i, w in enumerate(words) if w[-1:] == ")" and (m := _NAN_PAYLOAD.match(w))}
    wide = np.array(
        [float(w.partition("(")[0] if i in payloads else w) for i, w in enumerate(words)]
    )
    with np.errstate(all="ignore"):
        values = wide.astype(element.dtype)
        overflowed = np.isfinite(wide) & ~np.isfinite(values.astype(np.float64))
    if (overflowed & (wide != 0)).any():
        raise ValueError(f"{wide[overflowed][0]} is out of range")
    bits = values.view(f"u{values.itemsize}")
    mask = (1 << element.finfo.nmant) - 1
    for i, payload in payloads.items():
        if not 0 < int(payload[2], 16) <= mask:
            raise ValueError(f"{payload[0]} has a payload that does not fit")
        if "fn" not in element.name:  # The other formats have one NaN of each sign at most.
            bits[i] = int(bits[i]) & ~mask | int(payload[2], 16)
    return values


def literal_text(value: Any, shape: Shape) -> str:
    if value is None:
        return "{...}"
    if shape.is_tuple:
        return f"({', '.join(map(literal_text, value, shape.elements))})"
    if not shape.size and math.prod(filter(None, shape.dims)) > _MOST_EMPTY_ROWS:
        return "{}"
    flat = np.ascontiguousarray(value).reshape(-1)
    if flat.size > _MOST_ZEROS and not flat[1:].view(np.uint8).any():
        return _words(flat[:1], shape.type)[0]
    rows = _words(flat, shape.type)
    for d in reversed(range(shape.rank)):
        size, count = shape.dims[d], math.prod(shape.dims[:d])
        rows = [f"{{{', '.join(rows[i * size : (i + 1) * size])}}}" for i in range(count)]
    return rows[0]


def _words(values: NDArray[Any], element: ElementType) -> list[str]:
    if element is PRED:
        return ["true" if value else "false" for value in values.tolist()]
    if element.is_integer:
        return [str(int(value)) for value in values.tolist()]
    if element.is_complex:
        parts = _words(values.view(element.component.dtype), element.component)
        # XLA takes the shortest spelling of f32's largest value for out of range, in a complex.
        parts = [part.replace("3.4028235e+38", "3.40282346e+38") for part in parts]
        return [f"({re}, {im})" for re, im in zip(parts[::2], parts[1::2], strict=True)]
    # XLA rounds anything above 2^-127 up, so f32's shortest spelling of it would be misread.
    needs_all_digits = element is F64 or element.name == "f8e8m0fnu"
    with np.errstate(invalid="ignore"):
        wide = values.astype((F64 if needs_all_digits else F32).dtype)
    # XLA reads -0 as the integer, and so loses its sign.
    words = [word if word == "-0.0" else word.removesuffix(".0") for word in map(str, wide)]
    for i in np.flatnonzero(np.isnan(wide)):
        bits = int(values.view(f"u{values.itemsize}")[i])
        payload = bits & (1 << element.finfo.nmant) - 1
        usual = "fn" in element.name or payload == 1 << element.finfo.nmant - 1
        negative = bits >> element.bits - 1 and "fnu" not in element.name
        words[i] = ("-nan" if negative else "nan") + ("" if usual else f"({payload:#x})")
    return words
