"""Turns operands into functions that read and write registers."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from ..errors import PtxError
from ..ptx.program import Address, Immediate, NamedValue, Negated, Operand, Register, elements
from .arithmetic.floats import Array
from .state import Threads

Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Array], None]
Step = Callable[[Threads], None]

_ADDRESS = np.dtype(np.int64)


def _constant(number: Immediate, dtype: np.dtype[Any]) -> Array:
    bits, size = number
    if dtype.kind == "b":
        return np.array([bits != 0])
    if dtype.kind == "f":
        return (np.array([bits], f"u{size}").view(f"f{size}") if size else np.array([bits])).astype(
            dtype
        )
    if size not in (0, dtype.itemsize):
        raise PtxError(f"a float of {8 * size} bits is not a number of {8 * dtype.itemsize} bits")
    return np.array([bits % (1 << 8 * dtype.itemsize)], f"u{dtype.itemsize}").view(dtype)


def _register_reader(register: Register, dtype: np.dtype[Any]) -> Reader:
    name, width = register
    if width > 8 * dtype.itemsize:  # A wider register holds the value in its low bits.
        whole, low = np.dtype(f"u{width // 8}"), np.dtype(f"u{dtype.itemsize}")
        zero = np.zeros(1, whole)
        return lambda t: t.registers.get(name, zero).view(whole).astype(low).view(dtype)
    if max(width, 8) != 8 * dtype.itemsize:
        raise PtxError(f"{name} is too narrow for {dtype.name}")
    undefined = np.zeros(1, dtype)

    def read(t: Threads) -> Array:
        value = t.registers.get(name, undefined)
        return value if value.dtype is dtype else value.view(dtype)

    return read


@lru_cache(maxsize=1 << 15, typed=True)
def reader(operand: Operand, dtype: np.dtype[Any]) -> Reader:
    match operand:
        case Register():
            return _register_reader(operand, dtype)
        case Immediate():
            value = _constant(operand, dtype)
            return lambda _: value
        case Negated(predicate):
            plain = reader(predicate, dtype)
            return lambda t: ~plain(t)
        case NamedValue(name, offset):
            return lambda t: (t.value_of(name) + offset).astype(dtype)
        case _:
            raise TypeError


@lru_cache(maxsize=1 << 15, typed=True)
def writer(operand: Operand) -> Writer:
    if operand == NamedValue("_"):
        return lambda *_: None
    if not isinstance(operand, Register):
        raise PtxError(f"{getattr(operand, 'name', 'the result')} is not a declared register")
    name, size = operand.name, max(operand.width // 8, 1)

    def write(t: Threads, value: Array) -> None:
        if value.itemsize != size:
            if value.itemsize > size:
                raise PtxError(f"{name} is too narrow for {value.dtype.name}")
            value = value if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")
            value = value.astype(f"u{size}")
        if t.keeps_inactive and name in t.registers:
            t.assign(name, value)
        else:
            t.registers[name] = value

    return write


def readers(vector: Operand, dtype: np.dtype[Any]) -> list[Reader]:
    return [reader(item, dtype) for item in elements(vector)]


def writers(vector: Operand) -> list[Writer]:
    return [writer(item) for item in elements(vector)]


def integer(operand: Operand) -> int:
    if not isinstance(operand, Immediate):
        raise TypeError
    return operand.bits


def address_reader(address: Operand) -> Reader:
    """The reader gives one address for each active thread."""
    if not isinstance(address, Address):
        raise TypeError
    base, offset, _ = address
    if isinstance(base, Register) and base.width == 32:
        short, step = reader(base, np.dtype(np.uint32)), np.uint32(offset % (1 << 32))
        return lambda t: t.of_active(short(t) + step).astype(_ADDRESS)
    read = reader(base, _ADDRESS)
    return lambda t: t.of_active(read(t) + offset)
