"""Finds the input element that each window position reads, for convolutions and pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ..ir import WindowDim

Slices = tuple[slice, ...]


def output_size(size: int, w: WindowDim) -> int:
    last = (size - 1) * w.base_dilation if size else -1
    return max(0, (last + w.low + w.high - (w.size - 1) * w.window_dilation) // w.stride + 1)


def _offsets(size: int, w: WindowDim) -> Sequence[int]:
    """Return the offsets that may see input. A window can be far larger than input and output."""
    outputs = output_size(size, w)
    if w.size <= size * outputs:
        return range(w.size)
    pairs = itertools.product(range(size), range(outputs))
    shifts = {i * w.base_dilation + w.low - o * w.stride for i, o in pairs}
    offsets = {shift // w.window_dilation for shift in shifts}
    return sorted(offset for offset in offsets if 0 <= offset < w.size)


def _taps(size: int, w: WindowDim) -> Iterator[tuple[int, slice, slice]]:
    step = w.base_dilation // math.gcd(w.stride, w.base_dilation)
    for offset in _offsets(size, w):
        shift = offset * w.window_dilation - w.low
        first = max(0, -(shift // w.stride))
        end = min(output_size(size, w), ((size - 1) * w.base_dilation - shift) // w.stride + 1)
        candidates = range(first, min(end, first + step))
        start = next((o for o in candidates if (o * w.stride + shift) % w.base_dilation == 0), None)
        if start is not None:
            count, stride = len(range(start, end, step)), step * w.stride // w.base_dilation
            source = (start * w.stride + shift) // w.base_dilation
            yield offset, slice(start, end, step), slice(source, source + count * stride, stride)


def taps(
    dims: Sequence[int], window: Sequence[WindowDim]
) -> Iterator[tuple[tuple[int, ...], Slices, Slices]]:
    """Yield, for each offset in the window, the outputs that see input there and that input.

    Padding and the holes of base dilation are left out, as XLA's evaluator leaves them out.
    """
    for combination in itertools.product(*map(_taps, dims, window)):
        offsets, outputs, inputs = zip(*combination, strict=True) if combination else ((), (), ())
        yield offsets, outputs, inputs
