"""Asks whether two traced programs are the same function, by running both in f64.

What rounding is left there is in their constants and weights, each of which counts as rounded to
its own type. Those that both programs hold cancel out, so the test is usually as sharp as f64.
"""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from ...ir import Instruction
from ...ir.types import F64
from ...ref.numerics import Array, make_complex, type_of, widest
from ..bounds.interval import is_inexact, unit_roundoff
from .nearness import Nearness, as_f64, difference, weigh
from .shaking import by_value, looks_exact, room
from .widened import Inputs, WideProgram, arranged_as

_RUNS = 6
_EQUAL = 1e-13
_MOST_FITTED = 32
_LARGEST_SHARED_TO_SHAKE = 1 << 18
_FITTED_REACH = 1.25
"""How far a fitted constant may move, in half-gaps between neighbouring values. One rounding
moves it by at most 1."""

_Scalar = tuple[float, str]


def _scalar(x: Array) -> _Scalar | None:
    return (abs(float(x.flat[0])), x.dtype.name) if x.size == 1 and type_of(x).is_float else None


def _half_gap(x: Array) -> Array:
    return np.ldexp(unit_roundoff(type_of(x)), np.frexp(widest(x))[1] - 1) * np.sign(widest(x))


def shaken_input(x: Array, salt: int, share: float) -> Array:
    """Move each value by between half of this share and all of it, unless it looks exact."""
    if np.iscomplexobj(x):
        return make_complex(shaken_input(x.real, salt, share), shaken_input(x.imag, salt, share))
    draws = by_value(x, salt)
    step = (draws + np.sign(draws)) / 2 * share
    return np.asarray(widest(x) * (1 + np.where(looks_exact(x, type_of(x)), 0, step)))


def _unshared(program: WideProgram, other: WideProgram) -> dict[Instruction, Array]:
    by_kind: dict[tuple[int, str], list[Array]] = {}
    for x in other.inputs.values():
        by_kind.setdefault((x.size, x.dtype.name), []).append(x)
    scalars = set(map(_scalar, other.inputs.values()))

    def is_shared(x: Array) -> bool:
        if scalar := _scalar(x):
            return scalar in scalars
        return any(arranged_as(x, y) is not None for y in by_kind.get((x.size, x.dtype.name), ()))

    return {op: x for op, x in program.inputs.items() if x.size and not is_shared(x)}


