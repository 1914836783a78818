"""Writes a bitcast between a TPU's tiled layouts as the pads and transposes that it amounts to."""

import math
import re
from collections.abc import Sequence

import numpy as np

from ..builder import Builder
from ..module import Instruction
from ..shapes import Shape

_TILES = re.compile(r"T((?:\(\d{1,9}(?:,\d{1,9})*\))+)")


def tiles_of(shape: Shape) -> list[tuple[int, ...]]:
    found = _TILES.match(shape.layout.details) if shape.layout else None
    return (
        [tuple(map(int, tile.split(","))) for tile in found[1][1:-1].split(")(")] if found else []
    )


class _Tiling:
    """One level of tiles, over the last dimensions of an array."""

    def __init__(self, dims: Sequence[int], tile: Sequence[int]) -> None:
        self.dims = (1,) * (len(tile) - len(dims)) + tuple(dims)
        outer = len(self.dims) - len(tile)
        pairs = [(-(-size // n), n) for size, n in zip(self.dims[outer:], tile, strict=True)]
        self.padded = (*self.dims[:outer], *map(math.prod, pairs))
        self.split = (*self.dims[:outer], *(n for pair in pairs for n in pair))
        rank = len(self.split)
        self.order = [*range(outer), *range(outer, rank, 2), *range(outer + 1, rank, 2)]
        self.tiled = [self.split[axis] for axis in self.order]


def _tilings(shape: Shape) -> list[_Tiling]:
    dims, levels = [shape.dims[axis] for axis in shape.major_to_minor], []
    for tile in tiles_of(shape):
        levels.append(_Tiling(dims, tile))
        dims = levels[-1].tiled
    return levels


def _resized(b: Builder, x: Instruction, dims: Sequence[int]) -> Instruction:
    padding = [(0, new - old, 0) for old, new in zip(x.shape.dims, dims, strict=True)]
    return (
        x if x.shape.dims == dims else b.op("pad", x, b.constant(0, x.shape.type), padding=padding)
    )


def untiled_bitcast(b: Builder, op: Instruction) -> Instruction | None:
    """Expand a bitcast between tiled layouts. What lay in a tile's padding reads as zero."""
    (x,), new = op.operands, op.shape
    stored, loaded = _tilings(x.shape), _tilings(new)
    if not stored or x.shape.type.bits != new.type.bits or x.shape.is_dynamic or new.is_dynamic:
        return None
    if math.prod(stored[-1].tiled) != math.prod(loaded[-1].tiled):
        return None
    x = b.transpose(x, x.shape.major_to_minor)
    if x.shape.type is not new.type:
        x = b.op("bitcast-convert", x, result_type=new.type)
    for level in stored:
        x = _resized(b, b.reshape(x, level.dims), level.padded)
        x = b.transpose(b.reshape(x, level.split), level.order)
    for level in reversed(loaded):
        x = b.transpose(b.reshape(x, level.tiled), np.argsort(level.order).tolist())
        x = _resized(b, b.reshape(x, level.padded), level.dims)
    x = b.reshape(x, [new.dims[axis] for axis in new.major_to_minor])
    return b.transpose(x, np.argsort(new.major_to_minor).tolist())
