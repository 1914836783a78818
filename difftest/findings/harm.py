"""Estimates how many programs a fault can hurt, and how badly."""

from collections.abc import Collection
from enum import IntEnum

from ...ir import Module
from ..evidence.compare import SIGN_OF_ZERO
from ..generate.usage import COMMON_TYPES, RARE_OPS
from .records import Finding
from .suspects import essential_ops, working_type

_OCCASIONAL_TYPES = frozenset("f64 s64 u64 s16 u16 c64 c128 f8e4m3fn f8e5m2 s4 u4".split())
"""JAX and PyTorch offer these, but a program has to ask for them."""


class Audience(IntEnum):
    """How many programs have the types and ops that a fault needs."""

    COMMON = 0
    OCCASIONAL = 1
    RARE = 2

    def __str__(self) -> str:
        return self.name.lower()


def reach_of(module: Module, also_fails_as: Collection[str] = ()) -> Audience:
    ops = list(module.entry.walk())
    leaves = [leaf for op in ops for leaf in op.shape.leaves() if leaf.is_array]
    needed = {leaf.type.name for leaf in leaves} - COMMON_TYPES.keys()
    if not COMMON_TYPES.keys().isdisjoint(also_fails_as):
        needed.discard(working_type(essential_ops(module)[-1]).name)
    if needed - _OCCASIONAL_TYPES:
        return Audience.RARE
    has_rare_op = any(op.opcode in RARE_OPS for op in ops)
    is_occasional = needed or has_rare_op or any(leaf.is_dynamic for leaf in leaves)
    return Audience.OCCASIONAL if is_occasional else Audience.COMMON


def harm(finding: Finding, reach: Audience) -> tuple[bool, Audience, bool, bool]:
    """Returns a sort key, worst first. A silent fault is worse than a crash or a refusal."""
    failure, is_slight = finding.failure, finding.nature == SIGN_OF_ZERO
    return failure == "unsupported", reach, is_slight, failure in ("crash", "hang")
