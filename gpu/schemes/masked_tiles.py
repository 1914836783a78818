"""Finds the tiles of keys in which a mask replaces every score, so that none need be computed."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...ir import Instruction
from ...ir.ops.elementwise import is_elementwise
from ..analysis.indexing import ZERO, Index
from ..analysis.masks import PLAIN_MOVES, MaskAnalysis, splatted_scalar
from ..analysis.tiling import FusionRegion, Tracer, Visit, axis, linear_stride
from .base import ceil_div

_MOST_SAMPLES = 256


@dataclass(frozen=True)
class Mask:
    """Where any of `conditions` is negative, each select gives its fill, and a sweep's terms then
    need no score. Whether they add nothing is for the kernel to check."""

    conditions: Sequence[Index]
    fills: Mapping[Instruction, Instruction]
    varies_by_key: bool
    """Those terms vary either with the key or with the query, never with both."""


class LiveTiles(NamedTuple):
    """For one tile of queries, the tiles of keys from the greatest start to the least end."""

    query_tile: Index
    starts: list[Index]
    ends: list[Index]
    share: float


def _selects(
    region: FusionRegion, visits: Sequence[Visit], key: Index
) -> dict[frozenset[Index], dict[Instruction, Instruction]]:
    analysis, counts, found = MaskAnalysis(region), Counter(v.op for v in visits), {}
    for op, position, scope, _ in visits:
        if op.opcode != "select" or op not in region.inside or scope or counts[op] > 1:
            continue
        for truth in (True, False) if op.operands[0].shape.dims and position.is_known else ():
            if fill := splatted_scalar(region, op.operands[1 + truth]):
                conditions = analysis.conditions(op.operands[0], position, truth)
                usable = frozenset(c for c in conditions if not c.wide and linear_stride(c, key))
                found.setdefault(usable, {})[op] = fill
    return {conditions: fills for conditions, fills in found.items() if conditions}


def find_mask(
    region: FusionRegion,
    starts: Sequence[tuple[Instruction, Index]],
    heroes: Collection[Instruction],
    query: Index,
    key: Index,
) -> Mask | None:
    """Find the mask of a sweep that computes `starts` at each query and key."""
    for conditions, fills in _selects(region, Tracer(region, heroes).trace(starts), key).items():
        scalars = [(fill, ZERO) for fill in fills.values()]
        visits = Tracer(region, {*heroes, *fills}).trace([*starts, *scalars])
        if any(visit.op in heroes and visit.op.opcode == "dot" for visit in visits):
            continue
        symbols = {
            name
            for op, position, _, _ in visits
            if op not in region.inside or not (is_elementwise(op) or op.opcode in PLAIN_MOVES)
            for name in position.symbols()
        }
        if not {query.text, key.text} <= symbols:
            return Mask(sorted(conditions, key=str), fills, key.text in symbols)
    return None


def live_tiles(mask: Mask, query: Index, key: Index, queries: int, keys: int) -> LiveTiles:
    count, tiles = ceil_div(query.high + 1, queries), ceil_div(key.high + 1, keys)
    tile, inner = axis("query_tile", count), axis("query_in", min(queries, query.high + 1))
    starts, ends = [ZERO], [Index(constant=tiles)]
    for condition in mask.conditions:
        stride = linear_stride(condition, key) or 0
        rest = (condition - key * stride).substitute({query: tile * queries + inner})
        terms = rest.terms.items()
        varying = Index({a: c for a, c in terms if inner.text in Index({a: 1}).symbols()})
        greatest = rest - varying + varying.high
        if stride > 0:
            starts.append((greatest * -1 + stride - 1) // stride // keys)
        else:
            ends.append(greatest // -stride // keys + 1)
    sample = np.unique(np.linspace(0, count - 1, min(count, _MOST_SAMPLES)).astype(int))
    firsts, lasts = (
        [x.evaluate({tile.text: sample}) + 0 * sample for x in s] for s in (starts, ends)
    )
    live = np.maximum(np.min(lasts, axis=0) - np.max(firsts, axis=0), 0)
    return LiveTiles(tile, starts, ends, float(live.mean()) / tiles)
