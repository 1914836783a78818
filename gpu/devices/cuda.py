"""A real GPU, through CuPy. This file and `nccl` are the only ones that call it."""

import hashlib
import importlib
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ...ir import ExecutionError, InputError
from ..custom_calls import Extent
from ..nvrtc import Binary
from . import nccl
from .base import Argument, Device, OutOfMemoryError, Span
from .cluster import Cluster
from .copying import CopyingCommunicator

_PEER_ACCESS_ALREADY_ENABLED = 704


def _cupy() -> Any:
    return importlib.import_module("cupy")


def probe() -> tuple[int, str]:
    """How many GPUs there are, and if none, why."""
    try:
        count = _cupy().cuda.runtime.getDeviceCount()
    except ImportError:
        return 0, "CuPy is not installed (it comes with the `cuda12` extra)"
    except (RuntimeError, OSError) as error:
        return 0, str(error)
    return count, "" if count else "CUDA sees no device"


@cache
def _cubin_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="hlocheck-")


class CudaDevice(Device):
    """Works on CuPy's current stream, or with `own_stream` on one that nothing else uses."""

    is_simulated = False

    def __init__(self, ordinal: int | None = None, own_stream: bool = False) -> None:
        self.cupy = _cupy()
        self.ordinal: int = self.cupy.cuda.runtime.getDevice() if ordinal is None else ordinal
        properties = self.cupy.cuda.runtime.getDeviceProperties(self.ordinal)
        self.name, self.arch = (
            properties["name"].decode(),
            f"sm_{properties['major']}{properties['minor']}",
        )
        with self.cupy.cuda.Device(self.ordinal):
            self._side = self.cupy.cuda.Stream(non_blocking=True)
            self._urgent = self.cupy.cuda.Stream(non_blocking=True)
            self._own = self.cupy.cuda.Stream(non_blocking=True) if own_stream else None
        self._kernels: WeakKeyDictionary[Binary, dict[str, Any]] = WeakKeyDictionary()
        self._clusters: dict[int, Cluster] = {}
        self._loading = threading.Lock()

    @property
    def stream(self) -> Any:
        return self.cupy.cuda.get_current_stream()

    @contextmanager
    def activate(self, stream: Any = None) -> Iterator[None]:
        errors = self.cupy.cuda.runtime.CUDARuntimeError, self.cupy.cuda.driver.CUDADriverError
        try:
            with self.cupy.cuda.Device(self.ordinal), stream or self._own or self.stream:
                yield
        except RuntimeError as error:
            if isinstance(error, errors) or type(error).__name__ == "NcclError":
                raise ExecutionError(f"{self.name}: {error}") from error
            raise

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        self._side.wait_event(self.stream.record())
        with self._side:
            yield

    def join_side_stream(self) -> None:
        self.stream.wait_event(self._side.record())

    def synchronize(self) -> None:
        self.stream.synchronize()

    def await_callers_stream(self) -> None:
        with self.cupy.cuda.Device(self.ordinal):
            self.synchronize()

    def interrupt(self, span: Span) -> None:
        with self.activate(self._urgent):
            self.write(span, np.ones(span.size, np.uint8))

    def allocate(self, size: int, symmetric: bool = False) -> Span:
        # Peer access covers what cudaMalloc returns, but not every allocator that CuPy may be set
        # to.
        cuda = self.cupy.cuda
        try:
            return Span(
                cuda.MemoryPointer(cuda.Memory(size), 0) if symmetric else cuda.alloc(size), 0, size
            )
        except MemoryError as error:
            raise OutOfMemoryError(str(error)) from None

    def _bytes(self, span: Span) -> Any:
        return self.cupy.ndarray((span.size,), np.uint8, span.memory + span.offset)

    def write(self, span: Span, data: NDArray[Any]) -> None:
        if span.size:
            self._bytes(span).set(np.ascontiguousarray(data).reshape(-1).view(np.uint8))

    def read(self, span: Span) -> NDArray[Any]:
        return self._bytes(span).get() if span.size else np.empty(0, np.uint8)

    def copy(self, target: Span, source: Span) -> None:
        if source.size:
            (target.memory + target.offset).copy_from_device_async(
                source.memory + source.offset, source.size, self.stream
            )

    def fill(self, span: Span, byte: int) -> None:
        if span.size:
            (span.memory + span.offset).memset_async(byte, span.size, self.stream)

    def _kernel(self, binary: Binary, name: str, shared_bytes: int) -> Any:
        with self._loading:
            kernels = self._kernels.setdefault(binary, {})
            if name not in kernels:
                # From source, CuPy would compile with -ftz=true; it takes a cubin only as a file.
                path = Path(
                    _cubin_folder().name,
                    f"{hashlib.sha256(binary.cubin).hexdigest()}-{id(self)}.cubin",
                )
                if not path.exists():
                    path.write_bytes(binary.cubin)
                kernels[name] = self.cupy.RawModule(path=str(path)).get_function(name)
            # A kernel must opt in to more than 48 KB, its static shared memory included.
            if shared_bytes and shared_bytes > kernels[name].max_dynamic_shared_size_bytes:
                kernels[name].max_dynamic_shared_size_bytes = shared_bytes
            return kernels[name]

    def launch(
        self,
        binary: Binary,
        name: str,
        grid: Extent,
        block: Extent,
        arguments: Sequence[Argument],
        measure: bool = False,
        shared_bytes: int = 0,
    ) -> dict[str, float]:
        values, tables = [], []
        for argument in arguments:
            if isinstance(argument, tuple):
                tables.append(self.allocate(8 * len(argument)))
                self.write(tables[-1], np.array(list(map(nccl.address, argument)), np.uint64))
                argument = tables[-1]
            values.append(
                np.int32(argument)
                if isinstance(argument, int)
                else np.uint64(nccl.address(argument))
            )
        kernel, extents = (
            self._kernel(binary, name, shared_bytes),
            [(n,) if isinstance(n, int) else tuple(n) for n in (grid, block)],
        )
        if not measure:
            kernel(*extents, tuple(values), shared_mem=shared_bytes)
            return {}
        start, end = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        start.record()
        kernel(*extents, tuple(values), shared_mem=shared_bytes)
        end.record()
        end.synchronize()
        return {"milliseconds": self.cupy.cuda.get_elapsed_time(start, end)}

    def import_array(self, array: Any) -> Any:
        cupy = self.cupy
        if not isinstance(array, cupy.ndarray):
            array = cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else cupy.asarray(array)
        if array.device.id != self.ordinal:
            raise InputError(
                f"an argument is on GPU {array.device.id}, but "
                f"the program runs on GPU {self.ordinal}"
            )
        return array

    def adopt(self, array: Any, private: bool) -> Span:
        if private or not array.flags.c_contiguous or array.data.ptr % 16:
            array = array.copy(order="C")
        return Span(array.data, 0, array.nbytes)

    def export_array(self, span: Span, dtype: Any, dims: Sequence[int]) -> Any:
        return self.cupy.ndarray(tuple(dims), dtype, span.memory + span.offset)

    def _enable_peer_access(self, ordinals: Sequence[int]) -> bool:
        runtime = self.cupy.cuda.runtime
        pairs = [(a, b) for a in ordinals for b in ordinals if a != b]
        if not all(runtime.deviceCanAccessPeer(a, b) for a, b in pairs):
            return False
        for a, b in pairs:
            try:
                with self.cupy.cuda.Device(a):
                    runtime.deviceEnablePeerAccess(b)
            except runtime.CUDARuntimeError as error:
                if error.status != _PEER_ACCESS_ALREADY_ENABLED:
                    return False
        return True

    def cluster(self, count: int) -> Cluster:
        if count not in self._clusters:
            available, version = probe()[0], nccl.installed_version()
            ordinals = [(self.ordinal + n) % available for n in range(count)]
            devices = [CudaDevice(ordinal, own_stream=True) for ordinal in ordinals]
            if 1 < count <= available and version >= nccl.SEND_RECV_VERSION:
                peer_access = self._enable_peer_access(ordinals)
                self._clusters[count] = Cluster(
                    devices, nccl.NcclCommunicator.connect, version, peer_access, takes_turns=False
                )
            else:
                # Kernels of one GPU need not run at the same time, so none may wait for another.
                self._clusters[count] = Cluster(
                    devices, CopyingCommunicator.connect, 0, False, takes_turns=True
                )
        return self._clusters[count]
