"""The table of rules, and the checks that several families share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..attributes import WindowDim
from ..errors import VerifyError
from ..module import Computation, Instruction
from ..shapes import Shape
from ..types import TYPES, ElementType

UNDECLARED = Shape(TYPES["opaque"], (0,))
"""Stands for the result's shape while it is being inferred."""

Infer = Callable[[Instruction], Shape]


class RuleError(Exception):
    pass


@dataclass(frozen=True)
class Rule:
    infer: Infer
    family: str
    arity: tuple[int, int | None]
    required: tuple[str, ...]
    optional: frozenset[str]
    arrays_only: bool


RULES: dict[str, Rule] = {}


def rule(
    opcodes: str,
    arity: int | tuple[int, int | None],
    required: str = "",
    optional: str = "",
    arrays_only: bool = True,
) -> Callable[[Infer], Infer]:
    """Register the rule for some opcodes. Lists of names are separated by spaces."""

    def register(infer: Infer) -> Infer:
        family = infer.__module__.rpartition(".")[2]
        counts = (arity, arity) if isinstance(arity, int) else arity
        names = tuple(required.split()), frozenset(optional.split())
        RULES.update(
            dict.fromkeys(opcodes.split(), Rule(infer, family, counts, *names, arrays_only))
        )
        return infer

    return register


def infer_shape(op: Instruction) -> Shape:
    """Return the shape that `op` must have, or raise VerifyError if it breaks its rule."""
    found = RULES[op.opcode]
    least, most = found.arity
    try:
        count = len(op.operands)
        if count < least or (most is not None and count > most):
            wanted = (
                least if least == most else f"{least} to {most}" if most else f"{least} or more"
            )
            raise RuleError(f"takes {wanted} operands, not {count}")
        for name in found.required:
            if name not in op.attributes:
                raise RuleError(f"needs the attribute {name}")
        for operand in op.operands if found.arrays_only else ():
            if not operand.shape.is_array:
                raise RuleError(f"operand %{operand.name} must be an array, not {operand.shape}")
        return found.infer(op)
    except RuleError as error:
        raise VerifyError(f"%{op.name} ({op.opcode}): {error}", op.location) from None


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuleError(message)


def require_equal(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise RuleError(f"{what} must be {expected}, not {found}")


def require_axes(what: str, axes: Sequence[int], rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise RuleError(f"{what} {list(axes)} must be distinct and below the rank, {rank}")


def require_kind(what: str, element: ElementType, kinds: str) -> None:
    if element.kind not in kinds.split():
        raise RuleError(f"{what} must be {' or '.join(kinds.split())}, not {element}")


def require_signature(
    what: str, callee: Computation, parameters: Iterable[Shape], result: Shape | None = None
) -> None:
    found = [p.shape for p in callee.parameters]
    require_equal(f"the parameters of {what} {callee.name}", found, list(parameters))
    if result is not None:
        require_equal(f"the result of {what} {callee.name}", callee.root.shape, result)


def require_reducer(callee: Computation, types: Sequence[ElementType]) -> None:
    scalars = [Shape(t) for t in types]
    require_signature("reducer", callee, scalars * 2, Shape.one_or_tuple(scalars))


def shapes_of(op: Instruction) -> list[Shape]:
    return [operand.shape for operand in op.operands]


def same_dims(shapes: Sequence[Shape]) -> tuple[int, ...]:
    if any(shape.dims != shapes[0].dims for shape in shapes):
        raise RuleError(f"operands must have the same dimensions, not {list(shapes)}")
    return shapes[0].dims


def declared(op: Instruction) -> Shape:
    """Return the written shape, for opcodes whose operands do not determine it."""
    require(op.shape is not UNDECLARED, "its result shape must be given")
    return op.shape


def declared_array(op: Instruction) -> Shape:
    if not declared(op).is_array:
        raise RuleError(f"the result must be an array, not {op.shape}")
    return op.shape


def single_axis(op: Instruction, rank: int) -> int:
    require_equal("the number of dimensions", len(op.attr("dimensions")), 1)
    require_axes("dimensions", op.attr("dimensions"), rank)
    return op.attr("dimensions")[0]


def windowed_dims(dims: Sequence[int], window: Sequence[WindowDim]) -> list[int]:
    """Return how many positions a window takes along each dimension."""
    require_equal("the window's rank", len(window), len(dims))
    result = []
    for size, w in zip(dims, window, strict=True):
        positive = min(w.size, w.stride, w.base_dilation, w.window_dilation) > 0
        require(positive, "window sizes, strides and dilations must be positive")
        padded = (size and (size - 1) * w.base_dilation + 1) + w.low + w.high
        span = (w.size - 1) * w.window_dilation + 1
        result.append(max(0, (padded - span) // w.stride + 1))
    return result
