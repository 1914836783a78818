"""Moves a program's arguments and results between callers' arrays and device buffers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Shape
from ...ir.values import array_leaves, checked_arguments, flatten
from ..devices.base import Device, Span
from .executable import Executable
from .thunks import Buffer

_DLPACK_CUDA = (2, 13)


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(is_on_gpu, value))
    if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(value, "__cuda_array_interface__")


def _gpu_dtype(shape: Shape) -> np.dtype[Any]:
    """On a GPU, the types that NumPy lacks are unsigned integers holding their bits."""
    dtype = shape.type.dtype
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")


class _OnGpu:
    """An imported array, with the dtype that it stands for."""

    def __init__(self, array: Any, dtype: Any, is_borrowed: bool) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype
        self.is_borrowed = is_borrowed


def borrowed(leaves: Sequence[Any]) -> list[Any]:
    """The arrays whose memory is another library's, which knows nothing of the queued work."""
    return [leaf.array for leaf in leaves if isinstance(leaf, _OnGpu) and leaf.is_borrowed]


def checked(executable: Executable, device: Device, args: Sequence[Any]) -> list[Any]:
    """The arguments' leaves. Raises InputError unless they fit."""
    shapes = iter(array_leaves(Shape.tuple_of(executable.parameters)))

    def as_array(value: Any) -> Any:
        shape = next(shapes)
        if not is_on_gpu(value):
            return np.asarray(value)
        array, dtype = device.import_array(value)
        if dtype is None:
            dtype = shape.type.dtype if array.dtype == _gpu_dtype(shape) else array.dtype
        return _OnGpu(array, dtype, array is not value)

    return flatten(tuple(checked_arguments(executable.module, args, as_array)))


def private_buffers(executable: Executable, leaves: Sequence[Any], donate: bool) -> set[Buffer]:
    """The arguments that a run overwrites, though the caller's arrays must stay as they are."""
    overwritten = {buffer.storage for buffer in executable.results if buffer}
    shared = _sharing_memory([leaf for leaf in leaves if isinstance(leaf, _OnGpu)])
    buffers, private = filter(None, executable.arguments), set()
    for leaf, shape in zip(leaves, Shape.tuple_of(executable.parameters).leaves(), strict=True):
        own = [next(buffers) for _ in range(0 if leaf is None else 1 + len(shape.dynamic))]
        if isinstance(leaf, _OnGpu) and own[0] in overwritten and (not donate or leaf in shared):
            private.add(own[0])
    return private


def is_usable_in_place(device: Device, leaf: _OnGpu, shape: Shape) -> bool:
    stored = leaf.array.transpose(shape.major_to_minor)
    return leaf.array.dtype == _gpu_dtype(shape) and device.is_dense(stored)


def view_of(shape: Shape) -> tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]]:
    """The type, dimensions and strides of an array on a GPU that has this shape's layout."""
    strides, step = [0] * shape.rank, shape.type.dtype.itemsize
    for axis in reversed(shape.major_to_minor):
        strides[axis], step = step, step * shape.dims[axis]
    return _gpu_dtype(shape), shape.dims, tuple(strides)


def upload(
    executable: Executable, device: Device, leaves: Sequence[Any], donate: bool
) -> dict[Buffer, Span]:
    spans, buffers = {}, filter(None, executable.arguments)
    private = private_buffers(executable, leaves, donate)
    for leaf, shape in zip(leaves, Shape.tuple_of(executable.parameters).leaves(), strict=True):
        if leaf is None:
            continue
        buffer = next(buffers)
        if isinstance(leaf, _OnGpu):
            spans[buffer] = _adopt(device, leaf.array, shape, buffer in private)
        else:
            spans[buffer] = _uploaded(device, _padded(leaf, shape).transpose(shape.major_to_minor))
        for axis in sorted(shape.dynamic):
            spans[next(buffers)] = _uploaded(device, np.array(leaf.shape[axis], np.int32))
    return spans


def _adopt(device: Device, array: Any, shape: Shape, private: bool) -> Span:
    if array.dtype != _gpu_dtype(shape):
        array = array.view(_gpu_dtype(shape))
    if array.shape == shape.dims:
        return device.adopt(array.transpose(shape.major_to_minor), private)
    span = device.allocate(shape.nbytes)
    device.export_array(span, array.dtype, shape.dims)[tuple(map(slice, array.shape))] = array
    return span


def download(
    executable: Executable, device: Device, spans: Sequence[Span | None], to_gpu: bool
) -> Any:
    shapes, arrays = executable.result.leaves(), []
    sizes = (int(device.read(span).view(np.int32)[0]) for span in spans[len(shapes) :] if span)
    for span, shape in zip(spans, shapes, strict=False):
        if span is None:
            arrays.append(None)
            continue
        dtype, dims, strides = view_of(shape)
        if to_gpu:
            array = device.export_array(span, dtype, dims, strides if span.size else None)
        else:
            array = np.ndarray(dims, shape.type.dtype, device.read(span), 0, strides)
        if executable.is_padded:
            array = array[(*[slice(next(sizes)) for _ in dims], ...)]
        arrays.append(array)
    return executable.result.nest(arrays)


def _sharing_memory(arguments: Sequence[_OnGpu]) -> set[_OnGpu]:
    """Return the arguments that may overlap another, and so cannot be donated."""
    owners = Counter(id(x.array.data.mem) for x in arguments)
    starts = Counter(x.array.data.ptr for x in arguments)
    return {x for x in arguments if owners[id(x.array.data.mem)] + starts[x.array.data.ptr] > 2}


def _padded(array: Any, shape: Shape) -> Any:
    if array.shape == shape.dims:
        return array
    padded = np.zeros(shape.dims, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _uploaded(device: Device, array: Any) -> Span:
    span = device.allocate(array.nbytes)
    device.write(span, array)
    return span
