"""Matrix descriptors, which say how a factor of `wgmma` or `tcgen05.mma` lies in shared memory."""

from functools import lru_cache

import numpy as np

from ..errors import PtxError
from ..ptx.forms import U8, U32
from .addressing import fetch
from .arithmetic.floats import Array
from .events import Manner
from .state import Threads
from .tensor_maps import swizzled

DEPTH_BYTES, _CHUNK = 32, 16
"""One instruction sums over `DEPTH_BYTES` of each row."""
_SWIZZLES = {0: 0, 1: 128, 2: 128, 4: 64, 6: 32}
_WIDE_ATOMS = 1
"""In this mode, which is for transposed tf32, the swizzle moves 32 bytes at a time among 4 rows."""


@lru_cache(maxsize=256)
def _layout(fields: int, rows: int, transposed_size: int, depth: int) -> Array:
    """The offset of each 16 bytes of a matrix, from its descriptor's strides and swizzle."""
    leading, stride = ((fields >> shift & 0x3FFF) << 4 for shift in (16, 32))
    if fields >> 49 & 15 or fields >> 61 not in _SWIZZLES:
        raise PtxError(f"the simulator does not implement the matrix descriptor {fields:#x}")
    swizzle, height = _SWIZZLES[fields >> 61], 4 if fields >> 61 == _WIDE_ATOMS else 8
    pitch = swizzle or _CHUNK
    if not transposed_size:
        row, chunk = np.ogrid[:rows, : depth // _CHUNK]
        return row % 8 * pitch + row // 8 * stride + chunk * (_CHUNK if swizzle else leading)
    k, chunk = np.ogrid[: DEPTH_BYTES // transposed_size, : rows * transposed_size // _CHUNK]
    across, down = (leading, stride) if swizzle else (stride, leading)
    atom, within = np.divmod(chunk * _CHUNK, pitch)
    return within + atom * across + k % height * pitch + k // height * down


def described_matrices(
    t: Threads,
    descriptors: Array,
    threads: Array,
    rows: int,
    transposed_size: int,
    manner: Manner,
    depth: int = DEPTH_BYTES,
) -> Array:
    """Reads each thread's matrix, as rows of `depth` bytes, in words, along the summed dimension.

    `transposed_size` is 0, or the size of an element if the matrix is stored the other way round.
    """
    fields = int(descriptors[0]) >> 16 << 16
    if (descriptors >> 16 << 16 != fields).any():
        raise PtxError("the simulator does not implement a layout that differs between threads")
    starts = t.shared_addresses((descriptors & 0x3FFF).astype(np.int64) << 4)
    addresses = (starts[:, None] + _layout(fields, rows, transposed_size, depth).ravel()).ravel()
    if fields >> 61 == _WIDE_ATOMS:
        addresses ^= addresses >> 2 & 0x60
    else:
        addresses = swizzled(addresses, _SWIZZLES[fields >> 61])
    data = fetch(
        t, addresses, np.repeat(threads, addresses.size // starts.size), U8, _CHUNK, manner
    )
    if transposed_size:
        data = data.view(f"u{transposed_size}").reshape(starts.size, -1, rows).swapaxes(1, 2).copy()
    return data.reshape(starts.size, rows, -1).view(U32)
