"""How many devices a module is for."""

from .errors import InputError
from .limiting import current_limits
from .module import Module
from .ops import RULES
from .ops.collective import HAS_GLOBAL_IDS
from .sharding import has_manual_region


def depends_on_devices(module: Module) -> bool:
    return has_manual_region(module) or any(
        RULES[op.opcode].family == "collective" for op in module.entry.walk()
    )


def implied_devices(module: Module) -> int:
    """The fewest devices on which a per-device program's ids and shapes make sense."""
    replicas, partitions = module.replica_count, module.num_partitions
    for op in module.entry.walk():
        lists = op.attr("replica_groups") or op.attr("source_target_pairs") or ()
        count = 1 + max((member for members in lists for member in members), default=0)
        if (
            not lists
            and op.opcode in ("all-gather", "reduce-scatter")
            and op.shape.leaves()[0].size
        ):
            sizes = op.shape.leaves()[0].size, op.operands[0].shape.size
            count = max(sizes) // min(sizes) // (partitions if "channel_id" in op.attributes else 1)
        if not lists and op.opcode == "all-to-all" and op.shape.is_tuple:
            count = len(op.operands)
        if op.attr("use_global_device_ids"):
            replicas = max(replicas, -(-count // partitions))
        elif "channel_id" not in op.attributes or op.opcode in HAS_GLOBAL_IDS:
            replicas = max(replicas, count)
    _require_few_devices(module, replicas * partitions)
    return replicas * partitions


def _require_few_devices(module: Module, devices: int) -> None:
    what = f"{module.name} would run on {{}} devices"
    current_limits().require("max_devices", devices, what, module.location)


def device_grid(module: Module, devices: int) -> tuple[int, int]:
    """The replicas and partitions of a run on this many devices."""
    _require_few_devices(module, devices)
    replicas, extra = divmod(devices, module.num_partitions)
    if extra or replicas < 1 or module.replica_count not in (1, replicas):
        raise InputError(
            f"{module.name} is for {module.replica_count} replicas × {module.num_partitions} "
            f"partitions, but there are arguments for {devices} devices",
            module.location,
        )
    return replicas, module.num_partitions
