"""A worker's part of a campaign: makes numbered modules and checks them."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ..gpu.options import CHOICES
from ..ir import parse
from .backends import Backend, get_backend
from .checking import check_replicated
from .generate.features import Feature, features_of
from .generate.guidance import Guidance
from .generate.mutation import Original, mutant
from .generate.plans import draw_options
from .generate.recipe import steered_example, validate
from .generate.swarm import NATIVE_ELEMENTS, SIMULATED_ELEMENTS, Scope
from .packing import Answered, can_be_packed, packed
from .shrink import Run
from .verdict import Verdict, judge, run_backend

PACK = 4
"""Modules in one compile."""
BATCH = 16
"""Batches of this many consecutive numbers, starting at a multiple of it, pack best."""
_PACKING_BACKENDS = ("gpu",)
_AIMED_SHARE = 0.25
"""Of the packs, those that aim at a pass or an emitter that has seldom fired."""
_UNGUIDED_SHARE = 0.03
"""Of the modules, those that ignore what has been learnt, so that a wrong lesson is unlearnt."""


@dataclass(frozen=True)
class Settings:
    """What to generate, and what to run it on. Every field is plain data."""

    backend: str = "gpu"
    seed: int = 0
    devices: tuple[int, ...] = (1,)
    """Modules take these counts in turn."""
    ops: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the backend. They override those that are drawn."""
    max_elements: int | None = None
    """No generated array is larger."""
    mutate: tuple[str, ...] = ()
    """The HLO text of modules to vary, instead of making new ones."""

    def scope(self, devices: int) -> Scope:
        usual = SIMULATED_ELEMENTS if self.backend in ("gpu", "ref") else NATIVE_ELEMENTS
        limit = usual if self.max_elements is None else self.max_elements
        return Scope(devices, self.ops, self.types, limit)

    def validate(self) -> None:
        for devices in self.devices:
            validate(self.scope(devices))
        for text in self.mutate:
            mutant(random.Random(0), _original(text), self.scope(1), Guidance())


@dataclass(frozen=True)
class Trial:
    number: int
    run: Run
    """The module of that number; or its whole pack, if it goes wrong only there."""
    verdict: Verdict
    features: frozenset[Feature]


@dataclass(frozen=True, eq=False)
class Candidate:
    number: int
    run: Run
    features: set[Feature]

    def trial(self, verdict: Verdict, backend: Backend, run: Run | None = None) -> Trial:
        fired = {("strategies", name) for name in getattr(backend, "strategies", ())}
        return Trial(self.number, run or self.run, verdict, frozenset(self.features | fired))


@lru_cache(maxsize=256)
def _original(text: str) -> Original:
    return Original(parse(text))


def _pack_number(settings: Settings, number: int) -> int:
    """Only modules for one device are packed, so each pack spans the numbers of PACK of those."""
    return number // (PACK * len(settings.devices) // max(1, settings.devices.count(1)))


def _drawn_options(
    source: random.Random, devices: int, levers: Sequence[Feature]
) -> dict[str, Any]:
    options = draw_options(source, devices)
    for name, choices in CHOICES.items():
        for value in choices:
            if ("options", f"{name}={value}") in levers:
                options[name] = value
    return options | {"cache": False}


def draw_candidate(settings: Settings, number: int, guidance: Guidance) -> Candidate:
    source = random.Random(f"{settings.seed}/{number}")
    devices = settings.devices[number % len(settings.devices)]
    # The modules of one pack are compiled together, so they share their options.
    plan = random.Random(f"{settings.seed}/{_pack_number(settings, number)}/plan")
    levers = guidance.levers(plan) if plan.random() < _AIMED_SHARE else []
    guidance = Guidance() if source.random() < _UNGUIDED_SHARE else guidance
    if settings.mutate:
        original = _original(source.choice(settings.mutate))
        devices, motifs = original.devices, []
        module, args = mutant(source, original, settings.scope(devices), guidance)
    else:
        (module, args), motifs = steered_example(source, settings.scope(devices), guidance, levers)
    drawn = {}
    if settings.backend == "gpu":
        drawn = _drawn_options(plan if devices == 1 else source, devices, levers)
    run = Run(module, [args] if devices == 1 else args, {**drawn, **settings.options})
    features = features_of(module.entry.walk()) | {("motifs", name) for name in motifs}
    features |= {("options", f"{name}={run.options[name]}") for name in drawn if name in CHOICES}
    return Candidate(number, run, features)


def numbered_run(settings: Settings, number: int, guidance: Guidance | None = None) -> Run:
    """The same three arguments always give the same run."""
    return draw_candidate(settings, number, guidance or Guidance()).run


def _alone(name: str, candidate: Candidate) -> Trial:
    run = candidate.run
    backend = get_backend(name, **run.options)
    return candidate.trial(check_replicated(run.module, run.device_args, backend), backend)


def _together(name: str, candidates: Sequence[Candidate]) -> Iterator[Trial]:
    """One compile settles those that pass. Any other is checked again by itself."""
    pack = packed([candidate.run for candidate in candidates])
    backend = get_backend(name, **pack.options)
    outcome = run_backend(backend, pack.module, pack.device_args, Verdict("fail", "", ""))
    unsettled, went_wrong = list(candidates), isinstance(outcome, Verdict)
    results = () if isinstance(outcome, Verdict) else outcome[0]
    for candidate, result in zip(candidates, results, strict=False):
        answered = Answered(backend.name, backend.profile, backend.device, [result])
        verdict, _ = judge(candidate.run.module, candidate.run.device_args, answered)
        went_wrong |= verdict.verdict == "fail"
        if verdict:
            unsettled.remove(candidate)
            yield candidate.trial(verdict, backend)
    trials = [_alone(name, candidate) for candidate in unsettled]
    if went_wrong and all(t.verdict.verdict in ("pass", "inconclusive") for t in trials):
        verdict = check_replicated(pack.module, pack.device_args, backend)
        if verdict.verdict == "fail":
            trials[0] = unsettled[0].trial(verdict, backend, pack)
    yield from trials


def run_trials(
    settings: Settings, numbers: Sequence[int], guidance: Guidance | None = None
) -> Iterator[Trial]:
    """One trial for each number, in any order, each as soon as it is judged."""
    for _, group in itertools.groupby(numbers, lambda number: _pack_number(settings, number)):
        waiting = []
        for number in group:
            candidate = draw_candidate(settings, number, guidance or Guidance())
            if settings.backend in _PACKING_BACKENDS and can_be_packed(candidate.run):
                waiting.append(candidate)
            else:
                yield _alone(settings.backend, candidate)
        if len(waiting) > 1:
            yield from _together(settings.backend, waiting)
        elif waiting:
            yield _alone(settings.backend, waiting[0])
