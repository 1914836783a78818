"""A traced program as a function of real numbers: its module in f64, and its rounded inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...ir import Builder, Computation, Instruction, Module
from ...ir.library import with_definitions
from ...ir.rewrite import rewrite_module
from ...ir.types import BF16, F16, F64, ElementType
from ...ir.values import checked_arguments, flatten
from ...ref.numerics import Array, convert, native, type_of, widest
from ...ref.precision import in_f64
from ...ref.running import check_runnable, on_devices
from ..bounds import Profile
from ..bounds.interval import is_inexact, unit_roundoff
from ..transform.surgery import without_calls
from .shaking import ShakenRun, WideRun, coarser

_ORIGINAL = "widened_from"
_CONTROL = ("while", "conditional", "scan", "async-start")
_FEWEST_TO_RECOGNISE = 8
_OP_COST = 1000

Inputs = Mapping[Instruction, Array]
"""Values for some parameters and constants, in place of their own."""


def _array_computations(computation: Computation) -> list[Computation]:
    """Return the computations that work on whole arrays, and so no reducers or comparators."""
    callees = (x for op in computation.instructions if op.opcode in _CONTROL for x in op.called)
    return [computation, *(found for x in callees for found in _array_computations(x))]


def _float_types(op: Instruction) -> list[ElementType]:
    return [x.type.component for x in op.shape.leaves() if x.is_array and is_inexact(x.type)]


def _as_cast(b: Builder, op: Instruction) -> Instruction | None:
    """People write a reduce-precision for a round trip that the compiler must not remove."""
    if op.opcode != "reduce-precision":
        return None
    kind = {(8, 7): BF16, (5, 10): F16}.get((op.attr("exponent_bits"), op.attr("mantissa_bits")))
    return kind and b.convert(b.convert(op.operands[0], kind), op.shape.type)


class WideProgram:
    """A program in f64. Making one raises an HloError if the reference cannot run the module."""

    def __init__(self, module: Module, args: Sequence[Any], profile: Profile) -> None:
        check_runnable(module)
        self.profile, self.args = profile, checked_arguments(module, args)
        self.work = 0
        """What the run that gave `exact` cost, in elements."""
        self.narrow, origins = rewrite_module(without_calls(with_definitions(module)), _as_cast), []

        def numbered(b: Builder, op: Instruction) -> Instruction:
            origins.append(b.origin)
            numbering: Any = {_ORIGINAL: len(origins) - 1}
            return b.copy(op, op.operands, **numbering)

        self.module = in_f64(rewrite_module(self.narrow, numbered))
        self.ops = [op for x in _array_computations(self.module.entry) for op in x.instructions]
        self.originals: dict[Instruction, Instruction] = {
            op: origins[op.attr(_ORIGINAL)] for op in self.ops if _ORIGINAL in op.attributes
        }
        given = dict(zip(self.module.entry.parameters, self.args, strict=True))
        given |= {
            op: self.originals[op].attr("value") for op in self.ops if op.opcode == "constant"
        }
        self.inputs: dict[Instruction, Array] = {
            op: x for op, x in given.items() if isinstance(x, np.ndarray) and is_inexact(type_of(x))
        }
        """The float parameters and constants, each in the type to which it was rounded."""

    def refine(self, finer: Iterable[Array]) -> None:
        """Where an input is a rounded copy of one of these arrays, take the array itself."""
        by_size: dict[int, list[Array]] = {}
        for x in finer:
            if x.size >= _FEWEST_TO_RECOGNISE:
                by_size.setdefault(x.size, []).append(x)
        for op, own in self.inputs.items():
            element = type_of(own)
            for other in by_size.get(own.size, ()):
                is_finer = unit_roundoff(type_of(other)) < unit_roundoff(element)
                if is_finer and (found := arranged_as(own, other)) is not None:
                    self.inputs[op] = found
                    break

    def coarsen(self, rounded: Iterable[Array]) -> None:
        """Where an input is a widened copy of one of these arrays, take it to be as rounded."""
        arrays = [x for x in rounded if x.size > 1]
        for op, own in self.inputs.items():
            alike = (x for x in arrays if x.shape == own.shape and x.itemsize < own.itemsize)
            self.inputs[op] = next((x for x in alike if np.array_equal(native(x), own, True)), own)

    @cached_property
    def exact(self) -> list[Array]:
        def count(op: Instruction, *_: Any) -> None:
            self.work += _OP_COST + sum(x.size for x in op.shape.leaves() if x.is_array)

        return self.run(watch=count)

    def run(
        self, changed: Inputs | None = None, kind: Any = WideRun, **options: Any
    ) -> list[Array]:
        values = {op: widest(x) for op, x in {**self.inputs, **(changed or {})}.items()}
        parameters = self.module.entry.parameters
        args = [values.get(op, x) for op, x in zip(parameters, self.args, strict=True)]
        with np.errstate(all="ignore"):
            (result,) = on_devices(self.module, [args], kind, constants=values, **options)
        return [x for x in flatten(result) if x is not None]

    def shaken(
        self, changed: Inputs, types: Callable[[Instruction], ElementType], salt: int, gain: float
    ) -> list[Array]:
        """A run in which each float op errs as it would in the type that `types` gives for it."""
        by_op = {op: types(op) for op in self.ops if _float_types(op)}
        profile = self.profile if any(x is not F64 for x in by_op.values()) else Profile()
        options = {"types": by_op, "originals": self.originals, "profile": profile}
        return self.run(changed, ShakenRun, salt=salt, gain=gain, **options)

    def own_type(self, op: Instruction) -> ElementType:
        """The type of a float op before the module was widened."""
        return _float_types(self.originals.get(op, op))[0]

    @staticmethod
    def wide_type(op: Instruction) -> ElementType:
        """f64, except around the ops that could not be widened."""
        return _float_types(op)[0]

    @cached_property
    def coarsest_types(self) -> list[ElementType]:
        """For each result, the coarsest type that anything on the way to it is rounded to."""
        found: dict[Instruction, ElementType] = {}
        for op in self.narrow.entry.instructions:
            inner = [op, *(x for callee in op.called for x in callee.walk())]
            types = [x for part in inner for x in _float_types(part)]
            found[op] = max([F64, *types, *(found[x] for x in op.operands)], key=unit_roundoff)
        root = self.narrow.entry.root
        parts = root.operands if root.opcode == "tuple" else [root]
        return [found[x] for x in parts for leaf in x.shape.leaves() if leaf.is_array]

    def at_least(self, floor: ElementType) -> Callable[[Instruction], ElementType]:
        return lambda op: coarser(self.own_type(op), floor)


def arranged_as(own: Array, other: Array) -> Array | None:
    """`other`, reshaped or transposed, if rounding it then gives `own`."""
    element = type_of(own)
    if np.iscomplexobj(own) != np.iscomplexobj(other):
        return None
    for view in (other, other.T) if other.ndim == 2 else (other,):
        with np.errstate(all="ignore"):
            if not np.array_equal(native(convert(view.flat[:16], element)), native(own.flat[:16])):
                continue
            view = view.reshape(own.shape)
            if np.array_equal(native(convert(view, element)), native(own), equal_nan=True):
                return view
    return None
