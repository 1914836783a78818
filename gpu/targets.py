"""What the cost model knows of each GPU, from NVIDIA's data sheets. Nothing here was measured."""

from dataclasses import dataclass, replace
from functools import cache

WARP = 32
WARPGROUP = 4 * WARP
SECTOR_BYTES = 32
VECTOR_BYTES = 16
_MOST_BLOCKS, _REGISTERS = 32, 1 << 16
"""These limits are for one multiprocessor."""
STATIC_SHARED_BYTES = 48 << 10
"""What a kernel may declare. More must be asked for at launch."""


@dataclass(frozen=True)
class Target:
    name: str
    capability: int
    """The compute capability, as in `sm_90`."""
    multiprocessors: int
    lanes: int
    """The f32 operations that a multiprocessor starts in a cycle."""
    clock: float
    memory_bandwidth: float
    cache_bytes: int
    shared_bytes: int
    """The most that one block can have."""
    tensor_rate: float = 0
    """16-bit multiply-adds a second through `mma.sync`; 0 before Ampere, which also brings
    `cp.async`."""
    warpgroup_rate: float = 0
    """The same through `wgmma`, which only Hopper has."""
    most_threads: int = 2048
    """The most threads on one multiprocessor."""

    @property
    def instruction_rate(self) -> float:
        return self.multiprocessors * self.lanes * self.clock

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Return how many blocks a multiprocessor holds at once, or 0 if it cannot run one."""
        if registers > 255:
            return 0
        by_registers = _REGISTERS // (threads * (registers + -registers % 8))
        by_shared = self.shared_bytes // max(shared_bytes, 1)
        return min(_MOST_BLOCKS, self.most_threads // threads, by_registers, by_shared)


# On Hopper, mma.sync is taken to reach 62% of the data sheet's rate, which needs wgmma. The B200
# needs tcgen05 for its own, so its mma.sync is taken to do as much in a cycle as Hopper's.
TARGETS = {
    target.name: target
    for target in (
        Target("P100", 60, 56, 64, 1.48e9, 0.732e12, 4 << 20, 48 << 10),
        Target("V100", 70, 80, 64, 1.53e9, 0.9e12, 6 << 20, 96 << 10),
        Target("A100", 80, 108, 64, 1.41e9, 2.039e12, 40 << 20, 163 << 10, 156e12),
        Target("H100", 90, 132, 128, 1.755e9, 3.35e12, 50 << 20, 227 << 10, 306e12, 494e12),
        Target("H200", 90, 132, 128, 1.755e9, 4.8e12, 50 << 20, 227 << 10, 306e12, 494e12),
        Target("B200", 100, 148, 128, 1.965e9, 7.67e12, 126 << 20, 227 << 10, 384e12),
        Target("RTX5090", 120, 170, 128, 2.407e9, 1.792e12, 96 << 20, 99 << 10, 105e12, 0, 1536),
    )
}
_NEAREST = {target.capability: name for name, target in reversed(TARGETS.items())}
_SHARED_KIB = {60: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}
"""Both hold from each compute capability up to the next."""


@cache
def target_for(arch: str | None, name: str | None) -> Target:
    """The named GPU, or the nearest to `arch`, without what code for `arch` cannot use. Code for
    several, between commas, uses only what they all have."""
    numbers = [int(each.removeprefix("sm_")) for each in (arch or "sm_90").split(",")]
    target = TARGETS[name or _NEAREST[max(n for n in _NEAREST if n <= min(numbers))]]
    shared = min(_SHARED_KIB[max(n for n in _SHARED_KIB if n <= number)] for number in numbers)
    return replace(
        target,
        shared_bytes=min(shared << 10, target.shared_bytes),
        tensor_rate=target.tensor_rate if min(numbers) >= 80 else 0,
        warpgroup_rate=target.warpgroup_rate if set(numbers) == {90} else 0,
    )
