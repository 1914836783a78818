"""The calls with which TPU code splits and joins values."""

from ..module import Instruction
from ..types import U32, U64
from .table import UndefinedError, defines
from .terms import Term


def _require_integers(op: Instruction) -> None:
    if not all(x.shape.type.is_integer for x in (op, *op.operands)):
        raise UndefinedError("floats")


@defines("X64SplitLow X64SplitHigh")
def _split(op: Instruction, x: Term) -> list[Term]:
    _require_integers(op)
    return [x.each("shift-right-logical", 32 * op.attr("custom_call_target").endswith("High"))]


@defines("X64Combine")
def _combine(op: Instruction, low: Term, high: Term) -> list[Term]:
    _require_integers(op)
    return [high.to(U64).each("shift-left", 32).each("or", low.to(U32).to(U64))]


@defines("ConcatBitcast")
def _concatenate(op: Instruction, first: Term, *rest: Term) -> list[Term]:
    """Join the slices in which an array was prefetched."""
    axis = next((d for d, size in enumerate(op.shape.dims) if size != first.dims[d]), 0)
    return [first.apply("concatenate", *rest, dimensions=[axis])]
