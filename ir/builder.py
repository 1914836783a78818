"""Builds computations from Python, inferring and checking each shape on the way."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .errors import Location, VerifyError
from .module import Computation, Instruction, Module
from .ops import RULES, UNDECLARED, infer_shape
from .scanner import parse_shape, suggestion
from .shapes import Shape
from .types import ElementType, element_type

_EFFECTS = frozenset(
    "infeed outfeed send send-done recv recv-done rng rng-get-and-update-state".split()
)


def has_effect(op: Instruction) -> bool:
    """Say whether `op` does more than give a value, so that it cannot be dropped or merged."""
    reached = (op, *(inner for callee in op.called for inner in callee.walk()))
    return any(i.opcode in _EFFECTS or i.attr("custom_call_has_side_effect") for i in reached)


class Builder:
    """One computation under construction.

    >>> b = Builder("main")
    >>> x = b.parameter("f32[4]")
    >>> module = b.module(b.op("add", x, b.op("tanh", x)))
    """

    def __init__(self, name: str = "main") -> None:
        self.name = name
        self.instructions: list[Instruction] = []
        self.origin: Instruction | None = None
        """New instructions take their location and the stem of their name from this instruction."""
        self._names: set[str] = set()
        self._parameters = 0

    def _append(
        self,
        name: str,
        opcode: str,
        shape: Shape,
        operands: Iterable[Instruction],
        attributes: Mapping[str, Any],
        location: Location | None,
    ) -> Instruction:
        unique, n = name, len(self.instructions)
        while unique in self._names:
            unique, n = f"{name}.{n}", n + 1
        self._names.add(unique)
        self._parameters += opcode == "parameter"
        self.instructions.append(
            Instruction(unique, opcode, shape, tuple(operands), attributes, location)
        )
        return self.instructions[-1]

    def op(
        self,
        opcode: str,
        /,
        *operands: Instruction,
        shape: Shape | str | None = None,
        result_type: ElementType | str | None = None,
        name: str | None = None,
        **attributes: Any,
    ) -> Instruction:
        """Add an instruction. Attributes have their names in HLO text.

        Give `shape` where the operands do not determine it, or `result_type` where they
        determine all but that (convert, dot).
        """
        if opcode not in RULES:
            raise VerifyError(f"unknown opcode {opcode!r}{suggestion(opcode, RULES)}")
        given = parse_shape(shape) if isinstance(shape, str) else shape
        hint = given or (Shape(element_type(result_type)) if result_type else UNDECLARED)
        attributes = {
            k: tuple(v) if isinstance(v, list | range) else v for k, v in attributes.items()
        }
        location = self.origin.location if self.origin else None
        name = name or (self.origin.name if self.origin else f"{opcode}.{len(self.instructions)}")
        inferred = infer_shape(Instruction(name, opcode, hint, operands, attributes, location))
        if given is not None and given != inferred:
            raise VerifyError(f"%{name} ({opcode}): the result must be {inferred}, not {given}")
        return self._append(name, opcode, given or inferred, operands, attributes, location)

    def copy(
        self,
        op: Instruction,
        operands: Iterable[Instruction],
        shape: Shape | None = None,
        **changes: Any,
    ) -> Instruction:
        """Add an unchecked copy of an instruction from another computation."""
        attributes = {**op.attributes, **changes}
        attributes.pop("control-predecessors", None)
        return self._append(
            op.name, op.opcode, shape or op.shape, operands, attributes, op.location
        )

    def adopt(self, op: Instruction) -> Instruction:
        """Add an instruction whose operands are already here."""
        if (
            op.name in self._names
            or op.opcode == "parameter"
            or "control-predecessors" in op.attributes
        ):
            return self.copy(op, op.operands)
        self._names.add(op.name)
        self.instructions.append(op)
        return op

    def inline(self, callee: Computation, arguments: Sequence[Instruction]) -> Instruction:
        values = dict(zip(callee.parameters, arguments, strict=True))
        for op in callee.instructions:
            if op not in values:
                values[op] = self.copy(op, [values[operand] for operand in op.operands])
        return values[callee.root]

    def parameter(self, shape: Shape | str, name: str | None = None) -> Instruction:
        return self.op("parameter", shape=shape, name=name, number=self._parameters)

    def constant(self, value: Any, type: ElementType | str | None = None) -> Instruction:
        array = np.array(value) if type is None else np.array(value, element_type(type).dtype)
        array.flags.writeable = False
        return self.op("constant", shape=Shape(element_type(array.dtype), array.shape), value=array)

    def full(self, value: Any, shape: Shape) -> Instruction:
        return self.broadcast(self.constant(value, shape.type), shape.dims)

    def zeros(self, shape: Shape) -> Instruction:
        leaves = (self.full(0, s) if s.is_array else self.op("after-all") for s in shape.leaves())
        return self.pack(shape, leaves)

    def iota(self, type: ElementType, dims: Iterable[int], axis: int) -> Instruction:
        return self.op("iota", shape=Shape(type, tuple(dims)), iota_dimension=axis)

    def broadcast(
        self, x: Instruction, dims: Iterable[int], axes: Iterable[int] = ()
    ) -> Instruction:
        shape, axes = x.shape.with_dims(dims), tuple(axes)
        if axes == tuple(range(shape.rank)):
            return x
        return self.op("broadcast", x, shape=shape, dimensions=axes)

    def reshape(self, x: Instruction, dims: Iterable[int]) -> Instruction:
        shape = x.shape.with_dims(dims)
        return x if shape == x.shape else self.op("reshape", x, shape=shape)

    def transpose(self, x: Instruction, order: Iterable[int]) -> Instruction:
        order = tuple(order)
        return (
            x if order == tuple(range(x.shape.rank)) else self.op("transpose", x, dimensions=order)
        )

    def convert(self, x: Instruction, type: ElementType) -> Instruction:
        return x if x.shape.type is type else self.op("convert", x, result_type=type)

    def slice(self, x: Instruction, axis: int, start: int, limit: int) -> Instruction:
        """Slice a range of one dimension, and keep the whole of the others."""
        ranges = [(start, limit, 1) if d == axis else (0, n, 1) for d, n in enumerate(x.shape.dims)]
        return self.op("slice", x, slice=ranges)

    def compare(self, x: Instruction, direction: str, y: Instruction) -> Instruction:
        return self.op("compare", x, y, direction=direction)

    def element(self, x: Instruction, index: int) -> Instruction:
        if x.opcode == "tuple":
            return x.operands[index]
        return self.op("get-tuple-element", x, index=index)

    def leaves(self, x: Instruction) -> list[Instruction]:
        if not x.shape.is_tuple:
            return [x]
        return [
            leaf for i in range(len(x.shape.elements)) for leaf in self.leaves(self.element(x, i))
        ]

    def pack(self, shape: Shape, leaves: Iterable[Instruction]) -> Instruction:
        """Nest values in tuples, as `shape` is nested."""
        remaining = iter(leaves)
        if not shape.is_tuple:
            return next(remaining)
        return self.op("tuple", *[self.pack(element, remaining) for element in shape.elements])

    def one_or_tuple(self, values: Sequence[Instruction]) -> Instruction:
        return values[0] if len(values) == 1 else self.op("tuple", *values)

    def build(self, root: Instruction | None = None) -> Computation:
        """Return the computation so far. Its root is the last instruction unless one is given."""
        if not self.instructions:
            raise VerifyError(f"computation {self.name} has no instructions")
        return Computation(self.name, tuple(self.instructions), root or self.instructions[-1])

    def module(self, root: Instruction | None = None, **attributes: Any) -> Module:
        return Module.of(self.build(root), self.name, **attributes)


def scalar_computation(opcode: str, element: ElementType) -> Computation:
    """Return a computation that applies `opcode` to two scalars, as a reduce takes."""
    builder = Builder(f"{opcode}_{element}")
    builder.op(opcode, builder.parameter(Shape(element)), builder.parameter(Shape(element)))
    return builder.build()


def without_dead_code(
    computation: Computation, must_stay: Callable[[Instruction], bool] = has_effect
) -> Computation:
    """Drop the instructions, other than parameters, on which the root does not depend."""
    live = {computation.root, *computation.parameters}
    for op in reversed(computation.instructions):
        if op in live or must_stay(op):
            live.add(op)
            live.update(op.operands)
    if len(live) == len(computation.instructions):
        return computation
    return replace(
        computation, instructions=tuple(i for i in computation.instructions if i in live)
    )
