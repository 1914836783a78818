"""Gives a module smaller arrays or fewer devices, for the reducer."""

from dataclasses import replace
from typing import Any

from ...ir import Builder, Instruction, Module, Shape, VerifyError
from ...ir.module import ENTRY_ATTRIBUTES
from ...ir.ops import infer_shape
from ...ir.rewrite import rewrite_module


def sizes_in(module: Module) -> list[int]:
    leaves = (leaf for op in module.entry.walk() for leaf in op.shape.leaves())
    return sorted({size for leaf in leaves for size in leaf.dims if size > 1}, reverse=True)


def cropped(value: Any, shape: Shape) -> Any:
    if shape.is_tuple:
        return tuple(map(cropped, value, shape.elements))
    return value if value is None else value[(*map(slice, shape.dims), ...)]


def resized(module: Module, old: int, new: int) -> Module:
    """Return the module with other sizes, or raise VerifyError if they no longer fit together."""

    def smaller(shape: Shape) -> Shape:
        return Shape(
            shape.type,
            tuple(new if n == old else n for n in shape.dims),
            tuple(map(smaller, shape.elements)),
            shape.layout,
            shape.dynamic,
        )

    def rewrite(b: Builder, op: Instruction) -> Instruction:
        shape, attributes = smaller(op.shape), dict(op.attributes)
        dims = op.operands[0].shape.dims if op.operands else ()
        if op.opcode == "constant":
            attributes["value"] = cropped(op.attr("value"), shape)
        elif op.opcode == "reshape" and shape.size != op.operands[0].shape.size:
            shape = replace(shape, dims=(op.operands[0].shape.size,)) if shape.rank == 1 else shape
        elif op.opcode == "slice":
            limits = [
                min(limit, size) for (_, limit, _), size in zip(op.attr("slice"), dims, strict=True)
            ]
            attributes["slice"] = tuple(
                (min(r[0], max(end - 1, 0)), end, r[2])
                for r, end in zip(op.attr("slice"), limits, strict=True)
            )
        for name in attributes.keys() & {"dynamic_slice_sizes", "slice_sizes"}:
            attributes[name] = tuple(map(min, attributes[name], dims))
        draft = Instruction(op.name, op.opcode, shape, op.operands, attributes)
        inferred = infer_shape(draft)
        marked = replace(inferred, dynamic=shape.dynamic) if shape.dynamic else inferred
        return b.copy(draft, op.operands, marked)

    return rewrite_module(module, rewrite, without=ENTRY_ATTRIBUTES)


def on_fewer_devices(module: Module, count: int) -> Module:
    """Return the module for its first `count` devices, or raise VerifyError if that is invalid."""
    if module.replica_count > 1 and module.num_partitions > 1:
        raise VerifyError("the ids of a grid of devices would change")

    def rewrite(b: Builder, op: Instruction) -> Instruction:
        attributes = dict(op.attributes)
        if groups := op.attr("replica_groups"):
            kept = (tuple(n for n in group if n < count) for group in groups)
            attributes["replica_groups"] = tuple(filter(None, kept))
        if pairs := op.attr("source_target_pairs"):
            attributes["source_target_pairs"] = tuple(pair for pair in pairs if max(pair) < count)
        draft = Instruction(op.name, op.opcode, op.shape, op.operands, attributes)
        return b.copy(draft, op.operands, infer_shape(draft))

    fewer = rewrite_module(module, rewrite, without=ENTRY_ATTRIBUTES)
    axis = "num_partitions" if module.num_partitions > 1 else "replica_count"
    return Module.of(fewer.entry, module.name, **{**fewer.attributes, axis: count})
