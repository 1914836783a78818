"""The first, linear sweep of fusion, which takes the gains that need no cost model.

Users are decided before their operands. An instruction either joins every kernel that uses it, to
be recomputed there, or becomes the root of a kernel of its own.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import Computation, Instruction
from ...ir.ops.elementwise import is_elementwise
from ..analysis.predicates import updated_in_place
from ..analysis.tiling import FusionRegion
from ..codegen.elements import EMITTERS
from ..schemes.base import HEROES, OWN_KERNELS

_MOVES = frozenset("broadcast reshape transpose reverse slice dynamic-slice iota constant".split())
_CHEAP = frozenset(
    """add subtract multiply negate abs maximum minimum and or xor not compare select clamp convert
    bitcast-convert shift-left shift-right-logical shift-right-arithmetic real imag""".split()
)
_READS_ONCE = frozenset(
    """transpose reverse slice concatenate pad reduce
    sort scatter dynamic-slice dynamic-update-slice""".split()
)
_STRUCTURE = frozenset("tuple get-tuple-element while conditional".split())

_MAX_SIZE = 256
_MAX_DEPTH = 96
_MAX_COPIES = 4


class _Path(NamedTuple):
    """One way in which a kernel's root reaches an instruction."""

    steps: int = 0
    """A hash of the ops that change the position on the way; 0 if there are none."""
    repeats: bool = False
    """Whether an element is wanted many times."""


@dataclass
class _Group:
    members: set[Instruction]
    hero: Instruction | None
    size: int = 1


@dataclass
class _Demand:
    paths: dict[Instruction, set[_Path]] = field(default_factory=lambda: defaultdict(set))
    """The paths from the root of each kernel that uses the instruction."""
    depth: int = 0
    needs_buffer: bool = False


def is_kernel_op(op: Instruction) -> bool:
    if op.opcode == "constant":
        return op.shape.is_scalar and op.attr("value") is not None
    return op.opcode in HEROES or (op.opcode in EMITTERS and op.opcode not in _STRUCTURE)


def _is_generated(op: Instruction) -> bool:
    return op.opcode in ("constant", "iota") or (
        op.opcode == "broadcast" and op.operands[0].shape.size < op.shape.size
    )


def _costs_no_traffic(op: Instruction) -> bool:
    """Say whether recomputing an op reads no more than reading its result would."""
    streams = {x for x in op.operands if x.shape.size == op.shape.size and not _is_generated(x)}
    return sum(x.shape.nbytes for x in streams) <= op.shape.nbytes


def _step(path: _Path, user: Instruction, operand: Instruction, number: int) -> _Path:
    same_dims = operand.shape.dims == user.shape.dims
    if user.opcode == "reshape" or (same_dims and (is_elementwise(user) or user.opcode == "map")):
        return path
    once = user.opcode in _READS_ONCE and bool(operand.shape.dims)
    return _Path(hash((path.steps, id(user), number)) or 1, path.repeats or not once)


class _Planner:
    def __init__(self, computation: Computation, enabled: bool) -> None:
        self.enabled = enabled
        self.kernels: dict[Instruction, _Group] = {}
        self.demands: dict[Instruction, _Demand] = defaultdict(_Demand)
        self.demands[computation.root].needs_buffer = True
        for op in reversed(computation.instructions):
            self._place(op)

    def _may_join(self, op: Instruction, root: Instruction, paths: set[_Path]) -> bool:
        kernel = self.kernels[root]
        overwritten = updated_in_place(root)
        # Reading what the kernel overwrites would force a copy of all of it.
        if op in overwritten or any(x in overwritten for x in op.operands):
            return False
        if op.opcode == "constant":
            return True
        if not self.enabled or kernel.size + len(paths) > _MAX_SIZE or len(paths) > 4 * _MAX_COPIES:
            return False
        if op.opcode in HEROES:
            return (
                op.opcode not in OWN_KERNELS
                and op.shape.is_array
                and not kernel.hero
                and paths == {_Path()}
            )
        if op.opcode in _MOVES:
            return True
        if op.opcode == "convert":  # Before a product it may cost more than it saves.
            is_product = kernel.hero and kernel.hero.opcode in ("dot", "convolution")
            return not (is_product and any(path.repeats for path in paths))
        if len(paths) > (_MAX_COPIES if op.opcode in _CHEAP else 1):
            return False
        is_bookkeeping = op.opcode in _CHEAP and (
            op.shape.is_scalar or not op.operands[-1].shape.type.is_float
        )
        return is_bookkeeping or not any(path.repeats for path in paths)

    def _place(self, op: Instruction) -> None:
        demand = self.demands[op]
        if not is_kernel_op(op):
            for operand in op.operands:
                self.demands[operand].needs_buffer = True
            return
        homes = {
            root: paths for root, paths in demand.paths.items() if self._may_join(op, root, paths)
        }
        needs_buffer = demand.needs_buffer or len(homes) < len(demand.paths) or not homes
        if not _is_generated(op):
            copyable = op.opcode in _MOVES or (
                is_elementwise(op) and len(homes) <= _MAX_COPIES and _costs_no_traffic(op)
            )
            if needs_buffer or demand.depth > _MAX_DEPTH or (len(homes) > 1 and not copyable):
                homes, needs_buffer = {}, True
        depth = demand.depth + 1 if homes else 1
        for root, paths in homes.items():
            kernel = self.kernels[root]
            kernel.members.add(op)
            kernel.size += len(paths)
            kernel.hero = op if op.opcode in HEROES else kernel.hero
        if needs_buffer and op.opcode != "constant":
            self.kernels[op] = _Group({op}, op if op.opcode in HEROES else None)
            homes[op] = {_Path()}
        for number, operand in enumerate(op.operands):
            wanted = self.demands[operand]
            wanted.depth = max(wanted.depth, depth)
            for root, paths in homes.items():
                wanted.paths[root].update(_step(path, op, operand, number) for path in paths)


def group(computation: Computation, enabled: bool) -> list[FusionRegion]:
    """When not `enabled`, each instruction is a region of its own, with its constants."""
    order = {op: n for n, op in enumerate(computation.instructions)}
    return [
        FusionRegion(tuple(sorted(kernel.members, key=order.__getitem__)), (root,))
        for root, kernel in reversed(_Planner(computation, enabled).kernels.items())
    ]
