"""Edits to a module's shardings and meshes, for shrinking."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Module, VerifyError
from ...ir.devices import is_sharded
from ...ir.manual import SHARDY_BODY, TO_GLOBAL, TO_LOCAL, has_manual_region, shardy_meshes
from ...ir.meshes import Mesh
from ...ir.ops import RULES
from ...ir.rewrite import rewrite_module
from ...ir.sharding import Kind, Sharding
from ..transform.runs import Run
from ..transform.shardings import (
    SHARDY_KEY,
    frontend_attributes,
    is_annotated,
    manual_ops,
    shardy_header,
    shardy_sharding,
    stripped,
    unsharded,
    with_header,
    without_shardings,
)

Change = Callable[[], Module]
_AXIS = re.compile(r'"\w+"(?::\(\d+\)\d+)?|\?')


def _is_of_body(op: Instruction) -> bool:
    call = op.operands[0] if op.opcode == "get-tuple-element" else op
    return call.opcode == "call" and call.called[0].name.startswith(SHARDY_BODY)


def has_whole_regions(module: Module) -> bool:
    """Say whether per-device values stay between the markers, and all others stay outside.

    An edit that breaks this leaves a module with no meaning, on which any compiler may fail.
    """
    if not has_manual_region(module):
        return True
    local: set[Instruction] = set()
    passed: set[Instruction] = set()
    for op in module.entry.instructions:
        target, operands = op.attr("custom_call_target"), set(op.operands)
        inside = [op, *(x for callee in op.called for x in callee.walk())]
        holds_region = any(x.attr("custom_call_target") in TO_LOCAL for x in inside[1:])
        is_collective = any(RULES[x.opcode].family == "collective" for x in inside)
        if target in TO_LOCAL:
            local.add(op)
            if operands & local:
                return False
        elif target in TO_GLOBAL:
            passed.add(op)
            if not operands <= local or (
                target == TO_GLOBAL[1] and not all(map(_is_of_body, operands))
            ):
                return False
        elif operands & local or (is_collective and not holds_region):
            local.add(op)
            if operands & passed:
                return False
        elif op.opcode == "parameter" or operands & passed:
            passed.add(op)
    return module.entry.root not in local


def _changed(module: Module, change: Callable[[Instruction], Instruction]) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        return b.adopt(change(op)) if is_annotated(op) else None

    return rewrite_module(module, rewrite)


def _given(module: Module, target: Instruction, attributes: Mapping[str, Any]) -> Module:
    def rewrite(b: Builder, op: Instruction) -> Instruction | None:
        if b.origin is not target:
            return None
        kept = {k: v for k, v in stripped(op).attributes.items() if k != "backend_config"}
        return b.adopt(replace(op, attributes={**kept, **attributes}))

    return rewrite_module(module, rewrite)


# GSPMD's spelling


def _grid(sharding: Sharding) -> Any:
    """Return the sharding's grid of devices, whose last axis runs over the copies of a tile."""
    grid = np.reshape(sharding.devices, sharding.tiles)
    return grid if sharding.trailing else grid[..., None]


def _of_grid(grid: Any) -> Sharding:
    if grid.shape[-1] == grid.size:
        return Sharding()
    if grid.shape[-1] == 1:
        return Sharding.tiled(grid[..., 0])
    return Sharding.tiled(np.sort(grid), [Kind.REPLICATED])


def _is_plain(sharding: Sharding) -> bool:
    return bool(sharding.tiles) and sharding.trailing in ((), (Kind.REPLICATED,))


def _within(sharding: Sharding, devices: Sequence[int]) -> Sharding:
    """Restrict a sharding to these devices, which are renumbered in this order."""
    if sharding.kind is Kind.TUPLE:
        return Sharding(Kind.TUPLE, elements=tuple(_within(s, devices) for s in sharding.elements))
    if sharding.kind is Kind.REPLICATED:
        return sharding
    if sharding.kind is Kind.MAXIMAL and sharding.devices[0] in devices:
        return Sharding(Kind.MAXIMAL, devices=(devices.index(sharding.devices[0]),))
    if _is_plain(sharding):
        grid = _grid(sharding)
        places = np.argwhere(np.isin(grid, devices))[:, :-1]
        own = grid[np.ix_(*map(np.unique, places.T))]
        counts = np.isin(own, devices).sum(-1)
        if counts.min() == counts.max():
            numbers = [devices.index(device) for device in own.ravel() if device in devices]
            return _of_grid(np.reshape(numbers, (*counts.shape, -1)))
    raise VerifyError("these devices do not make a grid")


def _on_devices(module: Module, devices: Sequence[int]) -> Module:
    def change(op: Instruction) -> Instruction:
        own = tuple(_within(sharding, devices) for sharding in op.shardings)
        sharding = Sharding(Kind.TUPLE, elements=own) if op.shape.is_tuple else own[0]
        return replace(op, attributes={**op.attributes, "sharding": sharding})

    return with_header(_changed(module, change), num_partitions=len(devices))


