"""Runs a backend and judges its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from ...gpu.devices.base import OutOfMemoryError
from ...ir import ExecutionError, HloError, InputError, LimitError, Module, UnsupportedError
from ...ir.devices import device_grid
from ...ir.values import checked_arguments, flatten
from ...ref.running import check_runnable
from ..backends.base import Backend, DeviceArgs
from ..bounds import UndecidableError, result_bounds
from .compare import Mismatch, compare, tight_elements

ENOUGH_TIGHT = 0.5
"""With a smaller share of the elements held tightly, a result that fits its bounds is
inconclusive.
"""

WELL_HELD = 0.9
"""With this share, no further tier is asked for more."""


@dataclass(frozen=True)
class Verdict:
    """True only if it is a pass."""

    verdict: Literal["pass", "fail", "inconclusive", "unsupported"]
    backend: str
    device: str
    tight_fraction: float = 0.0
    failure: str | None = None
    """Of a fail: `wrong result`, `crash`, or the simulator's check, such as `race`."""
    message: str = ""
    mismatches: tuple[Mismatch, ...] = ()
    culprit: str | None = None
    """The name of the first instruction that is wrong on its actual inputs."""
    tier: str = "intervals"
    """Which decided: `intervals`, `stepwise`, `per-kernel`, `statistical` or `tolerance`."""
    source: str | None = None
    """The culprit's file, line and op name, from its metadata."""
    passes: tuple[str, ...] = ()
    """Leaving out any one of these hides the fault."""
    runs: int = 1
    """Of the backend. A fail after more than one is intermittent."""
    wrong_op: str | None = None
    """The culprit with its shape and opcode, if it is wrong on its actual operands."""
    diagnostic: str = ""
    """What the backend said when it crashed or refused."""
    signal: str = ""
    """What ended its process, if it died."""

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Verdict":
        mismatches = tuple(Mismatch(**m) for m in stored["mismatches"])
        return Verdict(**{**stored, "mismatches": mismatches})

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        head = (
            f"{self.verdict}{f' ({self.failure})' if self.failure else ''} "
            f"on {self.backend} ({self.device})"
        )
        if self.verdict in ("pass", "inconclusive") or self.failure == "wrong result":
            head += f"; {self.tight_fraction:.1%} of the elements held tightly ({self.tier})"
        lines = [head, self.message, *map(str, self.mismatches)]
        if self.failure and self.runs > 1:
            lines.append(f"intermittent: run {self.runs} was the first to fail")
        if self.passes:
            lines.append(f"it goes away with -O disable={' or '.join(self.passes)}")
        return "\n".join(filter(None, lines))


def checked_device_args(module: Module, device_args: DeviceArgs) -> list[list[Any]]:
    check_runnable(module, len(device_args))
    if len(device_args) != 1:
        device_grid(module, len(device_args))
    return [checked_arguments(module, args) for args in device_args]


def tight_share(
    bounds: Sequence[Any], results: Sequence[Any] = (), normwise: bool = False
) -> float:
    pairs = zip_longest(flatten(tuple(bounds)), flatten(tuple(results)))
    with np.errstate(all="ignore"):
        masks = [
            tight_elements(bound, None if value is None else np.asarray(value), normwise)
            for bound, value in pairs
            if bound is not None
        ]
    total = sum(mask.size for mask in masks)
    return sum(int(mask.sum()) for mask in masks) / total if total else 1.0


def mismatches_in(
    bounds: Sequence[Any], results: Sequence[Any], what: str = "result"
) -> tuple[Mismatch, ...]:
    found = []
    for device, (allowed, result) in enumerate(zip(bounds, results, strict=True)):
        expected, actual = flatten(allowed), flatten(result)
        place = f" on device {device}" if len(bounds) > 1 else ""
        if len(expected) != len(actual):
            found.append(
                Mismatch(what + place, len(expected), len(expected), (f"got {len(actual)} arrays",))
            )
            continue
        for n, (bound, value) in enumerate(zip(expected, actual, strict=True)):
            if bound is not None:
                found.append(
                    compare(
                        f"{what}{f' {n}' if len(expected) > 1 else ''}{place}",
                        bound,
                        np.asarray(value),
                    )
                )
    return tuple(filter(None, found))


def run_backend(
    backend: Backend, module: Module, device_args: DeviceArgs, blank: Verdict
) -> list[Any] | Verdict:
    """The results, or the verdict if there are none. The reference has already run this module."""
    try:
        return backend.run(module, device_args)
    except (UnsupportedError, OutOfMemoryError) as error:
        return replace(blank, verdict="unsupported", message=str(error), diagnostic=str(error))
    except InputError:
        raise
    except LimitError as error:
        if error.limit not in ("max_loop_trips", "max_loop_seconds"):
            raise
        return replace(blank, verdict="fail", failure="hang", message=str(error))
    except Exception as error:
        said = str(error) if isinstance(error, HloError) else f"{type(error).__name__}: {error}"
        known = error if isinstance(error, ExecutionError) else ExecutionError
        facts = {"failure": known.failure, "signal": known.signal, "diagnostic": said}
        return replace(blank, verdict="fail", message=said, **facts)


def held_to(bounds: Sequence[Any], results: Sequence[Any], blank: Verdict) -> Verdict:
    share = tight_share(bounds, results)
    if mismatches := mismatches_in(bounds, results):
        return replace(
            blank,
            verdict="fail",
            failure="wrong result",
            tight_fraction=share,
            mismatches=mismatches,
        )
    return replace(
        blank, verdict="pass" if share >= ENOUGH_TIGHT else "inconclusive", tight_fraction=share
    )


def judge(
    module: Module, device_args: DeviceArgs, backend: Backend
) -> tuple[Verdict, list[Any] | None]:
    """Hold the backend's results to sound intervals. Also returns those results, if there are
    any.
    """
    blank = Verdict("inconclusive", backend.name, backend.device)
    try:
        arguments = checked_device_args(module, device_args)
        bounds = result_bounds(module, arguments, backend.profile)
    except UnsupportedError as error:
        return replace(blank, verdict="unsupported", message=str(error)), None
    except UndecidableError as error:
        return replace(blank, message=str(error)), None
    results = run_backend(backend, module, arguments, blank)
    if isinstance(results, Verdict):
        return results, None
    return held_to(bounds, results, blank), results
