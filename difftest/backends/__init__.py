"""The executors that can be checked: hlocheck's own, other compilers, and third parties'."""

from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import Any, cast

from ...ir import InputError
from ...ir.scanner import suggestion
from .base import Backend
from .command import CommandBackend
from .iree import IreeBackend
from .local import GpuBackend, ReferenceBackend
from .options import checked_truth
from .pass_names import with_checked_passes
from .pjrt import PjrtBackend
from .xla import XlaBackend
from .xla_gpu import XlaGpuBackend

__all__ = ["Backend", "GpuBackend", "IreeBackend", "ReferenceBackend", "XlaBackend", "get_backend"]

ENTRY_POINT_GROUP = "hlocheck.backends"


def _reference(**options: Any) -> Backend:
    if options:
        raise InputError(f"the ref backend has no option {next(iter(options))!r}")
    return ReferenceBackend()


_BUILT_IN: dict[str, Callable[..., Backend]] = {
    "gpu": lambda **options: GpuBackend(options),
    "ref": _reference,
    "xla": with_checked_passes(XlaBackend, "llvm-optimization"),
    "xla-gpu": with_checked_passes(XlaGpuBackend, "llvm-optimization", "triton-gemm"),
    "iree": IreeBackend,
    "pjrt": PjrtBackend,
    "command": CommandBackend,
}


def backend_names() -> list[str]:
    return [*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - _BUILT_IN.keys())]


def get_backend(backend: str | Backend, **options: Any) -> Backend:
    """Make a backend with these options, from its name or from `package.module:name`.

    A backend object is returned as it is.
    """
    if not isinstance(backend, str):
        return backend
    if checked_truth("isolated", options.pop("isolated", False)):
        from .isolated import IsolatedBackend

        return IsolatedBackend.of(backend, **options)
    if backend in _BUILT_IN:
        return _BUILT_IN[backend](**options)
    points = entry_points(group=ENTRY_POINT_GROUP, name=backend)
    for point in [EntryPoint(backend, backend, ENTRY_POINT_GROUP)] if ":" in backend else points:
        try:
            made: Any = point.load()
            return cast(Any, made(**options) if callable(made) or options else made)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise InputError(f"cannot make backend {backend} ({point.value}): {reason}") from None
    names = backend_names()
    raise InputError(
        f"unknown backend {backend!r}{suggestion(backend, names)}; there are {', '.join(names)}"
    )
