"""Runs a backend, and says what it means if no result comes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...gpu.devices.base import OutOfMemoryError
from ...ir import ExecutionError, HloError, InputError, LimitError, Module, UnsupportedError
from ..backends.base import Backend
from ..oracle.verdict import Verdict
from ..transform.runs import DeviceArgs


def run_backend(
    backend: Backend,
    module: Module,
    device_args: DeviceArgs,
    blank: Verdict,
    is_hang: Callable[[LimitError], bool] = lambda _: False,
) -> list[Any] | Verdict:
    """The results, or the verdict if there are none. A limit is raised, unless it `is_hang`."""
    try:
        return list(backend.run(module, device_args))
    except (UnsupportedError, OutOfMemoryError) as error:
        return replace(blank, verdict="unsupported", message=str(error), diagnostic=str(error))
    except InputError:
        raise
    except LimitError as error:
        if not is_hang(error):
            raise
        return replace(blank, verdict="fail", failure="hang", message=str(error))
    except Exception as error:
        said = str(error) if isinstance(error, HloError) else f"{type(error).__name__}: {error}"
        known = error if isinstance(error, ExecutionError) else ExecutionError
        facts = {"failure": known.failure, "signal": known.signal, "diagnostic": said}
        return replace(blank, verdict="fail", message=said, **facts)
