"""A real GPU, through CuPy. This file, `loading` and `nccl` are the only ones that call it."""

import importlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir import ExecutionError, InputError, UnsupportedError
from . import nccl, tensor_maps
from .base import Argument, Binary, Device, Dim3, Graph, OutOfMemoryError, Queue, Span, TiledTensor
from .cluster import Cluster
from .copying import CopyingCommunicator
from .dlpack import AsBits
from .loading import LoadedKernels

_OUT_OF_MEMORY, _PEER_ACCESS_ALREADY_ENABLED = 2, 704
"""Values of cudaError_t."""


def _cupy() -> Any:
    return importlib.import_module("cupy")


def probe() -> tuple[int, str]:
    """Count the GPUs, and say why if there are none."""
    try:
        count = _cupy().cuda.runtime.getDeviceCount()
    except ImportError:
        return 0, "CuPy is not installed (it comes with the `cuda12` or `cuda13` extra)"
    except (RuntimeError, OSError) as error:
        return 0, str(error)
    return count, "" if count else "CUDA sees no device"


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
        self._kernels = LoadedKernels(self.cupy, self.arch)
        self._retained: deque[tuple[Any, object]] = deque()
        self._retaining = threading.Lock()
        self._clusters: dict[int, Cluster] = {}
        self._connecting = threading.Lock()

    @property
    def stream(self) -> Any:
        return self.cupy.cuda.get_current_stream()

    @contextmanager
    def _using(self, stream: Any) -> Iterator[None]:
        """Leaving `with stream` would go back to the last `with`, and undo a caller's `use()`."""
        previous = self.stream
        (stream or previous).use()
        try:
            yield
        finally:
            previous.use()

    def is_current(self) -> bool:
        return self._own is None and self.cupy.cuda.runtime.getDevice() == self.ordinal

    def retain(self, arrays: object) -> None:
        self._release_finished()
        self._retained.append((self.stream.record(), arrays))

    def _release_finished(self) -> None:
        with self._retaining:
            while self._retained and self._retained[0][0].done:
                self._retained.popleft()

    @contextmanager
    def activate(self, stream: Any = None) -> Iterator[None]:
        errors = self.cupy.cuda.runtime.CUDARuntimeError, self.cupy.cuda.driver.CUDADriverError
        try:
            with self.cupy.cuda.Device(self.ordinal), self._using(stream or self._own):
                self._release_finished()
                yield
        except RuntimeError as error:
            if isinstance(error, errors) or type(error).__name__ == "NcclError":
                raise ExecutionError(f"{self.name}: {error}") from error
            raise

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        self._side.wait_event(self.stream.record())
        with self._using(self._side):
            yield

    def join_side_stream(self) -> None:
        self.stream.wait_event(self._side.record())

    def synchronize(self) -> None:
        self.stream.synchronize()
        self._release_finished()

    def await_callers_stream(self) -> None:
        with self.cupy.cuda.Device(self.ordinal):
            self.synchronize()

    def interrupt(self, span: Span) -> None:
        with self.activate(self._urgent):
            self.write(span, np.ones(span.size, np.uint8))

    def allocate(self, size: int, symmetric: bool = False) -> Span:
        # Peer access covers what cudaMalloc returns, but not every allocator that CuPy offers.
        cuda = self.cupy.cuda
        try:
            return Span(
                cuda.MemoryPointer(cuda.Memory(size), 0) if symmetric else cuda.alloc(size), 0, size
            )
        except MemoryError as error:
            raise OutOfMemoryError(str(error)) from None
        except cuda.runtime.CUDARuntimeError as error:  # Only the pool raises MemoryError.
            if error.status != _OUT_OF_MEMORY:
                raise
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

    def load(self, binary: Binary, name: str) -> None:
        self._kernels.get(binary, name)

    def _kernel_argument(self, argument: Argument, tables: list[Span]) -> Any:
        if isinstance(argument, np.generic):
            return argument
        if isinstance(argument, TiledTensor):
            return tensor_maps.encoded(argument, nccl.address(argument.memory))
        if isinstance(argument, tuple):
            spans = [x for x in argument if not isinstance(x, TiledTensor)]
            if len(spans) < len(argument):
                raise UnsupportedError(
                    "only the simulator takes several tensor maps as one argument"
                )
            tables.append(self.allocate(8 * len(spans)))
            self.write(tables[-1], np.array(list(map(nccl.address, spans)), np.uint64))
            argument = tables[-1]
        return np.uint64(nccl.address(argument))

    def launch(
        self,
        binary: Binary,
        name: str,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[Argument],
        measure: bool = False,
        shared_bytes: int = 0,
    ) -> dict[str, float]:
        # CuPy would turn 0 into 1, and cut a large number to 32 bits.
        if not all(0 < n < 1 << 31 for n in grid + block):
            raise ExecutionError(f"{name} cannot be launched with grid {grid} and block {block}")
        tables: list[Span] = []  # Kept from the pool until the launch is queued.
        values = tuple([self._kernel_argument(argument, tables) for argument in arguments])
        kernel = self._kernels.get(binary, name, shared_bytes)
        start = partial(kernel, grid, block, values, shared_mem=shared_bytes)
        if measure:
            return {"milliseconds": self.time(start)}
        start()
        return {}

    def time(self, work: Callable[[], object]) -> float:
        start, end = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        start.record()
        work()
        end.record()
        end.synchronize()
        return self.cupy.cuda.get_elapsed_time(start, end)

    def address(self, span: Span) -> Hashable:
        return nccl.address(span)

    def capture(self, work: Callable[[Queue], None]) -> Graph:
        # The default stream cannot be captured, and other threads may be using any other.
        stream = self.cupy.cuda.Stream(non_blocking=True)
        with self._using(stream):
            stream.begin_capture()
            try:
                work(self)
            except BaseException:
                with suppress(RuntimeError):
                    stream.end_capture()
                raise
            return stream.end_capture().launch

    def import_array(self, array: Any) -> tuple[Any, Any]:
        cupy, bits = self.cupy, AsBits(array)
        if not isinstance(array, cupy.ndarray):
            array = cupy.from_dlpack(bits) if hasattr(array, "__dlpack__") else cupy.asarray(array)
        if array.device.id != self.ordinal:
            raise InputError(
                f"an argument is on GPU {array.device.id}, but "
                f"the program runs on GPU {self.ordinal}"
            )
        return array, bits.dtype

    def describe_array(self, value: Any) -> str:
        if type(value) is not self.cupy.ndarray:
            return ""
        return f"{value.data.ptr} {value.dtype.num} {value.shape} {value.strides}"

    def is_dense(self, array: Any) -> bool:
        return array.flags.c_contiguous and array.data.ptr % 16 == 0

    def span_of(self, array: Any) -> Span:
        return Span(array.data, 0, array.nbytes)

    def adopt(self, array: Any, private: bool) -> Span:
        if not array.flags.c_contiguous:  # CuPy compiles a kernel for this, from CUDA's headers.
            return self.span_of(array.copy(order="C"))
        if self.is_dense(array) and not private:
            return self.span_of(array)
        self.copy(span := self.allocate(array.nbytes), self.span_of(array))
        return span

    def export_array(
        self, span: Span, dtype: Any, dims: Sequence[int], strides: Sequence[int] | None = None
    ) -> Any:
        memory = span.memory + span.offset if span.offset else span.memory
        return self.cupy.ndarray(dims, dtype, memory, strides)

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
        with self._connecting:
            if count not in self._clusters:
                self._clusters[count] = self._new_cluster(count)
            return self._clusters[count]

    def _new_cluster(self, count: int) -> Cluster:
        available, version = probe()[0], nccl.installed_version()
        ordinals = [(self.ordinal + n) % available for n in range(count)]
        devices = [CudaDevice(ordinal, own_stream=True) for ordinal in ordinals]
        if 1 < count <= available and version >= nccl.SEND_RECV_VERSION:
            connect, peer_access = nccl.NcclCommunicator.connect, self._enable_peer_access(ordinals)
            return Cluster(devices, connect, version, peer_access, takes_turns=False)
        # Kernels of one GPU need not run at the same time, so none may wait for another.
        return Cluster(devices, CopyingCommunicator.connect, 0, False, takes_turns=True)
