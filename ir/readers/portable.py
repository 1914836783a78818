"""Rewrites a module so that it survives jaxlib's conversion to StableHLO, with a flat signature."""

import itertools
import re
from dataclasses import replace
from typing import Any

import numpy as np

from ..attributes import Alias
from ..builder import Builder, without_dead_code
from ..devices import is_sharded
from ..errors import UnsupportedError
from ..manual import TO_OUTPUT
from ..module import ENTRY_ATTRIBUTES, Computation, Instruction, Module
from ..ops.external import is_ignorable_effect
from ..rewrite import rewrite_module
from ..shapes import Shape
from ..types import element_type
from ..values import array_leaves, flatten

_HOST_TRANSFERS = frozenset(["infeed", "outfeed", "send", "recv"])
_SCHEDULING = frozenset(["backend_config", "control-predecessors", "metadata", "constrain_layout"])
_VARIADIC = frozenset(["all-reduce", "all-gather", "reduce-scatter", "collective-permute"])


def _refusal(op: Instruction, reason: str) -> UnsupportedError:
    return UnsupportedError(f"%{op.name} ({op.opcode}): {reason}", op.location)


def without_layouts(shape: Shape) -> Shape:
    return replace(shape, layout=None, elements=tuple(map(without_layouts, shape.elements)))


def _bitcast(b: Builder, op: Instruction, source: Shape) -> Instruction:
    if source.type.bits != op.shape.type.bits or source.size != op.shape.size:
        raise _refusal(op, "StableHLO has no bitcast between widths")
    x, order = b.transpose(op.operands[0], source.major_to_minor), op.shape.major_to_minor
    if source.type is not op.shape.type:
        x = b.op("bitcast-convert", x, result_type=op.shape.type)
    stored = b.reshape(x, [op.shape.dims[axis] for axis in order])
    return b.transpose(stored, np.argsort(order).tolist())


def _mulhi(b: Builder, op: Instruction) -> Instruction:
    element = op.shape.type
    if element.bits == 64:
        raise _refusal(op, "StableHLO has no mulhi")
    wide = element_type(f"{element.name[0]}64")
    product = b.op("multiply", *(b.convert(x, wide) for x in op.operands))
    high = b.op("shift-right-logical", product, b.full(element.bits, product.shape))
    return b.convert(high, element)


def _synchronous(b: Builder, start: Instruction, shape: Shape) -> Instruction:
    """Return the final result of an asynchronous op, computed at once."""
    while start.opcode == "async-update":
        start = start.operands[0]
    if start.opcode == "async-start":
        return b.inline(start.attr("calls"), start.operands)
    if not start.opcode.endswith("-start"):
        raise _refusal(start, "it carries an unfinished asynchronous op")
    return _respelled(b, replace(start, opcode=start.opcode.removesuffix("-start"), shape=shape))


def _respelled(b: Builder, op: Instruction) -> Instruction:
    if op.opcode in _HOST_TRANSFERS:
        raise _refusal(op, "it would wait for a transfer")
    if op.attr("custom_call_target") == "PadToStatic" and not op.operands[0].shape.is_dynamic:
        raise _refusal(op, "XLA pads only an array of dynamic size")
    if op.shape.type.name == "s1":
        raise _refusal(op, "StableHLO would take s1 for pred")
    if is_ignorable_effect(op):
        return b.pack(op.shape, (b.op("after-all") for _ in op.shape.leaves()))
    if op.opcode == "fusion":
        return b.inline(op.called[0], op.operands)
    if op.opcode == "copy" and op.shape.is_array and op.shardings:
        constraint = {"custom_call_target": "Sharding", "sharding": op.attr("sharding")}
        return b.op("custom-call", *op.operands, shape=without_layouts(op.shape), **constraint)
    if op.opcode in ("copy", "domain", "add-dependency"):
        return op.operands[0]
    if op.opcode == "bitcast":
        return _bitcast(b, op, (b.origin or op).operands[0].shape)
    if op.opcode == "mulhi":
        return _mulhi(b, op)
    if op.opcode.endswith("-done"):
        return _synchronous(b, op.operands[0], op.shape)
    if op.opcode == "constant" and op.shape.is_tuple:
        return b.pack(op.shape, map(b.constant, flatten(op.attr("value"))))
    dropped = _SCHEDULING - {"backend_config"} if op.opcode == "custom-call" else _SCHEDULING
    attributes = {name: value for name, value in op.attributes.items() if name not in dropped}
    if op.opcode == "while":
        attributes.pop("sharding", None)
    if "replica_groups" in attributes:  # The conversion loses the device ids of a mesh.
        attributes["replica_groups"] = tuple(attributes["replica_groups"])
    # A library writes its results in the layout that the call states.
    shape = op.shape if op.attr("operand_layout_constraints") else without_layouts(op.shape)
    op = replace(op, shape=shape, attributes=attributes)
    if op.opcode in _VARIADIC and op.shape.is_tuple:
        pairs = zip(op.operands, op.shape.elements, strict=True)
        return b.op("tuple", *(b.copy(op, [x], shape) for x, shape in pairs))
    return b.adopt(op)


