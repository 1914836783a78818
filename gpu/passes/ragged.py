"""Rewrites ragged-all-to-all into dense collectives, or into steps between and within hosts."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ...ir import Builder, Instruction, Module, Shape
from ...ir.rewrite import rewrite_module
from ...ir.types import S64
from ..lower.expanders import apply, compare, take
from ..lower.indexing import FLAT_SCATTER
from ..options import Options, Topology


class _Ragged:
    """One ragged-all-to-all, with its tables as s64[peers, updates per peer]."""

    def __init__(
        self, b: Builder, op: Instruction, topology: Topology, channels: Iterator[int]
    ) -> None:
        self.b, self.op, self._channels = b, op, channels
        self.has_channel = "channel_id" in op.attributes
        self.ids = topology.partitions if self.has_channel else topology.replicas
        self.groups: Sequence[Sequence[int]] = op.attr("replica_groups") or (
            tuple(range(self.ids)),
        )
        self.peers = len(self.groups[0])
        self.source, self.output, *tables = op.operands
        self.updates = tables[0].shape.size // self.peers
        self.tables = [b.reshape(b.convert(t, S64), [self.peers, self.updates]) for t in tables]

    def collective(
        self, opcode: str, *operands: Instruction, groups: Any, **attributes: Any
    ) -> Instruction:
        channel = {"channel_id": next(self._channels)} if self.has_channel else {}
        return self.b.op(
            opcode, *operands, replica_groups=tuple(map(tuple, groups)), **channel, **attributes
        )

    def exchange(self, x: Instruction, groups: Any) -> Instruction:
        return self.collective("all-to-all", x, groups=groups, dimensions=[0])

    def own_row(self, table: Sequence[Any]) -> Instruction:
        """Return this device's row of a constant table that has one for each id."""
        return take(
            self.b,
            self.b.constant(table, S64),
            self.b.op("partition-id" if self.has_channel else "replica-id"),
        )


def _dense(r: _Ragged) -> Instruction:
    """Send every update padded to the most rows that it can have, and keep the real ones."""
    b, (input_offsets, send_sizes, output_offsets, _) = r.b, r.tables
    dims = [r.peers, r.updates, min(r.source.shape.dims[0], r.output.shape.dims[0])]
    row = b.iota(S64, dims, 2)

    def spread(table: Instruction) -> Instruction:
        return b.broadcast(table, dims, [0, 1])

    received = r.exchange(take(b, r.source, b.op("add", spread(input_offsets), row)), r.groups)
    is_real = compare(b, row, "LT", spread(r.exchange(send_sizes, r.groups)))
    places = apply(
        b, "select", is_real, b.op("add", spread(r.exchange(output_offsets, r.groups)), row), -1
    )
    overwrite, scalar = Builder("overwrite"), Shape(r.output.shape.type)
    overwrite.parameter(scalar)
    numbers = {
        **FLAT_SCATTER,
        "index_vector_dim": 3,
        "update_window_dims": range(3, received.shape.rank),
    }
    return b.op(
        "scatter",
        r.output,
        places,
        received,
        to_apply=overwrite.build(overwrite.parameter(scalar)),
        unique_indices=True,
        **numbers,
    )


def _by_host(r: _Ragged, host_size: int) -> Instruction | None:
    """Devices in the same place on each host pool their inputs; then each serves its own host."""
    b, layouts = r.b, []
    for group in r.groups:
        hosts = sorted({member // host_size for member in group})
        layouts.append(
            [[member for member in group if member // host_size == host] for host in hosts]
        )
    hosts, local = len(layouts[0]), len(layouts[0][0])
    if hosts == 1 or any(
        [len(members) for members in layout] != [local] * hosts for layout in layouts
    ):
        return None
    across = [column for layout in layouts for column in zip(*layout, strict=True)]
    within = [members for layout in layouts for members in layout]
    # For each device: its group's ranks, host by host.
    ranks: list[list[int]] = [[]] * sum(map(len, r.groups))
    for group, layout in zip(r.groups, layouts, strict=True):
        for member in group:
            ranks[member] = [group.index(peer) for members in layout for peer in members]
    dims, rows = [hosts, local, r.updates], r.source.shape.dims[0]
    copies = b.broadcast(r.source, [hosts, *r.source.shape.dims], range(1, r.source.shape.rank + 1))
    pooled = b.reshape(r.exchange(copies, across), [hosts * rows, *r.source.shape.dims[1:]])
    input_offsets, send_sizes, output_offsets = (
        r.exchange(b.reshape(take(b, table, r.own_row(ranks)), dims), across)
        for table in r.tables[:3]
    )
    input_offsets = b.op("add", input_offsets, host_offsets(b, dims, rows))
    tables = [
        b.reshape(b.transpose(t, [1, 0, 2]), [r.peers * r.updates])
        for t in (input_offsets, send_sizes, output_offsets)
    ]
    return r.collective(
        "ragged-all-to-all", pooled, r.output, *tables, r.exchange(tables[1], within), groups=within
    )


def host_offsets(b: Builder, dims: Sequence[int], rows: int) -> Instruction:
    """Return where each host's rows start in the pooled input."""
    return apply(b, "multiply", b.iota(S64, dims, 0), rows)


def _rewrite_each(module: Module, topology: Topology, rewrite: Any) -> Module:
    used = [op.attr("channel_id") or 0 for op in module.entry.walk()]
    channels = itertools.count(max(used) + 1)

    def visit(b: Builder, op: Instruction) -> Instruction | None:
        if op.opcode != "ragged-all-to-all" or not all(x.shape.size for x in op.operands):
            return None
        return rewrite(_Ragged(b, op, topology, channels))

    return rewrite_module(module, visit)


def ragged_to_dense(module: Module, options: Options, topology: Topology) -> Module:
    return _rewrite_each(module, topology, _dense) if options.ragged == "dense" else module


def ragged_by_host(module: Module, options: Options, topology: Topology) -> Module:
    """Leaves alone an op whose groups lie on one host, or unevenly on several."""
    host_size = options.host_size or 0

    def rewrite(r: _Ragged) -> Instruction | None:
        # Replica ids step over whole replicas' worth of devices.
        return _by_host(r, host_size if r.has_channel else max(1, host_size // topology.partitions))

    return _rewrite_each(module, topology, rewrite) if host_size else module


def poison_ragged_outputs(module: Module, options: Options) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        if op.opcode != "ragged-all-to-all":
            return None
        poison = b.broadcast(b.convert(b.constant(-1, S64), op.shape.type), op.shape.dims)
        return b.copy(op, [op.operands[0], poison, *op.operands[2:]])

    return rewrite_module(module, rewrite) if options.poison_ragged_output else module
