"""Follows a reference run, to say where something about each result array came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...ir import Computation, Instruction, Module
from ...ir.ops import RULES
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.numerics import Array, native, type_of
from ...ref.running import on_devices
from ..bounds import Interval, Observer, Profile, UndecidableError
from ..bounds.interval import is_inexact
from ..bounds.pieces import blocks
from ..transform.runs import DeviceArgs
from .identities import free_leaves, routine_of
from .step import CHOICES, is_unspecified


@dataclass
class _Labelling(Interpreter):
    """Gives each array a label, and in place of the entry's result, the labels of its leaves."""

    _labels: dict[int, Any] = field(default_factory=dict)

    @cached_property
    def plain(self) -> Interpreter:
        return Interpreter(self.module, self.device, self.rendezvous)

    def labels_for(self, op: Instruction, operands: Any, given: list[Any], result: Any) -> Any:
        raise NotImplementedError

    def labels_of(self, value: Any) -> list[Any]:
        return [self._labels.get(id(leaf)) for leaf in flatten(value)]

    def label(self, value: Any, labels: Sequence[Any]) -> None:
        pairs = zip(flatten(value), labels, strict=True)
        self._labels.update((id(leaf), label) for leaf, label in pairs if leaf is not None)

    def call(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        result = super().call(computation, arguments)
        return self.labels_of(result) if computation is self.module.entry else result

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        if RULES[op.opcode].family == "control" and op.opcode not in ("map", "scan"):
            return super().apply(op, operands)
        given, result = self.labels_of(tuple(operands)), self.plain.apply(op, operands)
        self.label(result, self.labels_for(op, operands, given, result))
        return result


class NonFinite(NamedTuple):
    """How many of each an array holds."""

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


@dataclass
class _NonFiniteOrigins(_Labelling):
    """A label has the instruction that made an array's NaNs, and the one for its infinities."""

    def labels_for(self, op: Instruction, operands: Any, given: list[Any], result: Any) -> Any:
        found = list(map(NonFinite.of, flatten(result)))
        before = list(map(NonFinite.of, flatten(tuple(operands)))) if any(found) else []

        def origin(kind: int) -> Instruction | None:
            # What came in with the arguments has no label, and so no origin.
            sources = [label for x, label in zip(before, given, strict=False) if x[kind]]
            return next((x[kind] for x in sources if x and x[kind]), None) if sources else op

        return [[origin(kind) if x[kind] else None for kind in range(2)] for x in found]


def non_finite_origins(module: Module, device_args: DeviceArgs) -> list[list[Instruction | None]]:
    """For each device and result leaf, where its NaNs or else its infinities were made."""
    return [
        [label and (label[0] or label[1]) for label in labels]
        for labels in on_devices(module, device_args, _NonFiniteOrigins)
    ]


@dataclass
class _Freedoms(_Labelling):
    """A label is an instruction that leaves a backend more choice than rounding does."""

    profile: Profile = field(default_factory=Profile)
    seen: list[Instruction] = field(default_factory=list)
    """Shared by the devices."""

    @cached_property
    def _observer(self) -> Observer:
        return Observer(self.module, self.device, self.rendezvous, profile=self.profile)

    def _free_leaves(self, op: Instruction, operands: Any, count: int) -> Sequence[int]:
        if routine_of(op):
            return free_leaves(op)
        if op.attr("callback"):
            return ()
        try:
            bounds = flatten(self._observer.apply(op, operands))
        except UndecidableError:
            return range(count)
        is_choice = op.opcode in CHOICES or RULES[op.opcode].family == "random"
        return [
            n
            for n, x in enumerate(bounds)
            if isinstance(x, Interval)
            and (is_unspecified(x) | (~x.is_point & (is_choice or not x.is_inexact_type))).any()
        ]

    def labels_for(self, op: Instruction, operands: Any, given: list[Any], result: Any) -> Any:
        count = len(flatten(result))
        free = self._free_leaves(op, operands, count)
        if RULES[op.opcode].family == "collective":
            given = self.seen
        inherited = next(filter(None, given), None)
        self.seen += [op] if free and not self.seen else []
        return [inherited or (op if n in free else None) for n in range(count)]

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        result = super().apply(op, operands)
        if self.seen and op.opcode in ("while", "conditional"):  # It may have steered them.
            self.label(result, self.seen[:1] * len(flatten(result)))
        return result


def freedoms(module: Module, device_args: DeviceArgs, profile: Profile) -> list[list[Any]]:
    """For each device and result leaf, an instruction behind it that has no one right value."""
    return on_devices(module, device_args, _Freedoms, profile=profile, seen=[])
