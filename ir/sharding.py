"""The syntax of shardings, in XLA's spelling and in Shardy's."""

import math
import re
from typing import NamedTuple

import numpy as np

from .attributes import read_device_ids
from .module import Instruction, Module

_METADATA = re.compile(r'metadata=\{(?:[^{}"]|"(?:[^"\\]|\\.)*"|\{[^{}]*\})*\}')
_TILED = re.compile(r"devices=\[([\d,]+)\](?:<=(\[[\d,]+\](?:T\([\d,]+\))?)|([\d,]+))(.*)")


class Sharding(NamedTuple):
    """How one array is laid over devices."""

    kind: str
    """`tiled`, or the text of any other: `replicated`, `manual`, `maximaldevice=0`."""
    tiles: tuple[int, ...] = ()
    """The grid of devices: an axis per dimension of the array, then those named by `trailing`."""
    devices: tuple[int, ...] = ()
    trailing: tuple[str, ...] = ()


def read_shardings(text: str) -> list[Sharding]:
    """One sharding per leaf, or one for all of them. Raises ValueError on bad syntax."""
    compact = "".join(_METADATA.sub("", text).split())[1:-1]
    if not compact.startswith("{"):
        return [_read_one(compact)] if compact else []
    return [_read_one(leaf) for leaf in re.findall(r"\{((?:[^{}]|\{[^{}]*\})*)\}", compact)]


def _read_one(text: str) -> Sharding:
    if not text.startswith("devices"):
        if not text.startswith(("replicated", "manual", "maximal", "unknown", "unreduced", "mesh")):
            raise ValueError(f"unknown sharding {{{text}}}")
        return Sharding(text)
    tiled = _TILED.fullmatch(text)
    if not tiled:
        raise ValueError(f"cannot read the sharding {{{text}}}")
    tiles = tuple(map(int, tiled[1].split(",")))
    devices = tuple(read_device_ids(tiled[2] or tiled[3]).tolist())
    if math.prod(tiles) != len(devices) or len(set(devices)) != len(devices):
        raise ValueError(f"the sharding's {list(tiles)} tiles need as many distinct devices")
    named = re.search(r"last_tile_dims=\{(.*?)\}", tiled[4])
    replicated = ("replicated",) if "last_tile_dim_replicate" in tiled[4] else ()
    return Sharding("tiled", tiles, devices, tuple(named[1].split(",")) if named else replicated)


def shardy_manual_shardings(module: Module, op: Instruction, key: str) -> list[Sharding]:
    """A Shardy marker's `in_shardings` or `out_shardings`, over its manual axes alone."""
    attributes = str(op.attr("frontend_attributes")).replace('\\"', "'")
    meshes = str(module.attributes.get("frontend_attributes")).replace('"', "'").replace("\\", "")
    values = re.search(rf'xla\.sdy\.{key}="([^"]*)"', attributes)
    manual = re.search(r"manual_axes\{(.*?)\}", attributes)
    if not values or not manual or re.search(r"':\(", values[1]):
        raise ValueError(f"cannot read xla.sdy.{key}")
    shardings = []
    for mesh_name, dims in re.findall(r"<@([\w.]+), \[(.*?)\]", values[1]):
        mesh = re.search(
            rf"\b{re.escape(mesh_name)} = #sdy.mesh<\[(.*?)\](?:, device_ids=\[(.*?)\])?", meshes
        )
        if not mesh:
            raise ValueError(f"the module does not define the mesh {mesh_name}")
        sizes = {name: int(size) for name, size in re.findall(r"('[^']*')=(\d+)", mesh[1])}
        per_dim = [
            [axis for axis in re.findall(r"'[^']*'", dim) if axis in manual[1]]
            for dim in re.findall(r"\{(.*?)\}", dims)
        ]
        used = [axis for axes in per_dim for axis in axes]
        order = [list(sizes).index(axis) for axis in used + [a for a in sizes if a not in used]]
        ids = read_device_ids(mesh[2] or f"[{math.prod(sizes.values())}]")
        ids = np.transpose(ids.reshape(list(sizes.values())), order).ravel()
        tiles = [math.prod(sizes[axis] for axis in axes) for axes in per_dim]
        grid = (*tiles, ids.size // math.prod(tiles))
        shardings.append(Sharding("tiled", grid, tuple(ids.tolist()), ("replicated",)))
    return shardings


TO_LOCAL = ("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape")
TO_GLOBAL = ("SPMDShardToFullShape", "xla.sdy.LocalToGlobalShape")


def has_manual_region(module: Module) -> bool:
    """Whether part of a module of global arrays is written per device, as by shard_map."""
    return any(i.attr("custom_call_target") in TO_LOCAL + TO_GLOBAL for i in module.entry.walk())


def marker_shardings(module: Module, op: Instruction) -> list[Sharding]:
    """The sharding of each global array that enters or leaves a manual region at `op`."""
    target = op.attr("custom_call_target")
    if target.startswith("xla.sdy"):
        key = "in_shardings" if target in TO_LOCAL else "out_shardings"
        return shardy_manual_shardings(module, op, key) if op.operands else []
    annotated = op.operands[0] if target in TO_LOCAL else op
    return read_shardings(annotated.attr("sharding") or "{replicated}")
