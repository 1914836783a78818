"""Runs a backend, and classifies a run that gives no result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...gpu.devices.base import OutOfMemoryError
from ...ir import ExecutionError, HloError, InputError, LimitError, Module, UnsupportedError
from ..backends.base import Backend
from ..transform.runs import DeviceArgs


@dataclass(frozen=True)
class NoResult:
    failure: str | None
    """`crash`, `hang` or the name of a simulator's check. It is None if the backend refused."""
    message: str
    diagnostic: str = ""
    signal: str = ""


def run_backend(
    backend: Backend,
    module: Module,
    device_args: DeviceArgs,
    is_hang: Callable[[LimitError], bool] = lambda _: False,
) -> list[Any] | NoResult:
    """Return a result for each device.

    A LimitError propagates, unless `is_hang` calls it a hang.
    """
    try:
        return list(backend.run(module, device_args))
    except (UnsupportedError, OutOfMemoryError) as error:
        return NoResult(None, str(error), str(error))
    except InputError:
        raise
    except LimitError as error:
        if not is_hang(error):
            raise
        return NoResult("hang", str(error))
    except Exception as error:
        said = str(error) if isinstance(error, HloError) else f"{type(error).__name__}: {error}"
        known = error if isinstance(error, ExecutionError) else ExecutionError
        return NoResult(known.failure, said, said, known.signal)
