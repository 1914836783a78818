"""Writes shardings, in GSPMD's spelling and in Shardy's, and removes them."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ...ir import Builder, Instruction, Module
from ...ir.fields import read_fields
from ...ir.manual import TO_GLOBAL, TO_LOCAL, TO_OUTPUT, has_manual_region, is_marker
from ...ir.meshes import Mesh
from ...ir.rewrite import rewrite_module

SHARDY_KEY = "xla.sdy.sharding"
CONSTRAINTS = ("Sharding", "xla.sdy.FuncResultSharding")
Spec = tuple[tuple[str, ...], ...]
"""For each dimension, the axes of a mesh that split it, the major first."""


def frontend_attributes(fields: Mapping[str, str]) -> dict[str, Any]:
    text = ",".join(f"{name}={json.dumps(value)}" for name, value in fields.items())
    return {"frontend_attributes": f"{{{text}}}"} if fields else {}


def shardy_header(meshes: Mapping[str, Mesh]) -> dict[str, Any]:
    def written(mesh: Mesh) -> str:
        axes = ", ".join(f'"{name}"={size}' for name, size in mesh.axes)
        is_in_order = list(mesh.device_ids) == sorted(mesh.device_ids)
        return f"#sdy.mesh<[{axes}]{'' if is_in_order else f', device_ids={[*mesh.device_ids]}'}>"

    text = ", ".join(f"{name} = {written(mesh)}" for name, mesh in meshes.items())
    return {"frontend_attributes": f"{{xla.sdy.meshes={{{text}}}}}"}


def shardy_text(mesh: str, spec: Spec, open_dims: Collection[int] = ()) -> str:
    """Write a sharding in Shardy's spelling. Propagation may split an open dimension further."""
    dims = (
        ", ".join([*map(json.dumps, axes), *"?" * (n in open_dims)]) for n, axes in enumerate(spec)
    )
    return f"<@{mesh}, [{', '.join(f'{{{axes}}}' for axes in dims)}]>"


def per_value(texts: Sequence[str]) -> str:
    return f"#sdy.sharding_per_value<[{', '.join(texts)}]>"


def shardy_sharding(op: Instruction) -> str:
    return read_fields(op.attr("frontend_attributes")).get(SHARDY_KEY, "")


def is_annotation(op: Instruction) -> bool:
    """Say whether the op only states how its operands are sharded."""
    return op.attr("custom_call_target") in CONSTRAINTS or is_marker(op)


def is_annotated(op: Instruction) -> bool:
    return "sharding" in op.attributes or bool(shardy_sharding(op))


def manual_ops(module: Module) -> set[Instruction]:
    """Return the markers of manual regions, their ops, and the shardings of their inputs."""
    inside: set[Instruction] = set()
    for op in module.entry.walk():
        target = op.attr("custom_call_target")
        if target in TO_LOCAL or any(x in inside for x in op.operands):
            inside.update([] if target in TO_GLOBAL else [op])
    inside.update(x for op in [*inside] for callee in op.called for x in callee.walk())
    markers = list(filter(is_marker, module.entry.walk()))
    return {*inside, *markers, *(x for op in markers for x in op.operands if x.shardings)}


def stripped(op: Instruction) -> Instruction:
    """Return the instruction without its sharding, in either spelling."""
    dropped = ("sharding", "frontend_attributes") if shardy_sharding(op) else ("sharding",)
    return replace(op, attributes={k: v for k, v in op.attributes.items() if k not in dropped})


def without_shardings(module: Module, ops: Collection[Instruction]) -> Module:
    def plain(b: Builder, op: Instruction) -> Instruction | None:
        if b.origin not in ops:
            return None
        is_constraint = op.attr("custom_call_target") in CONSTRAINTS
        return op.operands[0] if is_constraint else b.adopt(stripped(op))

    return rewrite_module(module, plain)


def with_header(module: Module, without: Collection[str] = (), **changes: Any) -> Module:
    kept = {name: value for name, value in module.attributes.items() if name not in without}
    return replace(module, attributes=MappingProxyType(kept | changes))


def unsharded(module: Module) -> Module:
    """Return the module for one device. Manual regions stay, with everything else replicated."""
    annotated = set(filter(is_annotated, module.entry.walk()))
    plain = without_shardings(module, annotated - manual_ops(module))
    if has_manual_region(module):
        return plain
    return with_header(plain, ("num_partitions", "frontend_attributes", TO_OUTPUT))


def per_device(module: Module) -> Module:
    """Return the per-device program of the ops that lay inside a manual region."""
    plain = without_shardings(module, set(filter(is_annotated, module.entry.walk())))
    return with_header(plain, ("frontend_attributes", TO_OUTPUT))


def parameter_for(b: Builder, op: Instruction) -> Instruction:
    """Add a parameter that stands for a value, with its actual or likely sharding."""
    source = op
    while not is_annotated(source):
        alike = (x for x in source.operands if x.shape.is_array and x.shape.dims == op.shape.dims)
        if not (source := next(alike, None)):
            return b.parameter(op.shape, op.name)
    attributes: dict[str, Any] = {"sharding": source.attr("sharding")} if source.shardings else {}
    if text := shardy_sharding(source):
        one = text.replace("_per_value<[", "").replace("]>]>", "]>")
        attributes |= frontend_attributes({SHARDY_KEY: one})
    number = sum(x.opcode == "parameter" for x in b.instructions)
    return b.op("parameter", shape=op.shape, name=op.name, number=number, **attributes)
