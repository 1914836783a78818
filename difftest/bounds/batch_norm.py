"""Bounds for batch normalisation, by running its formulas."""

import math
from dataclasses import replace
from functools import reduce
from typing import Any

from ...ir import Builder, Computation, Instruction, Module, Shape
from ...ir.builder import scalar_computation
from ...ir.types import F32, ElementType
from ...ir.values import flatten
from .interpreter import IntervalInterpreter, bounds
from .interval import Value, hull, of, simplest, working_type


class _Formulas:
    """Arithmetic in one type, which broadcasts a vector of features as needed."""

    def __init__(self, op: Instruction, element: ElementType) -> None:
        self.b, self.op, self.element = Builder("batch_norm"), op, element
        self.dims, self.feature = op.operands[0].shape.dims, op.attr("feature_index")
        self.others = [axis for axis in range(len(self.dims)) if axis != self.feature]
        self.operands = [self.b.convert(self.b.parameter(x.shape), element) for x in op.operands]
        self.count = self.number(math.prod(self.dims[axis] for axis in self.others))
        self.epsilon = self.number(F32.dtype.type(op.attr("epsilon")))

    def number(self, value: Any) -> Instruction:
        return self.b.full(value, Shape(self.element, (self.dims[self.feature],)))

    def __call__(self, opcode: str, *operands: Instruction) -> Instruction:
        if len({x.shape.rank for x in operands}) > 1:
            operands = tuple(
                self.b.broadcast(x, self.dims, [self.feature]) if x.shape.rank == 1 else x
                for x in operands
            )
        return self.b.op(opcode, *operands)

    def total(self, x: Instruction) -> Instruction:
        zero, add = self.b.constant(0, self.element), scalar_computation("add", self.element)
        return self.b.op("reduce", x, zero, dimensions=self.others, to_apply=add)

    def mean(self, x: Instruction) -> Instruction:
        return self("divide", self.total(x), self.count)

    def finish(self, *results: Instruction) -> Computation:
        given = self.op.operands[0].shape.type
        return self.b.build(self.b.pack(self.op.shape, (self.b.convert(x, given) for x in results)))


def _as_documented(op: Instruction) -> Computation:
    """Run the documented formulas, in f32 or wider."""
    f = _Formulas(op, working_type(op.operands[0].shape.type))
    x, scale, *rest = f.operands
    if op.opcode == "batch-norm-training":
        mean = f.mean(x)
        centred = f("subtract", x, mean)
        variance = f.mean(f("multiply", centred, centred))
    else:
        mean, variance = rest[:2] if op.opcode == "batch-norm-grad" else rest[1:]
        centred = f("subtract", x, mean)
    deviation = f("sqrt", f("add", variance, f.epsilon))
    normalized = f("divide", centred, deviation)
    if op.opcode != "batch-norm-grad":
        return f.finish(f("add", f("multiply", normalized, scale), rest[0]), mean, variance)
    gradient, weighted = rest[2], f("multiply", rest[2], normalized)
    shifted = f("subtract", gradient, f.mean(gradient))
    inner = f("subtract", shifted, f("multiply", normalized, f.mean(weighted)))
    result = f("multiply", inner, f("divide", scale, deviation))
    return f.finish(result, f.total(weighted), f.total(gradient))


def _as_compilers_regroup_it(op: Instruction) -> Computation:
    """Run the formulas in the operand's own type, with one pass over the data."""
    f = _Formulas(op, op.operands[0].shape.type)
    x, scale, *rest = f.operands
    if op.opcode == "batch-norm-inference":
        offset, mean, variance = rest
        slope = f("multiply", scale, f("rsqrt", f("add", variance, f.epsilon)))
        intercept = f("subtract", offset, f("multiply", mean, slope))
        return f.finish(f("add", f("multiply", x, slope), intercept))
    if op.opcode == "batch-norm-training":
        mean = f.mean(x)
        variance = f("subtract", f.mean(f("multiply", x, x)), f("multiply", mean, mean))
        inverse = f("rsqrt", f("add", variance, f.epsilon))
        normalized = f("multiply", f("subtract", x, mean), inverse)
        return f.finish(f("add", f("multiply", normalized, scale), rest[0]), mean, variance)
    mean, variance, gradient = rest
    centred, padded = f("subtract", x, mean), f("add", variance, f.epsilon)
    moment, inverse = f.total(f("multiply", gradient, centred)), f("rsqrt", padded)
    shifted = f("subtract", f("multiply", gradient, f.count), f.total(gradient))
    inner = f("subtract", shifted, f("divide", f("multiply", centred, moment), padded))
    factor = f("divide", f("multiply", scale, inverse), f.count)
    return f.finish(f("multiply", inner, factor), f("multiply", moment, inverse), f.total(gradient))


@bounds("batch-norm-inference batch-norm-training batch-norm-grad")
def _batch_norm(run: IntervalInterpreter, op: Instruction, *operands: Value) -> Any:
    """Rounding outward admits the exact result as well as the one rounded at every step."""
    profile, outcomes = replace(run.profile, rounds_each_op=False), []
    for formulas in [_as_documented, *[_as_compilers_regroup_it] * profile.rewrites_algebra]:
        module = Module.of(formulas(op))
        outcomes.append(
            flatten(IntervalInterpreter(module, profile=profile).call(module.entry, operands))
        )
    return op.shape.nest(
        simplest(reduce(hull, map(of, leaves))) for leaves in zip(*outcomes, strict=True)
    )