def _array_paths(shape: Shape) -> list[tuple[int, ...]]:
    return [path for path, leaf in zip(shape.paths(), shape.leaves(), strict=True) if leaf.is_array]


def _flat_entry(entry: Computation) -> Computation:
    """Give the entry one parameter for each array, and a flat tuple as its result."""
    b, numbers = Builder("main"), itertools.count()

    def passed(parameter: Instruction) -> Instruction:
        if parameter.shape.is_array:  # A copy keeps its sharding.
            return b.copy(parameter, (), number=next(numbers))
        own: list[dict[str, Any]] = [{"sharding": s} for s in parameter.shardings]
        leaves = [
            b.op("parameter", shape=leaf, number=next(numbers), **sharding)
            if leaf.is_array
            else b.op("after-all")
            for leaf, sharding in zip(
                parameter.shape.leaves(), own or itertools.repeat({}), strict=False
            )
        ]
        return b.pack(parameter.shape, leaves)

    arguments = list(map(passed, entry.parameters))
    root = b.inline(entry, arguments)
    if root.shape.is_tuple and all(element.is_array for element in root.shape.elements):
        return b.build(root)
    arrays = [leaf for leaf in b.leaves(root) if leaf.shape.is_array]
    return b.build(b.one_or_tuple(arrays))


def _flat_aliases(module: Module) -> tuple[Alias, ...]:
    outputs = _array_paths(module.entry.root.shape)
    inputs = [
        (number, path)
        for number, parameter in enumerate(module.entry.parameters)
        for path in _array_paths(parameter.shape)
    ]
    return tuple(
        Alias((outputs.index(alias.output),), inputs.index((alias.parameter, alias.path)), ())
        for alias in module.attributes.get("input_output_alias", ())
        if alias.output in outputs
    )


def portable(module: Module) -> Module:
    for op in (*module.entry.parameters, module.entry.root):
        if op.shape.is_dynamic:
            raise _refusal(op, "an array of dynamic size cannot be passed in or out")
    if not array_leaves(module.entry.root.shape):
        raise _refusal(module.entry.root, "the result holds no array")
    plain = rewrite_module(module, _respelled, without_dead_code, ENTRY_ATTRIBUTES)
    entry = _flat_entry(plain.entry)
    attributes = dict(plain.attributes)
    # As for JAX, a result that has no sharding gets the one that propagation gives it.
    allowed = str(module.attributes.get(TO_OUTPUT, "false" if entry.root.shardings else "true"))
    if is_sharded(module) and "false" not in allowed.lower():
        attributes[TO_OUTPUT] = "{true}"
    if aliases := _flat_aliases(module):
        attributes["input_output_alias"] = tuple(
            alias if entry.root.shape.is_tuple else alias._replace(output=()) for alias in aliases
        )
    donors = re.findall(r"\((\d+), \{\}\)", module.attributes.get("buffer_donor", ""))
    parameters = module.entry.parameters
    if donors and all(x.shape.is_array for x in parameters):
        kept = (f"({n}, {{}})" for n in donors if int(n) < len(parameters))
        attributes["buffer_donor"] = f"{{ {', '.join(kept)} }}"
    return Module.of(entry, module.name, **attributes)


def flat_arguments(args: Any) -> list[Any]:
    return [np.asarray(leaf) for leaf in flatten(tuple(args)) if leaf is not None]


def nested_result(shape: Shape, arrays: list[Any]) -> Any:
    if len(arrays) != len(array_leaves(shape)):
        return tuple(arrays)  # The verdict says what is missing.
    remaining = iter(arrays)
    return shape.nest(next(remaining) if leaf.is_array else None for leaf in shape.leaves())
