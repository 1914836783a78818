"""One shadow run of a module: how far off each result is, and which instructions that is due to."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...ir import Instruction, Module
from ...ir.values import flatten
from ...ref.numerics import Array, type_of, widest
from ...ref.running import on_devices
from ..evidence.following import InstructionEvaluator
from ..evidence.measures import norm
from ..transform.runs import DeviceArgs
from .kinds import Kind
from .shadow import Reading, ShadowInterpreter
from .steps import HUGE, Shadowed, gap, inner, size_of, unmasked, unmasked_error
from .tape import Credit, Tape

_SMALL_CHANGE = 1 / 16
_SAMPLE = 256
_MOST_MAGNIFIED = 3


class Truth(NamedTuple):
    """One array of one device's result, in f64."""

    device: int
    number: int
    value: Array
    size: float
    """The norm that the array's error is relative to."""
    changed: Instruction | None
    """The parameter that it is a small update of. Its size is then that of the update."""

    def error(self, actual: Array) -> float:
        if actual.shape != self.value.shape:
            return 1.0
        return unmasked_error(actual, self.value, self.size)


def _truth(device: int, number: int, x: Array, arguments: Sequence[tuple[Any, Any]]) -> Truth:
    """Measure a small update against its own size, since losing it leaves weights nearly right."""
    found = Truth(device, number, x, size_of(x), None)
    for parameter, given in arguments if type_of(x).is_float else ():
        if given.shape == x.shape and type_of(given).is_float:
            sample, theirs = x.flat[:_SAMPLE], given.flat[:_SAMPLE]
            is_near = norm(gap(theirs, sample)) <= 2 * _SMALL_CHANGE * norm(sample)
            change = norm(gap(given, x)) if is_near else 0
            # A change as small as f64's own rounding does not count.
            if 1e-12 * found.size < change < _SMALL_CHANGE * found.size:
                return found._replace(size=change, changed=parameter)
    return found


def _seed(x: Shadowed, truth: Truth) -> Array:
    """Return a result's adjoint. It shares out the squared error, so the worst array leads."""
    apart = x.gap
    is_stray = np.abs(apart) >= HUGE
    weights = np.where(
        is_stray, (truth.size or 1) / np.sqrt(apart.size), np.abs(apart) * unmasked(x.truth)
    )
    weights = weights / (weights.max() or 1)
    credits = weights**2 * (min(truth.error(x.value), 1e50) ** 2 / (inner(weights, weights) or 1))
    return np.where(apart == 0, 0, credits / np.conj(widest(apart)))


class Contribution(NamedTuple):
    op: Instruction
    share: float
    kind: Kind
    magnified: list[Instruction]
    """The instructions whose rounding this one magnifies, the worst first."""


class Study(NamedTuple):
    results: list[list[Any]]
    """The leaves of each device's result."""
    truths: list[Truth]
    credits: list[Credit]
    readings: dict[Instruction, Reading]
    trip_errors: dict[Instruction, list[float]]
    """For each loop, the error of its state after each trip."""

    def worst_error(self, results: Sequence[Sequence[Any]]) -> float:
        return max((x.error(results[x.device][x.number]) for x in self.truths), default=0.0)

    def roundings(self) -> list[tuple[Instruction, float]]:
        """Each instruction's share of the error by its own rounding, the worst first."""
        amounts: Any = Counter()
        for credit in self.credits:
            amounts[credit.op] += credit.amount
        total = sum(map(abs, amounts.values())) or 1
        return sorted(((op, abs(x) / total) for op, x in amounts.items()), key=lambda x: -x[1])

    def causes(self) -> list[Contribution]:
        """A plain rounding that matters only because a later step magnifies it counts as that
        step's, which is where the program has to change.
        """
        groups: dict[Instruction, Any] = defaultdict(Counter)
        for credit in self.credits:
            passes_on = credit.kind == "rounding" and credit.magnifier
            op, kind = passes_on or (credit.op, credit.kind)
            groups[op][kind, credit.op] += credit.amount
        total = sum(abs(x) for group in groups.values() for x in group.values()) or 1
        causes = []
        for op, group in groups.items():
            kinds: Any = Counter()
            for (kind, _), amount in group.items():
                kinds[kind] += abs(amount)
            origins = dict.fromkeys(x for _, x in sorted(group, key=lambda key: -abs(group[key])))
            magnified = [x for x in origins if x is not op][:_MOST_MAGNIFIED]
            causes.append(
                Contribution(op, kinds.total() / total, kinds.most_common(1)[0][0], magnified)
            )
        return sorted(causes, key=lambda cause: -cause.share)


def studied(
    module: Module,
    device_args: DeviceArgs,
    evaluator_type: Callable[..., InstructionEvaluator],
    tape_bytes: float,
    keeps_excess: bool = False,
    may_be_wrong: bool = False,
) -> Study:
    count = max(len(device_args), module.num_partitions)
    tapes = [Tape(n, tape_bytes / count, may_be_wrong) for n in range(count)]
    shared: dict[str, Any] = {"readings": {}, "trip_errors": {}}
    walk = partial(ShadowInterpreter, evaluator_type=evaluator_type, keeps_excess=keeps_excess)
    results = list(map(flatten, on_devices(module, device_args, walk, tapes=tapes, **shared)))
    truths, credits = [], []
    for device, (leaves, args) in enumerate(zip(results, device_args, strict=True)):
        arguments = [
            (parameter, x)
            for parameter, value in zip(module.entry.parameters, args, strict=True)
            for x in flatten(value)
            if x is not None
        ]
        seeds: dict[Shadowed, Any] = {}
        for number, x in enumerate(leaves):
            if x.value is not None:
                truths.append(_truth(device, number, x.truth, arguments))
            if x.shadow is not None:
                seeds[x] = _seed(x, truths[-1]) + seeds.get(x, 0)
        credits += tapes[device].credits(seeds)
    return Study([[x.value for x in leaves] for leaves in results], truths, credits, **shared)
