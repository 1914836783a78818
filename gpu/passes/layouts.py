"""Gives the entry's arrays the order that their layouts ask for. Everything inside is row-major."""

from dataclasses import replace

from ...ir import Builder, Instruction, Module, Shape
from ...ir.rewrite import rewrite_computation
from .dynamic import is_dynamic
from .inline import inverse


def _physical(shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(map(_physical, shape.elements))
    return shape.with_dims(shape.dims[axis] for axis in shape.major_to_minor)


def assign_layouts(module: Module, source: Module) -> Module:
    parameters, result = source.entry_shapes
    leaves = Shape.tuple_of([*parameters, result]).leaves()
    if is_dynamic(source) or all(leaf.major_to_minor == tuple(range(leaf.rank)) for leaf in leaves):
        return module

    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        value = None
        if op.opcode == "parameter":
            shape = parameters[op.attr("number")]
            stored = b.leaves(b.op("parameter", shape=_physical(shape), number=op.attr("number")))
            pairs = zip(stored, shape.leaves(), strict=True)
            value = b.pack(
                shape, (b.transpose(x, inverse(leaf.major_to_minor)) for x, leaf in pairs)
            )
        if b.origin is module.entry.root:
            value = value or b.adopt(op)
            pairs = zip(b.leaves(value), result.leaves(), strict=True)
            roots.append(b.pack(result, (b.transpose(x, leaf.major_to_minor) for x, leaf in pairs)))
        return value

    roots: list[Instruction] = []
    entry = rewrite_computation(module.entry, rewrite)
    return module.with_entry(replace(entry, root=roots[0]), without=["entry_computation_layout"])