def _device_subsets(module: Module) -> Iterator[Change]:
    shardings = dict.fromkeys(s for op in module.entry.walk() for s in op.shardings if _is_plain(s))
    subsets = {
        tuple(sorted(np.take(grid, range(count), axis).ravel().tolist()))
        for grid in map(_grid, shardings)
        for axis, size in enumerate(grid.shape)
        for count in {1, 2, size // 2, size - 1} & {*range(1, size)}
    }
    for devices in sorted((s for s in subsets if s[1:]), key=lambda s: (len(s), s)):
        yield partial(_on_devices, module, devices)
    for first in list(shardings)[:1]:
        yield partial(_on_devices, module, first.devices)


def _simpler_grids(sharding: Sharding) -> Iterator[Sharding]:
    grid = _grid(sharding)
    for axis in (axis for axis, parts in enumerate(grid.shape[:-1]) if parts > 1):
        sizes = [1 if n == axis else parts for n, parts in enumerate(grid.shape[:-1])]
        yield _of_grid(np.moveaxis(grid, axis, -2).reshape(*sizes, -1))
    yield _of_grid(np.sort(grid, None).reshape(grid.shape))


# Shardy's spelling


def _with_meshes(module: Module, meshes: Mapping[str, Mesh]) -> Module:
    """Change the meshes. Axes of size 1 are dropped, as are the GSPMD shardings that JAX writes
    beside Shardy's.
    """
    kept = {
        name: mesh._replace(axes=tuple(axis for axis in mesh.axes if axis[1] > 1))
        for name, mesh in meshes.items()
    }

    def change(op: Instruction) -> Instruction:
        text = shardy_sharding(op)
        for name, mesh in meshes.items():
            for axis in (axis for axis, size in mesh.axes if size == 1 and f"@{name}," in text):
                text = _without(text, text.find(f'"{axis}"'), len(axis) + 2)
        given = frontend_attributes({SHARDY_KEY: text} if text else {})
        return replace(op, attributes={**stripped(op).attributes, **given})

    count = math.prod(dict(next(iter(meshes.values())).axes).values())
    return with_header(_changed(module, change), num_partitions=count, **shardy_header(kept))


def _without(text: str, start: int, length: int) -> str:
    """Remove one item of a list."""
    if start < 0:
        return text
    before, after = text[:start], text[start + length :]
    return before + after[2:] if after.startswith(", ") else before.removesuffix(", ") + after


def _divided(mesh: Mesh, axis: str, factor: int) -> Mesh:
    return Mesh(tuple((name, size // factor if name == axis else size) for name, size in mesh.axes))


def _simpler_meshes(module: Module) -> Iterator[Change]:
    texts = "".join(map(shardy_sharding, module.entry.walk()))
    used = {name: mesh for name, mesh in shardy_meshes(module).items() if f"@{name}," in texts}
    if not used:
        return
    (first, mesh), *others = used.items()
    for axis, size in mesh.axes:
        for factor in (n for n in range(size, 1, -1) if size % n == 0):
            smaller = {first: _divided(mesh, axis, factor)}
            for name, other in others:
                if fitting := [own for own, parts in other.axes if parts % factor == 0]:
                    smaller[name] = _divided(other, fitting[0], factor)
            if len(smaller) == len(used) and factor < module.num_partitions:
                yield partial(_with_meshes, module, smaller)
    yield partial(_with_meshes, module, {name: Mesh(mesh.axes) for name, mesh in used.items()})
    yield partial(_with_meshes, module, used)


def _simpler_shardings(module: Module, op: Instruction) -> Iterator[Change]:
    if text := shardy_sharding(op):
        for found in _AXIS.finditer(text):
            simpler = {SHARDY_KEY: _without(text, found.start(), len(found[0]))}
            yield partial(_given, module, op, frontend_attributes(simpler))
    elif op.shape.is_array and _is_plain(own := op.shardings[0]):
        for sharding in (*_simpler_grids(own), own):
            yield partial(_given, module, op, {"sharding": sharding})


def _attempts(run: Run, changes: Iterator[Change]) -> Iterator[Callable[[], Run]]:
    for change in changes if len(run.device_args) == 1 and is_sharded(run.module) else ():
        yield lambda change=change: replace(run, module=change())


def _annotated(module: Module) -> list[Instruction]:
    regions = manual_ops(module)
    return [op for op in module.entry.walk() if is_annotated(op) and op not in regions]


def fewer_shardings(run: Run, halves: Callable[..., Any]) -> Iterator[Callable[[], Run]]:
    """Remove shardings, all of them first, so that they remain only if the fault needs them."""

    def changes() -> Iterator[Change]:
        yield partial(unsharded, run.module)
        for chunk in halves(_annotated(run.module)):
            yield partial(without_shardings, run.module, chunk)

    return _attempts(run, changes())


def simpler_shardings(run: Run) -> Iterator[Callable[[], Run]]:
    """Try fewer devices in their usual order, and then fewer splits of each array."""

    def changes() -> Iterator[Change]:
        module = run.module
        if not has_manual_region(module):
            yield from (_simpler_meshes if shardy_meshes(module) else _device_subsets)(module)
        for op in _annotated(module):
            yield from _simpler_shardings(module, op)

    return _attempts(run, changes())
