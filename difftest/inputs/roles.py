"""What a module does with each array of its arguments, so that made-up values can suit it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...ir import Instruction, Module
from ..transform.flows import Flows, Use, ValueOrigin, flows_of

_KEEPS_SIGN = frozenset("add maximum minimum clamp reduce sqrt all-reduce".split())
_NEEDS_POSITIVE = {("log", 0), ("sqrt", 0), ("rsqrt", 0), ("power", 0), ("divide", 1)}
_CLAMPS = ("gather", "scatter", "dynamic-slice", "dynamic-update-slice")
_SOLVER = re.compile(r"lapack_|(cu|hip)(solver_|hybrid_|sparse_gtsv2|_cholesky_update)")
_MOST_STEPS = 4


class Role(NamedTuple):
    limit: int | None = None
    """An index or a size must be below this."""
    distinct: bool = False
    ascending: bool = False
    positive: bool = False
    solved: str | None = None
    """It is the `matrix` of a system that should be well conditioned, or the `diagonal` or an
    `off diagonal` of a tridiagonal one."""
    counts_up: bool = False
    """A loop counts from it to a bound, which it must not start beyond."""
    is_clamped: bool = False
    """It is an index, and HLO says what one out of range does."""


def _keeps_sign(flows: Flows, op: Instruction, position: int) -> bool:
    if op.opcode in ("multiply", "divide"):
        others = flows.producers(op, 1 - position)
        return any(x.opcode == "broadcast" or x in flows.constants for x in others)
    return op.opcode in _KEEPS_SIGN


def _uses(flows: Flows, source: ValueOrigin) -> Iterator[Use]:
    """Find the uses of a value, and of what a few shifts and scalings make of it."""
    edge, seen = [source], {source}
    for _ in range(_MOST_STEPS):
        uses = [use for x in edge for use in flows.uses[x]]
        yield from uses
        results = dict.fromkeys(ValueOrigin(use.op) for use in uses if _keeps_sign(flows, *use))
        edge = [x for x in results if x not in seen]
        seen.update(edge)


def _as_index(op: Instruction, position: int) -> Role | None:
    if op.opcode in ("gather", "scatter") and position == len(op.operands) // 2:
        axes = op.attr("start_index_map") or op.attr("scatter_dims_to_operand_dims") or ()
        limit = min((op.operands[0].shape.dims[axis] for axis in axes), default=1)
        return Role(limit, op.attr("unique_indices"), op.attr("indices_are_sorted"))
    if op.opcode in ("dynamic-slice", "dynamic-update-slice"):
        dims, axis = op.operands[0].shape.dims, position - 1 - ("update" in op.opcode)
        return Role(dims[axis]) if 0 <= axis < len(dims) else None
    if op.opcode == "set-dimension-size" and position == 1:
        return Role(op.operands[0].shape.dims[op.attr("dimensions")[0]] + 1)
    if op.opcode == "ragged-dot" and position == 2:
        rows = op.operands[0].shape.dims[op.attr("lhs_ragged_dims")[0]]
        return Role(rows // max(op.operands[2].shape.dims[-1], 1) + 1)
    return None


def is_index(flows: Flows, op: Instruction, position: int) -> bool:
    """Say whether the value of this operand also serves as an index somewhere."""
    sources = flows.sources[Use(op, position)]
    return any(_as_index(*use) for source in sources for use in _uses(flows, source))


def is_solver(op: Instruction) -> bool:
    """Say whether the op factorises its first operand, or solves a system of equations."""
    is_library = _SOLVER.match(str(op.attr("custom_call_target")))
    return bool(is_library) or op.opcode in ("cholesky", "triangular-solve")


def _part_of_system(op: Instruction, position: int) -> str | None:
    if not is_solver(op):
        return None
    if "gtsv" in str(op.attr("custom_call_target")):
        return {0: "off diagonal", 1: "diagonal", 2: "off diagonal"}.get(position)
    return "matrix" if position == 0 else None


def _counts_up(flows: Flows, source: ValueOrigin) -> bool:
    uses = flows.uses[source]
    meets_a_bound = any(
        op.opcode == "compare" and not flows.may_be_constant(op, 1 - n) for op, n in uses
    )
    return meets_a_bound and any(op.opcode == "add" for op, _ in uses)


def role_of(module: Module, parameter: Instruction, leaf: int) -> Role:
    flows, source = flows_of(module), ValueOrigin(parameter, leaf)
    uses = list(_uses(flows, source))
    indices = list(filter(None, (_as_index(*use) for use in uses)))
    return Role(
        min((role.limit or 0 for role in indices), default=None),
        any(role.distinct for role in indices),
        any(role.ascending for role in indices),
        any((op.opcode, position) in _NEEDS_POSITIVE for op, position in uses),
        next(filter(None, (_part_of_system(*use) for use in uses)), None),
        _counts_up(flows, source),
        bool(indices) and all(op.opcode in _CLAMPS for op, n in uses if _as_index(op, n)),
    )
