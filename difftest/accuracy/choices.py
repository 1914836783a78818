"""The choices that a profile leaves to a compiler, and an evaluator that makes some of them.

Most are about reading. A value has a rounded version and a finer one, and each instruction that
reads it may see either. Instructions that cannot round, such as a transpose or a maximum, hand
both versions on.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ...ir import Computation, Instruction, Module
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.linalg import dot_axes
from ...ir.types import F32, F64
from ...ir.values import flatten
from ...ref.fused import fma
from ...ref.numerics import Array, bits_of, convert, native, widest
from ...ref.ops.elementwise import TRANSCENDENTAL
from ..bounds import Profile
from ..bounds.interval import unit_roundoff
from ..bounds.subnormals import FLUSHING
from ..evidence.following import is_marker, only_moves
from ..transform.surgery import leafwise
from .evaluators import F64Evaluator, is_plain_sum, summed_in_order, without_subnormals

ChoiceKind = Literal["excess precision", "fused multiply-add", "order of a sum", "flushing"]

_ROUNDING = frozenset("add subtract multiply divide sqrt fma convert".split()) | {*TRANSCENDENTAL}
_EXACT = frozenset("negate abs maximum minimum clamp".split())
_PRODUCTS = ("dot", "convolution")
_TRANSPARENT = ("domain", "add-dependency")
_LONGEST_RUN = 1024
"""Compilers split a long sum, so its terms are added one by one only in runs of this length."""
_MOST_READER_BITS = 3
_SHAKE = 4
"""How many unit roundoffs a control run moves each result by, at most."""


class CompilerChoice(NamedTuple):
    kind: ChoiceKind
    op: Instruction
    """The instruction that gives another result because of it."""
    value: Instruction
    """The instruction whose finer version `op` reads. Otherwise it is `op` itself."""
    backwards: bool = False
    """Which of two orders a sum is taken in."""


def _is_float(op: Instruction) -> bool:
    return op.shape.is_array and op.shape.type.is_float and not op.shape.is_dynamic


def _is_sum(op: Instruction) -> bool:
    return _is_float(op) and (op.opcode in _PRODUCTS or is_plain_sum(op))


def _is_constant(op: Instruction) -> bool:
    is_derived = op.opcode in ("broadcast", "reshape", "convert", "sqrt")
    return op.opcode == "constant" or (is_derived and _is_constant(op.operands[0]))


def _hands_on(op: Instruction) -> bool:
    if op.opcode == "convert":
        return _is_float(op.operands[0]) and op.operands[0].shape.type.bits < op.shape.type.bits
    return only_moves(op) or op.opcode in _EXACT


def _is_barrier(op: Instruction) -> bool:
    """Say whether the op changes no value and is there only to stop the compiler."""
    if op.opcode == "reduce-precision":
        info = op.shape.type.finfo
        keeps_bits = op.attr("mantissa_bits") >= info.nmant
        return keeps_bits and op.attr("exponent_bits") >= info.nexp and op.shape.type.bits >= 32
    return op.opcode == "opt-barrier"


class ChoiceTable:
    """Every choice that a profile allows in a module whose calls have been inlined.

    Loops and conditionals store what passes through them, and so hand on only rounded values.
    The same goes for barriers, unless `ignores_barriers` says that the compiler removes them.
    """

    def __init__(self, module: Module, profile: Profile, ignores_barriers: bool = False) -> None:
        self._profile, self._ignores_barriers = profile, ignores_barriers
        self.producer: dict[Instruction, Instruction] = {}
        """What computes each array, seen through tuples and annotations."""
        self.sources: dict[Instruction, dict[Instruction, ChoiceKind]] = {}
        """For each producer, the instructions whose finer versions it holds."""
        self.last_reader: dict[Instruction, Instruction] = {}
        self._reads: list[CompilerChoice] = []
        self._ops: list[Instruction] = []
        self._scan(module.entry)

    def _finer_by(self, op: Instruction) -> ChoiceKind | None:
        profile, bits = self._profile, op.shape.type.bits
        if bits >= 32 and is_plain_sum(op) and profile.recomputes_reductions:
            return "order of a sum"
        if profile.rounds_each_op or _is_constant(op):
            return None
        if bits >= 32:
            by_reciprocal = op.opcode == "divide" and _is_constant(op.operands[1]) and bits == 32
            is_product = op.opcode == "multiply" or (by_reciprocal and profile.rewrites_algebra)
            return "fused multiply-add" if is_product else None
        is_skipped = op.opcode != "convert" or (bits == 16 and _is_float(op.operands[0]))
        rounds = op.opcode in _ROUNDING or _is_sum(op)
        return "excess precision" if rounds and (is_skipped or profile.skips_conversions) else None

    def _scan(self, computation: Computation) -> None:
        leaves: dict[Instruction, list[Instruction]] = {}
        for op in computation.instructions:
            given = [leaves[x] for x in op.operands]
            leaves[op] = leafwise(op, given, lambda _, op=op: op)
            is_removed = self._ignores_barriers and _is_barrier(op)
            if is_marker(op) or op.opcode in _TRANSPARENT or is_removed:
                leaves[op] = [leaf for x in given for leaf in x][: len(leaves[op])]
            self.producer[op] = leaves[op][0] if op.shape.is_array and leaves[op] else op
            if op.opcode in ("while", "conditional"):
                for callee in op.called:
                    if callee.root not in self.producer:
                        self._scan(callee)
            elif self.producer[op] is op and op.opcode != "tuple":
                self._add(op)

    def _add(self, op: Instruction) -> None:
        self._ops.append(op)
        held: dict[Instruction, ChoiceKind] = {}
        for x in op.operands:
            held |= self.held_by(x)
        self.last_reader |= {self.producer[x]: op for x in op.operands}
        if _is_float(op) and _hands_on(op):
            # Only a direct read of an f64 product is modelled, since no wider type could hold it.
            self.sources[op] = {x: kind for x, kind in held.items() if x.shape.type is not F64}
            return
        if _is_float(op) and (kind := self._finer_by(op)):
            self.sources[op] = {op: kind}
        is_reduction = op.opcode in ("reduce", "reduce-window")
        if is_reduction or op.opcode in ELEMENTWISE - {"reduce-precision", "stochastic-convert"}:
            self._reads += [
                CompilerChoice(kind, op, value)
                for value, kind in held.items()
                if kind != "fused multiply-add" or op.opcode in ("add", "subtract")
            ]

    def held_by(self, operand: Instruction) -> dict[Instruction, ChoiceKind]:
        return self.sources.get(self.producer[operand], {})

    def plans(self) -> Iterator[list[CompilerChoice]]:
        """Yield a few sets of choices, each in the order of the program.

        For any two of a value's first eight readers, some set has one of them see the finer
        version and the other not. The same goes for an instruction's first operand and its others.
        """
        seen: Counter[Instruction] = Counter()
        numbers = {}
        for read in self._reads:
            numbers[read] = seen[read.value]
            seen[read.value] += 1
        bits = min(max(numbers.values(), default=0).bit_length(), _MOST_READER_BITS)
        sides = [{x: x.value in self.held_by(x.op.operands[0]) for x in self._reads}]
        sides += [{x: bool(n >> bit & 1) for x, n in numbers.items()} for bit in range(bits)]
        yield self._reads
        for side in sides:
            yield from ([x for x in side if side[x] is wanted] for wanted in (True, False))
        for backwards in (False, True):
            yield [
                CompilerChoice("order of a sum", op, op, backwards)
                for op in self._ops
                if _is_sum(op)
            ]
        if self._profile.flushes_subnormals:
            yield [CompilerChoice("flushing", op, op) for op in self._ops if op.opcode in FLUSHING]


def _shaken(x: Array, amount: float, seed: int) -> Array:
    """Move each element by up to this share of itself. Equal magnitudes move alike."""
    mixed = np.atleast_1d(bits_of(np.abs(x))).astype(np.uint64) + np.uint64(seed)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> 29
    return 1 + mixed.view(np.int64).reshape(x.shape) * (amount * 2.0**-63)


@dataclass
class ChoiceEvaluator(F64Evaluator):
    """Evaluates as the reference does, but for the choices in `chosen`."""

    table: Any = None
    chosen: Collection[CompilerChoice] = ()
    _finer: dict[Instruction, Any] = field(default_factory=dict)

    @cached_property
    def _by_op(self) -> dict[Instruction, list[CompilerChoice]]:
        found: dict[Instruction, list[CompilerChoice]] = {}
        for choice in self.chosen:
            found.setdefault(choice.op, []).append(choice)
        return found

    @cached_property
    def _wanted(self) -> set[Instruction]:
        return {x.value for x in self.chosen if x.value is not x.op}

    def _read(self, op: Instruction, operands: Sequence[Any], values: set[Instruction]) -> Any:
        """Return the operands, with the finer version of each that holds one of these values."""
        held = [self.table.held_by(x).keys() for x in op.operands]
        # One instruction sees one version of a value, even where two operands hold it.
        values = values.union(*(own for own in held if not own.isdisjoint(values)))
        return [
            x if own.isdisjoint(values) else self._finer.get(self.table.producer[operand], x)
            for operand, own, x in zip(op.operands, held, operands, strict=True)
        ]

    def _reordered(self, op: Instruction, operands: Sequence[Any], backwards: bool) -> Array:
        if op.opcode == "dot" and backwards:
            flipped = [np.flip(operands[n], dot_axes(op, n)[2]) for n in (0, 1)]
            return self.plain.apply(op, [*flipped, *operands[2:]])
        if is_plain_sum(op):
            total = summed_in_order(op, list(map(native, operands)), backwards, _LONGEST_RUN)
            if total is not None:
                return convert(total, op.shape.type)
        return convert(self.exactly(op, operands)[0], op.shape.type)

    def _result(self, op: Instruction, operands: Sequence[Any], given: Sequence[Any]) -> Any:
        own = next((x for x in self._by_op.get(op, ()) if x.value is op), None)
        if own and own.kind == "flushing":
            return without_subnormals(self.plain.apply(op, without_subnormals(tuple(operands))))
        if own:
            return self._reordered(op, operands, own.backwards)
        changed = [n for n, x in enumerate(given) if x is not operands[n]]
        if not changed:
            return self.plain.apply(op, operands)
        if isinstance(factors := given[n := changed[0]], tuple):
            signs = [1, -1 if op.opcode == "subtract" else 1]
            return fma(signs[n] * factors[0], factors[1], signs[1 - n] * operands[1 - n])
        pairs = zip(self.exactly(op, given), op.shape.leaves(), strict=True)
        return op.shape.nest(convert(x, leaf.type) for x, leaf in pairs)

    def _finer_version(self, op: Instruction, given: Sequence[Any]) -> Any:
        kind = self.table.sources[op].get(op)
        if kind == "order of a sum":
            return self._reordered(op, given, backwards=True)
        if kind == "fused multiply-add" and op.shape.type is F64:
            return tuple(given)
        exact = self.exactly(op, given)[0]
        return convert(exact, F32) if kind == "excess precision" else exact

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        values = {x.value for x in self._by_op.get(op, ()) if x.value is not op}
        given = self._read(op, operands, values) if values else operands
        result = self._result(op, operands, given)
        if not self._wanted.isdisjoint(held := self.table.sources.get(op, ())):
            given = given if op in held else self._read(op, operands, self._wanted)
            self._finer[op] = self._finer_version(op, given)
        for producer in map(self.table.producer.get, op.operands):
            if self.table.last_reader.get(producer) is op:
                self._finer.pop(producer, None)
        return result


@dataclass
class ControlEvaluator(F64Evaluator):
    """Rounds several times worse than any choice does, but gives equal values equal errors.

    What such a run changes is sensitive to all rounding, as a near tie or a residue is. What it
    leaves alone and a choice changes depends on two copies of a value being equal.
    """

    seed: int = 0
    sign: int = 1

    def apply(self, op: Instruction, operands: Sequence[Any]) -> Any:
        value = self.plain.apply(op, operands)
        if not (_is_sum(op) or (_is_float(op) and op.opcode in _ROUNDING)) or _is_constant(op):
            return value
        element, given = op.shape.type, list(operands)
        if _is_sum(op) and _is_float(op.operands[0]):
            x, unit = native(given[0]), unit_roundoff(F64 if element is F64 else F32)
            terms = x.size / max(value.size, 1) if is_plain_sum(op) else max(x.shape, default=1)
            amount = self.sign * unit * _SHAKE * math.sqrt(min(max(terms, 1), _LONGEST_RUN))
            given[0] = np.where(x % 1 == 0, x, x * _shaken(x, amount, self.seed))
        (exact,) = flatten(tuple(self.exactly(op, given)))
        key = exact if element is F64 else convert(exact, F32)
        moved = exact * _shaken(key, self.sign * _SHAKE * unit_roundoff(element), self.seed)
        is_exact = exact % 1 == 0 if element is F64 else widest(value) == exact
        return np.where(is_exact | ~np.isfinite(moved), value, convert(moved, element))
