"""The host's time for a steady `run` of the training step, beside a trivial jitted JAX call.

CuPy is replaced by a stand-in that does nothing, so only hlocheck's own Python is timed. It fails
if a donating run takes more than three times the JAX call.
"""

import sys
import timeit
from types import SimpleNamespace as Namespace

import jax
import numpy as np

from hlocheck import gpu
from hlocheck.difftest.bench.workloads import load_workload
from hlocheck.gpu.devices import cuda

MOST = 3
ROUNDS, CALLS = 30, 300


def nothing(*_, **__):
    return None


class Idle:
    """A stream, an event, a device, a module or a kernel."""

    done, max_dynamic_shared_size_bytes = True, 1 << 20
    __init__ = __call__ = __enter__ = __exit__ = use = launch = nothing
    synchronize = begin_capture = nothing
    record = end_capture = get_function = lambda self, *_: self


class Pointer:
    __slots__ = ("mem", "ptr")
    copy_from_device_async = nothing

    def __init__(self, ptr):
        self.ptr, self.mem = ptr, self

    def __add__(self, _):
        return self


class Array:
    device, flags, strides, nbytes = Namespace(id=0), Namespace(c_contiguous=True), (), 1
    __dlpack_device__, set = lambda _: (2, 0), nothing

    def __init__(self, shape, dtype, data, strides=None):
        self.shape, self.dtype, self.data = shape, dtype, data

    def transpose(self, _):
        return self


def idle_device():
    properties, stream, pointer = {"name": b"H100", "major": 9, "minor": 0}, Idle(), Pointer(0)
    errors = {"CUDARuntimeError": RuntimeError, "CUDADriverError": RuntimeError}
    runtime = Namespace(getDevice=int, getDeviceProperties=lambda _: properties, **errors)
    library = Namespace(runtime=runtime, driver=runtime, Device=Idle, Stream=Idle)
    library.alloc, library.get_current_stream = lambda _: pointer, lambda: stream
    cuda._cupy = lambda: Namespace(cuda=library, ndarray=Array, RawModule=Idle)
    cuda.tensor_maps.encoded = nothing
    return cuda.CudaDevice()


def main():
    module = load_workload("gpt2_block_train_step").module
    program = gpu.compile(module, idle_device(), autotune=False)

    def argument(number):
        shape = module.entry.parameters[number].shape
        dtype = np.dtype("u2") if shape.type.name == "bf16" else shape.type.dtype
        return Array(shape.dims, dtype, Pointer(number + 1 << 32))

    args = list(map(argument, range(len(module.entry.parameters))))
    jitted, x = jax.jit(lambda x: x + 1), jax.numpy.zeros(())
    calls = {
        "a trivial jitted JAX call": lambda: jitted(x),
        "run, donating": lambda: program.run(*args, donate=True),
        "run, donating, with a new batch": lambda: program.run(
            *args[:-1], Array(args[-1].shape, args[-1].dtype, args[-1].data), donate=True
        ),
        "run, with every result new": lambda: program.run(*args),
    }
    rounds = [[timeit.timeit(f, number=CALLS) for f in calls.values()] for _ in range(ROUNDS)]
    best = np.min(rounds, axis=0) / CALLS
    print(f"{len(args)} arguments, {program.summary()['launches']} launches")
    for name, seconds in zip(calls, best, strict=True):
        print(f"{name:<32} {seconds * 1e6:6.1f} us {seconds / best[0]:6.2f}x")
    return int(best[1] > MOST * best[0])


if __name__ == "__main__":
    sys.exit(main())
