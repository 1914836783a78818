"""The library's ways to a verdict."""

from dataclasses import replace
from typing import Any

from ...ir import InputError, Module, Shape, UnsupportedError, verify
from ...ir.devices import depends_on_devices
from ..backends import Backend, get_backend
from ..backends.base import DeviceArgs
from ..bounds.profile import optimizing
from .blame import explained, with_culprit
from .expectation import Expectation
from .partitioned import check_partitioned
from .policy import QUICK, Policy
from .tiers import Hearing
from .verdict import Verdict


def _signature(module: Module) -> tuple[Shape, Shape]:
    return Shape.tuple_of(p.shape for p in module.entry.parameters), module.entry.root.shape


def _is_partition_of(module: Module, original: Module, device_args: DeviceArgs) -> bool:
    return (
        module.num_partitions > 1
        and len(device_args) == 1
        and (
            _signature(module) != _signature(original)
            or depends_on_devices(module) > depends_on_devices(original)
        )
    )


def check_with(
    module: Module,
    device_args: DeviceArgs,
    backend: Backend,
    policy: Policy,
    against: Module | None = None,
) -> Verdict:
    profile = backend.profile
    if against:
        verify(module)
        if _is_partition_of(module, against, device_args):
            return check_partitioned(module, against, device_args[0], backend, policy)
        if (own := _signature(module)) != (other := _signature(against)):
            raise InputError(
                f"{module.name} is {own[0]} -> {own[1]}, but the module that it should agree "
                f"with is {other[0]} -> {other[1]}",
                module.entry.location,
            )
        profile = optimizing(profile)
    try:
        expected = Expectation(against or module, device_args, profile, policy)
    except UnsupportedError as error:
        return Verdict("unsupported", backend.name, backend.device, message=str(error))
    verdict = explained(Hearing(expected, backend, module))
    if policy.strict and policy.thorough and verdict.failure == "wrong result":
        lenient = Expectation(expected.module, device_args, profile, replace(policy, strict=False))
        if Hearing(lenient, backend, module).verdict():
            note = "this is only rounding: without --strict, it passes"
            return replace(verdict, message=f"{verdict.message}\n{note}".lstrip())
    return verdict


def quick_check(module: Module, device_args: DeviceArgs, backend: Backend) -> Verdict:
    """For campaigns: one run, sound tiers alone, and no search for a pass."""
    return check_with(module, device_args, backend, QUICK)


def check_for_reducing(
    module: Module, device_args: DeviceArgs, backend: Backend, policy: Policy
) -> Verdict:
    """Without the searches for blame, which cost less once the module is small."""
    hearing = Hearing(Expectation(module, device_args, backend.profile, policy), backend)
    return with_culprit(hearing, hearing.verdict(), search=False)


def check(module: Module, *args: Any, backend: str | Backend = "gpu", **options: Any) -> Verdict:
    """Run a module on a backend, and judge the result. `check_replicated` lists the options."""
    return check_replicated(module, [args], backend=backend, **options)


def check_replicated(
    module: Module,
    device_args: DeviceArgs,
    backend: str | Backend = "gpu",
    *,
    against: Module | None = None,
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    repeat: int | None = None,
    **options: Any,
) -> Verdict:
    """As `check`, for a per-device program with one list of arguments for each device.

    The named options are those of `hlocheck diff`. Any other goes to the backend.
    """
    policy = Policy(strict, rtol, atol, repeat)
    return check_with(module, device_args, get_backend(backend, **options), policy, against)
