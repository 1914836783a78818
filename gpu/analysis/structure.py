"""Keys that are equal for ops that do the same, whatever their names. Models repeat their layers,
and JAX gives each reduce a reducer of its own."""

from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...ir import Computation, Instruction

_COSMETIC = frozenset(["metadata", "sharding", "frontend_attributes"])
_keys: WeakKeyDictionary[Computation, Hashable] = WeakKeyDictionary()


def _value_key(name: str, value: Any) -> Hashable:
    if name == "value":  # A constant whose values were elided equals no other.
        return value.tobytes() if isinstance(value, np.ndarray) else object()
    return computation_key(value) if name in ("to_apply", "calls") else value


def attributes_key(op: Instruction) -> Hashable:
    kept = ((name, value) for name, value in op.attributes.items() if name not in _COSMETIC)
    return frozenset((name, _value_key(name, value)) for name, value in kept)


def graph_key(
    inputs: Sequence[Instruction], ops: Sequence[Instruction], outputs: Sequence[Instruction]
) -> Hashable:
    numbers = {op: n for n, op in enumerate((*inputs, *ops))}
    steps = (
        (op.opcode, op.shape, attributes_key(op), *map(numbers.get, op.operands)) for op in ops
    )
    key = tuple(x.shape for x in inputs), tuple(steps), tuple(map(numbers.get, outputs))
    return frozenset([key])  # Unlike a tuple, this remembers its hash.


def computation_key(computation: Computation) -> Hashable:
    if computation not in _keys:
        _keys[computation] = graph_key((), computation.instructions, [computation.root])
    return _keys[computation]
