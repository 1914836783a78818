"""A stand-in for CuPy, over the simulator, that holds every call to the real package's signature.

Work is queued, and done only when something waits for it. Streams are made current as in CuPy, a
cubin loads only on its own architecture, and CUDA's headers may be missing.
"""

import collections
import contextlib
import ctypes
import functools
import inspect
import re
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import nccl, runtime

from hlocheck.gpu import sim

PTX_BY_CUBIN = {}
_allocations, _pool, _pending, _tensor_maps = [], collections.defaultdict(list), [], []
_lock = threading.RLock()
MACHINE = SimpleNamespace(archs=[90], has_headers=True)
parse_ptx = functools.lru_cache(sim.parse_ptx)


class _Current(threading.local):
    def __init__(self):
        self.device, self.stream, self.entered = 0, None, [None]


_current = _Current()


def finish():
    """In the order of queueing, which every stream allows."""
    with _lock:
        while _pending:
            _pending.pop(0)()


def signature_of(real):
    """Compiled functions carry theirs in the first line of their docstring."""
    found = re.match(r"\s*[\w.]+\((.*?)\)(?: ->.*)?$", (real.__doc__ or "").split("\n")[0])
    if not found:
        return inspect.signature(real)
    parts = re.sub(r"=\(\)", "=0", found[1]).split(",")
    names = [
        re.sub(
            r"^.*?(\**\w*)\s*(?::[^=]*)?(=.*)?$", lambda m: m[1] + "=0" * bool(m[2]), part.strip()
        )
        for part in parts
    ]
    return inspect.signature(eval(f"lambda {', '.join(names)}: 0"))


def like(real, skip_self=False):
    signature = signature_of(real)

    def decorate(fake):
        @functools.wraps(fake)
        def checked(*args, **kwargs):
            signature.bind(*args[skip_self:], **kwargs)
            return fake(*args, **kwargs)

        return checked

    return decorate


def locate(address):
    return _allocations[(address >> 40) - 1], address % (1 << 40)


def host_view(address, size):
    allocation, offset = locate(address)
    allocation.written[offset : offset + size] = True
    return allocation.data[offset : offset + size]


class Device:
    @like(cupy.cuda.Device, skip_self=True)
    def __init__(self, device):
        self.id = device

    def __enter__(self):
        self.before, _current.device = _current.device, self.id

    def __exit__(self, *_):
        _current.device = self.before


class Memory:
    @like(cupy.cuda.Memory, skip_self=True)
    def __init__(self, size):
        current_stream().require_not_capturing()
        self.freed = _pool[size]
        with _lock:
            if not self.freed:
                _allocations.append(sim.Allocation(size))
                self.freed.append(len(_allocations) << 40)
            self.ptr = min(self.freed)
            self.freed.remove(self.ptr)

    def __del__(self):
        self.freed.append(self.ptr)


class MemoryPointer:
    @like(cupy.cuda.MemoryPointer, skip_self=True)
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    @like(cupy.cuda.MemoryPointer.copy_from_device_async)
    def copy_from_device_async(self, src, size, stream):
        stream.queue(np.copyto, host_view(self.ptr, size), host_view(src.ptr, size))

    @like(cupy.cuda.MemoryPointer.memset_async)
    def memset_async(self, value, size, stream):
        stream.queue(host_view(self.ptr, size).fill, value)


@like(cupy.cuda.alloc)
def alloc(size):
    return MemoryPointer(Memory(size), 0)


class Array:
    device = SimpleNamespace(id=0)

    def __init__(self, shape, dtype, memptr, strides=None):
        self.data, size = memptr, int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.host = np.ndarray(shape, dtype, host_view(memptr.ptr, size), 0, strides)

    def __getattr__(self, name):
        if name not in ("shape", "dtype", "nbytes", "flags", "strides"):
            raise AttributeError(name)
        return getattr(self.host, name)

    def __dlpack_device__(self):
        return 2, 0

    @like(cupy.ndarray.transpose)
    def transpose(self, axes):
        turned = Array(self.shape, self.dtype, self.data)
        turned.host = self.host.transpose(axes)
        return turned

    @like(cupy.ndarray.copy)
    def copy(self, order):
        if not MACHINE.has_headers:
            raise RuntimeError("Failed to find CUDA headers")
        return asarray(self.get())

    @like(cupy.ndarray.set)
    def set(self, values):
        current_stream().require_not_capturing()
        current_stream().queue(np.copyto, self.host, values.copy())

    @like(cupy.ndarray.get)
    def get(self):
        current_stream().require_not_capturing()
        finish()
        return self.host.copy()


