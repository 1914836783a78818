"""Keeps a callback with a state, such as a data loader, from looking like a compiler's fault."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import Instruction, Module, UnsupportedError
from ...ir.ops.external import callback_index, is_python_callback
from ...ir.readers.jax_bridge import with_callbacks
from ...ir.values import array_leaves


class _RepeatableCallback:
    """The reference calls a callback anew, which is sound only if it then gives the same answer."""

    def __init__(self, op: Instruction) -> None:
        self.op, self.function = op, op.attr("callback")
        self.repeats: bool | None = None

    def _bits(self, operands: Sequence[Any]) -> list[bytes]:
        return [np.asarray(x).tobytes() for x in self.function(*(x.copy() for x in operands))]

    def __call__(self, *operands: Any) -> Any:
        if self.repeats is None:
            self.repeats = self._bits(operands) == self._bits(operands)
        if not self.repeats:
            raise UnsupportedError(
                f"the callback of %{self.op.name} gives another answer each time, so no result is "
                "the right one; pass its values to the function as arguments instead",
                self.op.location,
            )
        return self.function(*operands)


def requiring_repeatable_callbacks(module: Module) -> Module:
    """Return a module that refuses to run if it reads from a callback whose answers vary."""
    checked = {}
    for computation in module.entry.reachable:

        def is_read(op: Instruction, own: Any = computation) -> bool:
            users = (x.opcode != "get-tuple-element" or is_read(x) for x in own.users[op])
            return bool(array_leaves(op.shape)) and (op is own.root or any(users))

        for op in filter(is_python_callback, computation.instructions):
            if op.attr("callback") and is_read(op):
                checked[callback_index(op)] = _RepeatableCallback(op)
    return with_callbacks(module, checked)
