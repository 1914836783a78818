"""Changes one element type to another wherever it appears in a run."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Shape, verify
from ...ir.module import ENTRY_ATTRIBUTES
from ...ir.rewrite import rewrite_module
from ...ir.types import ElementType
from ...ref.numerics import convert, type_of
from .runs import Run


def retyped(run: Run, old: ElementType, new: ElementType) -> Run:
    """Replace one element type with another, or raise VerifyError if some op does not take it."""

    def shape_of(shape: Shape) -> Shape:
        elements = tuple(map(shape_of, shape.elements))
        return replace(shape, type=new if shape.type is old else shape.type, elements=elements)

    def value_of(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(value_of, value))
        if value is None or type_of(np.asarray(value)) is not old:
            return value
        with np.errstate(all="ignore"):
            return convert(value, new)

    def rewrite(b: Builder, op: Instruction) -> Instruction:
        changes = {"value": value_of(op.attr("value"))} if op.opcode == "constant" else {}
        return b.copy(op, op.operands, shape_of(op.shape), **changes)

    module = rewrite_module(run.module, rewrite, without=ENTRY_ATTRIBUTES)
    verify(module)
    return replace(run, module=module, device_args=[value_of(tuple(a)) for a in run.device_args])
