"""Writes collectives, and the ops that do something different on each device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Module
from ...ir.builder import scalar_computation
from ...ir.types import S64
from ..lower.expanders import apply, compare, take, window_at
from .tilings import WHOLE, Split, Tiling, groups_along
from .traffic import bytes_sent


class Exchange:
    def __init__(self, b: Builder, module: Module, purposes: dict[int, str]) -> None:
        """`purposes` has the channels that are taken, in order, and gains those that this takes."""
        self.b, self.module, self.purposes = b, module, purposes
        self.devices = module.num_partitions
        self.purpose = ""
        """The purpose of the collectives that are written next."""
        self.sent = 0

    # What differs between devices

    def own(self, split: Split, rows: Sequence[Any]) -> Instruction:
        """The row for this device's tile."""
        table = np.array([rows[split.place(device)] for device in range(self.devices)])
        if (table == table[0]).all():
            return self.b.constant(table[0], S64)
        return take(self.b, self.b.constant(table, S64), self.b.op("partition-id"))

    def offset(self, split: Split, size: int) -> Instruction:
        return self.own(split, [n * split.tile(size) for n in range(split.parts)])

    def within(
        self, dims: Sequence[int], axis: int, split: Split, ranges: Sequence[tuple[int, int]]
    ) -> Instruction:
        """Test whether each element's index lies in this device's range."""
        b, index = self.b, self.b.iota(S64, [dims[axis]], 0)
        lows, highs = (self.own(split, ends) for ends in zip(*ranges, strict=True))
        inside = b.op("and", compare(b, index, "GE", lows), compare(b, index, "LT", highs))
        return b.broadcast(inside, dims, [axis])

    def masked(
        self, x: Instruction, axis: int, split: Split, size: int, fill: Instruction
    ) -> Instruction:
        """Put `fill` in place of the padding of a dimension that does not divide."""
        if size % split.parts == 0:
            return x
        ranges = [(0, size - n * split.tile(size)) for n in range(split.parts)]
        return apply(self.b, "select", self.within(x.shape.dims, axis, split, ranges), x, fill)

    def window(
        self, x: Instruction, axis: int, split: Split, starts: Sequence[int | None], length: int
    ) -> Instruction:
        """A slice from this device's start. Past either end, or from None, it holds anything."""
        b, size = self.b, x.shape.dims[axis]
        wanted = [start for start in starts if start is not None and -length < start < size] or [0]
        low, high = -min(wanted), max(wanted) + length - size
        if (padding := (max(low, 0), max(high, 0), 0)) != (0, 0, 0):
            paddings = [padding if d == axis else (0, 0, 0) for d in range(x.shape.rank)]
            x = b.op("pad", x, b.constant(np.ones((), x.shape.type.dtype)), padding=paddings)
        if len(set(wanted)) > 1:
            own = [(start or 0) + padding[0] for start in starts]
            return window_at(b, x, axis, self.own(split, own), length)
        first = wanted[0] + padding[0]
        return x if length == x.shape.dims[axis] else b.slice(x, axis, first, first + length)

    # Collectives

    def _collective(self, opcode: str, x: Instruction, **attributes: Any) -> Instruction:
        if opcode in ("all-reduce", "all-gather", "reduce-scatter"):
            firsts = range(0, self.module.replica_count * self.devices, self.devices)
            groups = attributes["replica_groups"]
            attributes["replica_groups"] = [tuple(n + d for d in g) for n in firsts for g in groups]
            attributes["use_global_device_ids"] = True
        name = f"{self.b.origin.name}.{opcode}" if self.b.origin else None
        channel = next(reversed(self.purposes), 0) + 1
        self.purposes[channel] = self.purpose
        op = self.b.op(opcode, x, name=name, channel_id=channel, **attributes)
        self.sent += bytes_sent(op, self.devices)
        return op

    def _along(
        self, opcode: str, x: Instruction, split: Split, others: Sequence[Split], **attributes: Any
    ) -> Instruction:
        if split == WHOLE:
            return x
        groups = list(map(tuple, groups_along(split, others, self.devices)))
        return self._collective(opcode, x, replica_groups=groups, **attributes)

    def all_gather(self, x: Instruction, axis: int, split: Split, others: Tiling) -> Instruction:
        return self._along("all-gather", x, split, others, dimensions=[axis])

    def all_to_all(self, x: Instruction, axis: int, split: Split, others: Tiling) -> Instruction:
        return self._along("all-to-all", x, split, others, dimensions=[axis])

    def all_reduce(self, x: Instruction, opcode: str, split: Split, others: Tiling) -> Instruction:
        reducer = scalar_computation(opcode, x.shape.type)
        return self._along("all-reduce", x, split, others, to_apply=reducer)

    def reduce_scatter(
        self, x: Instruction, opcode: str, axis: int, split: Split, others: Tiling
    ) -> Instruction:
        reducer = scalar_computation(opcode, x.shape.type)
        return self._along("reduce-scatter", x, split, others, dimensions=[axis], to_apply=reducer)

    def permute(self, x: Instruction, pairs: Sequence[tuple[int, int]]) -> Instruction:
        return self._collective("collective-permute", x, source_target_pairs=sorted(pairs))
