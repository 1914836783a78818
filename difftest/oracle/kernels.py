"""Judges each kernel of the real program, on the inputs that it actually had on the device."""

from typing import Any

from ...ir import HloError, Instruction, Module
from ..backends.base import Backend, DeviceArgs, HasKernels
from ..bounds import Profile, UndecidableError, result_bounds
from ..bounds.observer import are_exact
from .stepwise import Share, Steps
from .verdict import mismatches_in

_MOST_LAUNCHES = 5000


def judge_kernels(
    module: Module, device_args: DeviceArgs, backend: Backend, profile: Profile
) -> Steps | None:
    """The culprit is a fusion of the compiled module. The passes that made it are not judged."""
    if not isinstance(backend, HasKernels):
        return None
    found, launches = Steps(), 0

    def observe(op: Instruction, operands: list[Any], result: Any) -> None:
        nonlocal launches
        launches += 1
        if found.culprit or launches > _MOST_LAUNCHES:
            return
        try:
            bounds = result_bounds(Module.of(op.attr("calls")), [operands], profile)
        except (UndecidableError, HloError):
            found.shares.append(Share(0, 0))
            return
        if mismatches := mismatches_in(bounds, [result], f"kernel %{op.name}"):
            found.culprit, found.mismatches = op, mismatches
        elif not are_exact(*bounds):
            found.shares.append(Share.of(bounds, [result]))

    try:
        found.results = backend.run_observed(module, device_args, observe)
    except HloError:
        return None
    return found if found.culprit or launches <= _MOST_LAUNCHES else None
