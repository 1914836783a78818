"""Traces each NaN and infinity of a result, element by element, to the instruction that made it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...ir import Instruction, Module
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.values import flatten
from ...ref.interpreter import Interpreter, Trips
from ...ref.numerics import Array, native, type_of
from ...ref.running import on_devices
from ..bounds.interval import is_inexact
from ..bounds.pieces import blocks
from ..transform.runs import DeviceArgs
from .following import (
    InstructionEvaluator,
    TrackingInterpreter,
    is_shared,
    only_moves,
    values_of,
)

# An element's label has the number of the event that made it in its high bits, and its place in
# that event's result in its low bits. Where labels meet, the least is kept, so the first value that
# was made wins, and then one from an argument.
_PLACE_BITS = 32
_FROM_ARGUMENT = 1 << 29
_GIVEN = 1 << 62
"""The label of a constant or an infinite argument. These are usually deliberate masks."""
_FINITE = np.iinfo(np.int64).max
_PROBED = frozenset("reduce reduce-window dot convolution scatter select-and-scatter".split())
_MOST_PROBES = 8


class NonFinite(NamedTuple):
    """How many NaNs and infinities an array holds."""

    nans: int = 0
    infinities: int = 0

    @staticmethod
    def of(x: Array | None) -> "NonFinite":
        if x is None or not is_inexact(type_of(x)):
            return NonFinite()
        parts = (native(x[at]) for at in blocks(x.shape))
        counts = [(int(np.isnan(part).sum()), int(np.isinf(part).sum())) for part in parts]
        return NonFinite(*map(sum, zip(*counts, strict=True)))

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        words = [("a NaN", "NaNs"), ("an infinity", "infinities")]
        found = (w[0] if n == 1 else f"{n:,} {w[1]}" for n, w in zip(self, words, strict=True) if n)
        return " and ".join(found)


class Sighting(NamedTuple):
    """One element of an instruction's result, with what it was made from."""

    op: Instruction
    device: int
    trips: Trips
    element: tuple[int, ...]
    value: str
    operands: tuple[str, ...]


def _number(x: Any) -> str:
    value = native(np.asarray(x)).item()
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def sighting(
    op: Instruction, device: int, trips: Trips, operands: Sequence[Any], result: Array, place: int
) -> Sighting:
    index = tuple(map(int, np.unravel_index(place, result.shape)))

    def shown(x: Array) -> str:
        if x.size == 1 or (op.opcode in ELEMENTWISE and x.shape == result.shape):
            return _number(x.flat[0] if x.size == 1 else x[index])
        x = np.abs(x) if np.iscomplexobj(x) else native(x)
        return f"{_number(x.min())} to {_number(x.max())}" if x.size else "empty"

    arrays = (x for x in flatten(tuple(operands)) if x is not None)
    return Sighting(op, device, trips, index, _number(result[index]), tuple(map(shown, arrays)))


def _is_float(x: Array | None) -> bool:
    return x is not None and is_inexact(type_of(x))


def _non_finite(x: Any) -> Array | None:
    found = ~np.isfinite(native(x)) if _is_float(x) else None
    return np.asarray(found) if found is not None and found.any() else None


@dataclass
class _Labelled:
    value: Any
    labels: Array | None = None


