"""Rewrites collectives into the forms that a communicator has.

Afterwards the module has one replica per device and no channels, so that every id is a device's.
Each collective has one operand, and gathers and splits along the leading dimension.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ...ir import Builder, ExecutionError, Instruction, Module
from ...ir.devices import depends_on_devices
from ...ir.manual import TO_GLOBAL, TO_LOCAL, marker_shardings
from ...ir.ops.collective import HAS_GLOBAL_IDS, ROOTED
from ...ir.rewrite import rewrite_module
from ...ir.sharding import Sharding
from ...ir.types import S32
from ..analysis import marks
from ..analysis.monoids import monoid_opcodes
from ..codegen.elements import unsupported
from ..devices.nccl import can_reduce
from ..options import Options, Topology
from .expanders import apply, compare, move_axis, stack, take, window_at

Groups = tuple[tuple[int, ...], ...]

ONE_SHOT_BYTES = 256 * 1024
"""Up to this size latency matters more than the extra reads of a one-shot all-reduce."""
ONE_SHOT_PEERS = 16


def device_groups(op: Instruction, ids: Sequence[Sequence[int]], topology: Topology) -> Groups:
    """Turn lists of ids into lists of devices, by the op's group mode. No lists mean all ids."""
    replicas, partitions = range(topology.replicas), range(topology.partitions)
    width = topology.partitions
    if "channel_id" not in op.attributes:
        count = topology.replicas
        groups = [[r * width + p for r in group] for group in ids or [replicas] for p in partitions]
    elif op.attr("use_global_device_ids"):
        count, groups = topology.devices, ids
    elif op.opcode in HAS_GLOBAL_IDS:
        count = topology.replicas
        groups = [[r * width + p for r in group for p in partitions] for group in ids or [replicas]]
    else:
        count = topology.partitions
        groups = [[r * width + p for p in group] for group in ids or [partitions] for r in replicas]
    if max(itertools.chain(*ids), default=0) >= count:
        message = (
            f"%{op.name} names ids beyond this run's "
            f"{topology.replicas} replicas × {width} partitions"
        )
        raise ExecutionError(
            f"{message}; pass every device's arguments to run_replicated", op.location
        )
    return tuple(map(tuple, groups))


def transfer_pairs(op: Instruction) -> Groups:
    _, found, rest = str(op.attr("frontend_attributes")).partition(
        "_xla_send_recv_source_target_pairs="
    )
    if not found:
        raise unsupported(op, "it has no _xla_send_recv_source_target_pairs")
    numbers = [int(n) for n in re.findall(r"\d{1,18}", re.split(r"\}\s*\}|\{\s*\}", rest)[0])]
    return tuple(zip(numbers[::2], numbers[1::2], strict=False))


def all_reduce_strategy(
    op: Instruction, x: Instruction, groups: Groups, options: Options, topology: Topology
) -> str:
    opcodes = monoid_opcodes(op.attr("to_apply"))
    possible = {
        "one-shot": topology.peer_access
        and len({*map(len, groups)}) == 1
        and len(groups[0]) <= ONE_SHOT_PEERS,
        "nccl": bool(opcodes) and can_reduce(topology.nccl_version, x.shape.type, opcodes[0]),
        "gather": True,
    }
    preferred = options.all_reduce or (
        "one-shot" if x.shape.nbytes <= ONE_SHOT_BYTES and op.opcode == "all-reduce" else "nccl"
    )
    return next(name for name in (preferred, "nccl", "gather") if possible[name])


