"""The library's way to a verdict."""

from typing import Any

from ..ir import Module
from .backends import Backend, get_backend
from .stepwise import refine
from .verdict import DeviceArgs, Verdict, checked_device_args, judge


def check(module: Module, *args: Any, backend: str | Backend = "gpu", **options: Any) -> Verdict:
    """Run a module on a backend, and judge the result. `options` go to the backend."""
    return check_replicated(module, [args], backend=backend, **options)


def check_replicated(
    module: Module, device_args: DeviceArgs, backend: str | Backend = "gpu", **options: Any
) -> Verdict:
    """As `check`, for a per-device program with one list of arguments for each device."""
    executor = get_backend(backend, **options)
    verdict, results = judge(module, device_args, executor)
    if verdict or results is None:
        return verdict
    return refine(verdict, results, module, checked_device_args(module, device_args), executor)
