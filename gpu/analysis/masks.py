"""Range analysis of masks: where a predicate that is computed from positions can hold at all."""

from functools import cache

from ...ir import Instruction
from .indexing import Index, delinearize
from .maps import reads_of
from .tiling import FusionRegion

PLAIN_MOVES = ("reshape", "broadcast", "transpose", "slice", "reverse")
_OPPOSITES = {"GE": "LT", "LT": "GE", "GT": "LE", "LE": "GT", "EQ": "NE", "NE": "EQ"}


def splatted_scalar(region: FusionRegion, op: Instruction) -> Instruction | None:
    while op in region.inside and op.opcode in PLAIN_MOVES and op.shape.dims:
        op = op.operands[0]
    return None if op.shape.dims else op


def _source(op: Instruction, position: Index) -> tuple[Instruction, Index]:
    (read,) = reads_of(op, delinearize(position, op.shape.dims), None)  # pyright: ignore[reportArgumentType]
    return read.operand, read.position


class MaskAnalysis:
    def __init__(self, region: FusionRegion) -> None:
        self._region = region
        self.conditions, self._integer = cache(self._conditions), cache(self._find_integer)

    def _find_integer(self, op: Instruction, position: Index) -> Index | None:
        """The op's value, if its position decides it and no step of it can overflow."""
        if op not in self._region.inside or not op.shape.is_array or not op.shape.type.is_integer:
            return None
        if op.opcode in PLAIN_MOVES:
            return self._integer(*_source(op, position))
        value = None
        if op.opcode == "iota":
            value = delinearize(position, op.shape.dims)[op.attr("iota_dimension")]
        elif op.opcode == "constant":
            value = Index(constant=int(op.attr("value")))
        elif op.opcode in ("convert", "negate", "add", "subtract", "multiply"):
            a, b = (self._integer(x, position) for x in (op.operands[0], op.operands[-1]))
            if a is None or b is None:
                return None
            product = None if a.terms and b.terms else a * b.constant if a.terms else b * a.constant
            results = {"convert": a, "negate": a * -1, "add": a + b, "subtract": a - b}
            value = results.get(op.opcode, product)
        least, greatest = op.shape.type.limits
        return value if value and least <= value.low and value.high <= greatest else None

    def _is_always(self, op: Instruction, truth: bool) -> bool:
        scalar = splatted_scalar(self._region, op)
        is_known = scalar in self._region.inside and scalar and scalar.opcode == "constant"
        return bool(is_known and scalar and scalar.attr("value") == truth)

    def _conditions(self, op: Instruction, position: Index, truth: bool) -> frozenset[Index]:
        """Indices none of which is negative wherever the predicate has this value."""
        none, operands = frozenset[Index](), op.operands
        if op not in self._region.inside:
            return none
        if op.opcode in PLAIN_MOVES:
            return self.conditions(*_source(op, position), truth)
        if op.opcode == "not":
            return self.conditions(operands[0], position, not truth)
        if op.opcode == ("and" if truth else "or"):
            return none.union(*(self.conditions(x, position, truth) for x in operands))
        if op.opcode == "select" and operands[0].shape.dims == op.shape.dims:
            for taken, own, other in (True, *operands[1:]), (False, *operands[:0:-1]):
                if self._is_always(other, not truth):
                    chosen = self.conditions(operands[0], position, taken)
                    return chosen | self.conditions(own, position, truth)
        if op.opcode == "compare":
            a, b = (self._integer(x, position) for x in operands)
            if a and b:
                direction = op.attr("direction") if truth else _OPPOSITES[op.attr("direction")]
                found = {"GE": [a - b], "GT": [a - b - 1], "LE": [b - a], "LT": [b - a - 1]}
                return frozenset({**found, "EQ": [a - b, b - a], "NE": []}[direction])
        return none
