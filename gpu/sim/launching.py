"""Starts kernels."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .budget import Budget
from .checks.between_blocks import RaceDetector
from .checks.block_order import may_spin
from .checks.bounds import BoundsCheck
from .checks.fused_sums import without_fused_sums
from .checks.peers import Clock, check_peers
from .checks.races import RaceCheck
from .checks.spinning import SpinWatch
from .checks.stray_reads import SavedMemory, StrayReads, tolerating
from .checks.uninitialised import UninitialisedCheck
from .counters import Counters, Profiler
from .engine.events import LaunchEnd
from .engine.memory import (
    GLOBAL_SHIFT,
    MOST_IN_CLUSTER,
    Allocation,
    MemoryRegion,
    Pointer,
    PointerTable,
)
from .engine.scheduler import Execution
from .engine.state import LaunchState, Threads
from .engine.tensor_maps import TensorMap
from .errors import SanitizerError
from .ptx.program import Function, PtxModule

CHUNK_THREADS = 1 << 14
"""Threads that run as one set of arrays. Beyond this, the arrays fall out of the cache."""
MAX_STEPS = 50_000_000
_SHARED_KIB = {60: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}
"""The most shared memory that a block can opt in to, from each compute capability on."""

Argument = Pointer | PointerTable | TensorMap | tuple[TensorMap, ...] | np.generic | bytes
_Listener = Callable[[SanitizerError], None]


def _refusal(message: str) -> SanitizerError:
    return SanitizerError("launch", message)


def _three(extent: int | Sequence[int]) -> tuple[int, int, int]:
    x, y, z = (*([extent] if isinstance(extent, int) else extent), 1, 1)[:3]
    return x, y, z


def _bind(
    kernel: Function, arguments: Sequence[Argument], names: Sequence[str]
) -> tuple[dict[int, MemoryRegion], dict[str, Any]]:
    regions: dict[int, MemoryRegion] = {}

    def address(argument: Pointer | PointerTable, name: str) -> int:
        if isinstance(argument, PointerTable):
            entries = [place(p, f"entry {n} of {name}") for n, p in enumerate(argument.pointers)]
            argument = Pointer(Allocation(8 * len(entries)), 0, 8 * len(entries), writable=False)
            argument.write(np.array(entries, np.uint64))
        return place(argument, name)

    def place(argument: Pointer, name: str) -> int:
        base, memory = len(regions) + 1 << GLOBAL_SHIFT, argument.allocation
        regions[base] = MemoryRegion(
            name, "global", memory, base, argument.offset, argument.size, argument.writable
        )
        regions[base].is_filled = bool(memory.written[argument.span].all())
        return base + argument.offset

    if len(arguments) != len(kernel.parameters):
        raise SanitizerError(
            "launch",
            f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(arguments)}",
        )
    parameters = {}
    for n, (parameter, argument) in enumerate(zip(kernel.parameters, arguments, strict=True)):
        name = names[n] if n < len(names) else f"argument {n}"
        if isinstance(argument, TensorMap):
            argument = argument.encoded(place(argument.pointer, name))
        elif isinstance(argument, tuple):
            maps = enumerate(argument)
            argument = b"".join(x.encoded(place(x.pointer, f"map {k} of {name}")) for k, x in maps)
        elif isinstance(argument, Pointer | PointerTable):
            argument = np.uint64(address(argument, name))
        value = argument.tobytes() if isinstance(argument, np.generic) else argument
        if len(value) != parameter.size:
            raise SanitizerError(
                "launch",
                f"argument {n} of {kernel.name} has {len(value)} bytes, not {parameter.size}",
            )
        parameters[parameter.name] = np.frombuffer(value, np.uint8)[None]
    writable = [region for region in regions.values() if region.writable]
    for region in regions.values():
        region.watched = any(
            w.allocation is region.allocation
            and w.start < region.start + region.size
            and region.start < w.start + w.size
            for w in writable
        )
    return regions, parameters


class _CheckedRun:
    """One run of a launch, with the checks subscribed to each batch of its blocks."""

    def __init__(
        self,
        state: LaunchState,
        profile: bool,
        strays: StrayReads | None,
        unfenced: _Listener | None,
    ) -> None:
        self.state, self.strays, self.counters = state, strays, Counters()
        self.races = RaceDetector(
            state.kernel, [x for x in state.regions.values() if x.watched], unfenced
        )
        self.profiler = Profiler(self.counters) if profile else None

    def _blocks(
        self, blocks: range, clock: Clock | None, spins: SpinWatch | None = None
    ) -> Iterator[None]:
        t = Threads(self.state, blocks)
        if spins:
            spins.watch(t)
        BoundsCheck(t, self.strays)
        RaceCheck(t, self.races, clock is not None)
        UninitialisedCheck(t, self.strays)
        if clock:
            check_peers(t, clock)
        if self.profiler:
            self.profiler.watch(t)
        yield from Execution(t, self.state.kernel, t.alive).run()
        self.state.budget.spend(t.work)
        self.counters.thread_instructions += t.thread_instructions
        t.emit(LaunchEnd())

    def alone(self) -> None:
        try:
            if may_spin(self.state.kernel):
                self._in_turns()
            else:
                self._in_chunks()
        except SanitizerError as error:
            self.races.finish(error)
        self.races.finish()

    def _in_turns(self) -> None:
        """Each cluster runs until it ends or spins, so that the one that it waits for can run."""
        size, spins = math.prod(self.state.cluster), SpinWatch()
        firsts = range(0, math.prod(self.state.grid), size)
        running = deque(self._blocks(range(n, n + size), None, spins) for n in firsts)
        while running:
            if next(running[0], "done") == "done":
                running.popleft()
            else:
                running.rotate(-1)
                spins.require_progress(len(running))

    def _in_chunks(self) -> None:
        state = self.state
        blocks, size = math.prod(state.grid), math.prod(state.cluster)
        step = size * max(1, CHUNK_THREADS // (size * math.prod(state.block)))
        budget, spent_before = state.budget, state.budget.spent
        for first in range(0, blocks, step):
            if first:  # Blocks do much the same, so a hopeless launch is known early.
                budget.require((budget.spent - spent_before) * (blocks - first) // first)
            for _ in self._blocks(range(first, min(blocks, first + step)), None):
                pass

    def beside_peers(
        self, clock: Clock, pause: Callable[[], None], schedule: random.Random | None
    ) -> None:
        size = math.prod(self.state.cluster)
        firsts = range(0, math.prod(self.state.grid), size)
        clocks = [Clock((clock.agent[0], n), clock.known) for n in firsts]
        running = [
            self._blocks(range(n, n + size), own) for n, own in zip(firsts, clocks, strict=True)
        ]
        while running:
            pause()
            chosen = schedule.choice(running) if schedule else running[0]
            running.remove(chosen)
            if next(chosen, "done") != "done":
                running.append(chosen)
        self.races.finish()
        for finished in clocks:
            clock.learn(finished)


def _require_launchable(
    kernel: Function, grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int
) -> None:
    name, target = kernel.name, kernel.module.target
    if kernel.required_block not in (None, block):
        raise _refusal(f"{name} requires a block of {kernel.required_block}, not {block}")
    if (
        min(*grid, *block) < 1
        or math.prod(block) > kernel.max_threads
        or block[2] > 64
        or grid[0] >> 31
        or max(grid[1:]) >> 16
    ):
        raise _refusal(f"{name} cannot be launched with grid {grid} and block {block}")
    most = 1024 * _SHARED_KIB[max((n for n in _SHARED_KIB if n <= target), default=60)]
    static = sum(variable.size for variable in kernel.shared_variables)
    if not 0 <= shared_bytes <= most - static:
        raise SanitizerError(
            "launch",
            f"{name} asks for {static + shared_bytes:,} bytes of shared memory, "
            f"but a block on sm_{target} can have {most:,}",
        )


def _require_clusters(kernel: Function, grid: tuple[int, ...], cluster: tuple[int, ...]) -> None:
    if kernel.required_cluster not in (None, cluster):
        raise _refusal(
            f"{kernel.name} requires a cluster of {kernel.required_cluster}, not {cluster}"
        )
    most = MOST_IN_CLUSTER if kernel.module.target >= 90 else 1
    if min(cluster) < 1 or math.prod(cluster) > most or np.remainder(grid, cluster).any():
        raise _refusal(f"{kernel.name} cannot be launched with grid {grid} and cluster {cluster}")


def launch(
    module: PtxModule,
    name: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    arguments: Sequence[Argument],
    *,
    cluster: int | Sequence[int] | None = None,
    shared_bytes: int = 0,
    budget: Budget | None = None,
    profile: bool = False,
    max_steps: int = MAX_STEPS,
    clock: Clock | None = None,
    pause: Callable[[], None] = lambda: None,
    schedule: random.Random | None = None,
    variables: dict[str, Allocation] | None = None,
    discarded: _Listener | None = None,
    is_hand_written: bool = False,
    unfenced: _Listener | None = None,
    names: Sequence[str] = (),
    approximation_seed: int | None = None,
) -> Counters:
    """Run a kernel to its end, with `shared_bytes` of dynamic shared memory for each block.

    `cluster` is the shape of a cluster of blocks, if the kernel's own directive does not give it.

    A kernel that is given memory shared with peers runs block by block, in an order drawn from
    `schedule`, and calls `pause` between steps so that other devices can run. `clock` is its
    device's. `variables` keeps the module's global variables from one launch to the next.

    With `approximation_seed`, `.approx` instructions give results from anywhere within their
    documented error. Without it they round correctly.

    With `discarded`, a read of garbage is an error only if it changes a result, and one that is out
    of bounds but changes nothing is passed to that function. If the kernel `is_hand_written`, every
    read outside a buffer is an error, and so is storing what came from unwritten memory.

    With `unfenced`, a fence that a compiler should have added is passed to that function, and is no
    error: a proxy fence for shared memory, or a barrier between a block's load and its own
    releasing atomic. `names` are what messages call the arguments.
    """
    kernel = module.functions.get(name)
    if kernel is None or not kernel.is_kernel:
        raise _refusal(f"there is no kernel named {name}")
    grid, block = _three(grid), _three(block)
    cluster = _three(cluster or kernel.required_cluster or 1)
    _require_launchable(kernel, grid, block, shared_bytes)
    _require_clusters(kernel, grid, cluster)
    regions, parameters = _bind(kernel, arguments, names)
    variables, limits = (
        {} if variables is None else variables,
        (max_steps, shared_bytes, budget or Budget()),
    )
    state = LaunchState(kernel, grid, block, regions, parameters, *limits, variables, cluster)
    state.approximation_seed = approximation_seed
    runs: list[_CheckedRun] = []

    def run(strays: StrayReads | None = None) -> _CheckedRun:
        runs.append(_CheckedRun(state, profile, strays, unfenced))
        return runs[-1]

    def run_alone(before: SavedMemory | None) -> None:
        if before is None or not (discarded or is_hand_written):
            run().alone()
        elif (found := tolerating(lambda s: run(s).alone(), before, is_hand_written)) and discarded:
            discarded(found)

    with np.errstate(all="ignore"):
        if clock and any(region.allocation.shared_with_peers for region in regions.values()):
            run().beside_peers(clock, pause, schedule)
            return runs[0].counters
        unfused = without_fused_sums(kernel)
        may_repeat = discarded or is_hand_written or unfused
        before = SavedMemory([*regions.values()], variables) if may_repeat else None
        try:
            run_alone(before)
        except SanitizerError as error:
            if not (before and unfused and [x.verb for x in error.touches] == ["writes"] * 2):
                raise
            # The stores differ. That is harmless if they are equal once no sum is fused.
            before.restore()
            runs.clear()
            state.kernel = unfused
            run_alone(before)
    return runs[0].counters
