"""Looks again, with arguments in f32, at two programs that 16 bits could not tell apart.

The verdict stays one on the user's own run. So what f32 shows counts only if each program is the
same there as it is on the arguments that were given.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.types import F32, ElementType
from ...ref.numerics import Array, convert, type_of
from ..bounds.interval import unit_roundoff
from ..evidence.measures import norm, relative
from ..frontends.trees import as_numpy, leaves_by_path
from .frameworks import Arguments, call, converted, is_float_array
from .nearness import Nearness, as_f64, difference
from .sameness import ProgramPair, shaken_input
from .shaking import by_value, room
from .sides import ComparedSide
from .widened import WideProgram, arranged_as

_LEAST_GAP = 8 * room(F32)
_STEPS = (2.7, -1.6, 1.1)
"""How far the arguments are scaled in each further call, in unit roundoffs of their own type."""
_MOST_CHANGE = 0.35
"""Rounding errors change wholly from call to call, while a difference of functions hardly does."""


class Gap(NamedTuple):
    """A difference in one result that stays when the arguments move."""

    nearness: Nearness
    own: Array
    theirs: Array


def float_arguments(given: Arguments) -> list[Array]:
    return [as_numpy(x) for x in leaves_by_path(given).values() if is_float_array(x)]


def _is_narrow(x: Any) -> bool:
    return is_float_array(x) and x.itemsize == 2


def narrow_type(given: Arguments) -> ElementType | None:
    """The coarsest type of 16 bits among the arguments."""
    types = [type_of(x) for x in float_arguments(given) if _is_narrow(x)]
    return max(types, key=unit_roundoff, default=None)


def in_f32(x: Array, step: float = 0) -> Array:
    """Widen a narrow array. With a `step`, its values move together and also one by one."""
    if not _is_narrow(x):
        return x
    wide, share = x.astype(np.float32), step * unit_roundoff(type_of(x))
    return np.asarray(wide * (1 + share * (1 + by_value(wide, int(10 * abs(step))))), np.float32)


def is_same_program(wide: WideProgram, narrow: WideProgram) -> bool:
    """A program may take its epsilon, or its whole method, from the type of its arguments."""
    if [x.shape for x in wide.exact] != [x.shape for x in narrow.exact]:
        return False
    found = ProgramPair(wide, narrow, range(len(wide.exact))).sameness()
    return all(x.verdict == "pass" for x in found)


def _reach_of_constants(program: WideProgram, given: Arguments, narrow: ElementType) -> list[float]:
    """How far each result may move if another program holds this one's constants in 16 bits."""
    if any(op.opcode == "iota" for op in program.ops):  # The other may hold a rounded table.
        return [np.inf] * len(program.exact)
    arguments = float_arguments(given)
    held = {
        op: x
        for op, x in program.inputs.items()
        if not any(x.shape == y.shape and arranged_as(x, y) is not None for y in arguments)
    }
    runs = [
        program.run({op: shaken_input(x, salt, room(narrow)) for op, x in held.items()})
        for salt in range(3)
    ]
    return [
        2 * max(norm(difference(run[n], x)) for run in runs if run[n].shape == x.shape)
        for n, x in enumerate(program.exact)
    ]


@np.errstate(all="ignore")
def lasting_gaps(
    candidate: ComparedSide,
    plain: ComparedSide,
    order: Sequence[int],
    results: Sequence[Array],
    narrow: ElementType,
    traces: tuple[WideProgram | None, WideProgram | None],
) -> dict[int, Gap]:
    """Call both in f32, and find the results that differ by something other than rounding.

    `results` are the candidate's on the given arguments, in the plain program's order.
    """

    def called(side: ComparedSide, change: Callable[[Array], Array]) -> list[Array]:
        found = call(side.function, side.framework, converted(side.framework, side.given, change))
        return [found[name] for name in side.names]

    def both(step: float) -> list[tuple[Array, Array]]:
        own, theirs = (called(x, lambda y: in_f32(y, step)) for x in (candidate, plain))
        return [(own[n], x) for n, x in zip(order, theirs, strict=True)]

    def is_telling(actual: Array, own: Array, theirs: Array) -> bool:
        if not all(is_float_array(x) and x.itemsize >= 4 for x in (own, theirs)):
            return False
        size = norm(as_f64(theirs))
        # Code that misreads the wider arrays gives something else altogether.
        is_alike = max(norm(difference(x, actual)) for x in (own, theirs)) < 0.2 * size
        is_rounded = type_of(own).is_float and (convert(own, narrow) == own).all()
        return is_alike and not is_rounded and norm(difference(own, theirs)) > _LEAST_GAP * size

    try:
        pairs = both(0)
        gaps = {n: difference(*x) for n, x in enumerate(pairs) if is_telling(results[n], *x)}
        for step in _STEPS:
            moved = both(step) if gaps else []
            gaps = {
                n: x
                for n, x in gaps.items()
                if norm(difference(*moved[n]) - x) < _MOST_CHANGE * norm(x)
            }
    except Exception:  # Neither function has promised to take f32.
        return {}
    reach = [np.inf] * len(pairs)
    if gaps and traces[1]:
        reach = _reach_of_constants(traces[1], plain.given, narrow)
    elif gaps and traces[0]:
        own_reach = _reach_of_constants(traces[0], candidate.given, narrow)
        reach = [own_reach[n] for n in order]
    found = {}
    for n, gap in gaps.items():
        own, theirs = pairs[n]
        near, far = (norm(difference(results[n], x)) for x in (own, theirs))
        # The real result must bear the gap out, and so must the plain program in its own types.
        is_clear = norm(gap) > reach[n] and near <= 1.02 * far
        if is_clear and traces[1]:
            is_clear = norm(difference(traces[1].exact[n], theirs)) < norm(gap) / 2
        error, wrong = relative(norm(gap), norm(as_f64(theirs))), abs(gap) > abs(gap).max() / 10
        nearness = (
            Nearness("fail", error, _LEAST_GAP, wrong=wrong)
            if is_clear
            else Nearness("inconclusive", error, error, reason="beyond rounding")
        )
        found[n] = Gap(nearness, own, theirs)
    return found
