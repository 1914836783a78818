"""Starts kernels."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .budget import Budget
from .errors import PtxError, SanitizerError
from .memory import GLOBAL_SHIFT, Allocation, Pointer, PointerTable, Region
from .ordering import Clock
from .ptx import Function, PtxModule
from .races import RaceDetector
from .scheduler import Execution
from .state import Counters, Launch, Threads

CHUNK_THREADS = 1 << 14
"""Threads that run as one set of arrays. Beyond this, the arrays fall out of the cache."""
MAX_STEPS = 50_000_000
_SHARED_KIB = {60: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}
"""The most shared memory that a block can opt in to, from each compute capability on."""

Argument = Pointer | PointerTable | np.generic


def _three(extent: int | Sequence[int]) -> tuple[int, int, int]:
    x, y, z = (*([extent] if isinstance(extent, int) else extent), 1, 1)[:3]
    return x, y, z


def _bind(
    kernel: Function, arguments: Sequence[Argument]
) -> tuple[dict[int, Region], dict[str, Any]]:
    regions: dict[int, Region] = {}

    def address(argument: Pointer | PointerTable, name: str) -> int:
        if isinstance(argument, PointerTable):
            entries = [place(p, f"entry {n} of {name}") for n, p in enumerate(argument.pointers)]
            argument = Pointer(Allocation(8 * len(entries)), 0, 8 * len(entries), writable=False)
            argument.write(np.array(entries, np.uint64))
        return place(argument, name)

    def place(argument: Pointer, name: str) -> int:
        base, memory = len(regions) + 1 << GLOBAL_SHIFT, argument.allocation
        regions[base] = Region(
            name, "global", memory, base, argument.offset, argument.size, argument.writable
        )
        regions[base].is_filled = bool(memory.written[argument.span].all())
        return base + argument.offset

    if len(arguments) != len(kernel.parameters):
        raise PtxError(
            f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(arguments)}"
        )
    parameters = {}
    for n, (parameter, argument) in enumerate(zip(kernel.parameters, arguments, strict=True)):
        value = (
            argument
            if isinstance(argument, np.generic)
            else np.uint64(address(argument, f"argument {n}"))
        )
        if value.itemsize != parameter.size:
            raise PtxError(
                f"argument {n} of {kernel.name} has {value.itemsize} bytes, not {parameter.size}"
            )
        parameters[parameter.name] = np.array([[value]]).view(np.uint8)
    writable = [region for region in regions.values() if region.writable]
    for region in regions.values():
        region.watched = any(
            w.allocation is region.allocation
            and w.start < region.start + region.size
            and region.start < w.start + w.size
            for w in writable
        )
    return regions, parameters


def _run_blocks(
    state: Launch, kernel: Function, blocks: range, clock: Clock | None
) -> Iterator[None]:
    threads = Threads(state, blocks, clock)
    yield from Execution(threads, kernel, threads.alive).run()
    state.budget.spend(threads.work)
    threads.count_fetched()
    try:
        threads.synchronize()
    except SanitizerError as error:
        raise SanitizerError(error.check, f"{error.message}, in {kernel.name}") from None


def launch(
    module: PtxModule,
    name: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    arguments: Sequence[Argument],
    *,
    shared_bytes: int = 0,
    budget: Budget | None = None,
    profile: bool = False,
    max_steps: int = MAX_STEPS,
    clock: Clock | None = None,
    pause: Callable[[], None] = lambda: None,
    schedule: random.Random | None = None,
) -> Counters:
    """Run a kernel to its end, with `shared_bytes` of dynamic shared memory for each block.

    A kernel that is given memory shared with peers runs block by block, in an order drawn from
    `schedule`, and calls `pause` between steps so that other devices can run. `clock` is its
    device's.
    """
    kernel = module.functions.get(name)
    if kernel is None or not kernel.is_kernel:
        raise PtxError(f"there is no kernel named {name}")
    grid, block = _three(grid), _three(block)
    blocks, threads = math.prod(grid), math.prod(block)
    if (
        min(*grid, *block) < 1
        or threads > kernel.max_threads
        or grid[0] >> 31
        or max(grid[1:]) >> 16
    ):
        raise PtxError(f"{name} cannot be launched with grid {grid} and block {block}")
    most = 1024 * _SHARED_KIB[max((n for n in _SHARED_KIB if n <= module.target), default=60)]
    if not 0 <= shared_bytes <= most - kernel.shared_bytes:
        raise PtxError(
            f"{name} asks for {kernel.shared_bytes + shared_bytes:,} bytes of shared memory, "
            f"but a block on sm_{module.target} can have {most:,}"
        )
    budget = budget or Budget()
    regions, parameters = _bind(kernel, arguments)
    races = RaceDetector([region for region in regions.values() if region.watched])
    state = Launch(
        module,
        grid,
        block,
        regions,
        parameters,
        races,
        Counters(),
        profile,
        max_steps,
        shared_bytes,
        budget,
    )
    with np.errstate(all="ignore"):
        if clock and any(region.allocation.history for region in regions.values()):
            clocks = [Clock((clock.agent[0], n), clock.known) for n in range(blocks)]
            running = [
                _run_blocks(state, kernel, range(n, n + 1), clocks[n]) for n in range(blocks)
            ]
            while running:
                pause()
                chosen = schedule.choice(running) if schedule else running[0]
                running.remove(chosen)
                if next(chosen, "done") != "done":
                    running.append(chosen)
            for finished in clocks:
                clock.learn(finished)
        else:
            step = max(1, CHUNK_THREADS // threads)
            spent_before = budget.spent
            for first in range(0, blocks, step):
                if first:  # Blocks do much the same, so a hopeless launch is known early.
                    budget.require((budget.spent - spent_before) * (blocks - first) // first)
                for _ in _run_blocks(state, kernel, range(first, min(blocks, first + step)), None):
                    pass
    state.counters.distinct_global_bytes = sum(int(flags.sum()) for flags in state.touched.values())
    return state.counters
