"""What a module may rightly return on some arguments. Each part is worked out when first needed."""

from functools import cached_property
from typing import Any

import numpy as np

from ...ir import Module
from ...ir.values import flatten
from ...ref.interpreter import Interpreter
from ...ref.numerics import Array, type_of
from ...ref.running import on_devices
from ..backends.base import DeviceArgs
from ..bounds import Interval, Profile, UndecidableError, result_bounds
from ..bounds.interval import BrokenPromiseError, Value, join, of, unknown_value
from .policy import THOROUGH, Policy
from .statistical import NoisyRuns
from .verdict import checked_device_args


def _within_tolerance(value: Array | None, rtol: float, atol: float) -> Value | None:
    if value is None or not (x := of(value)).is_inexact_type:
        return value
    with np.errstate(all="ignore"):
        radius = np.where(x.is_finite, atol + rtol * x.magnitude, 0)
    parts = []
    for part in x.parts if x.type.is_complex else [x]:
        low, high = part.low - radius, part.high + radius
        ends = np.where(low == 0, -0.0, low), np.where(high == 0, 0.0, high)
        parts.append(Interval(part.type, *ends, part.nan))
    return join(parts[0], parts[1], type_of(value)) if x.type.is_complex else parts[0]


class Expectation:
    def __init__(
        self, module: Module, device_args: DeviceArgs, profile: Profile, policy: Policy = THOROUGH
    ) -> None:
        self.module, self.policy = module, policy
        self.device_args = checked_device_args(module, device_args)
        self.profile = profile.strict() if policy.strict else profile
        self.doubt = ""
        """Why the intervals say nothing, if they do not."""

    @cached_property
    def reference(self) -> list[Any]:
        return on_devices(self.module, self.device_args, Interpreter)

    @property
    def first_tier(self) -> str:
        return "tolerance" if self.policy.has_tolerance else "intervals"

    @cached_property
    def bounds(self) -> list[Any]:
        """Of the first tier. Raises UndecidableError if no other could say more."""
        shape = self.module.entry.root.shape
        if self.policy.has_tolerance:
            tolerances = self.policy.rtol or 0, self.policy.atol or 0
            return [
                shape.nest(_within_tolerance(x, *tolerances) for x in flatten(result))
                for result in self.reference
            ]
        try:
            return result_bounds(self.module, self.device_args, self.profile)
        except UndecidableError as error:
            is_final = isinstance(error, BrokenPromiseError) or shape.is_dynamic
            if is_final or not self.policy.thorough:
                raise
            self.doubt = str(error)
            return [unknown_value(shape)] * len(self.device_args)

    @cached_property
    def noisy(self) -> NoisyRuns:
        return NoisyRuns(self.module, self.device_args, self.profile, self.reference)
