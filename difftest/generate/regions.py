"""Draws a manual region, as `shard_map` makes one."""

import math
from collections.abc import Sequence
from typing import Any

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.builder import scalar_computation
from ...ir.manual import SHARDY_BODY, TO_GLOBAL, TO_LOCAL
from ...ir.meshes import Mesh
from ...ir.sharding import Kind, Sharding
from ..transform.shardings import Spec, frontend_attributes, per_value, shardy_text
from .choices import grouped
from .draft import Draft
from .meshes import MESH_NAMES, Meshes, constrained
from .movement import with_size
from .reducers import monoid_for

_MOST = 512
_COLLECTIVES = (
    None,
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "collective-permute",
    "partition-id",
)


def _parts(mesh: Mesh, spec: Spec) -> list[int]:
    return [math.prod(dict(mesh.axes)[axis] for axis in axes) for axes in spec]


def _along(d: Draft, opcode: str, x: Instruction, groups: list[list[int]]) -> Instruction | None:
    """A collective among the devices along some axes, if there is one of this kind for `x`."""
    b, count, dims = d.b, len(groups[0]), x.shape.dims
    if opcode == "partition-id":
        return b.op("add", x, d.fitted(b.op(opcode), x.shape))
    d.swarm.channels += 1
    given: dict[str, Any] = {"channel_id": d.swarm.channels}
    if opcode == "collective-permute":
        moves = list(enumerate(d.shuffled(range(count))))[d.below(2) :]
        pairs = tuple((group[source], group[to]) for group in groups for source, to in moves)
        return b.op(opcode, x, source_target_pairs=pairs, **given) if pairs else None
    given["replica_groups"] = tuple(map(tuple, groups))
    given |= {} if opcode == "all-to-all" else {"use_global_device_ids": True}
    if "reduce" in opcode:
        given["to_apply"] = scalar_computation(monoid_for(d, x.shape.type), x.shape.type)
    if opcode == "all-reduce":
        return b.op(opcode, x, **given)
    if not (axes := [n for n, size in enumerate(dims) if "gather" in opcode or size % count == 0]):
        return None
    axis = d.pick(axes)
    size = {"all-gather": dims[axis] * count, "reduce-scatter": dims[axis] // count}
    shape = with_size(x.shape, axis, size.get(opcode, dims[axis]))
    return b.op(opcode, x, dimensions=[axis], shape=shape, **given)


def _body(
    d: Draft, name: str, shapes: Sequence[Shape], mesh: Mesh, manual: list[str], varying: set[str]
) -> Computation:
    """Adds steps, and leaves in `varying` the axes along which devices' results may differ."""
    inner, is_whole = d.inner(name, may_communicate=False), len(manual) == len(mesh.axes)
    arguments = [inner.b.parameter(shape) for shape in shapes]
    inner.keep(*arguments)
    inner.steps((0, 1, 1, 2))
    x = inner.pool[-1]
    for _ in range(d.pick([1, 1, 2])):
        # XLA has only the reductions where some axes are left to the partitioner.
        opcode = d.pick(_COLLECTIVES if is_whole else _COLLECTIVES[:2])
        axes = d.shuffled(manual)[: 1 + d.below(len(manual))]
        groups = mesh.grid([axes]).T.tolist()
        fits = 0 < x.shape.size * len(groups[0]) <= d.swarm.scope.max_elements
        if opcode and fits and (moved := _along(inner, opcode, x, groups)):
            x = moved
            varying.update(manual if opcode == "partition-id" else axes)
            varying.difference_update(axes if opcode in ("all-reduce", "all-gather") else ())
    return inner.finish(x)


def _shardy_marker(target: str, key: str, specs: Sequence[Spec], manual: list[str]) -> Any:
    axes = ", ".join(f'"{name}"' for name in manual)
    fields = {
        f"xla.sdy.{key}_shardings": per_value([shardy_text(MESH_NAMES[0], s) for s in specs]),
        "xla.sdy.manual_axes": f"#sdy<manual_axes{{{axes}}}>",
    }
    marker = {"custom_call_target": target, "custom_call_has_side_effect": True}
    return marker | frontend_attributes(fields)


def _entered(
    b: Builder, meshes: Meshes, arrays: Sequence[Instruction], specs: list[Spec], manual: list[str]
) -> list[Instruction]:
    shapes = [
        Shape(x.shape.type, tuple(map(int.__floordiv__, x.shape.dims, _parts(meshes.first, spec))))
        for x, spec in zip(arrays, specs, strict=True)
    ]
    if meshes.is_shardy:
        marker = _shardy_marker(TO_LOCAL[1], "in", specs, manual)
        return b.leaves(b.op("custom-call", *arrays, shape=Shape.one_or_tuple(shapes), **marker))
    marker = {"custom_call_target": TO_LOCAL[0], "sharding": Sharding(Kind.MANUAL)}
    placed = [
        constrained(b, x, meshes.attributes(MESH_NAMES[0], spec))
        for x, spec in zip(arrays, specs, strict=True)
    ]
    return [b.op("custom-call", x, shape=s, **marker) for x, s in zip(placed, shapes, strict=True)]


def _left(b: Builder, meshes: Meshes, x: Instruction, spec: Spec, manual: list[str]) -> Instruction:
    shape = Shape(x.shape.type, tuple(map(int.__mul__, x.shape.dims, _parts(meshes.first, spec))))
    if meshes.is_shardy:
        marker = _shardy_marker(TO_GLOBAL[1], "out", [spec], manual)
    else:
        marker = {"custom_call_target": TO_GLOBAL[0], **meshes.attributes(MESH_NAMES[0], spec)}
        x = constrained(b, x, {"sharding": Sharding(Kind.MANUAL)})
    return b.op("custom-call", x, shape=shape, **marker)


@grouped
def manual_region(d: Draft, meshes: Meshes) -> None:
    """The region's result is declared replicated only along the axes where it really is."""
    b, mesh = d.b, meshes.first
    axes = list(mesh.axes)
    if meshes.is_shardy and axes[1:] and d.chance(0.2):
        axes.pop(d.below(len(axes)))
    manual = [name for name, _ in axes]
    arrays = [d.operand(rank=1, most=_MOST) for _ in range(d.pick([1, 1, 2]))]
    specs = [meshes.spec(axes, x.shape.dims, is_even=True) for x in arrays]
    length, local = len(b.instructions), _entered(b, meshes, arrays, specs, manual)
    varying = {axis for spec in specs for own in spec for axis in own}
    name = SHARDY_BODY if meshes.is_shardy else "shmap_body"
    body = _body(d, name, [x.shape for x in local], mesh, manual, varying)
    shape, spec = body.root.shape, [[] for _ in body.root.shape.dims]
    size = shape.size * math.prod(dict(axes)[axis] for axis in varying)
    if (varying and not spec) or size > d.swarm.scope.max_elements:
        return b.rewind(length)
    for axis in d.shuffled(sorted(varying)):
        d.pick(spec).append(axis)
    kept = frontend_attributes({"inlineable": "false"} if meshes.is_shardy else {})
    result = b.op("call", *local, to_apply=body, **kept)
    return d.keep(_left(b, meshes, result, tuple(map(tuple, spec)), manual))
