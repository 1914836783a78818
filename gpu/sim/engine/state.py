"""The state of some blocks that run together, with one array element per thread."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..budget import STEP_OVERHEAD, Budget
from ..checks.async_proxy import AsyncProxy, BulkTransfer
from ..checks.conflicts import AT_ONCE, END, READ, Access, RaceDetector
from ..checks.peers import Clock
from ..checks.stray_reads import StrayReads
from ..checks.warp_clocks import WARP, WarpClocks
from ..errors import PtxError, SanitizerError
from ..ptx.parser import Function, Statement, Variable
from .arithmetic.floats import Array
from .memory import GLOBAL_SHIFT, STATIC_SHIFT, Allocation, MemoryRegion, TensorMap

_LANE_MASKS: dict[str, Callable[[Array], Array]] = {
    "eq": lambda bit: bit,
    "lt": lambda bit: bit - 1,
    "le": lambda bit: bit - 1 | bit,
    "gt": lambda bit: ~(bit - 1 | bit),
    "ge": lambda bit: ~(bit - 1),
}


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
class LaunchState:
    kernel: Function
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    regions: dict[int, MemoryRegion]
    parameters: dict[str, Array]
    races: RaceDetector
    counters: Counters
    profile: bool
    max_steps: int
    shared_bytes: int
    """Of dynamic shared memory, for each block."""
    budget: Budget
    variables: dict[str, Allocation]
    """The module's global variables, which outlive the launch."""
    tensor_maps: dict[str, tuple[TensorMap, int]]
    """By parameter, with the tensor's address."""
    strays: StrayReads | None
    touched: dict[tuple[int, bool], Array] = field(default_factory=dict)
    """When profiling, a flag for each byte that was read (True) or written, by region."""


class PendingCopy(NamedTuple):
    """A `cp.async` that has not been waited for, with a row for each of its threads."""

    region: MemoryRegion
    offsets: Array
    threads: Array
    groups: Array
    values: Array

    def part(self, chosen: Array) -> "PendingCopy":
        return PendingCopy(self.region, *(rows[chosen] for rows in self[1:]))


def by_region(addresses: Array) -> list[tuple[Any, Array, int, int]]:
    """Which of the addresses fall in each region, those addresses, and their least and greatest."""
    low, high = int(addresses[addresses.argmin()]), int(addresses[addresses.argmax()])
    shift = GLOBAL_SHIFT if low >> 32 else STATIC_SHIFT
    if (low + (1 << shift - 1)) >> shift == (high + (1 << shift - 1)) >> shift:
        return [(slice(None), addresses, low, high)]
    shifts = np.where(addresses >> 32, GLOBAL_SHIFT, STATIC_SHIFT)
    bases = addresses + (1 << shifts - 1) >> shifts << shifts
    parts = [(bases == base, addresses[bases == base]) for base in np.unique(bases)]
    return [(chosen, part, int(part.min()), int(part.max())) for chosen, part in parts]


