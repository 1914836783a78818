"""Judges each kernel of the real program, on the inputs that it actually had on the device.

Right kernels prove nothing, since the passes that made them are not judged.
"""

from dataclasses import dataclass
from typing import Any

from ....ir import HloError, Instruction, Module
from ...backends.base import Backend, HasKernels
from ...bounds import Profile, UndecidableError, result_bounds
from ...process.progress import doing
from ...transform.runs import DeviceArgs
from ..compare import Mismatch, mismatches_in
from ..observation import Observation, ResultArray
from ..outcomes import Outcome, Refuted, Unknown

_MOST_LAUNCHES = 5000


@dataclass(frozen=True)
class JudgedKernels:
    results: list[Any]
    culprit: Instruction | None = None
    """The first wrong kernel, as a fusion of the compiled module."""
    mismatches: tuple[Mismatch, ...] = ()


def judge_kernels(
    module: Module, device_args: DeviceArgs, backend: Backend, profile: Profile
) -> JudgedKernels | None:
    """Return None if the backend does not show its kernels."""
    if not isinstance(backend, HasKernels):
        return None
    wrong: list[Any] = []
    launches = 0

    def observe(op: Instruction, operands: list[Any], result: Any) -> None:
        nonlocal launches
        launches += 1
        if wrong or launches > _MOST_LAUNCHES:
            return
        doing(f"judging kernel %{op.name}")
        try:
            bounds = result_bounds(Module.of(op.attr("calls")), [operands], profile)
        except (UndecidableError, HloError):
            return
        if mismatches := mismatches_in(bounds, [result], f"kernel %{op.name}"):
            wrong.extend([op, mismatches])

    try:
        return JudgedKernels(backend.run_observed(module, device_args, observe), *wrong)
    except HloError:
        return None


def kernels_of(run: Observation) -> JudgedKernels | None:
    e = run.expected
    if "kernels" not in run.memo and run.subject is e.module:
        run.memo["kernels"] = judge_kernels(e.module, e.device_args, run.backend, e.profile)
    return run.memo.get("kernels")


def by_kernels(run: Observation, array: ResultArray) -> Outcome:
    kernels = kernels_of(run)
    is_shown = kernels and kernels.culprit and array.is_like(kernels.results)
    return Refuted("per-kernel") if is_shown else Unknown()
