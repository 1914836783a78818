"""The cost model: what a kernel would do, and how long that would take on a target.

Its times only rank plans. They have never been compared with a GPU's.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from ...ir import Instruction
from ...ir.ops.elementwise import is_elementwise
from ..analysis.indexing import Index
from ..analysis.tiling import FusionRegion, Visit, footprint, lane_stride
from ..targets import SECTOR_BYTES, WARP, Target

LAUNCH_SECONDS = 4e-6
_ROUND_TRIP_SECONDS = 0.4e-6
_CYCLES_PER_INSTRUCTION = 2
"""This is the rate of one warp that runs alone."""
_CACHE_BYTES_PER_CYCLE = 32
_LOCAL_BYTES_PER_CYCLE = 128
"""Both for a multiprocessor: from the L2 cache, and from L1 or shared memory."""
_L1_BYTES = 64 << 10
_EXPOSED = 0.15
"""The share of the other limits that the greatest does not hide."""

_FREE = frozenset("constant reshape broadcast transpose reverse slice".split())
_INSTRUCTIONS = {
    **dict.fromkeys("pad concatenate gather dynamic-slice reduce-precision".split(), 4),
    **dict.fromkeys("divide sqrt rsqrt exponential exp2".split(), 10),
    **dict.fromkeys(
        """acos acosh asin asinh atanh cbrt cosh sinh erf exponential-minus-one log log-plus-one
        log2 logistic tanh""".split(),
        20,
    ),
    **dict.fromkeys("power sine cosine tan remainder atan2".split(), 64),
}


def instructions_for(op: Instruction) -> int:
    """Roughly the simple instructions for one element, or for one step of a loop."""
    if op.opcode in _FREE:
        return 0
    if callee := op.attr("to_apply"):
        return sum(instructions_for(x) for x in callee.instructions if x.operands)
    count = _INSTRUCTIONS.get(op.opcode, 1)
    if not is_elementwise(op):
        return count
    element = op.operands[0].shape.type
    if element.is_float and element.bits < 32:
        return count + (2 if element.bits == 16 else 12)
    if count == 1:
        return 2 if element.is_complex else 1
    return count * (8 if element.is_complex else 1) * (4 if element.component.bits == 64 else 1)


@lru_cache(4096)
def sector_bytes(position: Index, itemsize: int, order: tuple[Index, ...], width: int = 1) -> float:
    """The bytes that a warp moves for each element, when each of its threads takes `width`, and
    they run along `order`, the fastest axis first."""
    points = min(WARP * width, math.prod(axis.high + 1 for axis in order))
    rest, values = np.arange(points), {}
    for axis in order:
        rest, values[axis.text] = np.divmod(rest, axis.high + 1)
    sectors = np.unique(position.evaluate(values) * itemsize // SECTOR_BYTES).size
    return sectors * SECTOR_BYTES / points


@dataclass
class Work:
    """A kernel's totals over all its threads."""

    region: FusionRegion
    blocks: int
    threads: int
    registers: int = 32
    shared_bytes: int = 0
    requested_bytes: float = 0
    """The sum of every thread's loads and stores."""
    sector_bytes: float = 0
    """The whole sectors that they touch."""
    cache_bytes: float = 0
    """The part of those that passes between L2 and the multiprocessors."""
    local_bytes: float = 0
    """The bytes that come from L1, or go to and from shared memory."""
    reread_bytes: float = 0
    """What comes from device memory a second time, having left the cache."""
    instructions: float = 0
    tensor_products: float = 0
    """Multiply-adds on tensor cores, scaled to 16-bit factors."""
    round_trips: float = 1
    """How often a thread waits for memory."""
    loads: dict[tuple[Instruction, Index], None] = field(default_factory=dict)

    def compute(
        self,
        visits: Iterable[Visit],
        points: float,
        order: Sequence[Index],
        shares: Mapping[Index, int] | None = None,
        width: int = 1,
    ) -> None:
        """Count visits made at `points` points. A thread covers `shares` values of some axes,
        and computes only once what does not vary along them, or within a vector of `width`."""
        evaluations: dict[Index, float] = {}
        for op, position, _, trips in visits:
            if position not in evaluations:
                varying = position.symbols()
                shared = (n for axis, n in (shares or {}).items() if axis.text not in varying)
                is_per_vector = (
                    order[0].text in varying and lane_stride(position, order[0], width) == 0
                )
                evaluations[position] = points / math.prod(shared) / (width if is_per_vector else 1)
            count = evaluations[position] * trips
            if op in self.region.inside:
                self.instructions += count * instructions_for(op)
                continue
            self.loads[op, position] = None
            itemsize = op.shape.type.dtype.itemsize
            moved = points * trips * sector_bytes(position, itemsize, tuple(order), width)
            if op.shape.size * itemsize <= _L1_BYTES:
                self.local_bytes += moved
            else:
                self.cache_bytes += moved
            self.sector_bytes += moved
            self.requested_bytes += count * itemsize
            self.instructions += count
            self.round_trips = max(self.round_trips, trips / 4)

    def store(self, op: Instruction, position: Index, order: Sequence[Index]) -> None:
        for leaf in op.shape.leaves():
            moved = leaf.size * sector_bytes(position, leaf.type.dtype.itemsize, tuple(order))
            self.cache_bytes += moved
            self.sector_bytes += moved
            self.requested_bytes += leaf.nbytes
            self.instructions += leaf.size

    @property
    def memory_bytes(self) -> int:
        """The distinct bytes that it reads and writes."""
        reached = Counter[Instruction]()
        for op, position in self.loads:
            reached[op] += footprint(position, op.shape.dims)
        read = (min(n, op.shape.size) * op.shape.type.dtype.itemsize for op, n in reached.items())
        return sum(read) + sum(op.shape.nbytes for op in self.region.outputs)

    def resident_blocks(self, target: Target) -> int:
        return target.resident_blocks(self.threads, self.registers, self.shared_bytes)

    def seconds(self, target: Target) -> float:
        count = target.multiprocessors
        turns = math.ceil(self.blocks / count)
        busy = self.blocks / (turns * count)
        waves = math.ceil(turns / max(self.resident_blocks(target), 1))
        cycles = count * target.clock * busy
        own_cycles = self.instructions / (self.blocks * self.threads) * _CYCLES_PER_INSTRUCTION
        limits = [
            (self.memory_bytes + self.reread_bytes) / target.memory_bandwidth,
            self.cache_bytes / (_CACHE_BYTES_PER_CYCLE * cycles),
            self.local_bytes / (_LOCAL_BYTES_PER_CYCLE * cycles),
            self.instructions / (target.instruction_rate * busy),
            self.tensor_products and self.tensor_products / (target.tensor_rate * busy),
            waves * (self.round_trips * _ROUND_TRIP_SECONDS + own_cycles / target.clock),
        ]
        return LAUNCH_SECONDS + max(limits) + _EXPOSED * (sum(limits) - max(limits))
