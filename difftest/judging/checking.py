"""The one way from a module and its arguments to a verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...ir import InputError, Module, Shape, UnsupportedError, verify
from ...ir.devices import is_global
from ..backends.base import Backend, HasNotes
from ..blame.culprit import blamed, with_culprit, with_partitioner
from ..blame.explaining import explained
from ..bounds.profile import optimizing
from ..evidence.expectation import Expectation
from ..evidence.partitioned import Partitioned
from ..evidence.policy import QUICK, Policy
from ..oracle.check import Check
from ..oracle.verdict import Verdict
from ..transform.runs import DeviceArgs


def _signature(module: Module) -> tuple[Shape, Shape]:
    return Shape.tuple_of(p.shape for p in module.entry.parameters), module.entry.root.shape


def same_signature(module: Module, other: Module) -> bool:
    return _signature(module) == _signature(other)


def is_partition_of(module: Module, original: Module, device_args: DeviceArgs) -> bool:
    differs = not same_signature(module, original) or is_global(original) > is_global(module)
    return module.num_partitions > 1 and len(device_args) == 1 and differs


def prepared(
    module: Module,
    device_args: DeviceArgs,
    backend: Backend,
    policy: Policy,
    against: Module | None = None,
    names: Sequence[str] = (),
) -> Check:
    if against:
        verify(module)
        if is_partition_of(module, against, device_args):
            backend = Partitioned(backend, module, against)
        elif (own := _signature(module)) != (other := _signature(against)):
            raise InputError(
                f"{module.name} is {own[0]} -> {own[1]}, but the module that it should agree "
                f"with is {other[0]} -> {other[1]}",
                module.entry.location,
            )
    profile = optimizing(backend.profile) if against else backend.profile
    return Check(
        Expectation(against or module, device_args, profile, policy, names), backend, module
    )


def concluded(check: Check) -> Verdict:
    """The whole verdict, with its blame and its figures."""
    expected, backend, verdict = check.expected, check.backend, check.verdict()
    ran = backend.inner if isinstance(backend, Partitioned) else backend
    notes = ran.notes(check.subject) if isinstance(ran, HasNotes) and check.results else []
    verdict = explained(check, blamed(check, verdict))
    if expected.policy.strict and expected.policy.thorough and verdict.failure == "wrong result":
        against = None if check.subject is expected.module else expected.module
        policy = replace(expected.policy, strict=False)
        if prepared(check.subject, expected.device_args, ran, policy, against).verdict():
            notes.append("this is only rounding: without --strict, it passes")
    return replace(verdict, message="\n".join(filter(None, [verdict.message, *notes])))


def check_with(
    module: Module,
    device_args: DeviceArgs,
    backend: Backend,
    policy: Policy,
    against: Module | None = None,
    names: Sequence[str] = (),
) -> Verdict:
    try:
        return concluded(prepared(module, device_args, backend, policy, against, names))
    except UnsupportedError as error:
        return Verdict("unsupported", backend.name, backend.device, message=str(error))


def quick_check(module: Module, device_args: DeviceArgs, backend: Backend) -> Verdict:
    """For campaigns: one run, failures by sound bounds alone, and no search for a pass."""
    return check_with(module, device_args, backend, QUICK)


def briefly(check: Check) -> Verdict:
    """Without the searches for blame, which cost less once the module is small."""
    verdict = with_culprit(check, check.verdict(), search=False)
    return explained(check, with_partitioner(check, verdict))


def judge(module: Module, device_args: DeviceArgs, backend: Backend) -> tuple[Verdict, Any]:
    """Only whether the results are allowed, so never a pass. Also gives them, if there are any."""
    try:
        check = prepared(module, device_args, backend, QUICK)
    except UnsupportedError as error:
        return Verdict("unsupported", backend.name, backend.device, message=str(error)), None
    return check.first_verdict(), check.results
