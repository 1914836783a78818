"""Sets several modules side by side in one, so that they share a compiler's fixed cost."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..ir import Builder, Module, Shape
from .bounds import Profile
from .shrink import Run
from .verdict import DeviceArgs

_MOST_BYTES = 4 << 20


@dataclass
class Answered:
    """Stands for a backend that has already run a module, as part of a pack."""

    name: str
    profile: Profile
    device: str
    results: list[Any]

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        return self.results

    def require_available(self) -> None:
        return None


def can_be_packed(run: Run) -> bool:
    """Channels and device grids would clash, and large arrays have little to gain."""
    ops = list(run.module.entry.walk())
    return (
        len(run.device_args) == 1
        and not any("channel_id" in op.attributes for op in ops)
        and sum(op.shape.nbytes for op in ops) <= _MOST_BYTES
    )


def packed(runs: Sequence[Run]) -> Run:
    """Takes all their arguments in turn, and gives a tuple of their results."""
    b, roots, aliases = Builder("pack"), [], []
    parameters = [[b.parameter(p.shape) for p in run.module.entry.parameters] for run in runs]
    firsts = itertools.accumulate(map(len, parameters), initial=0)
    for n, (run, own, first) in enumerate(zip(runs, parameters, firsts, strict=False)):
        roots.append(b.inline(run.module.entry, own))
        aliases += [
            alias._replace(output=(n, *alias.output), parameter=first + alias.parameter)
            for alias in run.module.attributes.get("input_output_alias", ())
        ]
    header = {"input_output_alias": tuple(aliases)} if aliases else {}
    if any("entry_computation_layout" in run.module.attributes for run in runs):
        taken, given = zip(*(run.module.entry_shapes for run in runs), strict=True)
        header |= {"entry_computation_layout": (sum(taken, ()), Shape.tuple_of(given))}
    args = [arg for run in runs for arg in run.device_args[0]]
    return Run(b.module(b.op("tuple", *roots), **header), [args], runs[0].options)
