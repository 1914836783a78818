"""Recognises the reducers that have a known identity."""

import math
from typing import Any

import numpy as np

from ...ir import Computation
from ...ir.types import ElementType

_OPCODES = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")


def identity(opcode: str, element: ElementType) -> Any:
    if element.is_float or element.is_complex:
        with np.errstate(all="ignore"):
            has_infinity = np.isinf(np.array(math.inf).astype(element.component.dtype))
        greatest = math.inf if has_infinity else float(element.finfo.max)
        value = {"add": -0.0, "multiply": 1, "maximum": -greatest, "minimum": greatest}[opcode]
        return complex(value, 0 if opcode == "multiply" else value) if element.is_complex else value
    least, greatest = element.limits
    ones = -1 if least else greatest
    return {"multiply": 1, "maximum": least, "minimum": greatest, "and": ones}.get(opcode, 0)


def combining_opcodes(reducer: Computation) -> list[str] | None:
    """Return each op of a reducer whose nth result is `op(nth accumulator, nth element)`."""
    count = len(reducer.parameters) // 2
    results = [reducer.root] if count == 1 else reducer.root.operands
    if count > 1 and reducer.root.opcode != "tuple":
        return None
    for n, result in enumerate(results):
        numbers = {x.attr("number") for x in result.operands}
        if result.opcode not in _OPCODES or numbers != {n, n + count}:
            return None
    return [result.opcode for result in results]


def monoid_opcodes(reducer: Computation) -> list[str] | None:
    """The same, if the identities are known too: f8e8m0fnu has no 0, and s1 no 1."""
    lacks_identity = any(p.shape.type.name in ("f8e8m0fnu", "s1") for p in reducer.parameters)
    return None if lacks_identity else combining_opcodes(reducer)
