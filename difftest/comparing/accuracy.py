"""Holds the arrays that a program really returned to exact values, within honest rounding."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np

from ...ir import UnsupportedError
from ...ir.readers.mlir import imported
from ...ir.types import F32, F64, ElementType
from ...ref.numerics import Array, convert, type_of, widest
from ..bounds.interval import is_inexact, unit_roundoff
from ..evidence.measures import norm, relative
from .frameworks import call, converted, floats_as, is_float_array
from .nearness import Nearness, as_f64, difference, weigh
from .sameness import shaken_input
from .shaking import by_value, coarser, room
from .sides import ComparedSide
from .widened import WideProgram

_LARGE = 1 << 22
_MOST_NAN = 0.75


class ExactValues(Protocol):
    """What a program means, and what rounding does to that."""

    @property
    def exact(self) -> list[Array]: ...

    def noisy(self, floor: ElementType, gain: float) -> list[list[Array]]:
        """The results of some runs in which nothing is finer than the type `floor`."""
        ...


class TracedValues:
    """Exact values from a trace. Without `rounds_ops`, its types count only for its constants."""

    def __init__(self, program: WideProgram, rounds_ops: bool = True) -> None:
        self.program, self._rounds_ops, self.noisy = program, rounds_ops, cache(self._noisy)

    @property
    def exact(self) -> list[Array]:
        return self.program.exact

    def _noisy(self, floor: ElementType, gain: float) -> list[list[Array]]:
        work = self.program.work
        runs = 4 if work > 4 * _LARGE else 8 if work > _LARGE // 4 else 16
        return [self._run(floor, gain, salt) for salt in range(runs)]

    def _run(self, floor: ElementType, gain: float, salt: int) -> list[Array]:
        program, changed = self.program, {}
        for op, x in program.inputs.items():
            element = coarser(type_of(x), floor)
            # An argument is exact, unless the other program has to round it to a coarser type.
            if op.opcode == "constant" or not x.ndim or element is not type_of(x).component:
                share = gain * (
                    0.6 * room(element) if element.bits < 32 else unit_roundoff(element)
                )
                changed[op] = shaken_input(x, salt, share)
        types = program.at_least(floor) if self._rounds_ops else lambda _: floor
        return program.shaken(changed, types, salt, gain)


class CalledValues:
    """Exact values from a function with no trace, which is called in f64 on perturbed arguments."""

    def __init__(self, side: ComparedSide) -> None:
        self.side, self.noisy = side, cache(self._noisy)

    def _call(self, framework: str, change: Any) -> list[Array]:
        with (
            imported("jax", "calling it").enable_x64(True) if framework == "jax" else nullcontext()
        ):
            results = call(
                self.side.function, framework, converted(framework, self.side.given, change)
            )
        return [results[name] for name in self.side.names]

    @cached_property
    def _way(self) -> tuple[Any, list[Array]]:
        """How the float arguments are converted, and the results. Weights may rule f64 out."""
        try:
            return np.float64, self._call(self.side.framework, floats_as(np.float64))
        except Exception:
            return None, self._call(self.side.framework, None)

    @property
    def exact(self) -> list[Array]:
        return self._way[1]

    @property
    def is_wide(self) -> bool:
        types = (type_of(x).component for x in self.exact if is_float_array(x))
        return self._way[0] is not None and all(x is F64 for x in types)

    def _noisy(self, floor: ElementType, gain: float) -> list[list[Array]]:
        def shaken(x: Array, salt: int, dtype: Any) -> Array:
            if not is_float_array(x):
                return x
            # The ops inside cannot be seen, so the arguments and results stand in for them.
            element = floor if dtype else coarser(type_of(x), floor)
            moved = shaken_input(x, salt, gain * room(element) * (0.5 if element.bits < 32 else 2))
            return moved if dtype or np.iscomplexobj(x) else moved.astype(x.dtype)

        def rounded(x: Array, n: int, salt: int) -> Array:
            if not is_float_array(x):
                return x
            # The function's error in its own types shows its long sums and its cancellations.
            own = np.nan_to_num(
                widest((self.side.results or [])[n]) - self.exact[n], posinf=0, neginf=0
            )
            share = room(coarser(type_of(x), floor)) * by_value(x, salt)
            return widest(x) + gain * (widest(x) * share + (-1) ** salt * own)

        runs = []
        for salt in range(8):
            try:
                results = self._call(
                    self.side.framework, lambda x, n=salt: shaken(x, n, self._way[0])
                )
            except Exception as error:
                raise UnsupportedError(
                    f"the plain function raised {error!r} on nearby arguments"
                ) from None
            runs.append([rounded(x, n, salt) for n, x in enumerate(results)])
        return runs


def error_against(actual: Array, truth: Array) -> float:
    """Relative, in the 2-norm. For integers, it is the share that differ."""
    if actual.shape != truth.shape or np.less(*map(np.isfinite, _parts(actual, truth))).any():
        return 1.0
    apart = difference(actual, truth)
    if not is_inexact(type_of(truth)):
        return relative(int(np.count_nonzero(apart)), apart.size)
    return relative(norm(apart), norm(as_f64(truth)))


def _parts(actual: Array, truth: Array) -> tuple[Array, Array]:
    if np.iscomplexobj(actual) != np.iscomplexobj(truth):
        actual, truth = actual.astype(complex), truth.astype(complex)
    return as_f64(actual), as_f64(truth)


@np.errstate(all="ignore")
def weigh_nonfinite(actual: Array, truth: Array, inputs_are_finite: bool) -> Nearness | None:
    """Weigh the NaNs and infinities, or return None if they agree and leave enough to judge."""
    own, exact = _parts(actual, truth)
    is_same = (own == exact) | (np.isnan(own) & np.isnan(exact))
    if type_of(actual).is_float and type_of(truth).is_float:  # It may be beyond the type's range.
        is_same |= as_f64(convert(truth, type_of(actual))) == own
    # From finite arguments, a NaN or an infinity in f64 says that the plain formula broke down.
    broke = ~np.isfinite(exact) & ~is_same & inputs_are_finite
    wrong = ~(np.isfinite(own) & np.isfinite(exact)) & ~is_same & ~broke
    if wrong.any():
        return Nearness("fail", 1.0, 0.0, reason="not finite", wrong=wrong)
    says_little = own.size and (np.isnan(own).mean() > _MOST_NAN or not np.isfinite(own).any())
    return (
        Nearness("inconclusive", 0.0, 1.0, reason="not finite")
        if broke.any() or says_little
        else None
    )


def weigh_result(
    actual: Array,
    values: ExactValues,
    n: int,
    floor: ElementType,
    coarsest: ElementType,
    truth: Array | None = None,
) -> Nearness:
    """Hold an array to result `n`, with the noise of runs that are no finer than `floor`.

    With `truth`, the array is held to that, and `values` gives only the noise.
    """
    centre, element = values.exact[n], type_of(actual)
    truth = centre if truth is None else truth

    def samples(gain: float) -> Sequence[Array]:
        runs = (run[n] for run in values.noisy(floor, gain))
        found = [
            difference(x + 0j if widens else x, centre) for x in runs if x.shape == truth.shape
        ]
        return found or [np.zeros_like(apart)]

    widens = (np.iscomplexobj(actual) or np.iscomplexobj(truth)) > np.iscomplexobj(centre)
    apart = difference(actual, truth)
    if not (is_inexact(element) or is_inexact(type_of(truth))):
        return weigh(apart, as_f64(truth), samples, None)
    element = element if is_inexact(element) else F32
    # Most devices flush subnormals to zero, except in the types whose range is short.
    finfo = element.finfo
    tiny = float(finfo.smallest_normal if finfo.nexp >= 8 else finfo.smallest_subnormal)
    unit = room(coarser(element, coarsest if coarsest.bits >= 16 else element))
    return weigh(apart, _parts(actual, truth)[1], samples, unit, tiny)
