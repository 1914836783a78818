"""The precision that a product's `algorithm` asks for. It takes the place of any default."""

import re
from typing import NamedTuple

from ...ir import Instruction
from ...ir.types import BF16, F16, F32, F64, ElementType
from .interval import unit_roundoff
from .profile import Profile

_NAME = re.compile(r"dot_(bf16|f16|tf32|f32|f64)_\1_(bf16|f16|f32|f64)(?:_x(\d))?")
_TYPES = {element.name: element for element in (BF16, F16, F32, F64)}


class Cut(NamedTuple):
    """What a factor may lose before it is multiplied."""

    share: float
    least: float
    """Whatever its size."""
    overflow: float
    """From here on it may become infinite."""
    kept: ElementType
    """A value of this type loses nothing."""
    unit: float
    """What rounding to nearest loses. TF32 may also be truncated."""


TF32 = Cut(2.0**-10, 2.0**-136, (2 - 2.0**-11) * 2.0**127, F16, 2.0**-11)
_PIECES = {3: 2, 6: 3, 9: 3}
"""Into how many narrow values a factor is split, by the number of products that are then made."""


def _cut_to(element: ElementType) -> Cut:
    info, unit = element.finfo, unit_roundoff(element)
    least = info.smallest_normal if info.nexp >= 8 else info.smallest_subnormal
    return Cut(unit, float(least), float(info.max) * (1 + unit / 2), element, unit)


def factor_cut(op: Instruction, profile: Profile) -> Cut | None:
    """None if the factors are taken as they are."""
    widths = {x.shape.type.component for x in op.operands[:2]}
    if not (named := _NAME.fullmatch(op.attr("algorithm") or "")):
        is_f32 = F32 in widths and F64 not in widths
        return TF32 if is_f32 and profile.tf32 is not None and profile.tf32(op) else None
    cut = TF32 if named[1] == "tf32" else _cut_to(_TYPES[named[1]])
    if widths == {cut.kept}:
        return None
    if named[3]:  # The pieces leave a remainder, and the least of their products are dropped.
        pieces = _PIECES.get(int(named[3]), 1)
        cut = cut._replace(share=2 * cut.share**pieces, unit=cut.unit**pieces)
    return cut


def sum_type(op: Instruction, accumulator: ElementType) -> ElementType:
    named = _NAME.fullmatch(op.attr("algorithm") or "")
    asked = _TYPES[named[2]] if named and accumulator.is_float else accumulator
    return asked if asked.bits < accumulator.bits else accumulator