@dataclass
class _Tracing(TrackingInterpreter):
    events: dict[int, Instruction] = field(default_factory=dict)
    """All the devices share this field and the next two."""
    sent: dict[Any, int] = field(default_factory=dict)
    wanted: dict[int, Sighting | None] = field(default_factory=dict)
    """The labels whose origin is to be described."""
    _count: int = 0

    def _new_labels(self, op: Instruction, operands: Any, result: Array) -> Array:
        number = self._count * self.rendezvous.devices + self.device
        number += _FROM_ARGUMENT * (op.opcode == "parameter")
        self._count += 1
        self.events[number] = op
        for label in (x for x in self.wanted if x >> _PLACE_BITS == number):
            place = label - (number << _PLACE_BITS)
            self.wanted[label] = sighting(op, self.device, self.trips, operands, result, place)
        return np.arange(result.size).reshape(result.shape) + (number << _PLACE_BITS)

    def _labelled(self, op: Instruction, operands: Any, x: Any, inherited: Any) -> _Labelled:
        if (is_bad := _non_finite(x)) is None:
            return _Labelled(x)
        labels = np.where(is_bad, inherited(), _FINITE)
        is_new = is_bad & (labels == _FINITE)
        # This op makes the NaN in -inf minus -inf, and is also the origin of a constant that it
        # selects.
        if op.opcode == "select" or not (only_moves(op) or op.opcode == "constant"):
            is_new |= (labels == _GIVEN) & np.isnan(native(x))
        if is_new.any():
            labels = np.where(is_new, self._new_labels(op, operands, x), labels)
        return _Labelled(x, labels)

    def given(self, parameter: Instruction, array: Any) -> _Labelled:
        return self._labelled(parameter, (), array, lambda: _GIVEN)

    def step(self, op: Instruction, operands: Sequence[Any]) -> list[_Labelled]:
        leaves, values = flatten(tuple(operands)), values_of(list(operands))
        channel = op.attr("channel_id") or op if is_shared(op) else None
        if channel:
            self.sent[channel] = min(self.sent.get(channel, _FINITE), _least(leaves))
        results = flatten(self.evaluator.apply(op, values))
        inherited = functools.cache(
            lambda: (
                [min(self.sent[channel], _least(leaves))] * len(results)
                if channel
                else self._inherited(op, leaves, results)
            )
        )
        return [
            self._labelled(op, values, x, lambda n=n: inherited()[n]) for n, x in enumerate(results)
        ]

    def _inherited(self, op: Instruction, leaves: list[_Labelled], results: list[Any]) -> list[Any]:
        labels = [x.labels for x in leaves if x.labels is not None]
        if not labels:
            return [_GIVEN if op.opcode == "constant" else _FINITE] * len(results)
        plain = Interpreter(self.module)
        if only_moves(op):
            return [plain.apply(op, list(map(_labels_or_indices, leaves)))]
        if op.opcode in ELEMENTWISE and all(x.shape in ((), results[0].shape) for x in labels):
            return [functools.reduce(np.minimum, labels)]
        if op.opcode not in _PROBED:
            return [_least(leaves)] * len(results)

        def probe(event: int) -> list[Array]:
            """Return what is not finite if only this event's elements are left so."""
            given = [
                x.value
                if x.labels is None
                else np.where(
                    (x.labels == _FINITE) | (x.labels >> _PLACE_BITS == event),
                    x.value,
                    np.ones((), x.value.dtype),
                )
                for x in leaves
            ]
            return [~np.isfinite(native(x)) for x in flatten(plain.apply(op, given))]

        present = np.unique(np.concatenate([x[x != _FINITE] for x in labels]))
        events, firsts = np.unique(present >> _PLACE_BITS, return_index=True)
        found = [np.full(x.shape, present[0]) for x in results]
        causes = [*zip(events, present[firsts], strict=True)][:_MOST_PROBES]
        for event, label in [*reversed(causes), (-1, _FINITE)]:
            found = [
                np.where(is_bad, label, x) for is_bad, x in zip(probe(event), found, strict=True)
            ]
        return found


def _labels_or_indices(x: _Labelled) -> Array:
    if not _is_float(x.value):
        return x.value
    return np.broadcast_to(np.int64(_FINITE), x.value.shape) if x.labels is None else x.labels


def _least(leaves: Sequence[_Labelled]) -> int:
    return min((int(x.labels.min()) for x in leaves if x.labels is not None), default=_FINITE)


def non_finite_origins(module: Module, device_args: DeviceArgs) -> list[list[Instruction | None]]:
    """Return, for each device and result leaf, where its first NaN or infinity was made."""
    events: dict[int, Instruction] = {}
    results = on_devices(module, device_args, _Tracing, events=events, sent={})
    labels = [[_least([leaf]) >> _PLACE_BITS for leaf in flatten(x)] for x in results]
    return [[events[n] if n < _FROM_ARGUMENT else None for n in own] for own in labels]


def first_made(
    module: Module, device_args: DeviceArgs, evaluator_type: Callable[..., InstructionEvaluator]
) -> tuple[Sighting, list[int]] | None:
    """Return the first NaN or infinity that reaches the result, and the leaves that it reaches."""

    def run(wanted: dict[int, Any]) -> list[list[_Labelled]]:
        shared = {"evaluator_type": evaluator_type, "sent": {}, "wanted": wanted}
        return list(map(flatten, on_devices(module, device_args, _Tracing, **shared)))

    results = run({})
    label = min(map(_least, results))
    if label >= _GIVEN:
        return None
    reached = {
        n
        for leaves in results
        for n, x in enumerate(leaves)
        if x.labels is not None and (x.labels >> _PLACE_BITS == label >> _PLACE_BITS).any()
    }
    # Which element matters is known only now, and keeping every one's operands would cost too much.
    wanted: dict[int, Any] = {label: None}
    run(wanted)
    return wanted[label] and (wanted[label], sorted(reached))
