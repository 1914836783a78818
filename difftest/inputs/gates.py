"""Says which elements of an instruction's operands a set of elements of its result depends on.

A mask is a boolean array, or a single boolean that stands for every element. An instruction with no
rule here is taken to depend on all of its operands.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...ir import Instruction
from ...ir.ops import RULES
from ...ref.numerics import Array, native
from ...ref.scalar import monoids

Mask = Any
ALL, NONE = np.True_, np.False_

_DATA_OPERANDS = {
    **dict.fromkeys("broadcast reshape transpose reverse slice dynamic-slice gather".split(), 1),
    **dict.fromkeys(["pad", "dynamic-update-slice"], 2),
    "concatenate": None,
}
MOVES = frozenset(_DATA_OPERANDS)
CHOICES = frozenset(["select", "maximum", "minimum", "clamp"])
_DROPS_NOTHING = frozenset(["broadcast", "reshape", "transpose", "reverse", "concatenate"])
_LARGE_SUM = 1024
"""A smaller sum may absorb a term on every input, as it does the last term of a series."""
_FLAT_AT = {"exponential": 0, "logistic": 0, "tanh": 1, "erf": 1}


class Gate(NamedTuple):
    """How influence passes from the result back to one operand."""

    passed: Callable[[Mask], Mask]
    set_by: Sequence[int] = ()
    """The operands whose values decide what is let through."""
    is_elementwise: bool = False


def compact(mask: Mask) -> Mask:
    if not mask.ndim:
        return ALL if mask else NONE
    return NONE if not mask.any() else ALL if mask.all() else mask


def _where(is_open: Mask, *set_by: int) -> Gate:
    return Gate(partial(np.logical_and, compact(is_open)), set_by, is_elementwise=True)


def _whole(is_open: Mask = ALL, *set_by: int) -> Gate:
    return Gate(lambda _: is_open, set_by)


def _elementwise(op: Instruction, operands: Sequence[Array], result: Array) -> list[Gate]:
    every = range(len(operands))
    if op.opcode == "select":
        return [_where(ALL), _where(operands[0], 0), _where(~operands[0], 0)]
    if op.opcode in CHOICES:
        return [_where(native(x) == native(result), *every) for x in operands]
    if op.opcode in ("multiply", "and"):
        return [_where(native(operands[1 - n]) != 0, 1 - n) for n in every]
    if op.opcode == "divide":
        return [_where(np.isfinite(native(operands[1])), 1), _where(native(operands[0]) != 0, 0)]
    if op.opcode in ("add", "subtract") and op.shape.type.is_float:
        # A term that a large sum absorbs leaves no trace.
        x, y, total = map(native, (*operands, result))
        alone = y if op.opcode == "add" else -y
        is_small = np.abs(total) < _LARGE_SUM
        kept = (total != alone) | (x == 0), (total != x) | (y == 0)
        return [_where(is_small | is_kept, 0, 1) for is_kept in kept]
    if op.opcode in _FLAT_AT:
        return [_where(np.abs(native(result)) != _FLAT_AT[op.opcode], 0)]
    return [_where(ALL) for _ in every]


def _moved(op: Instruction, operands: Sequence[Array], apply: Callable[..., Any]) -> list[Gate]:
    """Move the elements' numbers in place of their values, and see which of them arrive."""
    count = _DATA_OPERANDS[op.opcode] or len(operands)
    shapes, indices = [x.shape for x in operands[:count]], operands[count:]

    def passed(n: int, mask: Mask) -> Mask:
        if (not shapes[n] and count == 1) or (mask is ALL and op.opcode in _DROPS_NOTHING):
            return ALL
        arrived = np.zeros(int(np.prod(shapes[n])) + 1, bool)
        data = [np.broadcast_to(np.int32(0), shape) for shape in shapes]
        data[n] = np.arange(1, arrived.size, dtype=np.int32).reshape(shapes[n])
        numbers = apply(op, [*data, *indices])
        arrived[numbers if mask is ALL else numbers[mask]] = True
        return arrived[1:].reshape(shapes[n])

    set_by = range(count, len(operands))
    return [Gate(partial(passed, n), set_by) for n in range(count)] + [_whole()] * len(indices)


def _dot(op: Instruction, operands: Sequence[Array]) -> list[Gate]:
    axes = [list(range(operands[0].ndim)), [operands[0].ndim + n for n in range(operands[1].ndim)]]
    for kind in ("batch", "contracting"):
        pairs = zip(
            op.attr(f"lhs_{kind}_dims") or (), op.attr(f"rhs_{kind}_dims") or (), strict=True
        )
        for left, right in pairs:
            axes[1][right] = left
    free = [n for n in axes[0] + axes[1] if (n in axes[0]) != (n in axes[1])]
    out = [*(op.attr("lhs_batch_dims") or ()), *free]
    used = [native(x) != 0 for x in operands]

    def passed(n: int, mask: Mask) -> Mask:
        if mask is ALL and used[1 - n].all():
            return ALL
        weights = np.broadcast_to(mask, op.shape.dims).astype(np.float32)
        other = used[1 - n].astype(np.float32)
        terms: list[Any] = [weights, out, other, axes[1 - n], axes[n]]
        return np.einsum(*terms, optimize=True) > 0

    return [Gate(partial(passed, n), [1 - n]) for n in (0, 1)]


def _picked(x: Array, result: Array) -> Gate:
    return Gate(lambda mask: np.isin(native(x), native(result)[mask]), [0])


def _picks(op: Instruction) -> bool:
    if op.opcode in ("reduce", "reduce-window"):
        return list(monoids(op.attr("to_apply")) or ()) in (["maximum"], ["minimum"])
    return op.opcode == "sort"


def _reduced(op: Instruction, shape: Sequence[int]) -> Gate:
    axes = tuple(op.attr("dimensions"))
    return Gate(lambda m: m if m is ALL else np.broadcast_to(np.expand_dims(m, axes), shape))


def _scattered(operand: Array, updates: Array, result: Array) -> list[Gate]:
    changed = compact((native(operand) != native(result)) | (not native(updates).any()))
    return [_where(ALL), _whole(), Gate(lambda mask: (mask & changed).any(), [0, 1, 2])]


def gates_of(
    op: Instruction, operands: Sequence[Array], result: Array, apply: Callable[..., Any]
) -> list[Gate] | None:
    """Return each operand's gate, or None if there is no rule. The shapes must be static."""
    if op.opcode in MOVES:
        return _moved(op, operands, apply)
    if op.opcode == "dot" and len(operands) == 2:
        return _dot(op, operands)
    if op.opcode == "convolution":
        return [_whole(native(operands[1 - n]).any(), 1 - n) for n in (0, 1)]
    if op.opcode == "scatter":
        return _scattered(operands[0], operands[2], result)
    if _picks(op):
        return [_picked(operands[0], result), _whole()][: len(operands)]
    if op.opcode == "reduce":
        return [_reduced(op, operands[0].shape), _whole()]
    is_aligned = all(x.shape == result.shape or not x.ndim for x in operands)
    if is_aligned and (op.opcode in CHOICES or RULES[op.opcode].family == "elementwise"):
        return _elementwise(op, operands, result)
    return None
