"""XLA's collective thunks. NCCL is taken by its meaning, and XLA's own kernels run."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....gpu.runtime import thunks as kinds
from ....gpu.runtime.thunks import Buffer, Groups, Thunk
from ....ir import Instruction, UnsupportedError, element_type
from ....ir.types import ElementType
from .memory import GARBAGE, Arena, Proto, part

_CROSS_REPLICA, _CROSS_PARTITION, _CROSS_REPLICA_AND_PARTITION = range(3)
_REDUCTIONS = {1: np.add, 2: np.multiply, 3: np.minimum, 4: np.maximum}
_INPUT, _OUTPUT, _RANK, _COUNT, _SCRATCH = range(5)
"""XLA stores its C++ enum, which is one less than the message's own."""
_BYTE = element_type("u8")
_NO_RANK = (1 << 32) - 1


def _reducer(reduction: Any, element: ElementType, size: int) -> Callable[..., Any]:
    def reduce(gathered: Any) -> list[Any]:
        """Reduce as a ring does, rounding after each step.

        A small group leaves the last rows empty.
        """
        rows = gathered.reshape(-1, size)
        parts = rows.filled(GARBAGE)[: 1 + np.flatnonzero(rows.count(1)).max(initial=0)]
        with np.errstate(all="ignore"):
            return [functools.reduce(reduction, parts.view(element.dtype))]

    return reduce


def _at_root(reduction: Any, element: ElementType, size: int) -> Callable[..., Any]:
    def pick(gathered: Any, own: Any, *roots: Any) -> list[Any]:
        rank, root, *_ = (*(int(x.data.view(np.uint32)[0]) for x in (own, *roots)), 0)
        if rank == _NO_RANK or not size or (reduction and rank != root):
            return [np.zeros(size, np.uint8)]
        if reduction:
            return _reducer(reduction, element, size)(gathered)
        return [gathered.filled(GARBAGE).reshape(-1, size)[root]]

    return pick


