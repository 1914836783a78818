"""Moves a program's arguments and results between callers' arrays and device buffers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Module, Shape
from ...ir.values import checked_arguments, flatten
from ..devices.base import Device, Span
from ..options import Options
from ..passes.dynamic import is_dynamic
from ..passes.inline import inverse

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

    def __init__(self, array: Any, dtype: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype


class Signature:
    def __init__(self, module: Module, options: Options) -> None:
        self.module = module
        self.is_padded = is_dynamic(module)
        self._honours_layouts = not self.is_padded and "layouts" not in options.disable
        parameters, self.result = module.entry_shapes
        declared = [p.shape for p in module.entry.parameters]
        self._parameters = Shape.tuple_of(declared if self.is_padded else parameters).leaves()

    def _order(self, shape: Shape) -> tuple[int, ...]:
        return shape.major_to_minor if self._honours_layouts else tuple(range(shape.rank))

    def checked(self, device: Device, args: Sequence[Any]) -> list[Any]:
        """The arguments' leaves. Raises InputError unless they fit."""
        shapes = iter([leaf for leaf in self._parameters if leaf.is_array])

        def as_array(value: Any) -> Any:
            shape = next(shapes)
            if not is_on_gpu(value):
                return np.asarray(value)
            array = device.import_array(value)
            return _OnGpu(
                array, shape.type.dtype if array.dtype == _gpu_dtype(shape) else array.dtype
            )

        return flatten(tuple(checked_arguments(self.module, args, as_array)))

    def upload(
        self, device: Device, leaves: Sequence[Any], overwritten: Sequence[bool], donate: bool
    ) -> list[Span | None]:
        """One span for each of the plan's arguments, of which it overwrites some."""
        spans: list[Span | None] = []
        shared = _sharing_memory([leaf for leaf in leaves if isinstance(leaf, _OnGpu)])
        for leaf, shape in zip(leaves, self._parameters, strict=True):
            if leaf is None:
                spans.append(None)
                continue
            if isinstance(leaf, _OnGpu):
                private = overwritten[len(spans)] and (not donate or leaf in shared)
                spans.append(self._adopt(device, leaf.array, shape, private))
            else:
                spans.append(_uploaded(device, _padded(leaf, shape).transpose(self._order(shape))))
            for axis in sorted(shape.dynamic):
                spans.append(_uploaded(device, np.array(leaf.shape[axis], np.int32)))
        return spans

    def _adopt(self, device: Device, array: Any, shape: Shape, private: bool) -> Span:
        if array.dtype != _gpu_dtype(shape):
            array = array.view(_gpu_dtype(shape))
        if array.shape == shape.dims:
            return device.adopt(array.transpose(self._order(shape)), private)
        span = device.allocate(shape.nbytes)
        device.export_array(span, array.dtype, shape.dims)[tuple(map(slice, array.shape))] = array
        return span

    def download(self, device: Device, spans: Sequence[Span | None], to_gpu: bool) -> Any:
        shapes = self.result.leaves()
        sizes = (int(device.read(span).view(np.int32)[0]) for span in spans[len(shapes) :] if span)
        arrays = []
        for span, shape in zip(spans, shapes, strict=False):
            if span is None:
                arrays.append(None)
                continue
            order = self._order(shape)
            dims = [shape.dims[axis] for axis in order]
            stored = (
                device.export_array(span, _gpu_dtype(shape), dims)
                if to_gpu
                else device.read(span).view(shape.type.dtype).reshape(dims)
            )
            array = stored.transpose(inverse(order))
            arrays.append(
                array[(*[slice(next(sizes)) for _ in dims], ...)] if self.is_padded else array
            )
        return self.result.nest(arrays)


def _sharing_memory(arguments: Sequence[_OnGpu]) -> set[_OnGpu]:
    """Those that may overlap another, and so cannot be donated."""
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
