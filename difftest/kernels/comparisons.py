"""Lets `compare` take a candidate that launches Triton kernels, where there is no GPU."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...ir import HloError, InputError
from ...ir.types import F16, ElementType
from ..comparing.comparison import ComparisonSettings, compared
from ..comparing.frameworks import Arguments, call, converted, dtype_of, is_float_array
from ..comparing.reporting import Comparison, worst
from ..frontends.table import framework_of_function, is_instance
from ..frontends.trees import leaves_by_path, map_leaves
from .session import DEFAULT_TARGET, SimulatedCard, current_card, simulated_card

_MOST_RESIZED = 4
_TF32_NOTE = (
    "a kernel multiplies in TF32, so the result was held to that precision; for f32's, give "
    'tl.dot input_precision="ieee"'
)


class _Launched(BaseException):
    """Signals a launch. It is not an Exception, so the candidate's own handlers let it through."""


def _is_shape(x: Any) -> bool:
    return is_instance(x, "jax", "ShapeDtypeStruct") or getattr(x, "is_meta", False)


def _launches_a_kernel(candidate: Any, given: Arguments, target: str) -> bool:
    """Calls the candidate as far as its first launch. Only then may it be told of a GPU."""

    def stop(*_: Any) -> None:
        raise _Launched

    given = map_leaves(lambda _, x: np.zeros(x.shape, dtype_of(x)) if _is_shape(x) else x, given)
    with simulated_card(target) as card, suppress(Exception):
        card.driver.before_compiling = stop
        try:
            call(candidate, "torch", converted("torch", given))
        except _Launched:
            return True
    return False


def _on_values(
    candidate: Any, plain: Any, given: Arguments, settings: ComparisonSettings, card: SimulatedCard
) -> Comparison:
    simulation, tuning = card.simulation, card.tuning
    earlier = [len(x) for x in (simulation.launches, simulation.faults, simulation.refusals)]
    tuning.chosen.clear()

    def configurations() -> Iterator[None]:
        for rank in range(1, tuning.most):
            tuning.choice = rank
            yield

    def hidden_type() -> ElementType | None:
        return F16 if any(x.uses_tf32 for x in simulation.launches[earlier[0] :]) else None

    found = Comparison("unsupported", "triton", "")
    try:
        own = replace(
            settings,
            untraced="it launches kernels",
            other_calls=configurations,
            hidden_type=hidden_type,
        )
        with card.mode.reading_results():
            found = compared(candidate, plain, given, own)
    except HloError:
        if not simulation.faults[earlier[1] :]:
            raise
    finally:
        tuning.choice = 0
    version = sys.modules["triton"].__version__
    facts: Any = {
        "backend": "triton",
        "device": f"Triton {version} for {simulation.target}, on the simulator",
        "origin": "own call",
        "judged": "the candidate's own call, with its kernels on the simulator",
    }
    for fault in simulation.faults[earlier[1] :]:
        return Comparison(
            "fail", **facts, failure=fault.check, message=fault.message, source=fault.source
        )
    for refusal in simulation.refusals[earlier[2] :]:
        return Comparison("unsupported", **facts, message=refusal)
    notes = [found.message, _TF32_NOTE * bool(hidden_type()), *simulation.notes]
    if found.verdict == "fail":
        notes += [f"{name} ran with {config}" for name, config in tuning.chosen.items()]
    return replace(found, **facts, message="\n".join(filter(None, notes)))


def _uneven(given: Arguments) -> Iterator[Arguments]:
    """The same shapes, with one of their even sizes made odd wherever it occurs."""
    shapes = [x.shape for x in leaves_by_path(given).values() if _is_shape(x)]
    sizes = {n for shape in shapes for n in shape if n > 2 and n % 2 == 0}
    for size in sorted(sizes, reverse=True)[:_MOST_RESIZED]:

        def resized(_: str, x: Any, size: int = size) -> Any:
            shape = [n - (n == size) for n in x.shape]
            return sys.modules["jax"].ShapeDtypeStruct(shape, dtype_of(x)) if _is_shape(x) else x

        yield map_leaves(resized, given)


def _on_shapes(
    candidate: Any, plain: Any, given: Arguments, settings: ComparisonSettings, card: SimulatedCard
) -> Comparison:
    def on(shapes: Arguments) -> Comparison:
        generator = np.random.default_rng(settings.seed)

        def drawn(_: str, x: Any) -> Any:
            return generator.standard_normal(x.shape).astype(dtype_of(x)) if _is_shape(x) else x

        # What integers may be, only a trace of the plain function can tell.
        if all(is_float_array(x) for x in leaves_by_path(shapes).values() if _is_shape(x)):
            shapes = map_leaves(drawn, shapes)
        return _on_values(candidate, plain, shapes, settings, card)

    found, tried = on(given), []
    for other in _uneven(given) if found.verdict in ("pass", "inconclusive") else ():
        listed = ", ".join(str(list(x.shape)) for x in leaves_by_path(other).values())
        try:
            verdict = on(other)
        except InputError:
            continue
        if verdict.failure == "crash" or verdict.verdict == "unsupported":
            continue  # A candidate may refuse sizes that it was not written for.
        if worst([verdict.verdict, found.verdict]) == "fail":
            note = f"this is with the shapes {listed}; an assertion that refuses them would pass"
            return replace(verdict, message=f"{verdict.message}\n{note}")
        tried.append(listed)
    note = "the inputs were made up" + "".join(f", also with the shapes {x}" for x in tried)
    return replace(found, message=f"{found.message}\n{note}")


def _needs_simulating(candidate: Any, given: Arguments, target: str | None) -> bool:
    if not callable(candidate) or framework_of_function(candidate) not in (None, "torch"):
        return False
    card = current_card.get()
    if not (target or card):
        is_loaded = all(sys.modules.get(name) for name in ("triton", "torch"))
        if not is_loaded or sys.modules["torch"].cuda.is_available():
            return False
    return _launches_a_kernel(candidate, given, target or DEFAULT_TARGET)


def compared_with_kernels(
    candidate: Any, plain: Any, given: Arguments, settings: ComparisonSettings, target: str | None
) -> Comparison:
    """Inside `simulate`, the card is that one's unless `target` names another."""
    had_triton, outer = "triton" in sys.modules, current_card.get()
    if settings.backend or not _needs_simulating(candidate, given, target):
        if target:
            raise InputError("target= is for a candidate that launches Triton, or for a backend")
        found = compared(candidate, plain, given, settings)
        # The candidate may have imported Triton only when it was called.
        may_need = found.failure == "crash" and not (had_triton or settings.backend)
        if not (may_need and _needs_simulating(candidate, given, target)):
            return found
    name = target or (outer.simulation.target if outer else DEFAULT_TARGET)
    with simulated_card(name) as card:
        has_shapes = any(map(_is_shape, leaves_by_path(given).values()))
        found = (_on_shapes if has_shapes else _on_values)(candidate, plain, given, settings, card)
    if outer:
        outer.simulation.launches += card.simulation.launches
    return found
