"""Judges each kernel of the real program, on the inputs that it actually had on the device."""

from typing import Any

from ...ir import HloError, Instruction, Module
from ..backends.base import Backend, HasKernels
from ..bounds import Profile, UndecidableError, result_bounds
from ..process.progress import doing
from ..transform.runs import DeviceArgs
from .compare import mismatches_in
from .stepwise import Steps

_MOST_LAUNCHES = 5000


def judge_kernels(
    module: Module, device_args: DeviceArgs, backend: Backend, profile: Profile
) -> Steps | None:
    """The culprit is a fusion of the compiled module.

    Right kernels are no evidence for the result, since the passes that made them are not judged.
    """
    if not isinstance(backend, HasKernels):
        return None
    found, launches = Steps(), 0

    def observe(op: Instruction, operands: list[Any], result: Any) -> None:
        nonlocal launches
        launches += 1
        if found.culprit or launches > _MOST_LAUNCHES:
            return
        doing(f"judging kernel %{op.name}")
        try:
            bounds = result_bounds(Module.of(op.attr("calls")), [operands], profile)
        except (UndecidableError, HloError):
            return
        if mismatches := mismatches_in(bounds, [result], f"kernel %{op.name}"):
            found.culprit, found.mismatches = op, mismatches

    try:
        found.results = backend.run_observed(module, device_args, observe)
    except HloError:
        return None
    return found
