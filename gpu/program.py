"""Compiled programs."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..ir import Module
from ..ir.devices import depends_on_devices, device_grid, implied_devices
from ..ir.sharding import has_manual_region
from ..ir.values import elided_constant_error, require_executable
from . import nvrtc
from .arrays import Signature, is_on_gpu
from .communication import Communication, SharedState, connect
from .devices import Device, get_device
from .devices.base import OutOfMemoryError, Span
from .options import Options, Topology
from .plan import Plan
from .runtime import MAX_LOOP_TRIPS, Host, Runner


def compile(module: Module, device: Device | str | None = None, **options: Any) -> "Program":
    """Compile a module. `device` is as for `get_device`; `docs/gpu.md` lists the options."""
    return Program(
        module, device if isinstance(device, Device) else get_device(device), Options.of(**options)
    )


class Program:
    """A compiled module. It may be run many times, from several threads."""

    def __init__(self, module: Module, device: Device, options: Options) -> None:
        require_executable(module)
        self.module, self.device, self._options = module, device, options
        self._arch = options.arch or device.arch
        nvrtc.check_arch(self._arch)
        self._signature = Signature(module, options)
        self._elided = elided_constant_error(module)
        self._communicates, self._is_manual = depends_on_devices(module), has_manual_region(module)
        self._lock = threading.Lock()
        self._plans: dict[Topology, Plan] = {}
        self._constants: WeakKeyDictionary[Device, dict[Plan, Span]] = WeakKeyDictionary()
        self._shared: dict[tuple[Plan, int], SharedState] = {}
        self._rng_states: dict[int, int] = {}
        self._latest = self._plan(implied_devices(module))

    def _plan(self, devices: int) -> Plan:
        topology = Topology()
        if self._communicates:
            cluster = self.device.cluster(devices)
            grid = device_grid(self.module, devices) if devices > 1 else (1, 1)
            topology = Topology(*grid, cluster.nccl_version, cluster.peer_access)
        with self._lock:
            if topology not in self._plans:
                self._plans[topology] = Plan(self.module, self._options, topology, self._arch)
            self._latest = self._plans[topology]
            return self._latest

    def summary(self) -> dict[str, Any]:
        """Launches, bytes, temporary memory, registers and spills, for the latest device count."""
        return self._latest.summary()

    def strategies(self) -> list[str]:
        """The emitters and the kinds of communication that it uses."""
        return sorted(self._latest.strategies())

    def dump(self, folder: str | os.PathLike[str]) -> None:
        """Write the HLO after each pass, the CUDA, the PTX, the buffer plan and the thunks."""
        Plan(self.module, self._options, self._latest.topology, self._arch, keep_stages=True).dump(
            Path(folder)
        )

    def run(
        self,
        *args: Any,
        stream: Any = None,
        donate: bool = False,
        infeed: Iterable[Any] = (),
        outfeed: list[Any] | None = None,
        profile: list[dict[str, Any]] | None = None,
        max_loop_trips: int = MAX_LOOP_TRIPS,
    ) -> Any:
        """NumPy arrays give NumPy arrays. If any argument is on the GPU, the results stay there.

        With `donate`, GPU arguments that `input_output_alias` names are overwritten. A row is
        appended to `profile` for each kernel launched.
        """
        host = Host(deque(infeed), [] if outfeed is None else outfeed, profile, max_loop_trips)
        if self._communicates:
            count = self.module.num_partitions if self._is_manual else 1
            with self.device.activate(stream):
                self.device.synchronize()
                local = [args, *[_on_host(args)] * (count - 1)]
            hosts = [
                host,
                *(Host(deque(host.infeed), max_loop_trips=max_loop_trips) for _ in local[1:]),
            ]
            return self._run_on_cluster(local, hosts, donate, None)[0]
        with self.device.activate(stream):
            return self._run_on(self._latest, self.device, 0, args, host, donate, None)

    def run_replicated(
        self,
        device_args: Sequence[Sequence[Any]],
        *,
        donate: bool = False,
        timeout: float | None = 600,
        max_loop_trips: int = MAX_LOOP_TRIPS,
    ) -> list[Any]:
        """One result for each list of arguments. After `timeout` seconds, every device is
        stopped.
        """
        device_grid(self.module, len(device_args))
        hosts = [Host(max_loop_trips=max_loop_trips) for _ in device_args]
        return self._run_on_cluster(device_args, hosts, donate, timeout)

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
            for device, args in zip(cluster.devices, device_args, strict=True):
                if is_on_gpu(args):
                    device.await_callers_stream()

            def work(n: int) -> Any:
                return self._run_on(
                    plan,
                    cluster.devices[n],
                    n,
                    device_args[n],
                    hosts[n],
                    donate,
                    Communication(plan, shared, n),
                )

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
        number: int,
        args: Sequence[Any],
        host: Host,
        donate: bool,
        peers: Communication | None,
    ) -> Any:
        if self._elided:
            raise self._elided
        leaves, results = self._signature.checked(device, args), set(plan.results)
        try:
            uploaded = self._signature.upload(
                device, leaves, [b in results for b in plan.arguments], donate
            )
            spans = {
                buffer: span
                for buffer, span in zip(plan.arguments, uploaded, strict=True)
                if buffer and span
            }
            spans |= {b: device.allocate(b.size) for b in plan.results if b and b not in spans}
            runner = Runner(
                plan,
                device,
                spans,
                device.allocate(plan.temp_bytes),
                self._resident_constants(plan, device),
                host,
                peers,
            )
        except OutOfMemoryError as error:
            needs = {
                "arguments": sum(b.size for b in plan.arguments if b),
                "results": sum(b.size for b in plan.results if b and b.kind == "result"),
                "temporaries": plan.temp_bytes,
                "constants": plan.constant_bytes,
            }
            parts = ", ".join(f"{size:,} of {what}" for what, size in needs.items())
            message = (
                f"{device.name} is out of memory: {self.module.name} needs "
                f"{sum(needs.values()):,} bytes ({parts}); {error.message}"
            )
            raise OutOfMemoryError(message) from None
        host.rng_state = self._rng_states.get(number, 0)
        runner.run(plan.thunks)
        self._rng_states[number] = host.rng_state
        return self._signature.download(
            device, [b and spans[b] for b in plan.results], is_on_gpu(args)
        )


def _on_host(value: Any) -> Any:
    """The other partitions of a sharded module get a global array through the host."""
    if isinstance(value, tuple | list):
        return tuple(map(_on_host, value))
    return value.get() if is_on_gpu(value) and hasattr(value, "get") else value
