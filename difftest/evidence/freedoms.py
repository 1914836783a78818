"""Finds the arrays that depend on a free choice of the backend, and not only on rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ...ir import Instruction, Module
from ...ir.ops import RULES
from ...ir.values import flatten
from ...ref.numerics import native
from ...ref.ops.elementwise import is_total_order
from ...ref.running import on_devices
from ..bounds import Interval, IntervalInterpreter, Profile, UndecidableError
from ..transform.runs import DeviceArgs
from .choices import CHOICES, is_unspecified
from .following import TrackingInterpreter, is_shared, values_of
from .identities import free_leaves, routine_of

_READS_SIGN_OF_ZERO = {"divide": (1,), "atan2": (0, 1), "rsqrt": (0,), "power": (0,)}
_READS_BITS = ("bitcast-convert", "sort", "topk")


def _reads_a_free_sign(op: Instruction, operands: Sequence[Any]) -> bool:
    """Arithmetic may give a zero or a NaN either sign, which these ops make visible."""
    reads_bits = op.opcode in _READS_BITS or op.attr("custom_call_target") == "TopK"
    reads_bits = reads_bits or (op.opcode == "compare" and is_total_order(op))
    for n in range(len(operands)) if reads_bits else _READS_SIGN_OF_ZERO.get(op.opcode, ()):
        source = op.operands[n]
        if source.shape.type.is_float and source.opcode not in ("parameter", "constant"):
            x = native(operands[n])
            if (x == 0).any() or (reads_bits and np.isnan(x).any()):
                return True
    return False


@dataclass
class _Marked:
    value: Any
    free: Instruction | None = None


@dataclass
class _Freedoms(TrackingInterpreter):
    profile: Profile = field(default_factory=Profile)
    only_overflows: bool = False
    seen: dict[Instruction, None] = field(default_factory=dict)
    """The ops that have had several right results so far, on any device."""

    @cached_property
    def _observer(self) -> IntervalInterpreter:
        return IntervalInterpreter(self.module, self.device, self.rendezvous, profile=self.profile)

    def _free_leaves(self, op: Instruction, operands: Any, count: int) -> Sequence[int]:
        if routine_of(op):
            return () if self.only_overflows else free_leaves(op)
        if op.attr("callback"):
            return ()
        if not self.only_overflows and _reads_a_free_sign(op, operands):
            return range(count)
        try:
            bounds = flatten(self._observer.apply(op, operands))
        except UndecidableError:
            return range(count)
        if self.only_overflows:
            wide = (x for x in enumerate(bounds) if isinstance(x[1], Interval))
            return [n for n, x in wide if (is_unspecified(x) | (x.nan & ~x.is_point)).any()]
        is_choice = op.opcode in CHOICES or RULES[op.opcode].family == "random"
        return [
            n
            for n, x in enumerate(bounds)
            if isinstance(x, Interval)
            and (is_unspecified(x) | (~x.is_point & (is_choice or not x.is_inexact_type))).any()
        ]

    def given(self, parameter: Instruction, array: Any) -> _Marked:
        return _Marked(array)

    def step(self, op: Instruction, operands: Sequence[Any]) -> list[_Marked]:
        values = values_of(list(operands))
        results = flatten(self.evaluator.apply(op, values))
        free = self._free_leaves(op, values, len(results))
        earlier = self.seen if is_shared(op) else [x.free for x in flatten(tuple(operands))]
        inherited = next(filter(None, earlier), None)
        self.seen |= {op: None} if free else {}
        return [_Marked(x, inherited or (op if n in free else None)) for n, x in enumerate(results)]

    def departure(self, op: Instruction, selector: _Marked, operands: Sequence[Any]) -> Any:
        return selector.free

    def rejoin(self, op: Instruction, result: Any, departure: Any) -> Any:
        return op.shape.nest(_Marked(x.value, departure or x.free) for x in flatten(result))


def freedoms(module: Module, device_args: DeviceArgs, profile: Profile) -> list[list[Any]]:
    """Return, for each device and result leaf, an op behind it that has no one right value."""
    results = on_devices(module, device_args, _Freedoms, profile=profile, seen={})
    return [[leaf.free for leaf in flatten(result)] for result in results]


def may_overflow(module: Module, device_args: DeviceArgs, profile: Profile) -> set[Instruction]:
    """Return the ops that may give a NaN or any value at all on the reference's operands."""
    seen: dict[Instruction, None] = {}
    on_devices(module, device_args, _Freedoms, profile=profile, only_overflows=True, seen=seen)
    return set(seen)
