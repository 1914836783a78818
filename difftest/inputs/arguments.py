"""Makes up arguments for a module that comes without any."""

import itertools
from typing import Any

import numpy as np

from ...ir import Builder, ExecutionError, Instruction, LimitError, Module, Shape
from ...ir.devices import depends_on_devices, implied_devices
from ...ir.manual import has_manual_region
from ...ir.rewrite import rewrite_module
from ...ir.types import PRED
from ...ir.values import flatten
from ...ref.numerics import Array, convert, make_complex
from ...ref.running import check_runnable
from ..bounds import Interval, Profile, UndecidableError, result_bounds
from ..oracle.verdict import tight_share
from .roles import Role, role_of

STYLES = ("normal", "unit", "large", "whole", "sparse")
"""Floats near 0; in (0, 1); above 1; small whole numbers; mostly zeros, so that long sums are
exact.
"""

_GOOD_ENOUGH = 0.9
_NO_ROLE = Role()


def _floats(generator: np.random.Generator, dims: tuple[int, ...], style: str) -> Array:
    if style == "normal":
        # Scaled as weights are, so that products of matrices neither grow nor vanish.
        return generator.standard_normal(dims) / (
            np.sqrt(max(dims[-2], 1)) if len(dims) == 2 else 1
        )
    if style in ("unit", "large"):
        return generator.uniform(0.1, 0.9, dims) + (style == "large")
    values = generator.integers(-2, 3, dims).astype(float)
    return (
        values
        if style == "whole"
        else values * (generator.random(dims) < 32 / max(32, np.prod(dims)))
    )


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
    if role.solved and len(dims) > 1 and dims[-1] == dims[-2]:
        values = _well_conditioned(values)
    elif element.is_float and (role.positive or element.name.endswith("fnu")):
        values = np.abs(values) + (values == 0)
    with np.errstate(all="ignore"):
        return convert(values, element)


def _array(generator: np.random.Generator, shape: Shape, style: str, role: Role = _NO_ROLE) -> Any:
    element, dims = shape.type, shape.dims
    if not shape.is_array:
        return None
    if element is PRED:
        return np.asarray(generator.random(dims) < 0.5)
    if not element.is_integer:
        return _inexact(generator, shape, style, role)
    if role.counts_up and shape.is_scalar:
        return np.zeros((), element.dtype)
    # Small, so that one that counts a loop's trips lets it end; and not 0, so that it has some.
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
                _array(shared if steers else generator, leaf, style, role_of(module, parameter, n))
            )
        return parameter.shape.nest(leaves)

    parameters = list(enumerate(module.entry.parameters))
    return [tuple(itertools.starmap(argument, parameters)) for _ in range(devices)]


def default_devices(module: Module) -> int:
    """1 for a module of global arrays; for a per-device program, as many as it names."""
    return (
        1
        if has_manual_region(module) or not depends_on_devices(module)
        else implied_devices(module)
    )


def _usefulness(module: Module, device_args: Any, profile: Profile) -> float:
    try:
        bounds = result_bounds(module, device_args, profile)
    except LimitError:
        raise
    except (UndecidableError, ExecutionError):
        return -1
    nans = [
        leaf.must_be_nan.mean() if isinstance(leaf, Interval) and leaf.low.size else 0
        for leaf in flatten(tuple(bounds))
    ]
    return tight_share(bounds) - float(np.mean(nans or 0))


def make_inputs(
    module: Module, seed: int = 0, devices: int | None = None, profile: Profile | None = None
) -> list[tuple[Any, ...]]:
    """Each device's arguments. With a profile, of the first style whose result can be held
    tightly.
    """
    check_runnable(module)
    count, scores = devices or default_devices(module), {}
    check_runnable(module, count)
    for style in STYLES if profile else ():
        device_args = _arguments(module, seed, style, count)
        scores[style] = _usefulness(module, device_args, profile or Profile())
        if scores[style] >= _GOOD_ENOUGH:
            return device_args
        if style == "whole" and len(module.entry.instructions) > 40:
            break  # Zeros would pass a deep module without trying it; it is judged step by step.
    best = max(scores, key=scores.__getitem__, default="normal")
    return _arguments(
        module,
        seed,
        best if scores.get(best, 0) >= 0.5 or scores.get("normal", 0) < -0.1 else "normal",
        count,
    )


def with_filled_constants(module: Module, seed: int = 0) -> Module:
    """Invent values for the constants that were printed as `{...}`."""
    generator = np.random.default_rng(seed)

    def fill(b: Builder, op: Instruction) -> Instruction | None:
        if op.opcode != "constant" or op.attr("value") is not None:
            return None
        return b.copy(
            op,
            (),
            value=op.shape.nest(_array(generator, leaf, "normal") for leaf in op.shape.leaves()),
        )

    return rewrite_module(module, fill)
