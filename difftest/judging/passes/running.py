"""Runs one stage of a compilation on the reference, as if it were the module that it came from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ....ir import Builder, Instruction, Module, Shape
from ....ir.values import array_leaves, checked_arguments
from ....ref.interpreter import Interpreter
from ....ref.running import check_runnable, on_devices
from ...backends.local import ReferenceBackend
from ...bounds.profile import XLA, Profile
from ...transform.runs import DeviceArgs
from ...transform.surgery import with_entry, without_calls

_KNOWN_TRIPS = re.compile(r'known_trip_count\\?"\s*:\s*\{\s*(?:\\?"n\\?"\s*:\s*\\?"?(\d+))?')


class _Trusting(Interpreter):
    """Runs a loop for its `known_trip_count` and ignores its condition, as XLA does."""

    def loop_continues(self, op: Instruction, state: Any) -> bool:
        if known := _KNOWN_TRIPS.search(str(op.attr("backend_config"))):
            return self.trips[-1][1] < int(known[1] or 0)
        return super().loop_continues(op, state)


@dataclass
class StageBackend(ReferenceBackend):
    profile: Profile = field(default_factory=lambda: replace(XLA, skips_conversions=True))

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        check_runnable(module, len(device_args))
        return on_devices(module, [checked_arguments(module, x) for x in device_args], _Trusting)


def with_signature_of(original: Module, stage: Module) -> Module:
    """Restore the source's signature, whose tuples XLA flattens and whose tokens it drops."""
    own, theirs = (
        (Shape.tuple_of(p.shape for p in x.entry.parameters), x.entry.root.shape)
        for x in (stage, original)
    )
    if own == theirs or list(map(array_leaves, own)) != list(map(array_leaves, theirs)):
        return stage
    b = Builder(f"{stage.entry.name}.outer")

    def repacked(values: Sequence[Instruction], shapes: Sequence[Shape]) -> list[Instruction]:
        arrays = iter([leaf for x in values for leaf in b.leaves(x) if leaf.shape.is_array])
        return [
            b.pack(x, [next(arrays) if s.is_array else b.op("after-all") for s in x.leaves()])
            for x in shapes
        ]

    given = repacked([b.parameter(shape) for shape in theirs[0].elements], own[0].elements)
    call = b.op("call", *given, shape=own[1], to_apply=stage.entry)
    return without_calls(with_entry(stage, b.build(*repacked([call], [theirs[1]]))))
