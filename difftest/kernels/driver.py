# pyright: reportMissingImports=false
"""A driver for Triton whose device is the simulator."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.runtime import _allocation

from ...gpu import sim
from ...ir import UnsupportedError
from ..backends.xla_gpu.targets import Card
from .arguments import PtxArguments
from .cuda_stand_in import CUDA
from .records import SimulatedLaunch, Simulation
from .tensors import LentMemory, TensorLedger
from .wording import FaultWording, calling_line

_MOST_STEPS = 5_000_000


class Effect(Enum):
    """What a launch leaves in the user's tensors."""

    ALL = auto()
    OVERWRITES = auto()
    """A trial of the autotuner must not fill in what another configuration leaves unwritten."""
    NONE = auto()


class _DeviceNumber(int):
    """Device 0. Triton caches kernels by device, so it equals no other card's device 0."""

    target = ""

    def __eq__(self, other: object) -> bool:
        return getattr(other, "target", None) == self.target

    def __hash__(self) -> int:
        return hash(self.target)


@lru_cache(64)
def _parsed(path: str) -> tuple[sim.PtxModule, bool]:
    """The module, and whether it multiplies in TF32."""
    module = sim.parse_ptx(Path(path).read_text("utf-8"))
    statements = (s for function in module.functions.values() for s in function.statements)
    is_tf32 = ("mma" in s.opcode and "tf32" in s.opcode for s in statements)
    return module, any(is_tf32)


def _unmeasured(function: Callable[[], Any], *_: Any, **options: Any) -> Any:
    """Stands in for a benchmark. The simulator knows nothing of time."""
    function()
    quantiles = options.get("quantiles") or [0.5]
    return [math.nan] * len(quantiles) if quantiles[1:] else math.nan


class SimulatorDriver:
    def __init__(self, simulation: Simulation, card: Card, ledger: TensorLedger) -> None:
        self.simulation, self._card, self._ledger = simulation, card, ledger
        self.utils, self.effect, self.newly_written = self, Effect.ALL, 0
        self._device, self._loading = _DeviceNumber(), ""
        self._device.target = simulation.target
        self.before_compiling: Callable[[], None] = lambda: None

    def get_current_target(self) -> Any:
        major, minor = self._card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self) -> int:
        return self._device

    def set_current_device(self, _: int) -> None:
        pass

    def get_current_stream(self, _: int | None = None) -> int:
        """A launch asks this before it compiles anything."""
        self.before_compiling()
        return 0

    def get_device_capability(self, _: int | None = None) -> tuple[int, int]:
        return self._card.capability

    def get_active_torch_device(self) -> Any:
        return CUDA

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return _unmeasured

    def get_device_properties(self, _: int | None) -> dict[str, int]:
        return {
            "max_shared_mem": self._card.shared_kib - 1 << 10,
            "max_num_regs": 65536,
            "multiprocessor_count": self._card.multiprocessors,
            "warpSize": 32,
            "sm_clock_rate": int(self._card.ghz * 1e6),
        }

    def unload_module(self, _: Any) -> None:
        pass

    def _before_loading(self, _: Any, __: Any, name: str, files: dict[str, str], ___: str) -> None:
        paths = [path for file, path in files.items() if file.endswith(".ptx")]
        if not paths:
            raise UnsupportedError(f"Triton kept no PTX of {name}: unset TRITON_STORE_BINARY_ONLY")
        self._loading = paths[0]

    def load_binary(self, *_: Any) -> tuple[None, str, int, int, int]:
        """The function is the path of the PTX. With no module, Triton loads it again each time.

        The counts of registers and spills are made up, since only a card's driver knows them.
        """
        return None, self._loading, 32, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return partial(self._launch, source, metadata)

    def _launch(self, source: Any, metadata: Any, *given: Any) -> None:
        __tracebackhide__ = True
        grid, path, values = tuple(map(int, given[:3])), given[4], given[9:]
        if 0 in grid:
            return
        scratch = metadata.global_scratch_size * math.prod(grid) * metadata.num_ctas
        if scratch:  # As on a card, this raises if the user has set no allocator.
            _allocation._allocator.get()(scratch, metadata.global_scratch_align, 0)
        try:
            with torch._C.DisableTorchFunction():
                self._simulate(source, metadata, grid, path, values, scratch)
        except (sim.PtxError, UnsupportedError) as error:
            self.simulation.refusals.append(f"the simulator cannot run {metadata.name}: {error}")
            raise UnsupportedError(self.simulation.refusals[-1]) from None

    def _simulate(
        self, source: Any, metadata: Any, grid: Any, path: str, values: Any, scratch: int
    ) -> None:
        __tracebackhide__ = True
        memory, name, (module, uses_tf32) = LentMemory(self._ledger), metadata.name, _parsed(path)
        arguments, failure = PtxArguments(memory, metadata), None
        try:
            for (parameter, kind), value in zip(source.signature.items(), values, strict=True):
                arguments.add(str(parameter), kind, value)
        except sim.SanitizerError as error:
            failure = error
        arguments.append("Triton's scratch", sim.Pointer(sim.Allocation(scratch), 0, scratch))
        arguments.append("the profiler's scratch", np.uint64(0))
        options = {"num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
        launch = SimulatedLaunch(
            name, grid, arguments.settings | options, calling_line(), uses_tf32
        )
        function = getattr(source, "fn", None)
        first = next((s.source for s in module.functions[name].statements if s.source), None)
        while first and first.inlined_at:
            first = first.inlined_at
        files = {first.file: function.fn.__code__.co_filename} if first and function else {}
        wording = FaultWording(launch, arguments.tensors, files, metadata.num_ctas)

        def compilers_doing(error: sim.SanitizerError) -> None:
            is_atomic = error.touches[0].verb == "atomically updates"
            what = "the barrier before a releasing atomic" if is_atomic else "a fence.proxy.async"
            self.simulation.note(
                f"Triton {triton.__version__} omits {what} in {name}, at "
                f"{wording.source(error.place)}; this is the compiler's doing, not the kernel's"
            )

        try:
            if failure:
                raise failure
            sim.launch(
                module,
                name,
                (grid[0] * metadata.num_ctas, *grid[1:]),
                32 * metadata.num_warps,
                arguments.values,
                cluster=metadata.num_ctas,
                shared_bytes=metadata.shared,
                max_steps=_MOST_STEPS,
                is_hand_written=True,
                # Only in Gluon does the user manage shared memory and its fences.
                unfenced=compilers_doing if function and not function.is_gluon() else None,
                names=arguments.names,
            )
        except sim.SanitizerError as error:
            failure = error
        self.simulation.launches.append(launch)
        self.newly_written = memory.newly_written
        if failure:
            self.simulation.report(wording.fault(failure))
        if failure and self.effect is Effect.ALL:
            memory.abandon(name)
        elif not failure and self.effect is not Effect.NONE:
            memory.give_back(name, fills_blanks=self.effect is Effect.ALL)

    @contextmanager
    def active(self) -> Iterator[None]:
        hooks = triton.knobs.runtime.kernel_load_start_hook
        hooks.add(hook := self._before_loading)
        try:
            with (
                mock.patch.object(triton.runtime.driver, "_active", self),
                mock.patch.multiple(
                    triton.testing, do_bench=_unmeasured, do_bench_cudagraph=_unmeasured
                ),
            ):
                yield
        finally:
            hooks.remove(hook)
