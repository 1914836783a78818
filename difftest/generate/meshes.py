"""Draws meshes, and shardings over them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...ir import Builder, Instruction, Shape
from ...ir.meshes import Mesh
from ...ir.sharding import Sharding
from ..transform.shardings import SHARDY_KEY, Spec, frontend_attributes, per_value, shardy_text
from .choices import Choices, grouped

MESH_NAMES: Sequence[str] = ("mesh", "other")
_AXIS_NAMES = "xyz"
_EVEN_WEIGHT = 4


@grouped
def _mesh(choices: Choices, devices: int, ids: Sequence[int]) -> Mesh:
    sizes, left = [], devices
    for _ in range(choices.weighted({0: 3, 1: 5, 2: 3})):
        if factors := [n for n in range(2, left) if left % n == 0] or [1] * choices.chance(0.1):
            sizes.append(choices.pick(factors))
            left //= sizes[-1]
    return Mesh(tuple(zip(_AXIS_NAMES, [*sizes, left], strict=False)), tuple(ids))


@grouped
def _device_order(choices: Choices, devices: int) -> list[int]:
    return choices.shuffled(range(devices)) if choices.chance(0.25) else [*range(devices)]


@dataclass
class Meshes:
    """The meshes of one module, and how its shardings are spelled."""

    choices: Choices
    by_name: dict[str, Mesh]
    is_shardy: bool
    uneven_weight: float
    """The weight of a split that does not divide its dimension."""

    @staticmethod
    def draw(choices: Choices, devices: int) -> "Meshes":
        with choices.group():
            is_shardy, ids = choices.chance(0.5), _device_order(choices, devices)
            meshes = [_mesh(choices, devices, ids)]
            if choices.chance(0.2):
                # JAX has one order of devices for all the meshes of a program.
                ids = ids if is_shardy else _device_order(choices, devices)
                meshes.append(_mesh(choices, devices, ids))
        named = dict(zip(MESH_NAMES, meshes, strict=False))
        return Meshes(choices, named, is_shardy, choices.odds.choice([0, 1, 1, 4]))

    @property
    def first(self) -> Mesh:
        return self.by_name[MESH_NAMES[0]]

    def spec(self, axes: Sequence[tuple[str, int]], dims: Sequence[int], is_even: bool) -> Spec:
        """Draws a sharding in which each axis splits one dimension, or none."""
        spec: list[list[tuple[str, int]]] = [[] for _ in dims]
        with self.choices.group():
            for axis in self.choices.shuffled(axes):
                weights: dict[int | None, float] = {}
                for n, size in enumerate(dims):
                    if size % math.prod(parts for _, parts in (*spec[n], axis)) == 0:
                        weights[n] = _EVEN_WEIGHT if size else 1
                    elif not is_even:
                        weights[n] = self.uneven_weight / (1 if size > 1 else 3)
                unused = max(weights.values(), default=0) / 3 or 1
                if (n := self.choices.weighted({None: unused} | weights)) is not None:
                    spec[n].append(axis)
        return tuple(tuple(name for name, _ in own) for own in spec)

    def attributes(
        self, mesh: str, spec: Spec, open_dims: Collection[int] = (), is_argument: bool = False
    ) -> dict[str, Any]:
        if not self.is_shardy:
            unspecified = {"backend_config": f'"unspecified_dims={[*open_dims]}"'.replace(" ", "")}
            sharding = {"sharding": Sharding.over(self.by_name[mesh], spec)}
            return sharding | (unspecified if open_dims else {})
        text = shardy_text(mesh, spec, open_dims)
        return frontend_attributes(
            {SHARDY_KEY: f"#sdy.sharding{text}" if is_argument else per_value([text])}
        )


def constrained(b: Builder, x: Instruction, attributes: dict[str, Any]) -> Instruction:
    shape = Shape(x.shape.type, x.shape.dims)
    return b.op("custom-call", x, shape=shape, custom_call_target="Sharding", **attributes)
