"""Bounds on every element of a module's result, one file per family of opcodes.

They are sound but for the few rules that docs/bounds.md names.
"""

from collections.abc import Sequence
from typing import Any

from ...ir import Module
from ...ref.running import on_devices
from . import (  # noqa: F401 - importing a family registers its rules
    batch_norm,
    collective,
    control,
    dynamic,
    elementwise,
    external,
    indexing,
    linalg,
    movement,
    random,
    reduction,
    sorting,
)
from .interpreter import IntervalInterpreter
from .interval import Interval, UndecidableError
from .profile import Profile

__all__ = ["Interval", "IntervalInterpreter", "Profile", "UndecidableError", "result_bounds"]


def result_bounds(
    module: Module, device_args: Sequence[Sequence[Any]], profile: Profile
) -> list[Any]:
    """Return, for each device, the bounds on a right result.

    The arguments must have been checked.
    """
    return on_devices(module, device_args, IntervalInterpreter, profile=profile)