class _Lowering:
    def __init__(self, b: Builder, op: Instruction, options: Options, topology: Topology) -> None:
        self.b, self.op, self.options, self.topology = b, op, options, topology
        is_async = op.attr("backend_config") == marks.ASYNC
        self.mark = {"backend_config": marks.ASYNC} if is_async else {}

    def groups(self) -> Groups:
        op, groups = self.op, device_groups(self.op, self.op.attr("replica_groups"), self.topology)
        if sum(map(len, groups)) < self.topology.devices and op.opcode not in ROOTED:
            raise ExecutionError(
                f"%{op.name}: some of the {self.topology.devices} devices are in no replica group",
                op.location,
            )
        return groups

    def own_row(self, table: Sequence[Any]) -> Instruction:
        return take(self.b, self.b.constant(table, S32), self.b.op("replica-id"))

    def gather_stacked(self, x: Instruction, groups: Groups) -> Instruction:
        one = self.b.reshape(x, [1, *x.shape.dims])
        return self.b.op("all-gather", one, dimensions=[0], replica_groups=groups, **self.mark)

    def all_gather(self, x: Instruction) -> Instruction:
        (axis,), groups = self.op.attr("dimensions"), self.groups()
        dims = [size * len(groups[0]) if d == axis else size for d, size in enumerate(x.shape.dims)]
        return self.b.reshape(move_axis(self.b, self.gather_stacked(x, groups), 0, axis), dims)

    def all_reduce(self, x: Instruction, groups: Groups = ()) -> Instruction:
        b, groups, reducer = self.b, groups or self.groups(), self.op.attr("to_apply")
        strategy = all_reduce_strategy(self.op, x, groups, self.options, self.topology)
        if strategy != "gather":
            mark = self.mark if strategy == "nccl" else {"backend_config": marks.ONE_SHOT}
            return b.op("all-reduce", x, replica_groups=groups, to_apply=reducer, **mark)
        longest = max(map(len, groups))
        if min(map(len, groups)) == longest:
            parts, members = self.gather_stacked(x, groups), None
        else:  # An all-gather needs groups of one size, so everyone gathers and picks its own.
            everyone = range(self.topology.devices)
            members = self.own_row(
                [(*g, *[-1] * longest)[:longest] for d in everyone for g in groups if d in g]
            )
            parts = take(b, self.gather_stacked(x, (tuple(everyone),)), members)
        total = b.reshape(b.slice(parts, 0, 0, 1), x.shape.dims)
        for n in range(1, longest):
            combined = b.op(
                "map", total, b.reshape(b.slice(parts, 0, n, n + 1), x.shape.dims), to_apply=reducer
            )
            present = members and compare(b, b.reshape(b.slice(members, 0, n, n + 1), []), "GE", 0)
            total = b.op("select", present, combined, total) if present else combined
        return total

    def reduce_scatter(self, x: Instruction) -> Instruction:
        b, (axis,), groups = self.b, self.op.attr("dimensions"), self.groups()
        if all_reduce_strategy(self.op, x, groups, self.options, self.topology) == "nccl":
            attributes = {
                "replica_groups": groups,
                "to_apply": self.op.attr("to_apply"),
                **self.mark,
            }
            part = b.op("reduce-scatter", move_axis(b, x, axis, 0), dimensions=[0], **attributes)
            return move_axis(b, part, 0, axis)
        size = x.shape.dims[axis] // len(groups[0])
        starts = [g.index(d) * size for d in range(self.topology.devices) for g in groups if d in g]
        return window_at(b, self.all_reduce(x), axis, self.own_row(starts), size)

    def all_to_all(self, x: Instruction) -> Instruction:
        (axis,) = self.op.attr("dimensions") or (0,)
        b, moved = self.b, move_axis(self.b, x, axis, 0)
        mixed = b.op("all-to-all", moved, dimensions=[0], replica_groups=self.groups(), **self.mark)
        return move_axis(b, mixed, 0, axis)

    def collective_broadcast(self, x: Instruction) -> Instruction:
        return self.b.op("collective-broadcast", x, replica_groups=self.groups(), **self.mark)

    def rooted(self) -> Instruction:
        """A reduction to a root, or a broadcast from one that is known only at run time."""
        b, op, groups, everyone = self.b, self.op, self.groups(), range(self.topology.devices)
        arrays, roots = op.operands, b.constant([0] * len(op.operands), S32)
        if op.attr("has_dynamic_root"):
            *arrays, roots = op.operands
        own = [next((group for group in groups if d in group), ()) for d in everyone]
        longest, results = max(map(len, groups)), []
        members = self.own_row([(*group, *[-1] * longest)[:longest] for group in own])
        for n, x in enumerate(arrays):
            root = take(b, members, b.reshape(b.slice(roots, 0, n, n + 1), []))
            if op.opcode == "collective-reduce":
                value = self.all_reduce(x, (*groups, *((d,) for d in everyone if not own[d])))
                gets = compare(b, root, "EQ", b.convert(b.op("replica-id"), S32))
            else:
                value = take(b, self.gather_stacked(x, (tuple(everyone),)), root)
                gets = compare(b, root, "GE", 0)
            results.append(b.op("select", gets, value, b.full(0, x.shape)))
        return b.one_or_tuple(results)

    def pairs(self, ids: Groups) -> Groups:
        return device_groups(self.op, ids, self.topology) if ids else ()

    def collective_permute(self, x: Instruction) -> Instruction:
        pairs = self.pairs(self.op.attr("source_target_pairs"))
        return self.b.op("collective-permute", x, source_target_pairs=pairs, **self.mark)

    def _tile_of(self, sharding: Sharding, partition: int) -> list[int]:
        place, tile = sharding.devices.index(partition), []
        for count in reversed(sharding.tiles):
            place, within = divmod(place, count)
            tile.insert(0, within)
        return tile

    def to_local(self, x: Instruction, sharding: Sharding, dims: tuple[int, ...]) -> Instruction:
        tiles = [
            self._tile_of(sharding, d % self.topology.partitions)
            for d in range(self.topology.devices)
        ]
        starts = [
            self.own_row([tile[axis] * size for tile in tiles]) for axis, size in enumerate(dims)
        ]
        return self.b.op("dynamic-slice", x, *starts, dynamic_slice_sizes=dims)

    def to_global(self, x: Instruction, sharding: Sharding, dims: tuple[int, ...]) -> Instruction:
        b, rank, width = self.b, x.shape.rank, self.topology.partitions
        *counts, copies = sharding.tiles
        groups = tuple(
            tuple(first + partition for partition in sharding.devices[copy::copies])
            for first in range(0, self.topology.devices, width)
            for copy in range(copies)
        )
        tiles = b.reshape(self.gather_stacked(x, groups), (*counts, *x.shape.dims))
        return b.reshape(
            b.transpose(tiles, [d + side for d in range(rank) for side in (0, rank)]), dims
        )

    def manual_boundary(self, module: Module) -> Instruction:
        b, op = self.b, self.op
        cross = self.to_global if op.attr("custom_call_target") in TO_GLOBAL else self.to_local
        arrays = [leaf for x in op.operands for leaf in b.leaves(x)]
        crossing = zip(arrays, marker_shardings(module, op), op.shape.leaves(), strict=True)
        return b.pack(
            op.shape,
            [cross(x, how, shape.dims) if shape.is_array else x for x, how, shape in crossing],
        )

    def lowered(self) -> Instruction | None:
        b, op = self.b, self.op
        if op.opcode in ("replica-id", "partition-id"):
            opcode = "divide" if op.opcode == "replica-id" else "remainder"
            return apply(b, opcode, b.op("replica-id"), self.topology.partitions)
        if op.opcode in ("send", "recv") and not op.attr("is_host_transfer"):
            pairs = ",".join(
                f"{{{source},{target}}}" for source, target in self.pairs(transfer_pairs(op))
            )
            return b.copy(
                op,
                op.operands,
                frontend_attributes=f'{{_xla_send_recv_source_target_pairs="{{{pairs}}}"}}',
            )
        if op.opcode == "ragged-all-to-all":
            return b.op(op.opcode, *op.operands, replica_groups=self.groups())
        if op.opcode == "all-to-all" and not op.attr("dimensions"):
            mixed = self.all_to_all(stack(b, op.operands, 0))
            parts = (
                b.reshape(b.slice(mixed, 0, n, n + 1), x.shape.dims)
                for n, x in enumerate(op.operands)
            )
            return b.op("tuple", *parts)
        if op.opcode == "collective-reduce" or op.attr("has_dynamic_root"):
            return self.rooted()
        if op.opcode not in PER_OPERAND:
            return None
        result = b.one_or_tuple(
            [getattr(self, op.opcode.replace("-", "_"))(x) for x in op.operands]
        )
        if result.shape != op.shape:
            raise ExecutionError(
                f"%{op.name} is declared as {op.shape}, but its group gives {result.shape}",
                op.location,
            )
        return result


PER_OPERAND = frozenset(
    """all-gather all-reduce reduce-scatter all-to-all
    collective-broadcast collective-reduce collective-permute""".split()
)


def lower_collectives(module: Module, options: Options, topology: Topology) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        lowering = _Lowering(b, op, options, topology)
        is_marker = op.attr("custom_call_target") in TO_LOCAL + TO_GLOBAL
        return lowering.manual_boundary(module) if is_marker else lowering.lowered()

    if not depends_on_devices(module):
        return module
    lowered = rewrite_module(module, rewrite)
    counts = {"replica_count": topology.devices, "num_partitions": 1}
    return replace(lowered, attributes=MappingProxyType({**lowered.attributes, **counts}))
