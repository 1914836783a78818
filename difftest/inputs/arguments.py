"""Makes up arguments for a module that comes without any."""

import itertools
from typing import Any

import numpy as np

from ...ir import Builder, Instruction, Module, Shape
from ...ir.devices import implied_devices, is_global
from ...ir.rewrite import rewrite_module
from ...ir.types import PRED
from ...ref.numerics import Array, convert, make_complex
from ...ref.running import check_runnable
from .roles import Role, role_of

DENSE_STYLES = ("normal", "wide", "small", "unit", "large")
"""Floats about 0, with matrices scaled as weights are; not scaled; a tenth of that; in (0, 1);
above 1."""
EXACT_STYLES = ("whole", "ends")
"""Small whole numbers, on which sums are exact: dense, with indices at and past the ends of their
ranges; and only at a few places of each long dimension, its ends among them."""

_KEPT_OF_A_DIMENSION = 32
_DRAWS_OF_EDGES = 8
_NO_ROLE = Role()


def _floats(generator: np.random.Generator, dims: tuple[int, ...], style: str) -> Array:
    if style == "normal":
        # Values are scaled as weights are, so that products of matrices neither grow nor vanish.
        return generator.standard_normal(dims) / (
            np.sqrt(max(dims[-2], 1)) if len(dims) == 2 else 1
        )
    if style in ("wide", "small"):
        return generator.standard_normal(dims) / (10 if style == "small" else 1)
    if style in ("unit", "large"):
        return generator.uniform(0.1, 0.9, dims) + (style == "large")
    values = np.asarray(generator.choice([-2.0, -1.0, 1.0, 2.0], dims))
    for axis, size in enumerate(dims if style == "ends" else ()):
        # Dimensions of one size keep the same places, so that the factors of a product meet.
        is_kept = np.random.default_rng(size).random(size) * size < _KEPT_OF_A_DIMENSION - 12
        is_kept[:4] = is_kept[-8:] = True
        np.moveaxis(values, axis, 0)[~is_kept] = 0
    return values


def _well_conditioned(matrices: Array) -> Array:
    """Hermitian, with a diagonal that outweighs the rest of its row."""
    rest = (matrices + matrices.swapaxes(-1, -2).conj()) / 2
    size = np.abs(rest).sum(-1).max(initial=0)
    return rest / (2 * size or 1) + np.eye(matrices.shape[-1])


def _inexact(generator: np.random.Generator, shape: Shape, style: str, role: Role) -> Array:
    element, dims = shape.type, shape.dims
    values = np.asarray(_floats(generator, dims, style))
    if element.is_complex:
        values = make_complex(values, _floats(generator, dims, style))
    if role.solved == "matrix" and len(dims) > 1 and dims[-1] == dims[-2]:
        values = _well_conditioned(values)
    elif role.solved in ("diagonal", "off diagonal"):
        values = values / (np.abs(values).max(initial=0) or 1) + 4 * (role.solved == "diagonal")
    elif element.is_float and (role.positive or element.name.endswith("fnu")):
        values = np.abs(values) + (values == 0)
    with np.errstate(all="ignore"):
        return convert(values, element)


def made_up_array(
    generator: np.random.Generator, shape: Shape, style: str, role: Role = _NO_ROLE
) -> Any:
    element, dims = shape.type, shape.dims
    if not shape.is_array:
        return None
    if element is PRED:
        return np.asarray(generator.random(dims) < 0.5)
    if not element.is_integer:
        return _inexact(generator, shape, style, role)
    if role.counts_up and shape.is_scalar:
        return np.zeros((), element.dtype)
    if style == "whole" and role.is_clamped and not (role.distinct or role.ascending):
        last, (least, greatest) = (role.limit or 0) - 1, element.limits
        edges = [n for n in (-1, 0, last - 1, last, last + 1, last + 2) if least <= n <= greatest]
        return np.asarray(generator.choice(edges, dims)).astype(element.dtype)
    # Scalars are small and not 0, so that a loop which one of them counts has trips, and ends.
    limit = max(1, min(8 if role.limit is None else role.limit, element.limits[1] + 1))
    least = int(shape.is_scalar and role.limit is None and limit > 1)
    repeats = not (role.distinct and shape.size <= limit)
    values = least + generator.choice(limit - least, shape.size, replace=repeats)
    return (np.sort(values) if role.ascending else values).reshape(dims).astype(element.dtype)


def _arguments(module: Module, seed: int, style: str, devices: int) -> list[tuple[Any, ...]]:
    generator = np.random.default_rng(seed)

    def argument(number: int, parameter: Instruction) -> Any:
        # Devices must agree on the whole numbers that steer control flow.
        shared, leaves = np.random.default_rng([seed, number]), []
        for n, leaf in enumerate(parameter.shape.leaves()):
            steers = leaf.is_scalar and not (leaf.type.is_float or leaf.type.is_complex)
            leaves.append(
                made_up_array(
                    shared if steers else generator, leaf, style, role_of(module, parameter, n)
                )
            )
        return parameter.shape.nest(leaves)

    parameters = list(enumerate(module.entry.parameters))
    return [tuple(itertools.starmap(argument, parameters)) for _ in range(devices)]


def exact_draws(module: Module, seed: int) -> list[tuple[str, int]]:
    """Styles with their seeds. A scalar index is at only one edge in a draw, so it gets more."""
    has_index = any(
        leaf.is_scalar and leaf.type.is_integer and role_of(module, parameter, n).is_clamped
        for parameter in module.entry.parameters
        for n, leaf in enumerate(parameter.shape.leaves())
    )
    more = [("whole", seed + n) for n in range(1, _DRAWS_OF_EDGES) if has_index]
    return [(style, seed) for style in EXACT_STYLES] + more if module.entry.parameters else []


def default_devices(module: Module) -> int:
    """1 for a module of global arrays; for a per-device program, as many as it names."""
    return 1 if is_global(module) else implied_devices(module)


def make_inputs(
    module: Module, seed: int = 0, devices: int | None = None, style: str = "normal"
) -> list[tuple[Any, ...]]:
    """Make up one ordinary list of arguments for each device."""
    check_runnable(module)
    count = devices or default_devices(module)
    check_runnable(module, count)
    return _arguments(module, seed, style, count)


def with_filled_constants(module: Module, seed: int = 0, by_shape: bool = False) -> Module:
    """Invent values for the constants that were printed as `{...}`.

    With `by_shape` they depend on nothing else, so two versions of a module get the same.
    """
    shared = np.random.default_rng(seed)

    def fill(b: Builder, op: Instruction) -> Instruction | None:
        if op.opcode != "constant" or op.attr("value") is not None:
            return None
        generator = np.random.default_rng(seed) if by_shape else shared
        return b.copy(
            op,
            (),
            value=op.shape.nest(
                made_up_array(generator, leaf, "normal") for leaf in op.shape.leaves()
            ),
        )

    return rewrite_module(module, fill)
