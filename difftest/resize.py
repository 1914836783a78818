"""Makes one size smaller wherever it appears in a module, for shrinking."""

from typing import Any

from ..ir import Builder, Instruction, Module, Shape
from ..ir.module import ENTRY_ATTRIBUTES
from ..ir.ops import infer_shape
from ..ir.rewrite import rewrite_module


def sizes_in(module: Module) -> list[int]:
    leaves = (leaf for op in module.entry.walk() for leaf in op.shape.leaves())
    return sorted({size for leaf in leaves for size in leaf.dims if size > 1}, reverse=True)


def cropped(value: Any, shape: Shape) -> Any:
    if shape.is_tuple:
        return tuple(map(cropped, value, shape.elements))
    return value if value is None else value[(*map(slice, shape.dims), ...)]


def resized(module: Module, old: int, new: int) -> Module:
    """Raises VerifyError where the sizes then no longer fit together."""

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
            shape = shape.with_dims([op.operands[0].shape.size]) if shape.rank == 1 else shape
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
        return b.copy(draft, op.operands, infer_shape(draft))

    return rewrite_module(module, rewrite, without=ENTRY_ATTRIBUTES)
