"""Compiled programs."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..ir import InputError, Module
from ..ir.devices import depends_on_devices, device_grid, implied_devices
from ..ir.limiting import current_limits, limits, trips_limited_to
from ..ir.sharding import has_manual_region
from ..ir.values import elided_constant_error, require_executable
from .codegen import nvrtc
from .devices import Device, get_device
from .devices.base import OutOfMemoryError, Span
from .devices.work import metered
from .options import Options, Topology
from .planning.autotune import Tuner
from .planning.plan import Plan
from .runtime.arrays import Signature, is_on_gpu
from .runtime.communication import Communication, SharedState, connect
from .runtime.host import Host, Observer, RngState
from .runtime.replay import GraphCache
from .runtime.runner import Runner
from .targets import TARGETS

_SIMULATOR_BYTES_PER_BYTE = 5
"""Beside each byte it keeps whether that was written, and by whom."""


def compile(module: Module, device: Device | str | None = None, **options: Any) -> "Program":
    """Compile a module. `device` is as for `get_device`; `docs/gpu.md` lists the options."""
    return Program(
        module, device if isinstance(device, Device) else get_device(device), Options.of(**options)
    )


class Program:
    """A compiled module. It may be run many times, from several threads."""

    def __init__(self, module: Module, device: Device, options: Options) -> None:
        require_executable(module)
        self.module, self.device = module, device
        self._arch = options.arch or device.arch
        nvrtc.check_arch(self._arch)
        named = next((name for name in TARGETS if name in device.name), None)
        self._options = replace(options, arch=self._arch, target=options.target or named)
        # Which kernel wins decides the order of sums, and so their last bits.
        is_tuned = options.autotune and not options.deterministic and not device.is_simulated
        self._tuner = (
            Tuner(device, self._options) if is_tuned and self._arch == device.arch else None
        )
        self._signature = Signature(module, options)
        self._elided = elided_constant_error(module)
        self._communicates, self._is_manual = depends_on_devices(module), has_manual_region(module)
        self._lock = threading.Lock()
        self._plans: dict[Topology, Plan] = {}
        self._constants: WeakKeyDictionary[Device, dict[Plan, Span]] = WeakKeyDictionary()
        self._shared: dict[tuple[Plan, int], SharedState] = {}
        self._rng_states: dict[int, RngState] = {}
        self._graphs = GraphCache()
        self._latest = self._plan(implied_devices(module))

    def _plan(self, devices: int) -> Plan:
        topology = Topology()
        if self._communicates:
            cluster = self.device.cluster(devices)
            grid = device_grid(self.module, devices) if devices > 1 else (1, 1)
            topology = Topology(*grid, cluster.nccl_version, cluster.peer_access)
        with self._lock:
            if topology not in self._plans:
                self._plans[topology] = Plan(
                    self.module, self._options, topology, self._arch, choose=self._tuner
                )
            self._latest = self._plans[topology]
            return self._latest

    def summary(self) -> dict[str, Any]:
        """Launches, bytes, temporary memory, registers and spills, for the latest device count."""
        return self._latest.summary()

    def strategies(self) -> list[str]:
        """Its emitters, its kinds of communication, and as `pass:NAME` what changed the module."""
        return sorted(self._latest.strategies())

    def dump(self, folder: str | os.PathLike[str]) -> None:
        """Write the HLO after each pass, the CUDA, the PTX, the buffer plan and the thunks."""
        self._replanned().dump(Path(folder))

    def kernels(self) -> list[dict[str, Any]]:
        """Each launch's scheme, registers and spills, and the cost model's figures for it."""
        return self._latest.kernels()

    def explain(self) -> dict[str, Any]:
        """The `kernels`, and for each of the `edges` between ops why it was fused or not."""
        return self._replanned().explain()

    def _replanned(self) -> Plan:
        topology = self._latest.topology
        return Plan(self.module, self._options, topology, self._arch, True, self._tuner)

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
        values, sent = list(infeed), [] if outfeed is None else outfeed
        host = self._host(0, infeed=deque(values), outfeed=sent, profile=profile, observe=observe)
        with limits(**trips_limited_to(max_loop_trips)), metered(self.module):
            if not self._communicates:
                with self.device.activate(stream):
                    return self._run_on(self._latest, self.device, args, host, donate, None)
            others = range(1, self.module.num_partitions if self._is_manual else 1)
            with self.device.activate(stream):
                self.device.synchronize()
                local = [args, *[_on_host(args)] * len(others)]
            hosts = [host, *(self._host(n, infeed=deque(values), observe=observe) for n in others)]
            return self._run_on_cluster(local, hosts, donate, None)[0]

    def run_replicated(
        self,
        device_args: Sequence[Sequence[Any]],
        *,
        donate: bool = False,
        timeout: float | None = 600,
        observe: Observer | None = None,
        max_loop_trips: int | None = None,
    ) -> list[Any]:
        """One result for each list of arguments. All devices stop after `timeout` seconds."""
        device_grid(self.module, len(device_args))
        hosts = [self._host(n, observe=observe) for n in range(len(device_args))]
        with limits(**trips_limited_to(max_loop_trips)), metered(self.module):
            return self._run_on_cluster(device_args, hosts, donate, timeout)

    def _host(self, number: int, **exchanges: Any) -> Host:
        return Host(number, self._rng_states.setdefault(number, RngState()), **exchanges)

    def _run_on_cluster(
        self,
        device_args: Sequence[Sequence[Any]],
        hosts: list[Host],
        donate: bool,
        timeout: float | None,
    ) -> list[Any]:
        plan, cluster = self._plan(len(device_args)), self.device.cluster(len(device_args))
        with cluster.lock:
            # After a failure the flags are in no known state, so only a run that ends keeps them.
            shared = self._shared.pop((plan, len(device_args)), None) or SharedState(plan, cluster)
            connect(plan, cluster)
            # Memory that earlier results have given back may still be in use on that stream.
            for device in cluster.devices:
                device.await_callers_stream()

            def work(n: int) -> Any:
                device, peers = cluster.devices[n], Communication(plan, shared, n)
                return self._run_on(plan, device, device_args[n], hosts[n], donate, peers)

            results = cluster.run(work, timeout, shared.abort)
            self._shared[plan, len(device_args)] = shared
            return results

    def _resident_constants(self, plan: Plan, device: Device) -> Span:
        with self._lock:
            resident = self._constants.setdefault(device, {})
            if plan not in resident:
                span = device.allocate(plan.constant_bytes)
                for buffer, data in plan.constants.items():
                    device.write(
                        span.part(buffer.offset, buffer.size), np.frombuffer(data or b"", np.uint8)
                    )
                device.synchronize()  # Later runs may use other streams.
                resident[plan] = span
            return resident[plan]

    def _run_on(
        self,
        plan: Plan,
        device: Device,
        args: Sequence[Any],
        host: Host,
        donate: bool,
        peers: Communication | None,
    ) -> Any:
        if self._elided:
            raise InputError(self._elided.message, self._elided.location)
        leaves, results = self._signature.checked(device, args), set(plan.results)
        if device.is_simulated:
            _require_room_to_simulate(plan, len(peers.cluster.devices) if peers else 1, self.module)
        try:
            overwritten = [buffer in results for buffer in plan.arguments]
            uploaded = self._signature.upload(device, leaves, overwritten, donate)
            pairs = zip(plan.arguments, uploaded, strict=True)
            spans = {buffer: span for buffer, span in pairs if buffer and span}
            spans |= {b: device.allocate(b.size) for b in plan.results if b and b not in spans}
            arena = device.allocate(plan.temp_bytes)
            constants = self._resident_constants(plan, device)
        except OutOfMemoryError as error:
            needs = _memory_needs(plan)
            parts = ", ".join(f"{size:,} of {what}" for what, size in needs.items())
            raise OutOfMemoryError(
                f"{device.name} is out of memory: {self.module.name} needs "
                f"{sum(needs.values()):,} bytes ({parts}); {error.message}"
            ) from None
        runner = Runner(plan, device, spans, arena, constants, host, peers)
        if peers:
            peers.get_ready()
        elif host.profile is None and host.observe is None:
            addresses = tuple(map(device.address, [constants, *spans.values(), arena]))
            runner.graphs = self._graphs.at((plan, addresses))
        runner.run(plan.thunks)
        outputs = [buffer and spans[buffer] for buffer in plan.results]
        return self._signature.download(device, outputs, is_on_gpu(args))


def _memory_needs(plan: Plan) -> dict[str, int]:
    return {
        "arguments": sum(b.size for b in plan.arguments if b),
        "results": sum(b.size for b in plan.results if b and b.kind == "result"),
        "temporaries": plan.temp_bytes,
        "constants": plan.constant_bytes,
    }


def _require_room_to_simulate(plan: Plan, devices: int, module: Module) -> None:
    needed = _SIMULATOR_BYTES_PER_BYTE * devices * sum(_memory_needs(plan).values())
    what = f"simulating the buffers of {module.name} takes {{}} bytes"
    current_limits().require("max_array_bytes", needed, what, module.location)


def _on_host(value: Any) -> Any:
    """The other partitions of a sharded module get a global array through the host."""
    if isinstance(value, tuple | list):
        return tuple(map(_on_host, value))
    return value.get() if is_on_gpu(value) and hasattr(value, "get") else value