def asarray(values):
    array = Array(values.shape, values.dtype, alloc(values.nbytes))
    array.set(values)
    return array


def _type_code(capsule):
    """The field of a DLPack capsule's tensor, found as dlpack.h lays the structs out."""

    class Tensor(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2),
                    ("ndim", ctypes.c_int32), ("code", ctypes.c_uint8))  # fmt: skip

    class Versioned(ctypes.Structure):
        _fields_ = (("version", ctypes.c_uint32 * 2), ("context", ctypes.c_void_p),
                    ("deleter", ctypes.c_void_p), ("flags", ctypes.c_uint64), ("tensor", Tensor))  # fmt: skip

    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = re.search('"(.*)"', repr(capsule))[1]
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name.encode())
    return (
        Tensor.from_address(address)
        if name == "dltensor"
        else Versioned.from_address(address).tensor
    )


_exporters = weakref.WeakValueDictionary()


def from_dlpack(array):
    """As in CuPy 13, only integers, IEEE floats, complex numbers and booleans are taken."""
    try:
        capsule = array.__dlpack__(stream=1, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=1)
    tensor = _type_code(capsule)
    if tensor.code not in (0, 1, 2, 5, 6):
        raise NotImplementedError(f"CuPy does not support DLPack's type {tensor.code}")
    owner = _exporters[tensor.data]
    view = owner.array.transpose(range(len(owner.array.shape)))
    view.owner = owner
    return view


class Foreign:
    """Another library's array. That library uses its memory again as soon as nothing holds it."""

    def __init__(self, values, is_versioned=True):
        self.code = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}.get(values.dtype.name)
        self.array = asarray(values.view(f"u{values.itemsize}") if self.code else values)
        self.is_versioned = is_versioned
        finish()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, **newer):
        if newer and not self.is_versioned:
            raise TypeError("unexpected keyword argument 'max_version'")
        tensor = _type_code(capsule := self.array.host.__dlpack__(**newer))
        tensor.code = self.code or tensor.code
        _exporters[tensor.data] = self
        return capsule

    def __del__(self):
        self.array.host[...] = 0


