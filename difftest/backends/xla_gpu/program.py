"""What XLA compiled, loaded on the simulator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....gpu.devices.simulator import KernelFault, Simulator
from ....gpu.runtime.host import Host
from ....gpu.runtime.loaded import LoadedExecutable
from ....ir import HloError, Shape, UnsupportedError, parse
from ....ir.readers.jax_bridge import with_callbacks
from ....ir.sharding import Kind, Sharding, read_sharding
from ....ir.values import array_leaves
from .kernels import Observer, describe_kernel
from .memory import Proto, from_bytes, to_bytes
from .origins import Origins
from .translation import Translation


def _region(sharding: Sharding, local: Shape, device: int) -> tuple[Any, ...]:
    """The part of a global array that a device holds. The last tile may be short."""
    if sharding.kind is not Kind.TILED:
        return ()
    tile = np.unravel_index(sharding.devices.index(device), sharding.tiles)
    return tuple(slice(n * size, (n + 1) * size) for n, size in zip(tile, local.dims, strict=False))


def _shard(array: Any, sharding: Sharding, local: Shape, device: int) -> Any:
    own, padded = array[(*_region(sharding, local, device), ...)], np.ones(local.dims, array.dtype)
    padded[(*map(slice, own.shape), ...)] = own
    return padded


def _assembled(
    parts: Sequence[Any], sharding: Sharding, local: Shape, dims: list[int]
) -> list[Any]:
    """The global array, once for each device that holds a tile."""
    holders = np.array(sharding.devices or range(len(parts)))
    copies = []
    for devices in holders.reshape(math.prod(sharding.tiles[: len(dims)]), -1).T.tolist():
        copies.append(np.zeros(dims, local.type.dtype))
        for device in devices:
            own = copies[-1][(*_region(sharding, local, device), ...)]
            own[...] = parts[device][(*map(slice, own.shape), ...)]
    return copies


class XlaProgram:
    def __init__(self, compiled: Proto, argument_lists: int, callbacks: dict[int, Any]) -> None:
        grid = tuple(compiled["grid"])
        try:
            self.module = with_callbacks(parse(compiled["hlo"]), callbacks)
        except HloError as error:
            raise UnsupportedError(f"hlocheck cannot read what XLA compiled: {error}") from None
        self._compiled, self._grid, self.argument_lists = compiled, grid, argument_lists
        parameters = Shape.tuple_of(x.shape for x in self.module.entry.parameters)
        self._inputs, self._outputs = map(array_leaves, (parameters, self.module.entry.root.shape))
        if any(shape.is_dynamic for shape in (*self._inputs, *self._outputs)):
            raise UnsupportedError("an array of dynamic size cannot be passed in or out")
        self.translation = Translation(compiled, self.module, grid, None)
        self.discarded_reads: list[KernelFault] = []
        self.approximation_seed: int | None = None
        self.origins: Origins | None = compiled["origins"]
        self.untuned: str = compiled.get("untuned", "")
        """An instruction for which the user's saved autotuning results had no entry."""

    @property
    def kernels(self) -> list[str]:
        """The PTX, by which two compilations are told apart."""
        return list(self._compiled["ptx"].values())

    def describe(self, name: str, with_stores: bool = True) -> str:
        """The kernel of this name, or that of the instruction of this name."""
        for launch in self.translation.launches:
            if name in (launch.name, launch.op.name):
                return describe_kernel(launch, self.translation.binaries[launch.name], with_stores)
        return ""

    def explained(self, fault: KernelFault) -> KernelFault:
        places = [(f"block {x.block} {x.verb} at", x.place) for x in fault.touches]
        sources = [(what, x and x.source) for what, x in places or [("at", fault.place)]]
        lines = [f"{what} {x.file}:{x.line}" for what, x in sources if x and x.file.endswith(".py")]
        fault.message = "\n".join(
            filter(None, [fault.message, *lines, self.describe(fault.kernel, False)])
        )
        fault.location, fault.args = None, (fault.message, None)
        return fault

    def run(
        self,
        device_args: Sequence[Sequence[Any]],
        observe: Observer | None,
        profile: list[dict[str, Any]] | None = None,
    ) -> list[list[Any]]:
        """Arguments and results are flat lists of arrays."""
        translation = self.translation
        if observe:
            translation = Translation(self._compiled, self.module, self._grid, observe)
        self.discarded_reads = []
        device = Simulator(
            on_discarded_read=self.discarded_reads.append,
            approximation_seed=self.approximation_seed,
        )
        loaded = LoadedExecutable(translation.executable, device)
        data = [[*map(to_bytes, arrays, self._inputs)] for arrays in device_args]
        try:
            if len(data) == 1 and not translation.communicates:
                results = [loaded.run(data[0], Host(profile=profile))]
            else:
                results = loaded.run_replicated(data, [Host(n) for n in range(len(data))])
        except KernelFault as fault:
            raise self.explained(fault) from None
        return [[*map(from_bytes, result, self._outputs)] for result in results]

    def run_global(
        self, args: Sequence[Any], dims: Sequence[list[int]], observe: Observer | None
    ) -> list[Any]:
        """A result for each copy of the tiles. `dims` are those of the whole results."""
        given, returned = (
            [*map(read_sharding, self._compiled[f"{role}_shardings"])]
            for role in ("parameter", "result")
        )
        inputs = list(zip(args, given or [Sharding()] * len(args), self._inputs, strict=True))
        results = self.run([[_shard(*x, n) for x in inputs] for n in range(self._grid[1])], observe)
        shardings = returned * len(dims) if len(returned) == 1 else returned
        columns = [*map(_assembled, zip(*results, strict=True), shardings, self._outputs, dims)]
        return [[own[n % len(own)] for own in columns] for n in range(max(map(len, columns)))]

    @property
    def parameter_tiles(self) -> list[tuple[int, ...]] | None:
        return [shape.dims for shape in self._inputs] if self._compiled["is_partitioned"] else None
