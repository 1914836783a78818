"""Bounds for online softmax, in which a GPU kernel does not follow the module op by op."""

import math

import numpy as np

from ...ir import Instruction
from ...ir.types import F32
from ...ref.numerics import Array
from ...ref.ops.linalg import contract
from ...ref.scalar import monoids
from ..transform.flows import Flows
from .interval import Interval, spacing, unit_roundoff, unless, widened
from .rewrites import Site, products_in

_FEWEST_KEYS_IN_A_TILE = 16
_UNIT = unit_roundoff(F32)


def _reduces(op: Instruction, opcode: str) -> bool:
    return op.opcode == "reduce" and monoids(op.attr("to_apply")) == [opcode]


def is_shifted_exponential(flows: Flows, op: Instruction) -> bool:
    """Say whether the op is exp(x − max x) in f32, where the maximum starts from −∞."""
    if op.opcode != "exponential" or op.shape.type is not F32:
        return False
    differences = (x for x in flows.producers(op) if x.opcode == "subtract")
    maxima = (m for x in differences for m in flows.producers(x, 1) if _reduces(m, "maximum"))
    return any((init == -np.inf).all() for m in maxima for init in flows.literals(m, 1))


def _has_terms(flows: Flows, op: Instruction, position: int) -> bool:
    return any(is_shifted_exponential(flows, x) for x in flows.producers(op, position))


def has_weights(flows: Flows, dot: Instruction, side: int) -> bool:
    quotients = (x for x in flows.producers(dot, side) if x.opcode == "divide")
    return _has_terms(flows, dot, side) or any(
        _has_terms(flows, x, 0) and any(_reduces(y, "add") for y in flows.producers(x, 1))
        for x in quotients
    )


def _finite_size(x: Interval) -> Array:
    """Return magnitudes without the non-finite ones, which already decide the result."""
    return np.nan_to_num(x.magnitude, nan=0, posinf=0)


def _drift(terms: Array, count: int) -> Array:
    """Bound how far exp(x − m₁)·exp(m₁ − m₂)·… may be from exp(x − m).

    There is a factor for each tile, of 2 ULPs and a product. The exponents add up to the whole, and
    each is rounded, scaled to base 2 and rounded again.
    """
    factors = count / _FEWEST_KEYS_IN_A_TILE + 2
    return terms * (5 * factors + 3 * np.abs(np.log(np.where(terms > 0, terms, 1)))) * _UNIT


def _widened_before_rounding(result: Interval, radius: Array) -> Interval:
    """Widen a narrow result, whose ends have been rounded already and perhaps inward."""
    rounding = spacing(result.magnitude, result.type) / 2 * (result.type.bits < 32)
    return widened(result, radius + rounding * (radius > 0))


def online_softmax(site: Site, result: Interval) -> Interval:
    """Bound the sum of a softmax's terms, or their dot with values, under a growing maximum."""
    op, flows = site.op, site.flows
    if op.opcode == "reduce":
        if not (
            _reduces(op, "add") and op.operands[0].shape.type is F32 and _has_terms(flows, op, 0)
        ):
            return result
        terms, axes = _finite_size(site.given[0]), tuple(op.attr("dimensions"))
        return widened(result, _drift(terms, math.prod(terms.shape[a] for a in axes)).sum(axes))
    for side in (side for side in range(2) if has_weights(flows, op, side)):
        element, count = op.operands[side].shape.type, products_in(op)
        if not element.is_float or element.bits not in (16, 32):
            continue
        weights, values = (_finite_size(site.given[n]) for n in (side, 1 - side))

        def summed(each: Array, side: int = side, values: Array = values) -> Array:
            return contract(op, *(each, values)[:: -1 if side else 1])

        # A weight is rounded at another scale than the module's, and divided only after the sum.
        share = 2 * unit_roundoff(element) + (2 * count + 2) * _UNIT
        tiny = max(float(element.finfo.smallest_subnormal), 2 * float(F32.finfo.smallest_normal))
        radius = summed(weights * share + _drift(weights, count) + tiny)
        radius = radius + (radius > 0) * count * float(F32.finfo.smallest_subnormal)
        may_overflow = summed(np.ones_like(weights)) > float(F32.finfo.max) / 2
        result = unless(
            may_overflow & ~result.must_be_nan, _widened_before_rounding(result, radius)
        )
    return result