def encode_tensor_map(*args):
    """What the driver would check is the simulator's to check. The real binding sees the types."""
    with contextlib.suppress(RuntimeError):  # It then finds no driver.
        driver.cuTensorMapEncodeTiled(*args)
    kind, rank, address, *extents, steps, _, swizzle, _, _ = args
    dims, strides, box = (tuple(map(int, numbers)) for numbers in extents)
    assert [int(step) for step in steps] == [1] * rank
    size, span = (int(re.sub(r"\D", "", x.name) or 0) for x in (kind, swizzle))
    _tensor_maps.append((address, size // 8, dims, strides, box, span))
    descriptor = driver.CUtensorMap()
    ctypes.c_int64.from_address(descriptor.getPtr()).value = len(_tensor_maps) - 1
    return driver.CUresult.CUDA_SUCCESS, descriptor


def make_driver():
    names = (name for name in dir(driver) if name.startswith(("CUtensorMap", "cuuint", "CUresult")))
    real = {name: getattr(driver, name) for name in names}
    return SimpleNamespace(cuTensorMapEncodeTiled=encode_tensor_map, **real)


def _argument(value):
    if isinstance(value, np.ndarray):
        assert (value.size, value.nbytes) == (1, 128)
        address, *geometry = _tensor_maps[value.view(np.int64)[0]]
        return sim.TensorMap(_argument(np.uint64(address)), *geometry)
    if value.dtype != np.uint64:
        return value
    allocation, offset = locate(int(value))
    return sim.Pointer(allocation, offset, allocation.size - offset)


class RawKernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, ptx, name):
        self.ptx, self.name = ptx, name

    @like(cupy.RawKernel.__call__)
    def __call__(self, grid, block, args, shared_mem):
        assert all(type(x) is tuple for x in (grid, block, args))
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        current_stream().queue(self._run, grid, block, args, shared_mem)

    def _run(self, grid, block, args, shared_mem):
        values = list(map(_argument, args))
        sim.launch(self.ptx, self.name, grid, block, values, shared_bytes=shared_mem)


class RawModule:
    @like(cupy.RawModule, skip_self=True)
    def __init__(self, *, path):
        self.path = Path(path)

    @like(cupy.RawModule.get_function)
    def get_function(self, name):
        """As in CuPy, the file is read only now."""
        current_stream().require_not_capturing()
        ptx = parse_ptx(PTX_BY_CUBIN[self.path.read_bytes()])
        if ptx.target != MACHINE.archs[_current.device]:
            raise runtime.CUDARuntimeError(209)  # cudaErrorNoKernelImageForDevice
        return RawKernel(ptx, name)


class Graph:
    launches = 0

    def __init__(self, steps):
        self.steps = steps

    @like(cupy.cuda.Graph.launch)
    def launch(self):
        Graph.launches += 1
        for step in self.steps:
            current_stream().queue(step)


class Event:
    done = False

    @like(cupy.cuda.Event.record)
    def record(self):
        current_stream().queue(setattr, self, "done", True)

    @like(cupy.cuda.Event.synchronize)
    def synchronize(self):
        finish()


class Stream:
    ptr, captured = 77, None

    @like(cupy.cuda.Stream, skip_self=True)
    def __init__(self, non_blocking):
        self.is_default = not non_blocking

    def __enter__(self):
        _current.entered.append(self.use())

    def __exit__(self, *_):
        _current.entered.pop()
        _current.stream = _current.entered[-1]

    @like(cupy.cuda.Stream.use)
    def use(self):
        _current.stream = self
        return self

    def queue(self, function, *args):
        if self.captured is None:
            _pending.append(functools.partial(function, *args))
        else:
            self.captured.append(functools.partial(function, *args))

    def require_not_capturing(self):
        assert self.captured is None

    @like(cupy.cuda.Stream.begin_capture)
    def begin_capture(self):
        assert not self.is_default
        self.captured = []

    @like(cupy.cuda.Stream.end_capture)
    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        return graph

    @like(cupy.cuda.Stream.record)
    def record(self):
        event = Event()
        event.record()
        return event

    @like(cupy.cuda.Stream.wait_event)
    def wait_event(self, event):
        assert isinstance(event, Event)

    @like(cupy.cuda.Stream.synchronize)
    def synchronize(self):
        finish()


NULL_STREAM = Stream(non_blocking=False)


def current_stream():
    return _current.stream or NULL_STREAM


def make_cupy():
    def properties(number):
        major, minor = divmod(MACHINE.archs[number], 10)
        return {"name": b"Fake GPU", "major": major, "minor": minor}

    calls = {
        "getDevice": lambda: _current.device,
        "getDeviceCount": lambda: len(MACHINE.archs),
        "getDeviceProperties": properties,
        "deviceCanAccessPeer": lambda a, b: 1,
        "deviceEnablePeerAccess": lambda _: None,
    }
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(
            CUDARuntimeError=runtime.CUDARuntimeError,
            **{n: like(getattr(runtime, n))(f) for n, f in calls.items()},
        ),
        driver=cupy.cuda.driver,
        get_current_stream=like(cupy.cuda.get_current_stream)(current_stream),
        get_elapsed_time=like(cupy.cuda.get_elapsed_time)(lambda start, end: 0.5),
        alloc=alloc,
        **{c.__name__: c for c in (Device, Memory, MemoryPointer, Stream, Event)},
    )
    return SimpleNamespace(
        cuda=cuda,
        ndarray=Array,
        from_dlpack=from_dlpack,
        RawModule=RawModule,
        clear_memo=like(cupy.clear_memo)(lambda: None),
    )


def make_nccl(log):
    """Logs each call's arguments under the names that the real binding gives them."""

    class Handle:
        def __getattr__(self, name):
            signature = signature_of(getattr(nccl.NcclCommunicator, name))
            return lambda *args: log.append((name, signature.bind(self, *args).arguments))

    def logged(name):
        return like(getattr(nccl, name))(lambda: log.append((name, {})))

    def init_all(devices):
        log.append(("initAll", {}))
        return [Handle() for _ in devices]

    return SimpleNamespace(
        available=True,
        get_version=like(nccl.get_version)(lambda: 22700),
        groupStart=logged("groupStart"),
        groupEnd=logged("groupEnd"),
        NcclCommunicator=SimpleNamespace(initAll=like(nccl.NcclCommunicator.initAll)(init_all)),
    )