class ProgramPair:
    """`order` has the position of the candidate's result for each of the plain program's."""

    def __init__(self, candidate: WideProgram, plain: WideProgram, order: Sequence[int]) -> None:
        self.programs, self.order = (candidate, plain), order
        self.unshared = _unshared(candidate, plain), _unshared(plain, candidate)
        self.fit: dict[_Scalar, float] = {}
        """How far each narrow scalar constant is taken to have been rounded, in half-gaps."""
        self._samples = cache(self._draw_samples)

    def _differences(self, results: Sequence[Sequence[Array]]) -> list[Array]:
        return [difference(results[0][n], x) for n, x in zip(self.order, results[1], strict=True)]

    def moved(self, side: int, amounts: dict[_Scalar, float]) -> dict[Instruction, Array]:
        found = (
            (op, x, amounts.get(_scalar(x) or (0, ""))) for op, x in self.unshared[side].items()
        )
        return {op: np.asarray(widest(x) + n * _half_gap(x)) for op, x, n in found if n}

    def _results(self, amounts: dict[_Scalar, float]) -> list[list[Array]]:
        changes = [self.moved(side, amounts) for side in (0, 1)]
        return [p.run(x) if x else p.exact for p, x in zip(self.programs, changes, strict=True)]

    @cached_property
    def _directions(self) -> dict[_Scalar, list[Array]]:
        """Return what rounding each narrow scalar constant does to the differences.

        Such a constant errs by up to 0.4%, but it moves the result in only one direction. Treating
        it as noise in every direction would hide many faults.
        """
        found, start = {}, self._differences(self._results({}))
        narrow = (x for side in self.unshared for x in side.values() if x.itemsize < 4)
        scalars = {key: x for x in narrow if (key := _scalar(x)) and 0 < key[0] < np.inf}
        for key, x in list(scalars.items())[:_MOST_FITTED]:
            results = self._results({key: 1.0})
            steps = [a - b for a, b in zip(self._differences(results), start, strict=True)]
            # A whole number may be an exponent or a label, which no rounding has touched.
            if not looks_exact(x, type_of(x)).all() or self._is_gentle(results, steps):
                found[key] = steps
        return found

    def _is_gentle(self, results: Sequence[Sequence[Array]], steps: Sequence[Array]) -> bool:
        before = [x for program in self.programs for x in program.exact]
        pairs = zip(before, [x for side in results for x in side], strict=True)
        if any((np.isfinite(as_f64(a)) != np.isfinite(as_f64(b))).any() for a, b in pairs):
            return False
        return bool(np.linalg.norm(self._weighted(steps)) < 0.1)

    def _weighted(self, differences: Sequence[Array]) -> Array:
        """Return one vector, in which each result and each magnitude counts about equally."""
        parts = [np.zeros(0)]
        for x, truth in zip(differences, self.programs[1].exact, strict=True):
            sizes = np.nan_to_num(np.abs(as_f64(truth)), posinf=0)
            if (
                is_inexact(type_of(truth))
                and sizes.shape == x.shape
                and sizes.max(initial=0) > 1e-12
            ):
                scale = sizes + np.percentile(sizes[sizes > 0], 50)
                parts.append(np.ravel(x / scale) / np.sqrt(x.size))
        return np.concatenate(parts)

    def _fitted(self) -> list[Array]:
        """The differences, once the narrow constants are moved to make them least."""
        differences = self._differences(self._results({}))
        if not self._directions:
            return differences
        columns = np.array([self._weighted(x) for x in self._directions.values()])
        gram, amounts = columns @ columns.T, np.zeros(len(columns))
        for _ in range(2):
            target = gram @ amounts - columns @ self._weighted(differences)
            for n in [n for n in range(len(gram)) if gram[n, n] > 0] * 300:
                best = amounts[n] + (target[n] - gram[n] @ amounts) / gram[n, n]
                amounts[n] = np.clip(best, -_FITTED_REACH, _FITTED_REACH)
            self.fit = dict(zip(self._directions, amounts.tolist(), strict=True))
            differences = self._differences(self._results(self.fit))
        return differences

    def shaken_inputs(self, side: int, number: int, gain: float, shared: bool) -> Inputs:
        """Runs come in pairs that move each input both ways."""
        inputs = self.unshared[side]
        if shared:
            given = self.programs[side].inputs.items()
            inputs = {**{op: x for op, x in given if x.size <= _LARGEST_SHARED_TO_SHAKE}, **inputs}
        gain *= (-1) ** number
        return {
            op: shaken_input(
                x, number // 2, gain * room(type_of(x)) * (0.6 if x.itemsize < 4 else 1)
            )
            for op, x in inputs.items()
            if _scalar(x) not in self.fit
        }

    def _draw_samples(self, gain: float, shared: bool) -> list[list[Array]]:
        """For each result, what is left of each run's change once the fitted part is taken out."""
        start, runs = self._differences(self._results(self.fit)), []
        for number in range(_RUNS):
            draws = np.random.default_rng(number // 2).uniform(0.4, 1, len(self.fit))
            signs = np.random.default_rng(number // 2 + 99).choice([-1, 1], len(self.fit))
            steps = dict(zip(self.fit, draws * signs * (-1) ** number * min(gain, 2), strict=True))
            amounts = {key: n + steps[key] for key, n in self.fit.items()}
            results = [
                program.shaken(
                    {**self.shaken_inputs(side, number, gain, shared), **self.moved(side, amounts)},
                    program.wide_type,
                    2 * number + side,
                    gain,
                )
                for side, program in enumerate(self.programs)
            ]
            changes = [a - b for a, b in zip(start, self._differences(results), strict=True)]
            for n, truth in enumerate(self.programs[1].exact):
                for key, step in steps.items() if is_inexact(type_of(truth)) else ():
                    # The fit is not exact either, so a little of its direction stays as noise.
                    changes[n] = changes[n] + 0.97 * step * self._directions[key][n]
            runs.append(changes)
        return [list(samples) for samples in zip(*runs, strict=True)]

    def sameness(self) -> list[Nearness]:
        """Weigh each of the plain program's results. Only finite elements count."""
        truths, differences = self.programs[1].exact, self._differences(self._results({}))
        if all(map(_is_negligible, differences, truths)):
            return [Nearness("pass", 0.0, _EQUAL) for _ in truths]
        differences = self._fitted()

        def weighed(n: int, shared: bool) -> Nearness:
            is_float = is_inexact(type_of(truths[n]))
            return weigh(
                differences[n],
                np.broadcast_to(as_f64(truths[n]), differences[n].shape),
                lambda gain: self._samples(gain, shared or gain > 1)[n],
                room(F64) if is_float else None,
            )

        found = [weighed(n, False) for n in range(len(truths))]
        # The two may rely on a property of a shared input, such as a sum of 1, that was rounded.
        inputs = (x for program in self.programs for x in program.inputs.values())
        most = 8 * max((room(type_of(x)) for x in inputs), default=0)
        for n, first in enumerate(found):
            if first.verdict != "pass" and (first.error <= most or first.error >= 1):
                again = weighed(n, True)
                found[n] = first if again.verdict == "fail" else again
        return found


def _is_negligible(apart: Array, truth: Array) -> bool:
    if not is_inexact(type_of(truth)) or apart.shape != as_f64(truth).shape:
        return not apart.any()
    sizes = np.nan_to_num(np.abs(as_f64(truth)), posinf=0)
    usual = np.percentile(sizes[sizes > 0], 10) if sizes.any() else 0
    return bool((np.abs(apart) <= 100 * _EQUAL * (sizes + min(usual, 1))).all())
