"""Cuts global arrays into the devices' tiles, and joins them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .flow import Tensor
from .tilings import copies, local_shape, whole


def _region(x: Tensor, device: int) -> tuple[Any, ...]:
    sizes = local_shape(x.shape, x.tiling).dims
    firsts = (split.place(device) * size for split, size in zip(x.tiling, sizes, strict=True))
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def tile_of(x: Tensor, array: Any, device: int) -> Any:
    """Padded with ones, since zeros would hide a sum that takes the padding in."""
    if x.tiling == whole(x.shape.rank):
        return array
    part, tile = (
        array[_region(x, device)],
        np.ones(local_shape(x.shape, x.tiling).dims, array.dtype),
    )
    tile[tuple(map(slice, part.shape))] = part
    return tile


def joined(x: Tensor, tiles: Sequence[Any], copy: int) -> Any:
    """Join a global array from one copy of each tile. The number of the copy wraps around."""
    spare = copies(x.tiling, len(tiles))
    holders = [d for d in range(len(tiles)) if spare.place(d) == copy % spare.parts]
    if x.tiling == whole(x.shape.rank):
        return tiles[holders[0]]
    array = np.empty(x.shape.dims, x.shape.type.dtype)
    for device in holders:
        part = array[_region(x, device)]
        part[...] = tiles[device][tuple(map(slice, part.shape))]
    return array
