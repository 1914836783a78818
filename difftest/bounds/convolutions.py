"""Convolutions by FFT or by Winograd's method, which cuDNN may choose.

Both mix the pixels of an image before they multiply. An element's error therefore follows the
largest pixel of its image, whatever lies under its own window.
"""

from dataclasses import replace

import numpy as np

from ...ir import Instruction
from ...ir.attributes import WindowDim
from ...ref.numerics import Array
from ...ref.ops.linalg import convolve
from .profile import Profile

TRANSFORM_ROUNDINGS = 1024
"""The transforms of F(4×4, 3×3) amplify a rounding up to 860 times, and those of an FFT less.
This admits that much once, so it is an estimate and not a proved bound."""


def has_dilated_kernel(op: Instruction) -> bool:
    return any(w.window_dilation > 1 for w in op.attr("window") or ())


def may_be_transformed(op: Instruction, profile: Profile) -> bool:
    """cuDNN has these methods only for real floats, with no stride and no dilation.

    But XLA writes a dilation out as zeros if it is the input's, or if the padding is irregular.
    """
    if not profile.transforms_convolutions or op.opcode != "convolution":
        return False
    window = op.attr("window") or ()
    is_regular = all(w.low == w.high >= 0 and w.base_dilation == 1 for w in window)
    return (
        all(x.shape.type.is_float and x.shape.type.bits >= 16 for x in op.operands)
        and all(w.stride == 1 for w in window)
        and not (is_regular and has_dilated_kernel(op))
        and any(w.size > 1 for w in window)
    )


def over_whole_images(op: Instruction, image: Array, kernel: Array) -> Array:
    """Convolve the largest pixel of each image with the sum of each filter.

    Both arrays hold sizes. The result has 1 for each spatial dimension.
    """
    labels = op.attr("dim_labels")
    peaks = image.max(tuple(labels.input[2:]), keepdims=True, initial=0)
    sums = kernel.sum(tuple(labels.kernel[2:]), keepdims=True)
    window = (WindowDim(1),) * len(op.attr("window"))
    return np.asarray(
        convolve(replace(op, attributes={**op.attributes, "window": window}), peaks, sums)
    )
