"""Runs a module in f64, with as much random error in each op as a narrower type would give."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...ir import Instruction
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.types import F32, F64, ElementType
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.numerics import Array, convert, make_complex, native, type_of
from ...ref.ops.elementwise import TRANSCENDENTAL
from ...ref.scalar import monoids
from ..bounds import Profile
from ..bounds.algorithms import factor_cut
from ..bounds.interval import is_inexact, unit_roundoff
from ..bounds.rewrites import products_in
from .nearness import ROUNDING_RMS

_ROUNDS = frozenset("add subtract multiply divide sqrt fma convert".split())
_FACTORISES = ("cholesky", "triangular-solve", "custom-call")
_REACH = ROUNDING_RMS * math.sqrt(3)
"""A uniform draw of this reach has the deviation of one rounding."""
_F32_ROOM = 3.5
"""Right programs in f32 differ by this much: by fast functions, and by other formulas."""
_F64_ROOM = 256


def room(element: ElementType) -> float:
    """The noise that stands for one rounding to this type, as a relative amount."""
    factor = {F32: _F32_ROOM, F64: _F64_ROOM}.get(element.component, 1)
    return factor * unit_roundoff(element)


def coarser(a: ElementType, b: ElementType) -> ElementType:
    return max(a.component, b.component, key=unit_roundoff)


def by_value(x: Array, salt: int) -> Array:
    """Draws in ±1 that depend only on each magnitude, so that equal values stay equal."""
    bits = np.atleast_1d(np.abs(x).astype(np.float64, copy=False)).view(np.uint64)
    mixed = bits ^ np.uint64((salt + 1) * 0xD1342543DE82EF95 % 2**64)
    for factor in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9:
        mixed ^= mixed >> 32
        mixed *= np.uint64(factor)
    return (mixed.view(np.int64) * 2.0**-63).reshape(x.shape)


def looks_exact(x: Array, element: ElementType) -> Array:
    """Say whether each value has so few significant bits that it has seldom been rounded."""
    kept = 2.0 ** min(element.finfo.nmant // 2, 12)
    mantissas = np.frexp(np.abs(x).astype(np.float64))[0] * kept
    return ~np.isfinite(mantissas) | (mantissas == np.floor(mantissas))


@dataclass
class WideRun(Interpreter):
    """A run of a module that was widened to f64, with given values for its constants."""

    constants: Mapping[Instruction, Array] = field(default_factory=dict)
    watch: Callable[[Instruction, Sequence[Any], Any], None] | None = None

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        result = self.constants[op] if op in self.constants else self.evaluate(op, operands)
        if self.watch:
            self.watch(op, operands, result)
        return result

    def evaluate(self, op: Instruction, operands: Sequence[Any]) -> Any:
        return super().apply(op, operands)


@dataclass
class ShakenRun(WideRun):
    types: Mapping[Instruction, ElementType] = field(default_factory=dict)
    """The type that each op is taken to round to. Other ops are exact."""
    originals: Mapping[Instruction, Instruction] = field(default_factory=dict)
    profile: Profile = field(default_factory=Profile)
    salt: int = 0
    gain: float = 1

    def _rounded(self, x: Array, element: ElementType, count: float = 1) -> Array:
        if np.iscomplexobj(x):
            return make_complex(*(self._rounded(p, element, 2 * count) for p in (x.real, x.imag)))
        wide = x.astype(np.float64, copy=False)
        # Half the gap between neighbouring values, which stops shrinking among the subnormals.
        gap = np.ldexp(room(element), np.maximum(np.frexp(wide)[1] - 1, element.finfo.minexp))
        is_exact = convert(wide, F32 if element is F64 else element) == wide
        step = by_value(wide, self.salt) * gap * (self.gain * count)
        return np.where(is_exact | ~np.isfinite(wide), wide, wide + step).astype(x.dtype)

    def _scaled(self, x: Array, share: float) -> Array:
        generator = np.random.default_rng([self.salt, x.size])
        draws = generator.uniform(-1, 1, x.shape) * min(_REACH * share * self.gain, 0.5)
        return np.asarray(x * (1 + draws)).astype(x.dtype)

    def evaluate(self, op: Instruction, operands: Sequence[Any]) -> Any:
        element = self.types.get(op)
        if element is None:
            return super().evaluate(op, operands)
        if op.opcode in ELEMENTWISE:
            result = super().evaluate(op, operands)
            if op.opcode in TRANSCENDENTAL:
                return self._rounded(result, element, 2)
            is_rounded = op.opcode in _ROUNDS or np.iscomplexobj(operands[0])
            count = 1 if op.opcode == "convert" else 1.3
            return self._rounded(result, element, count) if is_rounded else result
        steps = _steps(op, operands)
        if not steps:
            return super().evaluate(op, operands)
        return self._summed(op, list(operands), element, steps)

    def _summed(self, op: Instruction, given: list[Any], element: ElementType, steps: float) -> Any:
        """The terms and the total are shaken in place of each step, as in a backward analysis."""
        terms = [n for n, x in enumerate(given) if isinstance(x, np.ndarray) and x.ndim]
        terms = [n for n in terms if is_inexact(type_of(given[n]))]
        is_scatter = "scatter" in op.opcode
        accumulator = element if element.bits >= 32 or is_scatter else F32
        share = room(accumulator) * math.sqrt(steps / 2)
        if op.opcode not in _FACTORISES and all(_are_whole(given[n]) for n in terms):
            share = 0.0
        elif op.opcode.startswith("reduce") and terms and _are_mostly_equal(given[terms[0]]):
            share = unit_roundoff(accumulator) * steps / 2  # Equal terms all round the same way.
        of_terms = share
        if products_in(op):
            cut = factor_cut(self.originals.get(op, op), self.profile)
            of_terms += 4 * cut.unit if cut else 0
            terms = sorted(terms, key=lambda n: given[n].size)[:1]
        # A sum may be split into a few parts that are rounded to the result's type.
        of_terms = math.hypot(of_terms, 0.5 * room(element) * bool(share))
        for n in terms[-1:] if is_scatter else terms:
            given[n] = self._scaled(given[n], of_terms)

        def total(x: Any) -> Any:
            if x is None or not is_inexact(type_of(x)):
                return x
            return self._rounded(self._scaled(x, 0.8 * share), element)

        return op.shape.nest(map(total, flatten(super().evaluate(op, given))))


def _sample(x: Array) -> Array:
    return native(x.flat[:: max(x.size // 256, 1) | 1])


def _are_whole(x: Array) -> bool:
    return not np.iscomplexobj(x) and all((_sample(x) % 1 == 0).flat) and bool((x % 1 == 0).all())


def _are_mostly_equal(x: Array) -> bool:
    values = _sample(x)
    values = values[values != 0]
    return 8 * np.unique(values).size < values.size


def _steps(op: Instruction, operands: Sequence[Any]) -> float:
    """Count the roundings in an element of the result, for the ops that take several."""
    if count := products_in(op):
        return count
    dims = list(op.operands[0].shape.dims if op.operands else ())
    if op.opcode in ("reduce", "reduce-window", "scatter"):
        if not {"add", "multiply"} & set(monoids(op.attr("to_apply")) or ()):
            return 0
        if op.opcode == "reduce":
            return math.prod(dims[axis] for axis in op.attr("dimensions"))
        if op.opcode == "reduce-window":
            return math.prod(window.size for window in op.attr("window"))
        indices = operands[len(operands) // 2]
        return indices.size / max(np.unique(indices).size, 1)
    if op.opcode == "fft":
        return 16 * math.log2(2 + math.prod(op.attr("fft_length")))
    if op.opcode.startswith("batch-norm"):
        return math.prod(dims) / max(dims[op.attr("feature_index")], 1)
    is_call = op.opcode != "custom-call" or "ffi" in op.attr("custom_call_target")
    return 8 * max(dims[-2:], default=1) if op.opcode in _FACTORISES and is_call else 0