@dataclass
class CollectiveTranslator:
    grid: tuple[int, int]
    temporaries: Arena
    symmetric: Arena

    def _devices(self, config: Proto, lists: list[list[int]]) -> Groups:
        """A device's number is `replica * partitions + partition`."""
        ids, mode = np.arange(math.prod(self.grid)).reshape(self.grid), config.get("group_mode", 0)
        if mode in (_CROSS_REPLICA, _CROSS_PARTITION):
            rows = ids.T if mode == _CROSS_REPLICA else ids
            groups = [row[members] for row in rows for members in lists or [slice(None)]]
        elif mode == _CROSS_REPLICA_AND_PARTITION:
            groups = [ids[members].ravel() for members in lists or [slice(None)]]
        else:
            groups = [ids.ravel()[members] for members in lists or [slice(None)]]
        return tuple(tuple(group.tolist()) for group in groups)

    def groups(self, thunk: Proto) -> Groups:
        config = thunk["collective_config"]
        return self._devices(config, [g["replica_ids"] for g in config.get("replica_groups", [])])

    def pairs(self, thunk: Proto) -> Groups:
        listed = thunk.get("source_target_pairs", [])
        pairs = [[pair.get("source", 0), pair.get("target", 0)] for pair in listed]
        return self._devices(thunk["collective_config"], pairs) if pairs else ()

    def by_nccl(
        self, kind: str, thunk: Proto, op: Instruction, sources: list[Buffer], targets: list[Buffer]
    ) -> list[Thunk]:
        opcode, found = kind.replace("_", "-"), []
        groups = self.pairs(thunk) if kind == "collective_permute" else self.groups(thunk)

        def call(opcode: str, source: Buffer, target: Buffer) -> Thunk:
            return kinds.Collective(op, [source], [target], opcode, groups, _BYTE)

        if kind == "collective_reduce" or thunk.get("has_dynamic_root"):
            return self._rooted(thunk, op, sources, targets)
        if kind == "ragged_all_to_all":
            data, offsets = op.operands[0].shape, op.operands[2].shape.type
            row = thunk.get("num_row_elements", 0) * data.type.dtype.itemsize
            return [kinds.Collective(op, sources, targets[1:2], opcode, groups, offsets, "", row)]
        if kind == "all_to_all" and not thunk.get("has_split_dimension"):
            size = sources[0].size
            sent, got = (self.temporaries.temporary(op.name, size * len(sources)) for _ in range(2))
            return [
                *(kinds.Copy(op, [x], [part(sent, n * size, size)]) for n, x in enumerate(sources)),
                call(opcode, sent, got),
                *(kinds.Copy(op, [part(got, n * size, size)], [x]) for n, x in enumerate(targets)),
            ]
        for source, target, operand in zip(sources, targets, op.operands, strict=False):
            if not target.size:
                continue
            if kind not in ("all_reduce", "reduce_scatter"):
                found.append(call(opcode, source, target))
                continue
            parts = self.temporaries.temporary(op.name, target.size * max(map(len, groups)))
            reduce = _reducer(_REDUCTIONS[thunk["reduction_kind"]], operand.shape.type, target.size)
            found.append(
                call("all-gather" if kind == "all_reduce" else "all-to-all", source, parts)
            )
            found.append(kinds.HostCall(op, [parts], [target], reduce, is_partial=True))
        return found

    def _rooted(
        self, thunk: Proto, op: Instruction, sources: list[Buffer], targets: list[Buffer]
    ) -> list[Thunk]:
        """A broadcast or a reduce. With a dynamic root, the last source gives each array's."""
        groups, own = self.groups(thunk), self.temporaries.temporary(op.name, 4)
        ranks = {device: rank for group in groups for rank, device in enumerate(group)}
        ids = [ranks.get(device, _NO_RANK) for device in range(math.prod(self.grid))]
        found: list[Thunk] = [kinds.DeviceId(op, [], [own], ids)]
        roots = sources[-1:] if thunk.get("has_dynamic_root") else []
        for n, source in enumerate(sources[: len(sources) - len(roots)]):
            parts = self.temporaries.temporary(op.name, source.size * max(map(len, groups)))
            reduction = _REDUCTIONS.get(thunk.get("reduction_kind", 0))
            pick = _at_root(reduction, op.operands[n].shape.type, source.size)
            reads = [parts, own, *(part(table, 4 * n, 4) for table in roots)]
            found.append(kinds.Collective(op, [source], [parts], "all-gather", groups, _BYTE))
            found.append(kinds.HostCall(op, reads, [targets[n]], pick, is_partial=True))
        return found

    def _scratch(self, size: int, copies: int) -> range:
        start = self.symmetric.take(size * copies)
        return range(start, start + size * copies)

    def by_kernel(
        self, thunk: Proto, kernel: kinds.KernelLaunch, sources: list[Buffer], targets: list[Buffer]
    ) -> Thunk:
        op, groups, spec = kernel.op, self.groups(thunk), thunk.get("kernel_spec")
        if spec is None:  # Older plugins have one signature, and leave it unsaid.
            flags = self._scratch(4 * len(groups[0]) * math.prod(kernel.grid), 2)
            staging = self._scratch(sources[0].size + -sources[0].size % 256, 2)
            arguments: list[Any] = [sources[0], targets[0], "rank", "count", flags, staging]
            return kinds.PeerLaunch(op, sources, targets, groups, kernel, arguments, 2)
        buffers = [*spec.get("input_buffer_specs", []), *spec.get("output_buffer_specs", [])]
        if any(buffers) or spec.get("copy_input_to_scratch"):
            raise UnsupportedError(
                f"%{op.name} is a kernel that shares its own operands with peers"
            )
        scratch = [
            self._scratch(area.get("size_bytes", 0), 1 + area.get("should_double_buffer", 0))
            for area in spec.get("scratch_buffers", [])
        ]
        choices = {_INPUT: sources, _OUTPUT: targets, _SCRATCH: scratch}
        choices |= {_RANK: ["rank"], _COUNT: ["count"]}
        listed = spec["argument_descriptors"]
        arguments = [choices[x.get("type", 0)][x.get("index", 0)] for x in listed]
        increment = spec.get("invocation_count_increment", 0)
        return kinds.PeerLaunch(op, sources, targets, groups, kernel, arguments, increment)
