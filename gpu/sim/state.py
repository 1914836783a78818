"""The state of some blocks that run together, with one array element per thread."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .budget import STEP_OVERHEAD, Budget
from .errors import PtxError, SanitizerError
from .floats import Array
from .memory import GLOBAL_SHIFT, STATIC_SHIFT, Allocation, Region
from .ordering import Clock
from .ptx import PtxModule
from .races import READ, WARP, Access, RaceDetector


@dataclass
class Counters:
    """What a launch did. The sector and bank figures are counted only when profiling."""

    thread_instructions: int = 0
    global_bytes_read: int = 0
    global_bytes_written: int = 0
    global_sectors: int = 0
    """32-byte sectors touched, counted once per warp and instruction."""
    global_bytes_used: int = 0
    """The bytes of those sectors that the warp asked for."""
    block_sectors: int = 0
    block_bytes_used: int = 0
    """The same two counted once per block, as its L1 cache would fetch them."""
    distinct_global_bytes: int = 0
    """The bytes of each buffer that any thread read, plus those that any wrote."""
    shared_accesses: int = 0
    bank_conflicts: int = 0
    """Extra passes over shared memory that warps needed."""


@dataclass
class Launch:
    module: PtxModule
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    regions: dict[int, Region]
    parameters: dict[str, Array]
    races: RaceDetector
    counters: Counters
    profile: bool
    max_steps: int
    shared_bytes: int
    """Of dynamic shared memory, for each block."""
    budget: Budget
    touched: dict[tuple[int, bool], Array] = field(default_factory=dict)
    """When profiling, a flag for each byte that was read (True) or written, by region."""


class PendingCopy(NamedTuple):
    """A `cp.async` that has not been waited for, with a row for each of its threads."""

    region: Region
    offsets: Array
    threads: Array
    groups: Array
    values: Array

    def part(self, chosen: Array) -> "PendingCopy":
        return PendingCopy(self.region, *(rows[chosen] for rows in self[1:]))


class Threads:
    """`active` is the mask of running threads, and `lanes` their numbers (None for all of them)."""

    def __init__(self, launch: Launch, blocks: range, clock: Clock | None) -> None:
        self.launch, self.clock = launch, clock
        used = launch.block[0] * launch.block[1] * launch.block[2]
        self.block_size = -(-used // WARP) * WARP
        self.count = len(blocks) * self.block_size
        self.numbers = np.arange(self.count)
        self.local_block, self.rank = np.divmod(self.numbers, self.block_size)
        self.blocks = (self.local_block + blocks.start).astype(np.int32)
        self.alive: Array = self.rank < used
        self.registers: dict[str, Array] = {}
        self.parameters: dict[str, Array] = dict(launch.parameters)
        self.regions = dict(launch.regions)
        self.addresses: dict[str, int] = {}
        self.log: list[Access] = []
        self.fetched: dict[tuple[int, bool], list[Array]] = {}
        """When profiling, the bytes that each block read (True) or wrote, by region."""
        self.warp_barriers: Array | None = None
        """How many each thread has passed since its block's last barrier, if any has."""
        self.copies: list[PendingCopy] = []
        self.copy_groups: Array = np.zeros(self.count, np.int32)
        """How many groups of copies each thread has committed."""
        self.polled = False
        self.steps = 0
        self.active: Array = self.alive
        self.lanes: Array | None = None
        self.keeps_inactive = False

    @property
    def running(self) -> Array:
        """The numbers of the active threads."""
        return self.numbers if self.lanes is None else self.lanes

    @property
    def work(self) -> int:
        return self.steps * (self.count + STEP_OVERHEAD)

    def activate(self, mask: Array, alone: bool) -> None:
        """`alone` says that the other threads have exited, so their registers do not matter."""
        self.active = mask
        self.lanes = None if mask.all() else np.flatnonzero(mask)
        self.keeps_inactive = self.lanes is not None and not alone

    def assign(self, name: str, value: Array) -> None:
        if self.keeps_inactive and (old := self.registers.get(name)) is not None:
            value = np.where(self.active, value, old.view(value.dtype))
        self.registers[name] = value

    def of_active(self, value: Array) -> Array:
        if value.shape[0] != self.count:
            return np.repeat(value, self.count if self.lanes is None else self.lanes.size, 0)
        return value if self.lanes is None else value[self.lanes]

    def spread(self, values: Array) -> Array:
        """From one row per active thread to one per thread."""
        if self.lanes is None:
            return values
        full = np.zeros((self.count, *values.shape[1:]), values.dtype)
        full[self.lanes] = values
        return full

    def special(self, name: str) -> Array:
        family, _, axis = name.partition(".")
        if family in ("%laneid", "%warpid"):
            return np.divmod(self.rank, WARP)[family == "%laneid"].astype(np.uint32)
        if name == "%dynamic_smem_size":
            return np.array([self.launch.shared_bytes], np.uint32)
        if family not in ("%tid", "%ntid", "%ctaid", "%nctaid") or axis not in ("x", "y", "z"):
            raise PtxError(f"unknown register {name}")
        extents, n = self.launch.block if "tid" in family else self.launch.grid, "xyz".index(axis)
        if family.startswith("%n"):
            return np.array([extents[n]], np.uint32)
        linear = self.rank if family == "%tid" else self.blocks
        return (linear // int(np.prod(extents[:n])) % extents[n]).astype(np.uint32)

    def address_of(self, name: str) -> int:
        if name not in self.addresses:
            variable = self.launch.module.variables.get(name)
            if variable is None:
                raise PtxError(f"unknown name {name}")
            if variable.is_dynamic:  # All such arrays are the same memory.
                for other, base in self.addresses.items():
                    if self.launch.module.variables[other].is_dynamic:
                        return base
                variable = variable._replace(size=self.launch.shared_bytes)
            copies = {"shared": self.count // self.block_size, "local": self.count}.get(
                variable.space
            )
            stride = -(-variable.size // 16) * 16
            allocation = Allocation(stride * (copies or 1))
            if variable.contents is not None:
                allocation.data[: variable.size] = np.frombuffer(variable.contents, np.uint8)
            base = self.addresses[name] = len(self.addresses) + 1 << STATIC_SHIFT
            self.regions[base] = Region(
                f"{variable.space} variable {name}",
                variable.space if copies else "const",
                allocation,
                base,
                start=0,
                size=variable.size,
                writable=bool(copies),
                stride=stride if copies else 0,
                watched=variable.space == "shared",
                is_filled=not copies,
            )
        return self.addresses[name]

    def describe(self, thread: Any) -> str:
        return f"thread {self.rank[thread]} of block {self.blocks[thread]}"

    def locate(
        self,
        addresses: Array,
        width: int,
        kind: int,
        whole_word: bool = False,
        threads: Array | None = None,
    ) -> Iterator[tuple[Region, Array, Any]]:
        """Check the active threads' accesses, and give each region, its offsets and who uses it.

        With `whole_word`, a buffer's last bytes may be reached through the word that holds them.
        `threads` says whose the addresses are, if not every active thread has one.
        """
        threads = self.running if threads is None else threads
        low, high = int(addresses.min()), int(addresses.max())
        shift = GLOBAL_SHIFT if low >> 32 else STATIC_SHIFT
        if (low + (1 << shift - 1)) >> shift == (high + (1 << shift - 1)) >> shift:
            yield self._check(addresses, low, high, threads, width, kind, whole_word) + (
                slice(None),
            )
            return
        shifts = np.where(addresses >> 32, GLOBAL_SHIFT, STATIC_SHIFT)
        bases = addresses + (1 << shifts - 1) >> shifts << shifts
        for base in np.unique(bases):
            chosen = bases == base
            part = addresses[chosen]
            yield self._check(
                part, int(part.min()), int(part.max()), threads[chosen], width, kind, whole_word
            ) + (chosen,)

    def _check(
        self,
        addresses: Array,
        low: int,
        high: int,
        threads: Array,
        width: int,
        kind: int,
        whole_word: bool,
    ) -> tuple[Region, Array]:
        shift = GLOBAL_SHIFT if low >> 32 else STATIC_SHIFT
        region = self.regions.get(low + (1 << shift - 1) >> shift << shift)
        verb = "reads" if kind == READ else "writes"
        if region is None:
            raise SanitizerError(
                "bounds",
                f"{self.describe(threads[addresses.argmin()])} {verb} "
                f"address {low:#x}, which is in no buffer",
            )
        first = region.base + region.start
        size = -(-region.size // 4) * 4 if whole_word else region.size
        check = lane = None
        if low < first or high + width > first + size:
            check, lane = "bounds", addresses.argmin() if low < first else addresses.argmax()
        elif int(np.bitwise_or.reduce(addresses)) % width:
            check, lane = "alignment", (addresses % width != 0).argmax()
        elif kind != READ and not region.writable:
            check, lane = "bounds", 0
        if check:
            raise SanitizerError(
                check,
                f"{self.describe(threads[lane])} {verb} {width} "
                f"bytes at offset {addresses[lane] - first} "
                f"of {region.name}, which has "
                f"{region.size}{'' if region.writable else ' and is read-only'}",
            )
        offsets = addresses - region.base
        if region.stride:
            offsets = (
                offsets
                + (self.local_block[threads] if region.space == "shared" else threads)
                * region.stride
            )
        if region.watched:
            self.record(region, offsets, width, threads, kind)
        self._count(region, offsets, threads, width, kind)
        return region, offsets

    def record(self, region: Region, offsets: Array, width: int, threads: Array, kind: int) -> None:
        self.log.append(Access(region, offsets, width, threads, kind, self.warp_barriers))

    def _count(self, region: Region, offsets: Array, threads: Array, width: int, kind: int) -> None:
        counters = self.launch.counters
        if region.space == "global":
            counters.global_bytes_read += offsets.size * width * (kind == READ)
            counters.global_bytes_written += offsets.size * width * (kind != READ)
            if self.launch.profile:
                distinct = np.unique((threads // WARP << GLOBAL_SHIFT) + offsets)
                counters.global_sectors += np.unique(distinct // 32).size
                counters.global_bytes_used += distinct.size * width
                starts = np.unique((threads // self.block_size << GLOBAL_SHIFT) + offsets)
                every = (starts[:, None] + np.arange(width)).ravel()
                self.fetched.setdefault((region.base, kind == READ), []).append(every)
        elif region.space == "shared" and self.launch.profile:
            # Wide accesses are served a half or a quarter of a warp at a time.
            unit, phases = max(width, 4), threads // (WARP * 4 // max(width, 4))
            words = np.unique((phases << GLOBAL_SHIFT) + offsets // unit)
            banks = 128 // unit
            demand = np.bincount(
                (words >> GLOBAL_SHIFT) * banks + words % banks, minlength=(phases[-1] + 1) * banks
            )
            passes = demand.reshape(-1, banks).max(1)
            counters.shared_accesses += int(np.count_nonzero(passes))
            counters.bank_conflicts += int(passes.sum()) - int(np.count_nonzero(passes))

    def count_fetched(self) -> None:
        """Once these blocks have ended."""
        counters, touched = self.launch.counters, self.launch.touched
        for key, parts in self.fetched.items():
            distinct, region = np.unique(np.concatenate(parts)), self.launch.regions[key[0]]
            counters.block_bytes_used += distinct.size
            counters.block_sectors += np.unique(distinct // 32).size
            flags = touched.setdefault(key, np.zeros(region.size, bool))
            flags[distinct % (1 << GLOBAL_SHIFT) - region.start] = True

    def synchronize(self) -> None:
        """Every thread has reached a barrier or the end."""
        self.launch.races.settle(self.log, self.blocks, self.block_size)
        self.log.clear()
        self.warp_barriers = None
        if self.clock:
            self.clock.tick()
