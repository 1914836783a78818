"""Checks a workload at full size on a GPU, then times it beside its peers."""

import importlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import gpu, ir, ref
from ...gpu.analysis.products import contraction_of
from ...ir.values import flatten
from ..backends.xla import XlaBackend
from ..inputs.arguments import make_inputs

_ROUNDS, _BATCH = 9, 10
"""A time is the median of so many rounds, each the mean of a batch that is queued at once."""
_TOLERANCES = {64: 1e-9, 32: 3e-3}
_NARROW_TOLERANCE = 3e-2
"""Of an array's norm, by the bits of the module's narrowest float. f32 allows for TF32."""


def relative_error(actual: Any, expected: Any) -> float:
    """The greatest ‖actual − expected‖ / ‖expected‖ of any array. What is not finite must match."""
    worst = 0.0
    for ours, theirs in zip(flatten(actual), flatten(expected), strict=True):
        if theirs is None:
            continue
        wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
        ours, theirs = np.asarray(ours).astype(wide), theirs.astype(wide)
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf
        error, norm = np.linalg.norm(ours[finite] - theirs[finite]), np.linalg.norm(theirs[finite])
        worst = max(worst, float(error / norm) if norm else math.inf if error else 0.0)
    return worst


def tolerance(module: ir.Module) -> float:
    types = {leaf.type.component for op in module.entry.walk() for leaf in op.shape.leaves()}
    bits = min((element.bits for element in types if element.is_float), default=0)
    return _TOLERANCES.get(bits, _NARROW_TOLERANCE) if bits else 0.0


def _milliseconds(device: gpu.Device, work: Callable[[], object]) -> float:
    def batch() -> None:
        for _ in range(_BATCH):
            work()

    batch()  # Loads the kernels, and captures any graph.
    return statistics.median(device.time(batch) for _ in range(_ROUNDS)) / _BATCH


def _on_device(device: gpu.Device, value: Any, shape: ir.Shape) -> Any:
    """In the entry's layout, so that no run has to copy it."""
    if shape.is_tuple or value is None:
        return value and tuple(
            _on_device(device, *pair) for pair in zip(value, shape.elements, strict=True)
        )
    stored, span = value.transpose(shape.major_to_minor), device.allocate(value.nbytes)
    device.write(span, stored)
    dtype = (
        value.dtype if value.dtype.type.__module__ == "numpy" else np.dtype(f"u{value.itemsize}")
    )
    return device.export_array(span, dtype, stored.shape).transpose(
        np.argsort(shape.major_to_minor).tolist()
    )


def _program_milliseconds(program: gpu.Program, args: Sequence[Any]) -> float:
    device, shapes = program.device, program.module.entry_shapes[0]
    with device.activate():
        resident = [_on_device(device, *pair) for pair in zip(args, shapes, strict=True)]
        return _milliseconds(device, lambda: program.run(*resident, donate=True))


def _copy_milliseconds(device: gpu.Device, moved_bytes: int) -> float:
    with device.activate():
        source, target = (device.allocate(max(1, moved_bytes // 2)) for _ in range(2))
        device.fill(source, 0x3C)
        return _milliseconds(device, lambda: device.copy(target, source))


def _cublas_milliseconds(device: gpu.Device, module: ir.Module) -> float | None:
    """For a module with one dot, that product alone. f16 stands in for bf16, which CuPy lacks."""
    dots = [op for op in module.entry.walk() if op.opcode == "dot"]
    if len(dots) != 1 or not (element := dots[0].operands[0].shape.type).is_float:
        return None
    batches, rows, columns, depth = contraction_of(dots[0]).sizes
    cupy, source = importlib.import_module("cupy"), np.random.default_rng(0)
    dtype = np.dtype(f"f{max(2, element.dtype.itemsize)}")
    with device.activate():
        a, b = (
            cupy.asarray(source.standard_normal((batches, *dims), np.float32).astype(dtype))
            for dims in ((rows, depth), (depth, columns))
        )
        if batches == 1:
            a, b = a[0], b[0]
        return _milliseconds(device, lambda: cupy.matmul(a, b))


def time_on_gpu(program: gpu.Program, options: dict[str, Any]) -> dict[str, Any]:
    """Milliseconds by name. A peer that cannot run is listed in `skipped`, with the reason."""
    module, device = program.module, program.device
    (args,) = make_inputs(module, devices=1)
    error = relative_error(program.run(*args), ref.run(module, *args))
    report = {"relative_error": error, "correct": error <= tolerance(module), "skipped": {}}
    if not report["correct"]:
        return report
    unfused = options | {"disable": "fusion", "autotune": False}
    peers: dict[str, Callable[[], float | None]] = {
        "hlocheck": lambda: _program_milliseconds(program, args),
        "unfused": lambda: _program_milliseconds(gpu.compile(module, device, **unfused), args),
        "copy": lambda: _copy_milliseconds(device, program.summary()["bytes_accessed"]),
        "cublas": lambda: _cublas_milliseconds(device, module),
        "xla": lambda: XlaBackend(platform="gpu").milliseconds(module, args, _ROUNDS, _BATCH),
    }
    times = {}
    for name, measure in peers.items():
        try:
            times[name] = measure()
        except (ir.HloError, ImportError, MemoryError, RuntimeError) as reason:
            if name == "hlocheck":
                raise
            report["skipped"][name] = str(reason).partition("\n")[0]
    return report | {"milliseconds": {name: t for name, t in times.items() if t is not None}}
