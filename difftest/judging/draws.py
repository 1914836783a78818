"""Checks a module that comes without arguments, on several kinds of made-up ones.

They are chosen for what they can expose, and not for how tightly the result can be held.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...ir import ExecutionError, LimitError, Module, limits
from ...ir.values import flatten
from ...ref.numerics import Array, native, type_of
from ..backends.base import Backend
from ..backends.local import ReferenceBackend
from ..blame.explaining import listed
from ..bounds.interval import is_inexact
from ..evidence.policy import Effort, Policy
from ..evidence.room import require_room
from ..inputs.arguments import DENSE_STYLES, default_devices, exact_draws, make_inputs
from ..oracle.check import Check
from ..oracle.verdict import Verdict
from ..process.progress import doing
from ..transform.runs import DeviceArgs
from ..transform.surgery import takes_arguments
from .checking import concluded, prepared

_LIVELY_ENOUGH = 0.25
_SAMPLE = 4096
_STYLES_FOR_LARGE = 3


def liveliness(x: Array) -> float:
    """The share of the elements that are not zero, saturated or NaN. What is not finite also
    counts against the rest, since it spreads."""
    step = max(1, x.size // _SAMPLE) | 1
    values = native(x.flat[::step])
    finite = values[np.isfinite(values)]
    kinds, counts = np.unique(finite, return_counts=True)
    is_dead = (kinds == 0) | ((counts > 1) & (counts == counts.max(initial=0)))
    if not (kinds != 0).any():
        return 0.0 if values.size else 1.0
    return max(counts[~is_dead].sum(), 0.5) / values.size * (finite.size / values.size) ** 4


def _scores(check: Check, varying: Sequence[bool]) -> dict[int, float]:
    """For each float array that the arguments can reach."""
    results = [flatten(result) for result in check.expected.reference]
    return {
        n: max(liveliness(own[n]) for own in results)
        for n, x in enumerate(results[0])
        if varying[n] and x is not None and is_inexact(type_of(x))
    }


def _merit(scores: dict[int, float]) -> float:
    capped = np.minimum([*scores.values(), _LIVELY_ENOUGH], _LIVELY_ENOUGH)
    return float(np.log(capped + 1e-9).sum())


def _liveliest(draw: Callable[[str], Check], varying: Sequence[bool]) -> tuple[Check, list[int]]:
    """Also gives the arrays that it leaves unexercised."""
    tried: dict[str, dict[int, float]] = {}
    errors = []
    for style in DENSE_STYLES:
        check = draw(style)
        if check.expected.is_large and not (tried or check.expected.has_loop):
            check.run_ahead()
        try:
            tried[style] = _scores(check, varying)
        except ExecutionError as error:
            if isinstance(error, LimitError) and style == DENSE_STYLES[0]:
                raise
            errors.append(error)
            continue
        if min(tried[style].values(), default=1) >= _LIVELY_ENOUGH:
            return check, []
        if check.expected.is_large and len(tried) == _STYLES_FOR_LARGE:
            break
        del check
    if not tried:
        raise errors[0]
    # The earlier styles have mixed signs, so a later one has to be clearly better.
    best = max(tried, key=lambda style: _merit(tried[style]) - 0.5 * DENSE_STYLES.index(style))
    return draw(best), [n for n, score in tried[best].items() if not score]


def _no_evidence(names: Sequence[str]) -> str:
    return (
        f"{listed(names)}: nothing but zeros, NaNs or infinities on made-up inputs, which is no "
        "evidence; try real ones, with --inputs"
    )


def telling_inputs(module: Module, seed: int, devices: int | None) -> tuple[list[DeviceArgs], str]:
    """The liveliest first. Also says which results they leave unexercised, if any."""

    def draw(style: str) -> Check:
        args = make_inputs(module, seed, devices, style)
        return prepared(module, args, ReferenceBackend(), Policy())

    require_room(module, devices or default_devices(module))
    check, unexercised = _liveliest(draw, takes_arguments(module))
    expected = check.expected
    others = [] if expected.is_large else exact_draws(module, seed)
    draws = [expected.device_args, *(make_inputs(module, n, devices, x) for x, n in others)]
    return draws, _no_evidence([expected.names[n] for n in unexercised]) if unexercised else ""


def _unexercised(verdict: Verdict, names: Sequence[str]) -> Verdict:
    outputs = tuple(
        replace(x, verdict="inconclusive", evidence=None, reason="unexercised")
        if x.name in names and x.verdict == "pass"
        else x
        for x in verdict.outputs
    )
    message = "\n".join(filter(None, [_no_evidence(names), verdict.message]))
    return replace(verdict, verdict="inconclusive", outputs=outputs, message=message)


def check_made_up(
    module: Module,
    backend: Backend,
    policy: Policy,
    seed: int = 0,
    devices: int | None = None,
    against: Module | None = None,
    names: Sequence[str] = (),
) -> tuple[Verdict, DeviceArgs]:
    """The verdict, and the arguments that gave it."""
    meant = against or module

    def draw(style: str, seed: int = seed, policy: Policy = policy) -> Check:
        doing("making up inputs")
        args = make_inputs(meant, seed, devices, style)
        return prepared(module, args, backend, policy, against, names)

    require_room(meant, devices or default_devices(meant))
    check, unexercised = _liveliest(draw, takes_arguments(meant))
    verdict = concluded(check)
    expected = check.expected
    if verdict.verdict in ("fail", "unsupported"):
        return verdict, expected.device_args
    for kind in [] if expected.is_large or policy.has_tolerance else exact_draws(meant, seed):
        with suppress(ExecutionError), limits(max_loop_trips=64 + 8 * expected.longest_loop):
            other = draw(*kind, replace(policy, effort=Effort.QUICK, repeat=1))
            if (found := other.verdict()).failure:
                found = min(concluded(draw(*kind)), found, key=lambda x: not x.failure)
                note = "this is on made-up inputs of small whole numbers; others gave no failure"
                found = replace(found, message="\n".join(filter(None, [found.message, note])))
                return found, other.expected.device_args
            if found:
                scores = _scores(other, [True] * len(expected.names)) if unexercised else {}
                unexercised = [n for n in unexercised if not scores[n]]
    if unexercised and verdict.outputs:
        verdict = _unexercised(verdict, [expected.names[n] for n in unexercised])
    return verdict, expected.device_args
