"""Finds where a result's first NaN or infinity comes from, be it an instruction or an argument."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from ...ir import Instruction, Module
from ...ir.values import flatten
from ...ref.numerics import Array, native
from ..evidence.following import InstructionEvaluator
from ..evidence.nonfinite import NonFinite, Sighting, first_made, sighting
from ..transform.runs import DeviceArgs

EvaluatorType = Callable[..., InstructionEvaluator]


def non_finite_arguments(
    module: Module, device_args: DeviceArgs
) -> Iterator[tuple[Instruction, int, Array]]:
    """Yield each array of an argument that is not all finite, with its parameter and device."""
    for device, args in enumerate(device_args):
        for parameter, value in zip(module.entry.parameters, args, strict=True):
            yield from ((parameter, device, x) for x in flatten(value) if NonFinite.of(x))


def _without_nans(
    module: Module, device_args: DeviceArgs, parameters: Collection[Instruction]
) -> DeviceArgs:
    def cleaned(x: Any) -> Any:
        return np.where(np.isnan(native(x)), np.ones((), x.dtype), x) if NonFinite.of(x) else x

    return [
        [
            parameter.shape.nest(map(cleaned, flatten(x))) if parameter in parameters else x
            for parameter, x in zip(module.entry.parameters, args, strict=True)
        ]
        for args in device_args
    ]


def first_non_finite(
    module: Module, device_args: DeviceArgs, evaluator_type: EvaluatorType, model: EvaluatorType
) -> tuple[Sighting, list[int]] | None:
    """Return the origin, and the numbers of the result's arrays that it reaches.

    A NaN in an argument can act through a comparison, which then leads a later instruction to
    divide 0 by 0. So an instruction is blamed only if it also goes wrong without those NaNs.
    `model` evaluates the runs that test this.
    """
    found = first_made(module, device_args, evaluator_type)
    given = [x for x in non_finite_arguments(module, device_args) if NonFinite.of(x[2]).nans]
    if not found or not given or found[0].op.opcode == "parameter":
        return found
    blamed = found[0].op

    def recurs_without(*parameters: Instruction) -> bool:
        again = first_made(module, _without_nans(module, device_args, parameters), model)
        return bool(again and again[0].op is blamed)

    if recurs_without(*(x[0] for x in given)) or not recurs_without():
        return found
    parameter, device, x = next((x for x in given[:8] if not recurs_without(x[0])), given[0])
    place = int(np.isnan(native(x)).argmax())
    return sighting(parameter, device, (), (), x, place), found[1]
