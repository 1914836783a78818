"""A stand-in for CuPy, over the simulator, that holds every call to the real package's signature."""

import collections
import contextlib
import functools
import inspect
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
from cupy.cuda import nccl, runtime

from hlocheck.gpu import sim

PTX_BY_CUBIN = {}
_allocations, _pool, _streams = [], collections.defaultdict(list), threading.local()
_lock = threading.Lock()
parse_ptx = functools.lru_cache(sim.parse_ptx)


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

    def __init__(self, shape, dtype, memptr):
        self.data = memptr
        self.host = (
            host_view(memptr.ptr, int(np.prod(shape)) * np.dtype(dtype).itemsize)
            .view(dtype)
            .reshape(shape)
        )

    def __getattr__(self, name):
        if name not in ("shape", "dtype", "nbytes", "flags"):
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
        return asarray(self.host)

    @like(cupy.ndarray.set)
    def set(self, values):
        current_stream().require_not_capturing()
        self.host[...] = values

    @like(cupy.ndarray.get)
    def get(self):
        current_stream().require_not_capturing()
        return self.host.copy()


def asarray(values):
    array = Array(values.shape, values.dtype, alloc(values.nbytes))
    array.set(values)
    return array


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
        places = [locate(int(x)) if x.dtype == np.uint64 else x for x in args]
        values = [sim.Pointer(*p, p[0].size - p[1]) if type(p) is tuple else p for p in places]
        sim.launch(self.ptx, self.name, grid, block, values, shared_bytes=shared_mem)


class RawModule:
    @like(cupy.RawModule, skip_self=True)
    def __init__(self, *, path):
        self.path = Path(path)

    @like(cupy.RawModule.get_function)
    def get_function(self, name):
        """As in CuPy, the file is read only now."""
        current_stream().require_not_capturing()
        return RawKernel(parse_ptx(PTX_BY_CUBIN[self.path.read_bytes()]), name)


class Graph:
    launches = 0

    def __init__(self, steps):
        self.steps = steps

    @like(cupy.cuda.Graph.launch)
    def launch(self):
        Graph.launches += 1
        for step in self.steps:
            step()


class Event:
    @like(cupy.cuda.Event.record)
    def record(self):
        pass

    @like(cupy.cuda.Event.synchronize)
    def synchronize(self):
        pass


class Stream:
    ptr, captured = 77, None

    @like(cupy.cuda.Stream, skip_self=True)
    def __init__(self, non_blocking):
        self.is_default = not non_blocking

    def __enter__(self):
        _streams.__dict__.setdefault("stack", []).append(self)

    def __exit__(self, *_):
        _streams.stack.pop()

    def queue(self, function, *args):
        if self.captured is None:
            function(*args)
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
        return Event()

    @like(cupy.cuda.Stream.wait_event)
    def wait_event(self, event):
        assert isinstance(event, Event)

    @like(cupy.cuda.Stream.synchronize)
    def synchronize(self):
        pass


def current_stream():
    return (getattr(_streams, "stack", None) or [Stream(non_blocking=False)])[-1]


def make_cupy(gpus):
    calls = {
        "getDevice": lambda: 0,
        "getDeviceCount": lambda: gpus,
        "getDeviceProperties": lambda _: {"name": b"Fake GPU", "major": 9, "minor": 0},
        "deviceCanAccessPeer": lambda a, b: 1,
        "deviceEnablePeerAccess": lambda _: None,
    }
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(
            CUDARuntimeError=runtime.CUDARuntimeError,
            **{n: like(getattr(runtime, n))(f) for n, f in calls.items()},
        ),
        driver=cupy.cuda.driver,
        Device=like(cupy.cuda.Device)(lambda _: contextlib.nullcontext()),
        get_current_stream=like(cupy.cuda.get_current_stream)(current_stream),
        get_elapsed_time=like(cupy.cuda.get_elapsed_time)(lambda start, end: 0.5),
        alloc=alloc,
        **{c.__name__: c for c in (Memory, MemoryPointer, Stream, Event)},
    )
    return SimpleNamespace(
        cuda=cuda,
        ndarray=Array,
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

    return SimpleNamespace(
        available=True,
        get_version=like(nccl.get_version)(lambda: 22700),
        groupStart=logged("groupStart"),
        groupEnd=logged("groupEnd"),
        NcclCommunicator=SimpleNamespace(
            initAll=like(nccl.NcclCommunicator.initAll)(lambda devices: [Handle() for _ in devices])
        ),
    )
