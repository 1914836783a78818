"""Checks a per-device program against the module of global arrays that it was partitioned from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import InputError, Instruction, Module, Shape, verify
from ...ir.sharding import Sharding
from ...ir.types import TYPES
from ...ir.values import flatten
from ..backends import Backend
from ..bounds import UndecidableError
from ..bounds.profile import optimizing
from .expectation import Expectation
from .policy import THOROUGH, Policy
from .verdict import WELL_HELD, Verdict, checked_device_args, held_to, run_backend


def _annotated(op: Instruction) -> list[Sharding | None]:
    """Each leaf's sharding, where the text gives one."""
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
    """For each leaf, the part of the global array that a device holds. The last tile may be
    short.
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


def check_partitioned(
    module: Module,
    original: Module,
    args: Sequence[Any],
    backend: Backend,
    policy: Policy = THOROUGH,
) -> Verdict:
    """Split the global arguments by their shardings, and hold each device to its part of the
    result.
    """
    verify(module)
    (args,), devices = checked_device_args(original, [args]), range(module.num_partitions)
    parameters, root = module.entry.parameters, module.entry.root
    if len(parameters) != len(args):
        raise InputError(
            f"{module.name} has {len(parameters)} parameters, but its original has {len(args)}"
        )
    device_args = [
        [
            _shard(*each, device)
            for each in zip(parameters, original.entry.parameters, args, strict=True)
        ]
        for device in devices
    ]
    # A partitioned sum rounds its parts to the element type before adding them.
    profile = replace(optimizing(backend.profile), narrow_dots=frozenset(TYPES))
    expected = Expectation(original, [args], profile, policy)
    blank = Verdict("inconclusive", backend.name, backend.device, tier=expected.first_tier)
    try:
        whole = expected.bounds
    except UndecidableError as error:
        return replace(blank, message=str(error))
    results = run_backend(backend, module, device_args, blank)
    if isinstance(results, Verdict):
        return results

    def held_to_parts(whole: list[Any], blank: Verdict) -> Verdict:
        bounds, real = [], []
        for device, result in enumerate(results):
            regions = _regions(root, original.entry.root, device)
            bounds.append(tuple(x[r] for x, r in zip(flatten(whole[0]), regions, strict=True)))
            pairs = zip(flatten(result), bounds[-1], strict=True)
            real.append(tuple(x[(*map(slice, bound.shape), ...)] for x, bound in pairs))
        return held_to(bounds, real, blank)

    verdict = held_to_parts(whole, blank)
    if verdict.failure or policy.has_tolerance:
        return verdict if verdict.failure else replace(verdict, verdict="pass")
    for on_appeal in (False, True):
        if not (whole := expected.noisy.bounds(on_appeal)):
            return verdict
        if not (second := held_to_parts(whole, replace(blank, tier="statistical"))).failure:
            return (
                verdict
                if verdict.tight_fraction >= min(second.tight_fraction, WELL_HELD)
                else second
            )
    return second
