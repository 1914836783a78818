"""Repeats the comparison by which XLA's autotuner discards a wrong Triton kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .... import ref
from ....ir import HloError, Instruction, Module, Shape
from ....ir.values import flatten
from ....ref.numerics import Array, convert, widest
from ..alternatives import Screening
from .libraries import alone
from .memory import byte_size, from_bytes

_TOLERANCE = 0.1
"""The default of `xla_gpu_autotune_gemm_rtol`."""


def _test_data(shape: Shape, generator: np.random.Generator) -> Array:
    """Fill an array as XLA's `InitializeBuffer` does.

    It has floats from 0 to 1, or to 0.1 in types of a small range, and integers of 0 and 1.
    Sub-byte integers get those by the byte.
    """
    if shape.type.is_float or shape.type.is_complex:
        top = 0.1 if shape.type.finfo.maxexp <= 16 else 1
        return convert(np.asarray(generator.random(shape.dims) * top), shape.type)
    if shape.type.bits < 8:
        return from_bytes(generator.integers(0, 2, byte_size(shape), np.uint8), shape)
    return convert(np.asarray(generator.integers(0, 2, shape.dims)), shape.type)


def _agree(got: Any, wanted: Any) -> bool:
    a, b = (widest(np.asarray(x)).astype(complex) for x in (got, wanted))
    with np.errstate(all="ignore"):
        is_near = np.abs(a - b) / (np.maximum(np.abs(a), np.abs(b)) + 1) <= _TOLERANCE
    return bool((is_near | (a == b) | (np.isnan(a) & np.isnan(b))).all())


def screen(fusions: Sequence[Instruction], run: Callable[[Module, list[Array]], Any]) -> Screening:
    """Run each fusion alone on the autotuner's test data. `ref` is the trusted candidate."""
    generator, opening = np.random.default_rng(0), "on the autotuner's test data"
    for fusion in fusions:
        module = replace(alone(fusion), attributes={"is_scheduled": "true"})
        args = [_test_data(x.shape, generator) for x in fusion.operands]
        try:
            got, wanted = flatten(run(module, args)), flatten(ref.run(module, *args))
        except HloError as error:
            said = error.message.partition("\n")[0]
            return Screening(False, f"the autotuner's comparison could not be repeated: {said}")
        if not all(map(_agree, got, wanted)):
            return Screening(
                True,
                f"{opening} %{fusion.name} is off by over {_TOLERANCE:.0%}, so its comparison "
                "would reject this kernel; only a card that does not autotune runs it",
            )
    return Screening(
        False,
        f"{opening} no kernel that it compares is off by {_TOLERANCE:.0%}, so it would not "
        "reject this",
    )
