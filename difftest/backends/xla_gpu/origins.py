"""Follows instructions through XLA's passes, which rename them but keep their `op_name`."""

import re
from dataclasses import replace

from ....ir import Builder, Instruction, Module
from ....ir.readers.portable import portable
from ....ir.rewrite import rewrite_module


class Origins:
    """`text` is the module as XLA is to get it, with a number in each instruction's `op_name`."""

    def __init__(self, module: Module) -> None:
        self._ops: list[Instruction] = []
        self.text = str(rewrite_module(portable(module), self._numbered))

    def _numbered(self, b: Builder, op: Instruction) -> Instruction:
        metadata = f'{{op_name="{op.name}#{len(self._ops)}"}}'
        self._ops.append(op)
        return b.adopt(replace(op, attributes={**op.attributes, "metadata": metadata}))

    def of(self, compiled: Instruction) -> list[Instruction]:
        """The calls that XLA inlined, outermost first, and then the instruction itself."""
        first = str(compiled.attr("metadata") or "").partition(";")[0]
        return [self._ops[int(number)] for number in re.findall(r"#(\d+)", first)]
