"""Chooses the run that `numerics` explains, and studies it as closely as the backend allows."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from ...ir import HloError, Module, UnsupportedError
from ...ir.limiting import current_limits
from ...ir.manual import has_manual_region
from ...ir.values import flatten
from ..backends.base import Backend, origin_of
from ..bounds.profile import XLA
from ..evidence.following import InstructionEvaluator
from ..evidence.nonfinite import NonFinite
from ..transform.runs import DeviceArgs
from ..transform.surgery import without_calls
from .advice import default_target
from .evaluators import BackendEvaluator, Copies, WrittenEvaluator, is_plain_sum, results_of
from .footprint import spare_bytes
from .study import Study, studied

Results = Sequence[Sequence[Any]]
"""The leaves of each device's result."""

_NOTICEABLE = 2
"""Two errors are told apart if one is this many times the other."""


def non_finite_count(results: Results) -> int:
    return sum(sum(NonFinite.of(x)) for leaves in results for x in leaves)


class StudiedRun:
    """A run's own results, and a study of the values that led to them.

    `backends` are the ways to run the module, such as a function's call and that call under jit.
    The first is explained, unless another gives more NaNs and infinities. With no backend, the
    run is the reference's. `studied_module` computes the same as `module`.
    """

    def __init__(
        self,
        module: Module,
        studied_module: Module,
        device_args: DeviceArgs,
        backends: Sequence[Backend],
    ) -> None:
        self.module, self.device_args = without_calls(studied_module), device_args
        self.notes: list[str] = []
        self._original, spare = module, spare_bytes(self.module, len(device_args))
        runs = self._runs(backends)
        self.backend, self.actual = max(
            runs, key=lambda run: non_finite_count(run[1]), default=(None, None)
        )
        self.profile = self.backend.profile if self.backend else XLA
        """What the compiler may do. XLA's rules stand in where there is none."""
        copies = self._copies(self.backend, spare) if self.backend else None
        spare -= Copies.bytes_needed(self.module, len(device_args)) if copies else 0
        self.tape_bytes = min(spare / 2, current_limits().max_array_bytes / 4)
        self.has_copies = bool(copies)
        self.evaluator_type: Callable[..., InstructionEvaluator] = self._models[0]
        if copies:
            self.evaluator_type = partial(BackendEvaluator, copies=copies)
        keeps_excess = self.has_copies and not self.profile.rounds_each_op
        self.study = self._studied(self.evaluator_type, keeps_excess, self.has_copies)
        if not copies and self.model is not self.evaluator_type:
            self.evaluator_type, self.study = self.model, self._studied(self.model)
        self.results: Results = self.actual or self.study.results
        self._compare(runs)

    def _studied(self, evaluator_type: Callable[..., Any], *flags: bool) -> Study:
        return studied(self.module, self.device_args, evaluator_type, self.tape_bytes, *flags)

    def _is_own_call(self, backend: Backend) -> bool:
        return origin_of(backend, self._original).kind == "own call"

    def name_of(self, backend: Backend | None) -> str:
        if not backend:
            return "the reference"
        if self._is_own_call(backend):
            return f"{origin_of(backend, self._original).description} ({backend.device})"
        return f"{backend.name} ({backend.device})"

    def _runs(self, backends: Sequence[Backend]) -> list[tuple[Backend, Results]]:
        runs: list[tuple[Backend, Results]] = []
        for backend in backends:
            try:
                results = backend.run(self._original, self.device_args)
                runs.append((backend, list(map(flatten, results))))
            except UnsupportedError as error:
                if not self._is_own_call(backend):
                    raise
                self.notes.append(f"{self.name_of(backend)} is left out: {error.message}")
        return runs

    def _copies(self, backend: Backend, spare: float) -> Copies | None:
        """Return None where a call can be made, but the values inside it cannot be had."""
        try:
            if has_manual_region(self.module):
                raise UnsupportedError("a backend cannot return the values inside a shard_map")
            limits = current_limits()
            need = Copies.bytes_needed(self.module, len(self.device_args))
            if need > spare:
                total = int(limits.max_array_bytes - spare) + need
                limits.require("max_array_bytes", total, "keeping every value takes {} bytes")
            return Copies(self.module, self.device_args, backend)
        except HloError as error:
            if not self._is_own_call(backend):
                raise
            self.notes.append(
                "the outputs are the call's own, but the values inside it come from the "
                f"reference: {error.message.splitlines()[0]}"
            )
        return None

    @cached_property
    def _models(self) -> list[Callable[..., WrittenEvaluator]]:
        if not self.backend:
            return [WrittenEvaluator]
        sums = [op.shape.type for op in self.module.entry.walk() if is_plain_sum(op)]
        is_open = not self.profile.sums_narrow_floats_in_f32 and any(x.bits < 32 for x in sums)
        flushes = self.profile.flushes_subnormals
        return [
            partial(WrittenEvaluator, narrow_sums=narrow, flushes=flushes)
            for narrow in [False, True][: 1 + is_open]
        ]

    @cached_property
    def model(self) -> Callable[..., WrittenEvaluator]:
        """The way to run the module on the host whose error is nearest to the real run's."""
        if not (self.actual and self._models[1:]):
            return self._models[0]
        real = self.study.worst_error(self.actual) + 1e-30

        def distance(model: Callable[..., WrittenEvaluator]) -> float:
            own = self.study.worst_error(results_of(self.module, self.device_args, model))
            return abs(math.log((own + 1e-30) / real))

        return min(self._models, key=distance)

    def study_of_model(self) -> Study:
        return self._studied(self.model) if self.has_copies else self.study

    def _compare(self, runs: Sequence[tuple[Backend, Results]]) -> None:
        """Note each other run whose error is noticeably different."""
        own = self.study.worst_error(self.results)
        inside = "a copy that returns every value" if self.has_copies else "the reference"
        others = [(f"the losses come from {inside}, which", self.study.results)]
        others += [(self.name_of(backend), results) for backend, results in runs]
        for name, results in others:
            error, count = self.study.worst_error(results), non_finite_count(results)
            if bool(count) != bool(non_finite_count(self.results)):
                self.notes.append(f"{name} gives a result that is{' not' * bool(count)} finite")
            elif max(own, error) > max(_NOTICEABLE * min(own, error), default_target(self.module)):
                self.notes.append(f"{name} has an error of {error:.2g}, not {own:.2g}")
