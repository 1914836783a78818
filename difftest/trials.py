"""A worker's part of a campaign: makes numbered modules and checks them."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..ir import Instruction
from ..ir.ops import RULES
from ..ir.ops.collective import HAS_GLOBAL_IDS
from .backends import get_backend
from .checking import check_replicated
from .generate.guidance import Feature, Guidance
from .generate.plans import draw_options
from .generate.recipe import Scope, numbered_example
from .shrink import Run
from .verdict import Verdict

BATCH = 16
"""Batches of this many consecutive numbers, starting at a multiple of it, pack best."""


@dataclass(frozen=True)
class Settings:
    """What to generate, and what to run it on. Every field is plain data."""

    backend: str = "gpu"
    seed: int = 0
    devices: tuple[int, ...] = (1,)
    """Modules take these counts in turn."""
    ops: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the backend. They override those that are drawn."""
    max_elements: int | None = None
    """No generated array is larger."""
    mutate: tuple[str, ...] = ()
    """The HLO text of modules to vary, instead of making new ones."""

    def scope(self, devices: int) -> Scope:
        return Scope(devices, self.ops, self.types)

    def validate(self) -> None:
        for devices in self.devices:
            self.scope(devices).validate()


@dataclass(frozen=True)
class Trial:
    number: int
    run: Run
    verdict: Verdict
    features: frozenset[Feature]


def _group_mode(op: Instruction) -> str:
    if "channel_id" not in op.attributes:
        return "cross-replica"
    if op.opcode not in HAS_GLOBAL_IDS:
        return "cross-partition"
    return "flattened-ids" if op.attr("use_global_device_ids") else "cross-replica-and-partition"


def numbered_run(settings: Settings, number: int, guidance: Guidance | None = None) -> Run:
    """The same three arguments always give the same run."""
    devices = settings.devices[number % len(settings.devices)]
    module, args = numbered_example(settings.seed, number, settings.scope(devices))
    drawn = (
        {**draw_options(random.Random(f"{settings.seed}/{number}/plan"), devices), "cache": False}
        if settings.backend == "gpu"
        else {}
    )
    return Run(module, [args] if devices == 1 else args, {**drawn, **settings.options})


def run_trials(
    settings: Settings, numbers: Sequence[int], guidance: Guidance | None = None
) -> Iterator[Trial]:
    """One trial for each number, in any order, each as soon as it is judged."""
    for number in numbers:
        run = numbered_run(settings, number, guidance)
        backend = get_backend(settings.backend, **run.options)
        verdict = check_replicated(run.module, run.device_args, backend)
        ops = list(run.module.entry.walk())
        seen = {("opcodes", op.opcode) for op in ops}
        seen |= {("types", op.shape.type.name) for op in ops if op.shape.is_array}
        seen |= {
            ("opcode_types", f"{op.opcode} {op.shape.type.name}") for op in ops if op.shape.is_array
        }
        seen |= {
            ("group_modes", _group_mode(op))
            for op in ops
            if RULES[op.opcode].family == "collective" and op.operands
        }
        seen |= {("strategies", name) for name in getattr(backend, "strategies", ())}
        yield Trial(number, run, verdict, frozenset(seen))
