"""Shardings, in XLA's spellings and in Shardy's. Each executor works out what a device holds."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any

import numpy as np

from .meshes import Axis, Mesh, listed, number, read_axes, read_device_ids, read_mesh
from .scanner import Scanner

_WORD = re.compile(r"[a-z_]+")
_PRIORITY = re.compile(r"p\d+")
_REDUCTION = re.compile(r"=\s*(?:max|min|sum)?")


class Kind(StrEnum):
    TILED = auto()
    REPLICATED = auto()
    MAXIMAL = auto()
    """The whole value is on one device."""
    MANUAL = auto()
    UNREDUCED = auto()
    UNKNOWN = auto()
    TUPLE = auto()


@dataclass(frozen=True)
class Sharding:
    """How a value is laid over devices. `str` gives the text that it was read from, or XLA's."""

    kind: Kind = Kind.REPLICATED
    tiles: tuple[int, ...] = ()
    """The grid of devices: an axis per dimension of the array, then one for each of `trailing`."""
    devices: tuple[int, ...] = ()
    trailing: tuple[Kind, ...] = ()
    elements: tuple["Sharding", ...] = ()
    """For a tuple, the sharding of each leaf."""
    text: str = field(default="", compare=False, repr=False)

    @staticmethod
    def tiled(grid: Any, trailing: Sequence[Kind] = ()) -> "Sharding":
        """Make a tiled sharding from an array of device ids."""
        devices = tuple(np.ravel(grid).tolist())
        if not devices or len(set(devices)) < len(devices) or len(trailing) > np.ndim(grid):
            raise ValueError(f"the sharding's {list(np.shape(grid))} tiles need distinct devices")
        return Sharding(Kind.TILED, np.shape(grid), devices, tuple(trailing))

    @staticmethod
    def over(
        mesh: Mesh,
        dims: Sequence[Sequence[Axis | str]],
        others: Mapping[Kind, Sequence[Axis | str]] | None = None,
    ) -> "Sharding":
        """Make a sharding from the mesh axes of each dimension, and any manual or unreduced."""
        if not mesh.axes:
            return (
                Sharding(Kind.MAXIMAL, devices=mesh.device_ids) if mesh.device_ids else Sharding()
            )
        others = others or {}
        grid, trailing = mesh.grid([*dims, *others.values()]), [*others, Kind.REPLICATED]
        if grid.shape[-1] == grid.size:
            return Sharding()
        if grid.shape[-1] == 1:
            return Sharding.tiled(grid[..., 0], trailing[:-1])
        return Sharding.tiled(grid, trailing)

    def __str__(self) -> str:
        if self.text:
            return self.text
        tiles, devices = (",".join(map(str, ns)) for ns in (self.tiles, self.devices))
        last = f" last_tile_dims={{{', '.join(self.trailing)}}}" if self.trailing else ""
        if self.trailing == (Kind.REPLICATED,):
            last = " last_tile_dim_replicate"
        special = {
            Kind.TUPLE: ", ".join(map(str, self.elements)),
            Kind.MAXIMAL: f"maximal device={devices}",
            Kind.TILED: f"devices=[{tiles}]{devices}{last}",
        }
        return f"{{{special.get(self.kind, self.kind)}}}"


@lru_cache(maxsize=4096)
def read_sharding(text: str) -> Sharding:
    """Read XLA's spelling. A ParseError or ValueError from here has no place in a file."""
    scanner = Scanner(text, "sharding")
    if text[1:].lstrip()[:1] in ("{", "}"):
        found = Sharding(Kind.TUPLE, elements=tuple(listed(scanner, "{}", _leaf)))
    else:
        found = _leaf(scanner)
    return replace(found, text=text)


def _leaf(scanner: Scanner) -> Sharding:
    scanner.expect("{")
    if scanner.accept("mesh"):
        return _over_mesh(scanner, read_mesh(scanner), "}")
    kind, tiles, devices, trailing = Kind.MAXIMAL, [], [], []
    while not scanner.accept("}"):
        word = (scanner.match(_WORD) or scanner.fail_expected("a sharding"))[0]
        scanner.match(_REDUCTION)
        if word == "devices":
            kind, tiles = Kind.TILED, listed(scanner, "[]", number)
            scanner.accept("<=")
            devices = read_device_ids(scanner)
        elif word in ("device", "maximal_mesh"):
            devices = [number(scanner)] if word == "device" else listed(scanner, "[]", _device_id)
        elif word == "last_tile_dim_replicate":
            trailing = [Kind.REPLICATED]
        elif word == "last_tile_dims":
            trailing = listed(scanner, "{}", lambda s: Kind(s.name("a kind of sharding")))
        elif word in ("metadata", "shard_as", "shard_like"):
            scanner.raw_value()
        elif word in ("replicated", "maximal", "manual", "unreduced", "unknown"):
            kind = Kind(word)
        else:
            scanner.fail(f"unknown sharding {word!r}")
        scanner.accept(",")
    if kind is not Kind.TILED:
        return Sharding(kind, devices=tuple(devices))
    if math.prod(tiles) != len(devices):
        scanner.fail(f"the sharding's {tiles} tiles need as many distinct devices")
    return Sharding.tiled(np.reshape(devices, tiles), trailing)


def _device_id(scanner: Scanner) -> int:
    scanner.expect("device_id")
    scanner.expect("=")
    return number(scanner)


def _over_mesh(scanner: Scanner, mesh: Mesh, end: str) -> Sharding:
    def dimension(scanner: Scanner) -> list[Axis]:
        axes = read_axes(scanner, mesh)
        scanner.match(_PRIORITY)
        return axes

    scanner.accept(",")
    dims, others, whole = listed(scanner, "[]", dimension) if scanner.sees("[") else [], {}, None
    while not scanner.accept(end):
        scanner.accept(",")
        word = (scanner.match(_WORD) or scanner.fail_expected("a kind of axes"))[0]
        scanner.match(_REDUCTION)
        if word == "metadata":
            scanner.raw_value()
        elif scanner.sees("{"):
            others[Kind(word)] = read_axes(scanner, mesh)
        else:
            whole = Sharding(Kind(word))
    others.pop(Kind.REPLICATED, None)
    return whole or Sharding.over(mesh, dims, others)


def read_shardy_mesh(text: str) -> Mesh:
    scanner = Scanner(text, "mesh")
    scanner.expect("#sdy.mesh<")
    return read_mesh(scanner)


def read_shardy(text: str, meshes: Mapping[str, Mesh]) -> list[Sharding]:
    """Read a `#sdy.sharding`, or each sharding of a `#sdy.sharding_per_value`."""

    def one(scanner: Scanner) -> Sharding:
        scanner.expect("<")
        if scanner.accept("mesh<"):
            mesh = read_mesh(scanner)
            scanner.expect(">")
            return _over_mesh(scanner, mesh, ">")
        scanner.expect("@")
        name = scanner.name("a mesh")
        if name not in meshes:
            scanner.fail(f"the module does not define the mesh {name}")
        return _over_mesh(scanner, meshes[name], ">")

    scanner = Scanner(text, "sharding")
    scanner.expect("#sdy.sharding")
    return listed(scanner, "[]", one) if scanner.accept("_per_value<") else [one(scanner)]
