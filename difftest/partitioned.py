"""Checks a per-device program against the module of global arrays that it was partitioned from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..ir import InputError, Instruction, Module, Shape, verify
from ..ir.sharding import Sharding, read_shardings
from ..ir.types import TYPES
from ..ir.values import flatten
from .backends import Backend
from .bounds import Interval, UndecidableError, result_bounds
from .verdict import Verdict, checked_device_args, held_to, run_backend


def _annotated(op: Instruction) -> list[Sharding | None]:
    """Each leaf's sharding, where the text gives one."""
    count = len(op.shape.leaves())
    if "sharding" in op.attributes:
        found: list[Any] = read_shardings(op.attr("sharding"))
        return found * count if len(found) == 1 else found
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
    module: Module, original: Module, args: Sequence[Any], backend: Backend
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
    blank = Verdict("inconclusive", backend.name, backend.device)
    # A partitioned sum rounds its parts to the element type before adding them.
    profile = replace(
        backend.profile,
        rounds_each_op=False,
        sums_narrow_floats_in_f32=False,
        narrow_dots=frozenset(TYPES),
    )
    try:
        whole = flatten(result_bounds(original, [args], profile)[0])
    except UndecidableError as error:
        return replace(blank, message=str(error))
    results = run_backend(backend, module, device_args, blank)
    if isinstance(results, Verdict):
        return results
    bounds: list[tuple[Interval, ...]] = [
        tuple(x[r] for x, r in zip(whole, _regions(root, original.entry.root, d), strict=True))
        for d in devices
    ]
    real = [
        tuple(
            x[(*map(slice, bound.shape), ...)]
            for x, bound in zip(flatten(result), own, strict=True)
        )
        for result, own in zip(results, bounds, strict=True)
    ]
    return held_to(bounds, real, blank)
