"""Turns operand text into functions that read and write registers."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ..errors import PtxError
from ..ptx.parser import BlockScope, integer_literal
from .arithmetic.floats import Array
from .state import Threads

Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Array], None]
Step = Callable[[Threads], None]

_ADDRESS = np.dtype(np.int64)


def elements(text: str) -> list[str]:
    """The members of a vector `{a, b}` or a list `(a, b)`, or the operand itself."""
    return [part.strip() for part in text.strip("{}()").split(",") if part.strip()]


@cache
def _zero(dtype: np.dtype[Any]) -> Array:
    return np.zeros(1, dtype)


@lru_cache(maxsize=4096)
def _literal(text: str, dtype: np.dtype[Any]) -> Array:
    try:
        if dtype.kind == "f" and text[:2].lower() not in ("0f", "0d"):
            return np.array([float(text)], dtype)
        bits = integer_literal(text)
    except ValueError:
        raise PtxError(f"cannot read the number {text!r}") from None
    if dtype.kind == "b":
        return np.array([bits != 0])
    if (
        text[:2].lower() in ("0f", "0d")
        and len(text) - 2 != 2 * dtype.itemsize
        and dtype.kind != "f"
    ):
        raise PtxError(f"{text} is not a number of {8 * dtype.itemsize} bits")
    if dtype.kind == "f":
        size = 4 if text[1] in "fF" else 8
        return np.array([bits], f"u{size}").view(f"f{size}").astype(dtype)
    return np.array([bits % (1 << 8 * dtype.itemsize)], f"u{dtype.itemsize}").view(dtype)


def reader(scope: BlockScope, text: str, dtype: np.dtype[Any]) -> Reader:
    return scope.accessors.get((text, dtype)) or scope.accessors.setdefault(
        (text, dtype), _reader(scope, text, dtype)
    )


def _reader(scope: BlockScope, text: str, dtype: np.dtype[Any]) -> Reader:
    if register := scope.find(text):
        name, width = register
        undefined = _zero(dtype)
        if width > 8 * dtype.itemsize:  # A wider register holds the value in its low bits.
            whole, low = np.dtype(f"u{width // 8}"), np.dtype(f"u{dtype.itemsize}")
            zero = np.zeros(1, whole)
            return lambda t: t.registers.get(name, zero).view(whole).astype(low).view(dtype)
        if max(width, 8) != 8 * dtype.itemsize:
            raise PtxError(f"{text} is too narrow for {dtype.name}")

        def read(t: Threads) -> Array:
            value = t.registers.get(name, undefined)
            return value if value.dtype is dtype else value.view(dtype)

        return read
    if text[0] == "!":
        plain = reader(scope, text[1:], dtype)
        return lambda t: ~plain(t)
    if text[0] == "%":
        return lambda t: t.special(text).astype(dtype)
    if text[0] in "-0123456789" or text == "WARP_SZ":
        text = text.replace("WARP_SZ", "32")
        value = _literal(text, dtype)
        return lambda _: value
    name = scope.look_up("variables", text) or text
    return lambda t: np.array([t.address_of(name)], dtype)


def writer(scope: BlockScope, text: str) -> Writer:
    if text == "_":
        return lambda *_: None
    register = scope.find(text)
    if register is None:
        raise PtxError(f"{text} is not a declared register")
    name, size = register[0], max(register[1] // 8, 1)

    def write(t: Threads, value: Array) -> None:
        if value.itemsize != size:
            if value.itemsize > size:
                raise PtxError(f"{text} is too narrow for {value.dtype.name}")
            value = (value if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")).astype(
                f"u{size}"
            )
        if t.keeps_inactive and name in t.registers:
            t.assign(name, value)
        else:
            t.registers[name] = value

    return write


def split_address(text: str) -> tuple[str, int]:
    base, _, offset = "".join(text.strip("[]").split()).partition("+")
    try:
        return base, int(offset or "0", 0)
    except ValueError:
        raise PtxError(f"cannot read the address {text}") from None


def address_reader(scope: BlockScope, text: str) -> Reader:
    """Gives one address per active thread."""
    base, offset = split_address(text)
    register = scope.find(base)
    if register and register[1] == 32:
        short = reader(scope, base, np.dtype(np.uint32))
        return lambda t: t.of_active(short(t) + np.uint32(offset % (1 << 32))).astype(_ADDRESS)
    read = reader(scope, base, _ADDRESS)
    return lambda t: t.of_active(read(t) + offset)
