"""A bound from several reference runs, each with random rounding noise. It is not sound.

Each op's result is drawn from the interval that the backend's profile allows on the operands of
that run. Errors then mostly cancel, as real ones do, where sound intervals would add them all up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...ir import Builder, ExecutionError, Instruction, Module
from ...ir.ops import RULES
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.numerics import Array, convert, make_complex, native, type_of, widest
from ...ref.running import on_devices
from ..backends.base import DeviceArgs
from ..bounds import Interval, Observer, Profile, UndecidableError
from ..bounds.interval import join, of, rounded, spacing, unless
from ..bounds.reduction import can_round
from ..bounds.sums import monoids_of

RUNS = 8
DEVIATIONS = 8
APPEAL_RUNS = 24
APPEAL_GAIN = 3
"""Before a result fails, runs with this much more noise look for choices that rounding can flip."""

_MOST_ELEMENTS = 1 << 26


def _commuted(op: Instruction) -> Instruction:
    reducer, b = op.attr("to_apply"), Builder("commuted")
    given, count = [b.parameter(p.shape) for p in reducer.parameters], len(op.operands) // 2
    commuted = b.build(b.inline(reducer, given[count:] + given[:count]))
    return replace(op, attributes={**op.attributes, "to_apply": commuted})


@dataclass
class _Noisy(Interpreter):
    profile: Profile = field(default_factory=Profile)
    number: int = 0
    gain: float = 1

    @cached_property
    def _observer(self) -> Observer:
        return Observer(self.module, self.device, self.rendezvous, profile=self.profile)

    @cached_property
    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self.number)

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        reducer = op.attr("to_apply") if op.opcode in ("reduce", "reduce-window") else None
        if reducer and not can_round(reducer) and not monoids_of(reducer):
            # Such as an argmax. Every other run breaks its ties the other way.
            return super().apply(_commuted(op) if self.number % 2 else op, operands)
        value = super().apply(op, operands)
        if RULES[op.opcode].family in ("control", "movement"):
            return value
        allowed = flatten(self._observer.apply(op, operands))
        return op.shape.nest(
            self._drawn(op, x, bound) if isinstance(bound, Interval) else x
            for x, bound in zip(flatten(value), allowed, strict=True)
        )

    def _drawn(self, op: Instruction, value: Array, bound: Interval) -> Array:
        if bound.type.is_complex:
            parts = (value.real, value.imag)
            return make_complex(
                *(self._drawn(op, *x) for x in zip(parts, bound.parts, strict=True))
            )
        share = self._generator.random(value.shape)
        if not bound.type.is_float:
            if (widest(bound.high) - widest(bound.low) > 1).any():
                raise UndecidableError(f"%{op.name} has no one right value")
            return convert(np.where(share < 0.5, bound.low, bound.high), bound.type)
        exact = widest(value)
        if (np.isfinite(exact) & (bound.low == -np.inf) & (bound.high == np.inf)).any():
            raise UndecidableError(f"nothing is known of the rounding in %{op.name}")
        drawn = bound.low + share * (bound.high - bound.low)
        # An unrounded value cannot be handed on, but rounding at random has it as its mean.
        dither = (self._generator.random(value.shape) - 0.5) * spacing(drawn, bound.type)
        drawn = widest(convert(drawn + dither * (bound.low != bound.high), bound.type))
        drawn = np.where(drawn * exact < 0, np.clip(drawn, bound.low, bound.high), drawn)
        noisy = exact + self.gain * (drawn - exact)
        return np.where(np.isfinite(noisy) & (drawn != exact), convert(noisy, bound.type), value)


def _spread(samples: Array, louder: Array, element: Any) -> Interval:
    """The first axis of each counts runs."""
    if element.is_complex:
        real = _spread(samples.real, louder.real, element.component)
        return join(real, _spread(samples.imag, louder.imag, element.component), element)
    everything = np.concatenate([samples, louder])
    low, high = everything.min(0), everything.max(0)
    if not element.is_float:  # Where one choice flips in these runs, another may in the next.
        return unless(np.asarray((low != high).any()), of(convert(low, element)))
    samples, low, high = widest(samples), widest(low), widest(high)
    mean, reach = samples.mean(0), DEVIATIONS * samples.std(0, ddof=1)
    # A few runs may all round alike by chance.
    reach = np.maximum(reach, 2 * spacing(mean, element) * (mean != 0))
    finite = np.isfinite(everything).all(0) & np.isfinite(reach)
    agreed = (low == high) | np.isnan(everything).all(0)
    low = np.where(finite, np.minimum(low, mean - reach), low)
    high = np.where(finite, np.maximum(high, mean + reach), high)
    return unless(~finite & ~agreed, rounded(element, low, high, np.isnan(low), outward=False))


class NoisyRuns:
    def __init__(
        self, module: Module, device_args: DeviceArgs, profile: Profile, reference: list[Any]
    ) -> None:
        self._module, self._device_args = module, device_args
        self._profile = replace(profile, typical=True)
        self._samples = [flatten(tuple(reference))]
        self._louder: list[list[Any]] = []

    def _run(self, number: int, gain: float) -> list[Any]:
        options = {"profile": self._profile, "number": number, "gain": gain}
        return flatten(tuple(on_devices(self._module, self._device_args, _Noisy, **options)))

    def bounds(self, on_appeal: bool = False) -> list[Any] | None:
        """For each device. None where noise cannot stand for what the backend may do."""
        shape, count = self._module.entry.root.shape, len(self._device_args)
        work = sum(leaf.size for op in self._module.entry.walk() for leaf in op.shape.leaves())
        if shape.is_dynamic or work * count > _MOST_ELEMENTS:
            return None
        try:
            self._samples += [self._run(n, 1) for n in range(len(self._samples) - 1, RUNS)]
            if on_appeal and not self._louder:
                self._louder = [self._run(RUNS + n, APPEAL_GAIN) for n in range(APPEAL_RUNS)]
        except (UndecidableError, ExecutionError):
            return None
        leaves, quiet = [], len(self._samples)
        for column in zip(*self._samples, *self._louder, strict=True):
            if column[0] is None:
                leaves.append(None)
                continue
            values = native(np.stack(column))
            with np.errstate(all="ignore"):
                leaves.append(_spread(values[:quiet], values[quiet:], type_of(column[0])))
        remaining = iter(leaves)
        return [shape.nest(remaining) for _ in range(count)]
