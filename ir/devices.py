"""Works out how many devices a module is written for."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import MappingProxyType

from .errors import HloError, InputError
from .fields import read_fields
from .limiting import current_limits
from .manual import (
    TO_GLOBAL,
    TO_LOCAL,
    global_shardings,
    has_manual_region,
    shardy_meshes,
    stated_shardings,
)
from .module import Instruction, Module
from .ops import RULES
from .ops.collective import HAS_GLOBAL_IDS

TRANSFER_PAIRS = "_xla_send_recv_source_target_pairs"


def depends_on_devices(module: Module) -> bool:
    return has_manual_region(module) or any(
        RULES[op.opcode].family == "collective" for op in module.entry.walk()
    )


def named_ids(op: Instruction) -> Sequence[Sequence[int]]:
    """Return a collective's groups, or its pairs of a source and a target."""
    if op.opcode not in ("send", "recv"):
        return op.attr("replica_groups") or op.attr("source_target_pairs") or ()
    pairs = read_fields(op.attr("frontend_attributes")).get(TRANSFER_PAIRS, "")
    return [(int(a), int(b)) for a, b in re.findall(r"(\d{1,18})\s*,\s*(\d{1,18})", pairs)]


def _id_count(op: Instruction) -> int:
    """Return the fewest ids with which a collective's lists and shapes make sense."""
    if lists := named_ids(op):
        return 1 + max((member for members in lists for member in members), default=0)
    if op.opcode == "all-to-all" and op.shape.is_tuple:
        return len(op.operands)
    result = (
        op.shape.elements[-1] if op.opcode == "all-gather-start" and op.shape.elements else op.shape
    )
    if op.opcode.startswith(("all-gather", "reduce-scatter")) and op.operands and result.leaves():
        sizes = result.leaves()[0].size, op.operands[0].shape.size
        return max(sizes) // min(sizes) if min(sizes) > 0 and not op.opcode.endswith("-done") else 1
    return 1


def _partitions_named(module: Module) -> Iterator[int]:
    ops = list(module.entry.walk())
    collectives = [op for op in ops if RULES[op.opcode].family == "collective"]
    opcodes = {op.opcode for op in collectives if op.opcode.endswith("-id")}
    is_by_partition = opcodes == {"partition-id"} and "replica_count" not in module.attributes
    for op in collectives:
        is_across = is_by_partition and op.attr("use_global_device_ids")
        if "channel_id" in op.attributes and (op.opcode not in HAS_GLOBAL_IDS or is_across):
            yield _id_count(op)
    if has_manual_region(module) or not collectives:
        markers = [op for op in ops if op.attr("custom_call_target") in TO_LOCAL + TO_GLOBAL]
        shardings = [s for op in ops for s in op.shardings]
        shardings += [s for op in markers for s in global_shardings(module, op)]
        yield from (1 + max(sharding.devices) for sharding in shardings if sharding.tiles)
        yield from (math.prod(dict(mesh.axes).values()) for mesh in shardy_meshes(module).values())


def with_implied_partitions(module: Module) -> Module:
    """Infer num_partitions from the ids and the shardings, if the header leaves it out."""
    if "num_partitions" in module.attributes:
        return module
    try:
        count = max(_partitions_named(module), default=1)
    # The verifier will say what is wrong.
    except (ValueError, LookupError, ArithmeticError, HloError):
        return module
    attributes = MappingProxyType({**module.attributes, "num_partitions": count})
    return replace(module, attributes=attributes) if count > 1 else module


def is_global(module: Module) -> bool:
    """Say whether the module is written for whole arrays, and not for one device's part."""
    return has_manual_region(module) or not depends_on_devices(module)


def is_sharded(module: Module) -> bool:
    """Say whether the module has shardings or manual regions for a partitioner to follow."""
    if module.num_partitions == 1 or not is_global(module):
        return False
    stated = (s for op in module.entry.walk() for s in stated_shardings(module, op))
    return has_manual_region(module) or any(sharding and sharding.tiles for sharding in stated)


def implied_devices(module: Module) -> int:
    """Return the fewest devices on which a per-device program's ids and shapes make sense."""
    replicas, partitions = module.replica_count, module.num_partitions
    for op in module.entry.walk():
        count = _id_count(op)
        if "channel_id" in op.attributes and not named_ids(op):
            count //= partitions
        if op.attr("use_global_device_ids"):
            replicas = max(replicas, -(-count // partitions))
        elif "channel_id" not in op.attributes or op.opcode in HAS_GLOBAL_IDS:
            replicas = max(replicas, count)
    require_few_devices(module, replicas * partitions)
    return replicas * partitions


def require_few_devices(module: Module, devices: int) -> None:
    what = f"{module.name} would run on {{}} devices"
    current_limits().require("max_devices", devices, what, module.location)


def device_grid(module: Module, devices: int) -> tuple[int, int]:
    """Return the replicas and partitions of a run on this many devices."""
    require_few_devices(module, devices)
    replicas, extra = divmod(devices, module.num_partitions)
    if extra or replicas < 1 or module.replica_count not in (1, replicas):
        raise InputError(
            f"{module.name} is for {module.replica_count} replicas × {module.num_partitions} "
            f"partitions, but there are arguments for {devices} devices",
            module.location,
        )
    return replicas, module.num_partitions
