"""Makes a per-device program stand for the module of global arrays that it was partitioned from."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import InputError, Instruction, Module, Shape
from ...ir.sharding import Sharding
from ...ir.values import flatten
from ...ref.ops.control import zeros
from ..backends.base import Backend, traits_of
from ..bounds import Profile
from ..transform.runs import DeviceArgs
from .compare import same_bits
from .outcomes import Refuted, Unknown
from .stepwise import StepRequest, Steps, judge_steps


def _annotated(op: Instruction) -> list[Sharding | None]:
    """Return each leaf's sharding, where the text gives one."""
    count = len(op.shape.leaves())
    if "sharding" in op.attributes:
        return [*op.shardings]
    if op.opcode == "get-tuple-element":
        first = sum(len(s.leaves()) for s in op.operands[0].shape.elements[: op.attr("index")])
        return _annotated(op.operands[0])[first : first + count]
    return (
        [leaf for x in op.operands for leaf in _annotated(x)]
        if op.opcode == "tuple"
        else [None] * count
    )


def _regions(local: Instruction, whole: Instruction, device: int) -> list[tuple[Any, ...]]:
    """Return, for each leaf, the part of the global array that a device holds.

    The last may be short.
    """
    if len(local.shape.leaves()) != len(whole.shape.leaves()):
        raise InputError(
            f"%{local.name} is {local.shape}, but in the original it is {whole.shape}",
            local.location,
        )
    regions = []
    for part, full, own, original in zip(
        local.shape.leaves(),
        whole.shape.leaves(),
        _annotated(local),
        _annotated(whole),
        strict=True,
    ):
        sharding = own or original
        if part == full:
            regions.append((...,))
            continue
        tiles = sharding.tiles[: full.rank] if sharding and device in sharding.devices else ()
        if not sharding or part != Shape(
            full.type, tuple(-(-size // n) for size, n in zip(full.dims, tiles, strict=False))
        ):
            raise InputError(
                f"no sharding on %{local.name} or %{whole.name} says how {full} becomes {part}",
                local.location,
            )
        tile = np.unravel_index(sharding.devices.index(device), sharding.tiles)
        regions.append(
            tuple(slice(n * size, (n + 1) * size) for n, size in zip(tile, part.dims, strict=False))
        )
    return regions


def _shard(local: Instruction, whole: Instruction, value: Any, device: int) -> Any:
    leaves = []
    for x, region, shape in zip(
        flatten(value), _regions(local, whole, device), local.shape.leaves(), strict=True
    ):
        leaves.append(np.zeros(shape.dims, x.dtype))
        leaves[-1][(*map(slice, x[region].shape), ...)] = x[region]
    return local.shape.nest(leaves)


class Partitioned:
    """A backend that splits global arguments by their shardings, and joins the devices' results.

    Where replicas disagree, it gives one global result for each version.
    """

    def __init__(self, inner: Backend, local: Module, whole: Module) -> None:
        self.inner, self.local, self.whole = inner, local, whole
        self.name, self.traits = inner.name, traits_of(inner)
        if len(local.entry.parameters) != len(whole.entry.parameters):
            raise InputError(
                f"{local.name} has {len(local.entry.parameters)} parameters, "
                f"but its original has {len(whole.entry.parameters)}"
            )

    @property
    def device(self) -> str:
        return self.inner.device

    @property
    def profile(self) -> Profile:
        return replace(self.inner.profile, partial_sums=self.local.num_partitions)

    def require_available(self) -> None:
        self.inner.require_available()

    def shards(self, device_args: DeviceArgs) -> list[list[Any]]:
        rows = list(
            zip(self.local.entry.parameters, self.whole.entry.parameters, *device_args, strict=True)
        )
        return [
            [_shard(local, whole, value, device) for local, whole, value in rows]
            for device in range(self.local.num_partitions)
        ]

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        results = self.inner.run(module, self.shards(device_args))
        return joined(module.entry.root, self.whole.entry.root, results)

    def steps(self, device_args: DeviceArgs) -> Steps | None:
        """Judge the steps, which can show a fault but cannot prove that the modules agree."""
        local, inner, shards = self.local, self.inner, self.shards(device_args)
        steps = judge_steps(local, local, shards, inner, inner.profile, StepRequest())
        if not steps or not steps.wrong:
            return None
        outcomes = [x if isinstance(x, Refuted) else Unknown() for x in steps.outcomes]
        results = joined(local.entry.root, self.whole.entry.root, steps.results)
        return replace(steps, results=results, outcomes=outcomes)


def joined(local: Instruction, whole: Instruction, results: Sequence[Any]) -> list[Any]:
    """Assemble the global value from the devices' parts, once for each version of them."""
    regions = [_regions(local, whole, device) for device in range(len(results))]

    def put(arrays: list[Any], device: int) -> list[Any]:
        for x, region, part in zip(arrays, regions[device], flatten(results[device]), strict=True):
            if x is not None:
                x[region] = part[(*map(slice, x[region].shape), ...)]
        return arrays

    first = flatten(zeros(whole.shape))
    for device in reversed(range(len(results))):
        put(first, device)
    found = [first]
    for device in range(1, len(results)):
        other = put(copy.deepcopy(first), device)
        found += [] if any(same_bits(other, known) for known in found) else [other]
    return [whole.shape.nest(arrays) for arrays in found]
