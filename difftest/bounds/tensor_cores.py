"""What a tensor core loses in a sum of products.

A tensor core takes a block of products and the running sum, cuts each toward zero a fixed number of
bits below the greatest exponent among them, adds them exactly, and cuts the sum too. A subnormal
factor counts with the least normal exponent of its type, so it can push that cut far up. The model
is Khattak and Mikaitis's, from the results that they recorded on five generations of cards.
"""

import math
from typing import NamedTuple

import numpy as np

from ...ir import Instruction
from ...ir.types import F32
from ...ref.numerics import Array, accumulator_type
from .profile import Profile, factor_origin
from .rewrites import products_in

_FP8_RUN = 128


class Truncation(NamedTuple):
    """The worst that any generation of tensor cores does with one kind of factor."""

    unit: float
    """What a term may lose, as a share of the greatest in its block."""
    blocks: tuple[int, int]
    """The fewest and the most products in a block."""
    run: float = math.inf
    """How many products are summed in this way before they are added to an f32 sum."""

    @property
    def is_short(self) -> bool:
        """Whether the sum keeps fewer bits than f32 has."""
        return self.unit > _WIDE.unit

    def error(self, op: Instruction, terms: Array, reach: Array, lift: Array | float) -> Array:
        """Bound the error of sums of this many nonzero terms.

        No partial sum exceeds `reach`, and `lift` is what subnormal factors add to the terms' size.
        """
        blocks = math.ceil(min(products_in(op), self.run) / self.blocks[0])
        # The greatest term in a block loses nothing, and the first block has no running sum.
        cuts = np.maximum(np.minimum(terms, self.run) + np.minimum(terms, blocks) - 1, 0)
        return self.unit * (cuts * reach + (np.minimum(terms, self.blocks[1]) + 1) * lift)


_WIDE = Truncation(2.0**-23, (4, 16))
_SHORT = Truncation(2.0**-13, (16, 32))


def truncation_of(op: Instruction, profile: Profile) -> Truncation | None:
    """Return how this product may be summed, or None if no tensor core can take it."""
    if profile.long_fp8_sums and profile.long_fp8_sums(op):
        return _SHORT
    if profile.fp8_sums and profile.fp8_sums(op):
        return _SHORT._replace(run=_FP8_RUN)
    accumulator = accumulator_type(*(x.shape.type for x in (op, *op.operands[:2])))
    return _WIDE if profile.tensor_cores and accumulator.component is F32 else None


def least_normal(op: Instruction, side: int, size: Array, profile: Profile) -> float:
    """Return the size below which a factor may be subnormal when it is multiplied."""
    element, is_scaled = factor_origin(op.operands[side])
    if not (profile.aligns_subnormals and element.is_float):
        return 0.0
    if is_scaled:  # The scale is unknown, but no nonzero value is below the least subnormal.
        return float(size[size > 0].min(initial=size.max(initial=0))) * 2.0**element.finfo.nmant
    return float(element.finfo.smallest_normal)


def lifted(size: Array, least: float) -> Array:
    """Return the sizes by which factors are aligned. Only a subnormal's is changed."""
    is_subnormal = (size < least) & (size > 0)
    return np.where(is_subnormal, least, size) if is_subnormal.any() else size
