"""Judges each instruction on the values that the backend actually gave its operands.

Sound intervals widen with depth until they say nothing. Here they restart at every instruction, in
a copy of the module that returns all its values. That copy is fused differently, so it speaks for
the original only where both give the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..ir import Instruction, Module
from ..ir.sharding import has_manual_region
from ..ir.values import flatten
from ..ref.running import on_devices
from .backends import Backend
from .bounds import Observer, UndecidableError
from .bounds.observer import are_exact
from .compare import Mismatch
from .surgery import returning, without_calls
from .verdict import ENOUGH_TIGHT, DeviceArgs, Verdict, mismatches_in, run_backend, tight_share

_MOST_BYTES = 2 << 30


@dataclass
class _Restarting(Observer):
    actual: Sequence[dict[Instruction, Any]] = ()
    steps: list[tuple[Instruction, int, Any]] = field(default_factory=list)

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        bound, actual = super().apply(op, operands), self.actual[self.device % len(self.actual)]
        if op not in actual:
            return bound
        self.steps.append((op, self.device, bound))
        return actual[op]


@dataclass(frozen=True)
class Steps:
    culprit: Instruction | None
    mismatches: tuple[Mismatch, ...]
    tight_fraction: float
    """The least share held tightly in any one instruction that rounds."""
    results: list[Any]


def _is_observable(op: Instruction) -> bool:
    """The state of an op in flight is the backend's own business."""
    in_flight = op.opcode.endswith(("-start", "-update")) or op.opcode in ("send", "recv")
    return not in_flight and op.opcode not in ("parameter", "tuple", "get-tuple-element")


def judge_steps(module: Module, device_args: DeviceArgs, backend: Backend) -> Steps | None:
    flat = without_calls(module)
    observed = [op for op in flat.entry.instructions if _is_observable(op)]
    if (
        has_manual_region(flat)
        or sum(op.shape.nbytes for op in observed) * len(device_args) > _MOST_BYTES
    ):
        return None
    outputs = run_backend(
        backend, returning(flat, [*observed, flat.entry.root]), device_args, Verdict("fail", "", "")
    )
    if isinstance(outputs, Verdict):
        return None
    actual, steps = [dict(zip(observed, values, strict=False)) for values in outputs], []
    try:
        on_devices(
            flat, device_args, _Restarting, profile=backend.profile, actual=actual, steps=steps
        )
    except UndecidableError:
        return None
    by_op: dict[Instruction, dict[int, Any]] = {op: {} for op in observed}
    for op, device, bound in steps:
        by_op[op][device] = bound
    least, results = 1.0, [values[-1] for values in outputs]
    for op, by_device in by_op.items():
        bounds = [bound for _, bound in sorted(by_device.items())]
        if mismatches := mismatches_in(bounds, [values[op] for values in actual], f"%{op.name}"):
            return Steps(op, mismatches, 0.0, results)
        least = least if are_exact(*bounds) else min(least, tight_share(bounds))
    return Steps(None, (), least, results)


def _same_bits(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(flatten(tuple(first)), flatten(tuple(second)), strict=True)
    return all(a is None or np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def _describe(op: Instruction) -> str:
    return f"the first wrong instruction is {op!r}{f', at {op.location}' if op.location else ''}"


def refine(
    verdict: Verdict,
    results: Sequence[Any],
    module: Module,
    device_args: DeviceArgs,
    backend: Backend,
) -> Verdict:
    """Name the culprit of a wrong result, or try to settle an inconclusive one."""
    steps = judge_steps(module, device_args, backend)
    if steps and steps.culprit:
        found = {
            "culprit": steps.culprit.name,
            "message": _describe(steps.culprit),
            "mismatches": steps.mismatches + verdict.mismatches,
        }
        if verdict.verdict == "fail" or _same_bits(results, steps.results):
            return replace(
                verdict,
                verdict="fail",
                failure="wrong result",
                tier=verdict.tier if verdict.failure else "stepwise",
                **found,
            )
    if verdict.verdict == "fail":
        reason = (
            "no instruction is wrong when each result is kept "
            "apart, so suspect fusion or buffer reuse"
        )
        return replace(verdict, message=reason if steps else "")
    if steps and steps.tight_fraction >= ENOUGH_TIGHT and _same_bits(results, steps.results):
        return replace(
            verdict, verdict="pass", tier="stepwise", tight_fraction=steps.tight_fraction
        )
    return verdict
