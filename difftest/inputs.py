"""Makes up arguments for a module that comes without any."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..ir import Builder, Computation, ExecutionError, Instruction, Module, Shape
from ..ir.devices import depends_on_devices, implied_devices
from ..ir.rewrite import rewrite_module
from ..ir.sharding import has_manual_region
from ..ir.types import PRED
from ..ir.values import flatten
from ..ref.numerics import Array, convert, make_complex
from ..ref.running import check_runnable
from .bounds import Interval, Profile, UndecidableError, result_bounds
from .verdict import tight_share

STYLES = ("normal", "unit", "large", "whole", "sparse")
"""Floats near 0; in (0, 1); above 1; small whole numbers; mostly zeros, so that long sums are
exact.
"""

_KEEPS_VALUES = frozenset(
    """convert reshape bitcast copy transpose broadcast
    slice concatenate select tuple get-tuple-element""".split()
)
_GOOD_ENOUGH = 0.9


class _IndexUse(NamedTuple):
    limit: int
    distinct: bool = False
    ascending: bool = False


def _index_uses(computation: Computation, value: Instruction) -> Iterator[_IndexUse]:
    """Where a value ends up as an index, unchanged."""
    stack, seen = [value], set()
    while stack:
        x = stack.pop()
        for user in computation.users[x]:
            position, dims = (
                user.operands.index(x),
                user.operands[0].shape.leaves()[0].dims if user.operands[0].shape.leaves() else (),
            )
            if user.opcode in _KEEPS_VALUES and user not in seen:
                seen.add(user)
                stack.append(user)
            elif user.opcode in ("call", "fusion"):
                yield from _index_uses(user.called[0], user.called[0].parameters[position])
            elif user.opcode in ("gather", "scatter") and position == len(user.operands) // 2:
                axes = (
                    user.attr("start_index_map") or user.attr("scatter_dims_to_operand_dims") or ()
                )
                yield _IndexUse(
                    min((dims[int(a)] for a in axes), default=1),
                    user.attr("unique_indices"),
                    user.attr("indices_are_sorted"),
                )
            elif (
                user.opcode.startswith("dynamic-")
                and "slice" in user.opcode
                and position > ("update" in user.opcode)
            ):
                yield _IndexUse(max(dims, default=1))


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


def _array(
    generator: np.random.Generator, shape: Shape, style: str, use: _IndexUse | None = None
) -> Any:
    element, dims = shape.type, shape.dims
    if not shape.is_array:
        return None
    if element is PRED:
        return np.asarray(generator.random(dims) < 0.5)
    if element.is_complex:
        return convert(
            make_complex(_floats(generator, dims, style), _floats(generator, dims, style)), element
        )
    if element.is_float:
        values = np.asarray(_floats(generator, dims, style))
        with np.errstate(all="ignore"):
            return convert(
                np.abs(values) + (values == 0) if element.name.endswith("fnu") else values, element
            )
    # Small, so that one that counts a loop's trips lets it end.
    limit = max(1, min(use.limit if use else 8, element.limits[1] + 1))
    values = generator.choice(
        limit, shape.size, replace=not (use and use.distinct and shape.size <= limit)
    )
    return (
        (np.sort(values) if use and use.ascending else values).reshape(dims).astype(element.dtype)
    )


def _arguments(module: Module, seed: int, style: str, devices: int) -> list[tuple[Any, ...]]:
    entry, generator, device_args = module.entry, np.random.default_rng(seed), []
    uses = [
        min(_index_uses(entry, p), key=lambda use: (not use.distinct, use.limit), default=None)
        for p in entry.parameters
    ]
    for _ in range(devices):
        args = []
        for parameter, use in zip(entry.parameters, uses, strict=True):
            # Devices must agree on the whole numbers that steer control flow.
            shared = np.random.default_rng([seed, len(args)])
            steers = [
                leaf.is_scalar and not (leaf.type.is_float or leaf.type.is_complex)
                for leaf in parameter.shape.leaves()
            ]
            pairs = zip(parameter.shape.leaves(), steers, strict=True)
            args.append(
                parameter.shape.nest(
                    _array(shared if same else generator, leaf, style, use) for leaf, same in pairs
                )
            )
        device_args.append(tuple(args))
    return device_args


def default_devices(module: Module) -> int:
    """1 for a module of global arrays; for a per-device program, as many as it names."""
    return (
        1
        if has_manual_region(module) or not depends_on_devices(module)
        else implied_devices(module)
    )


def _usefulness(module: Module, device_args: Any, profile: Profile) -> float:
    with suppress(UndecidableError, ExecutionError):
        bounds = result_bounds(module, device_args, profile)
        nans = [
            leaf.must_be_nan.mean() if isinstance(leaf, Interval) and leaf.low.size else 0
            for leaf in flatten(tuple(bounds))
        ]
        return tight_share(bounds) - float(np.mean(nans or 0))
    return -1


def make_inputs(
    module: Module, seed: int = 0, devices: int | None = None, profile: Profile | None = None
) -> list[tuple[Any, ...]]:
    """Each device's arguments. With a profile, of the first style whose result can be held
    tightly.
    """
    check_runnable(module)
    count, scores = devices or default_devices(module), {}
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