class Threads:
    """`active` is the mask of running threads, and `lanes` their numbers (None for all of them)."""

    def __init__(self, launch: LaunchState, blocks: range, clock: Clock | None) -> None:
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
        self.statement: Statement = launch.kernel.statements[0]
        self.clocks = WarpClocks(len(blocks), self.block_size // WARP)
        self.proxy = (
            AsyncProxy(self.clocks, self.describe) if launch.kernel.uses_async_proxy else None
        )
        self.copies: list[PendingCopy] = []
        self.products: list[Any] = []
        self.named_barriers: dict[int, Any] = {}
        self.mbarriers: dict[int, Any] = {}
        self._committed: dict[str, Array] = {}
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
        self.lanes = None if np.count_nonzero(mask) == self.count else mask.nonzero()[0]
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
        if family.startswith("%lanemask_") and family[10:] in _LANE_MASKS:
            return _LANE_MASKS[family[10:]](np.uint32(1) << (self.rank % WARP).astype(np.uint32))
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
            kernel = self.launch.kernel
            if name in self.launch.parameters:
                contents = self.launch.parameters[name].tobytes()
                variable = Variable(name, "param", len(contents), contents)
            elif (variable := kernel.module.variables.get(name)) is None:
                raise PtxError(f"unknown name {name}")
            if variable.is_dynamic:  # All such arrays are the same memory.
                for other in kernel.shared_variables:
                    if other.is_dynamic and other.name in self.addresses:
                        return self.addresses[other.name]
                variable = variable._replace(size=self.launch.shared_bytes)
            window = len(self.addresses) + 1 << STATIC_SHIFT
            # Matrix descriptors and swizzles read the low bits of a shared address.
            self.addresses[name] = window + kernel.shared_layout.get(name, 0)
            self.regions[window] = self._region(variable, self.addresses[name])
        return self.addresses[name]

    def _region(self, variable: Variable, base: int) -> MemoryRegion:
        space, is_global = variable.space, variable.space == "global"
        copies = {"shared": self.clocks.blocks, "local": self.count}.get(space)
        stride = -(-variable.size // 16) * 16
        allocation = self.launch.variables.get(variable.name) if is_global else None
        if allocation is None:
            allocation = Allocation(stride * (copies or 1))
            if variable.contents is not None:
                allocation.data[: variable.size] = np.frombuffer(variable.contents, np.uint8)
                allocation.written[:] = True
            if is_global:
                self.launch.variables[variable.name] = allocation
        return MemoryRegion(
            f"{space} variable {variable.name}",
            "static" if is_global else space,
            allocation,
            base,
            start=0,
            size=variable.size,
            writable=bool(copies) or is_global,
            stride=stride if copies else 0,
            watched=space == "shared" or is_global,
            is_filled=not copies,
        )

    def shared_addresses(self, low_bits: Array) -> Array:
        """From offsets in the block's shared memory, as a matrix descriptor holds them."""
        addresses = low_bits.copy()
        for name, start in self.launch.kernel.shared_layout.items():
            addresses = np.where(
                low_bits >= start, self.address_of(name) - start + low_bits, addresses
            )
        return addresses

    def tensor_map_at(self, address: int) -> tuple[TensorMap, int]:
        for name, found in self.launch.tensor_maps.items():
            if self.address_of(name) == address:
                return found
        raise PtxError("the simulator implements tensor maps only as a kernel's parameters")

    def committed(self, queue: str) -> Array:
        """How many groups each thread has committed to a queue of work in the background."""
        if queue not in self._committed:
            self._committed[queue] = np.zeros(self.count, np.int32)
        return self._committed[queue]

    def commit(self, queue: str) -> None:
        self._committed[queue] = self.committed(queue) + self.active

    @contextmanager
    def transfers(self, queue: Hashable, grouped_by: str = "") -> Iterator[None]:
        """The accesses made inside go on in the background."""
        first = len(self.log)
        yield
        assert self.proxy
        for access in self.log[first:]:
            self.proxy.start(access, queue, self.committed(grouped_by))

    def finish_transfers(
        self, queue: Hashable, is_due: Callable[[BulkTransfer], Array], agent: Hashable = None
    ) -> int:
        """Gives the time of their end. With no `agent`, their own threads are the ones to know."""
        clocks = self.clocks
        column, time = -1 if agent is None else clocks.column(agent), clocks.time
        for access in self.proxy.finish(queue, is_due) if self.proxy else ():
            self.log.append(access._replace(moment=END, column=column, time=time))
        clocks.time += 1
        return time

    def region_at(self, address: int) -> MemoryRegion | None:
        shift = GLOBAL_SHIFT if address >> 32 else STATIC_SHIFT
        return self.regions.get(address + (1 << shift - 1) >> shift << shift)

    def describe(self, thread: Any) -> str:
        return f"thread {self.rank[thread]} of block {self.blocks[thread]}"

    def locate(
        self,
        addresses: Array,
        width: int,
        kind: int,
        whole_word: bool = False,
        threads: Array | None = None,
        values: Array | None = None,
        moment: int = AT_ONCE,
    ) -> Iterator[tuple[MemoryRegion, Array, Any]]:
        """Check the active threads' accesses, and give each region, its offsets and who uses it.

        With `whole_word`, a buffer's last bytes may be reached through the word that holds them.
        `threads` says whose the addresses are, if not every active thread has one.
        """
        threads = self.running if threads is None else threads
        for chosen, part, low, high in by_region(addresses):
            users = threads[chosen]
            region, offsets = self._check(part, low, high, users, width, kind, whole_word)
            if region.watched:
                stored = None if values is None else values[chosen]
                self.record(region, offsets, width, users, kind, stored, moment)
            self._count(region, offsets, users, width, kind)
            yield region, offsets, chosen

    def _check(
        self,
        addresses: Array,
        low: int,
        high: int,
        threads: Array,
        width: int,
        kind: int,
        whole_word: bool,
    ) -> tuple[MemoryRegion, Array]:
        region = self.region_at(low)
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
        elif width > 1 and int(np.bitwise_or.reduce(addresses)) % width:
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
        return region, offsets

    def record(
        self,
        region: MemoryRegion,
        offsets: Array,
        width: int,
        threads: Array,
        kind: int,
        values: Array | None = None,
        moment: int = AT_ONCE,
    ) -> None:
        known, time = self.clocks.known, self.clocks.time
        access = Access(
            region, offsets, width, threads, kind, self.statement, known, time, values, moment
        )
        if self.proxy:
            self.proxy.check(access)
        self.log.append(access)

    def _count(
        self, region: MemoryRegion, offsets: Array, threads: Array, width: int, kind: int
    ) -> None:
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
        elif region.space == "shared" and self.launch.profile and not self._is_in_background():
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

    def _is_in_background(self) -> bool:
        return self.statement.opcode.startswith(("wgmma", "cp.async.bulk", "mbarrier"))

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
        self.clocks.pass_barrier()
        if self.clock:
            self.clock.tick()
