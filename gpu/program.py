"""Compiled programs."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..ir import Module, UnsupportedError
from ..ir.devices import depends_on_devices, device_grid, implied_devices, is_global
from ..ir.limiting import limits, trips_limited_to
from ..ir.manual import has_manual_region
from ..ir.values import require_executable
from ..ir.verifier import require_module
from .codegen import nvrtc
from .devices import Device, get_device
from .options import Options, Topology
from .planning.autotune import Tuner
from .planning.plan import Plan
from .runtime.arrays import is_on_gpu
from .runtime.executable import Executable
from .runtime.host import Host, Observer, RngState
from .runtime.loaded import LoadedExecutable
from .spmd import Partition, is_worth_partitioning, partitioned
from .targets import TARGETS


def compile(module: Module, device: Device | str | None = None, **options: Any) -> "Program":
    """Compile a module. `device` is as for `get_device`; `docs/gpu.md` lists the options."""
    require_module(module)
    device = device if isinstance(device, Device) else get_device(device)
    chosen = Options.of(**options)
    if chosen.partition and module.num_partitions > 1 and is_global(module):
        return PartitionedProgram(partitioned(module), device, chosen)
    if chosen.partition is None and device.is_simulated and is_worth_partitioning(module):
        with suppress(UnsupportedError):
            return PartitionedProgram(partitioned(module), device, chosen)
    return Program(module, device, chosen)


def _default_arch(device: Device, target: str | None) -> str:
    """The simulator stands in for a target that is newer than its own architecture."""
    if not (device.is_simulated and target):
        return device.arch
    return f"sm_{max(TARGETS[target].capability, int(device.arch.removeprefix('sm_')))}"


class Program:
    """A compiled module. It may be run many times, from several threads."""

    def __init__(self, module: Module, device: Device, options: Options) -> None:
        require_executable(module)
        self.module, self._planned, self.device = module, module, device
        nvrtc.check_arch(arch := options.arch or _default_arch(device, options.target))
        named = next((name for name in TARGETS if name in device.name.replace(" ", "")), None)
        self._options = replace(options, arch=arch, target=options.target or named)
        self._follows_devices = not options.arch and arch == device.arch
        # Which kernel wins decides the order of sums, and so their last bits.
        is_tuned = options.autotune and not options.deterministic and not device.is_simulated
        self._tuner = Tuner(device, self._options) if is_tuned and arch == device.arch else None
        self._communicates, self._is_manual = depends_on_devices(module), has_manual_region(module)
        self._lock = threading.Lock()
        self._plans: dict[tuple[Topology, str | None], tuple[Plan, LoadedExecutable]] = {}
        self._rng_states: dict[int, RngState] = {}
        self._loaded = self._load(implied_devices(module))
        self._steady = None if self._communicates else self._loaded.steady

    def _load(self, devices: int) -> LoadedExecutable:
        topology, options = Topology(), self._options
        if self._follows_devices and devices > 1:
            archs = dict.fromkeys(device.arch for device in self.device.cluster(devices).devices)
            nvrtc.check_arch(arch := ",".join(archs))
            options = replace(options, arch=arch)
        if self._communicates:
            cluster = self.device.cluster(devices)
            grid = device_grid(self._planned, devices) if devices > 1 else (1, 1)
            topology = Topology(*grid, cluster.nccl_version, cluster.peer_access)
        with self._lock:
            if (key := (topology, options.arch)) not in self._plans:
                plan = Plan(self._planned, options, topology, choose=self._tuner)
                self._plans[key] = plan, LoadedExecutable(plan.executable, self.device)
            self._latest, loaded = self._plans[key]
            return loaded

    def summary(self) -> dict[str, Any]:
        """Launches, bytes, temporary memory, registers and spills, for the latest device count."""
        return self._latest.summary()

    @property
    def executable(self) -> Executable:
        """What the runtime runs, for the latest device count."""
        return self._latest.executable

    def strategies(self) -> list[str]:
        """List the emitters, kinds of communication and, as `pass:NAME`, effective passes."""
        return sorted(self._latest.strategies())

    def dump(self, folder: str | os.PathLike[str]) -> None:
        """Write the HLO after each pass, the CUDA, the PTX, the buffer plan and the thunks."""
        self._replanned().dump(Path(folder))

    def kernels(self) -> list[dict[str, Any]]:
        """List each launch's scheme, registers and spills, with the cost model's figures."""
        return self._latest.kernels()

    def explain(self) -> dict[str, Any]:
        """The `kernels`, and for each of the `edges` between ops why it was fused or not."""
        return self._replanned().explain()

    def _replanned(self) -> Plan:
        return Plan(self._planned, self._latest.options, self._latest.topology, True, self._tuner)

    def run(
        self,
        *args: Any,
        stream: Any = None,
        donate: bool = False,
        infeed: Iterable[Any] = (),
        outfeed: list[Any] | None = None,
        profile: list[dict[str, Any]] | None = None,
        observe: Observer | None = None,
        max_loop_trips: int | None = None,
    ) -> Any:
        """NumPy arrays give NumPy arrays. If any argument is on the GPU, the results stay there.

        With `donate`, GPU arguments that `input_output_alias` names are overwritten. A row is
        appended to `profile` for each kernel launched. `observe(fusion, operands, result)` is
        called with NumPy copies each time that a fusion of the compiled module has run.
        """
        if (steady := self._steady) and profile is None and observe is None:
            if stream is None:
                result = steady.run(args, donate)
            else:
                with self.device.activate(stream):
                    result = steady.run(args, donate)
                    self.device.retain(args)
            if result is not None:
                return result
        values, sent = list(infeed), [] if outfeed is None else outfeed
        host = self._host(0, infeed=deque(values), outfeed=sent, profile=profile, observe=observe)
        with limits(**trips_limited_to(max_loop_trips)):
            if not self._communicates:
                return self._loaded.run(args, host, donate, stream)
            others = range(1, self.module.num_partitions if self._is_manual else 1)
            with self.device.activate(stream):
                self.device.synchronize()
                local = [args, *[_on_host(args)] * len(others)]
            hosts = [host, *(self._host(n, infeed=deque(values), observe=observe) for n in others)]
            return self._load(len(local)).run_replicated(local, hosts, donate)[0]

    def run_replicated(
        self,
        device_args: Sequence[Sequence[Any]],
        *,
        donate: bool = False,
        timeout: float | None = 600,
        observe: Observer | None = None,
        max_loop_trips: int | None = None,
    ) -> list[Any]:
        """Return one result for each list of arguments.

        All devices stop after `timeout` seconds.
        """
        device_grid(self.module, len(device_args))
        hosts = [self._host(n, observe=observe) for n in range(len(device_args))]
        with limits(**trips_limited_to(max_loop_trips)):
            return self._load(len(hosts)).run_replicated(device_args, hosts, donate, timeout)

    def _host(self, number: int, **exchanges: Any) -> Host:
        return Host(number, self._rng_states.setdefault(number, RngState()), **exchanges)


class PartitionedProgram(Program):
    """A sharded module on its devices. It takes and gives global arrays, through the host."""

    def __init__(self, partition: Partition, device: Device, options: Options) -> None:
        super().__init__(partition.local, device, options)
        self.module, self._partition = partition.whole, partition

    def strategies(self) -> list[str]:
        return sorted([*super().strategies(), "pass:partition"])

    def run(self, *args: Any, **settings: Any) -> Any:
        return self._partition.joined(self._run_tiles(args, **settings))

    def run_copies(self, *args: Any, **settings: Any) -> list[Any]:
        """The result once for each device that holds a copy of some tile of it."""
        tiles = self._run_tiles(args, **settings)
        return [self._partition.joined(tiles, n) for n in range(self._partition.copies)]

    def _run_tiles(
        self,
        args: Sequence[Any],
        stream: Any = None,
        donate: bool = False,
        infeed: Iterable[Any] = (),
        outfeed: list[Any] | None = None,
        profile: list[dict[str, Any]] | None = None,
        observe: Observer | None = None,
        max_loop_trips: int | None = None,
    ) -> list[Any]:
        with self.device.activate(stream):
            self.device.synchronize()
            tiles, values = self._partition.tiles(_on_host(args)), list(infeed)
        hosts = [self._host(n, infeed=deque(values), observe=observe) for n in range(len(tiles))]
        hosts[0].outfeed, hosts[0].profile = [] if outfeed is None else outfeed, profile
        with limits(**trips_limited_to(max_loop_trips)):
            return self._load(len(tiles)).run_replicated(tiles, hosts)

    @cached_property
    def _unpartitioned(self) -> Program:
        return Program(self.module, self.device, self._options)

    def run_replicated(self, device_args: Sequence[Sequence[Any]], **settings: Any) -> list[Any]:
        """Each list holds whole arguments, so each device runs the whole module."""
        return self._unpartitioned.run_replicated(device_args, **settings)


def _on_host(value: Any) -> Any:
    """The other partitions of a sharded module get a global array through the host."""
    if isinstance(value, tuple | list):
        return tuple(map(_on_host, value))
    return value.get() if is_on_gpu(value) and hasattr(value, "get") else value
