"""An executable on a device, with what it keeps there between runs."""

import copy
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...ir.limiting import current_limits
from ...ir.values import elided_constant_error
from ..devices.base import Device, OutOfMemoryError, Span
from ..devices.work import metered
from . import arrays, steady
from .communication import Communication, SharedState, connect
from .executable import Executable
from .host import Host
from .replay import GraphCache
from .runner import Runner

_SIMULATOR_BYTES_PER_BYTE = 5
"""Beside each byte it keeps whether that was written, and by whom."""


class _ResidentConstants:
    def __init__(self, executable: Executable) -> None:
        self._executable, self._lock = executable, threading.Lock()
        self._spans: WeakKeyDictionary[Device, Span] = WeakKeyDictionary()

    def on(self, device: Device) -> Span:
        with self._lock:
            if device not in self._spans:
                span = device.allocate(self._executable.memory_needs()["constants"])
                for buffer, data in self._executable.constants.items():
                    device.write(span.part(buffer.offset, buffer.size), np.frombuffer(data, "u1"))
                device.synchronize()  # Later runs may use other streams.
                self._spans[device] = span
            return self._spans[device]


class LoadedExecutable:
    """An executable on a device. It may be run many times, and from several threads."""

    def __init__(self, executable: Executable, device: Device) -> None:
        self.executable, self.device = executable, device
        self._needs = executable.memory_needs()
        self._elided = elided_constant_error(executable.module)
        self._constants = _ResidentConstants(executable)
        self._shared: dict[int, SharedState] = {}
        self._graphs = GraphCache()
        self.steady = None
        """A quicker way for runs on arrays that are on the GPU, if it can have one."""
        if not (device.is_simulated or self._elided) and steady.suits(executable):
            self.steady = steady.SteadyRuns(executable, device, self._constants.on)

    def run(self, args: Sequence[Any], host: Host, donate: bool = False, stream: Any = None) -> Any:
        """Run on one device, which has no peers to communicate with."""
        with metered(self.executable.module), self.device.activate(stream):
            return self._run_on(self.device, args, host, donate, None)

    def run_replicated(
        self,
        device_args: Sequence[Sequence[Any]],
        hosts: Sequence[Host],
        donate: bool = False,
        timeout: float | None = None,
    ) -> list[Any]:
        executable, count = self.executable, len(device_args)
        cluster = self.device.cluster(count)
        with metered(executable.module), cluster.lock:
            # After a failure the flags are in no known state, so only a run that ends keeps them.
            shared = self._shared.pop(count, None) or SharedState(executable, cluster)
            connect(executable, cluster)
            # Memory that earlier results have given back may still be in use on that stream.
            for device in cluster.devices:
                device.await_callers_stream()

            def work(n: int) -> Any:
                peers = Communication(executable, shared, n)
                return self._run_on(cluster.devices[n], device_args[n], hosts[n], donate, peers)

            results = cluster.run(work, timeout, shared.abort)
            self._shared[count] = shared
            return results

    def _run_on(
        self,
        device: Device,
        args: Sequence[Any],
        host: Host,
        donate: bool,
        peers: Communication | None,
    ) -> Any:
        executable, module = self.executable, self.executable.module
        if self._elided:
            raise copy.copy(self._elided)
        leaves, total = arrays.checked(executable, device, args), sum(self._needs.values())
        if device.is_simulated:
            needed = _SIMULATOR_BYTES_PER_BYTE * total * (peers.count if peers else 1)
            what = f"simulating the buffers of {module.name} takes {{}} bytes"
            current_limits().require("max_array_bytes", needed, what, module.location)
        try:
            spans = arrays.upload(executable, device, leaves, donate)
            for own in (buffer.storage for buffer in executable.results if buffer):
                if own.kind == "result" and own not in spans:
                    spans[own] = device.allocate(own.size)
            arena = device.allocate(executable.temp_bytes)
            constants = self._constants.on(device)
        except OutOfMemoryError as error:
            parts = ", ".join(f"{size:,} of {what}" for what, size in self._needs.items())
            raise OutOfMemoryError(
                f"{device.name} is out of memory: {module.name} needs {total:,} bytes ({parts}); "
                f"{error.message}"
            ) from None
        runner = Runner(executable, device, spans, arena, constants, host, peers)
        if peers:
            peers.get_ready()
        elif host.profile is None and host.observe is None:
            addresses = tuple(map(device.address, [constants, *spans.values(), arena]))
            runner.graphs = self._graphs.at(addresses)
        try:
            runner.run(executable.thunks)
        finally:
            if borrowed := arrays.borrowed(leaves):
                device.retain(borrowed)
        outputs = [buffer and runner.span(buffer) for buffer in executable.results]
        return arrays.download(executable, device, outputs, arrays.is_on_gpu(args))
