"""Puts the answers of `numerics` together."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...ir import InputError, Instruction, Module, UnsupportedError
from ...ir.devices import device_grid, is_global
from ...ir.manual import has_manual_region
from ...ir.outputs import write_output
from ...ir.values import checked_arguments, flatten
from ...ref.running import check_runnable
from ..backends.base import Backend
from ..evidence.following import InstructionEvaluator
from ..evidence.nonfinite import NonFinite, Sighting, first_made
from ..inputs.arguments import make_inputs
from ..transform.runs import DeviceArgs
from ..transform.sources import original, source_of
from ..transform.surgery import without_calls
from . import page, text
from .advice import default_target, widening
from .evaluators import BackendEvaluator, Copies, WrittenEvaluator, wider
from .results import Advice, Kept, Loss, NonFiniteOrigin, OutputError
from .study import Study, studied

_LEAST_SHARE = 1e-3
_SPOILING_SHARE = 0.1
"""Of the error, from which an overflow is reported although the result stays finite."""


class Numerics:
    """Where a program makes its first NaN, and where it loses accuracy. It prints as a table."""

    first_nonfinite: NonFiniteOrigin | None
    losses: tuple[Loss, ...]
    """The worst first."""
    outputs: tuple[OutputError, ...]

    @np.errstate(all="ignore")
    def __init__(
        self,
        module: Module,
        device_args: DeviceArgs,
        backend: Backend | None = None,
        target: float | None = None,
        names: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> None:
        if target is not None and not target > 0:
            raise InputError(f"the target is a relative error above 0, such as 0.01, not {target}")
        check_runnable(module, len(device_args))
        if len(device_args) != 1 or not is_global(module):
            device_grid(module, len(device_args))
        self._original, self._module = module, without_calls(module)
        self._args = [checked_arguments(module, args) for args in device_args]
        count = len(module.entry.root.shape.leaves())
        self._names = list(names) or [f"result{f' {n}' * (count > 1)}" for n in range(count)]
        self.target, self.notes = target or default_target(module), list(notes)
        self.computed_by = f"{backend.name} ({backend.device})" if backend else "the reference"
        evaluator: Callable[..., InstructionEvaluator] = WrittenEvaluator
        if backend:
            if has_manual_region(module):
                raise UnsupportedError("a backend cannot return the values inside a shard_map")
            evaluator = partial(BackendEvaluator, copies=Copies(self._module, self._args, backend))
        keeps_excess = bool(backend and not backend.profile.rounds_each_op)
        self._study = studied(self._module, self._args, evaluator, keeps_excess, bool(backend))
        self._has_backend, self._causes = bool(backend), self._study.causes()
        results = self._study.results
        if backend:
            results = self._unobserved(backend)
        self.outputs = self._outputs(results)
        self.losses = tuple(
            Loss(
                *self._site(op),
                kind,
                share,
                self._study.readings[op].error,
                tuple(self._site(x)[0] for x in magnified),
            )
            for op, share, kind, magnified in self._causes
            if share >= _LEAST_SHARE
        )
        self._sighting, reached = self._first_made(evaluator)
        self.first_nonfinite = self._sighting and self._origin(self._sighting, reached)

    def _site(self, op: Instruction) -> tuple[str, str | None, str, str]:
        name = original(self._original, op).name
        return name, source_of(self._module, op), op.opcode, op.shape.text(layout=False)

    def _unobserved(self, backend: Backend) -> list[list[Any]]:
        """The module's own result, since a copy that returns every value is fused otherwise."""
        study, results = self._study, list(map(flatten, backend.run(self._original, self._args)))
        own, copys = study.worst_error(results), study.worst_error(study.results)
        if max(own, copys) > 2 * min(own, copys):
            self.notes.append(
                f"the table is of a copy that returns every value, whose error is {copys:.2g}, "
                f"where the module's own is {own:.2g}"
            )
        return results

    def _outputs(self, results: Sequence[Sequence[Any]]) -> tuple[OutputError, ...]:
        """With several devices, each is the worst of theirs."""
        found: dict[int, OutputError] = {}
        for truth in self._study.truths:
            actual = np.asarray(results[truth.device][truth.number])
            output = OutputError(
                self._names[truth.number],
                self._module.entry.root.shape.leaves()[truth.number].text(layout=False),
                truth.error(actual),
                truth.changed and truth.changed.name,
                *NonFinite.of(actual),
            )
            rivals = output, found.get(truth.number, output)
            found[truth.number] = max(rivals, key=lambda x: (x.nans, x.infinities, x.error))
        return tuple(found.values())

    def _first_made(
        self, evaluator: Callable[..., InstructionEvaluator]
    ) -> tuple[Sighting | None, list[int]]:
        study = self._study
        is_spoilt = any(NonFinite.of(x) for leaves in study.results for x in leaves)
        if is_spoilt and (found := first_made(self._module, self._args, evaluator)):
            return found
        # x / inf is a finite 0, and as wrong as any NaN.
        spoiling = {x.op for x in self._causes if x.share >= _SPOILING_SHARE}
        seen = (x.overflow for x in reversed(study.credits) if x.op in spoiling)
        return next((x for x in seen if x and not np.isfinite(complex(x.value))), None), []

    def _origin(self, seen: Sighting, reached: Sequence[int]) -> NonFiniteOrigin:
        loops = {op.name: op for op in self._module.entry.walk() if op.opcode == "while"}
        return NonFiniteOrigin(
            *self._site(seen.op),
            seen.value,
            seen.element,
            seen.operands,
            tuple((self._site(loops[name])[0], trip) for name, trip in seen.trips),
            seen.device if len(self._args) > 1 else None,
            tuple(self._names[n] for n in reached),
        )

    @property
    def error(self) -> float:
        """Of the worst output."""
        return max((output.error for output in self.outputs), default=0.0)

    @cached_property
    @np.errstate(all="ignore")
    def advice(self) -> Advice | None:
        """None where the error is under the target. It takes several more runs, when first read."""
        if self.error <= self.target:
            return None
        study: Study = studied(self._module, self._args) if self._has_backend else self._study
        if (before := study.worst_error(study.results)) <= self.target:
            return None
        ops, after = widening(self._module, self._args, study, self.target)
        order = {op: n for n, op in enumerate(self._module.entry.walk())}
        keep = [
            Kept(
                *self._site(op),
                max((wider(x.type) for x in op.shape.leaves()), key=lambda x: x.is_float).name,
            )
            for op in sorted(ops, key=order.__getitem__)
        ]
        return Advice(tuple(keep), before, after, self.target)

    def to_json(self) -> dict[str, Any]:
        return {
            "computed_by": self.computed_by,
            "first_nonfinite": self.first_nonfinite and asdict(self.first_nonfinite),
            "outputs": list(map(asdict, self.outputs)),
            "losses": list(map(asdict, self.losses)),
            "target": self.target,
            "advice": self.advice and asdict(self.advice),
            "notes": self.notes,
        }

    def _findings(self) -> text.Findings:
        return text.Findings(
            self._original.name,
            self.computed_by,
            self.first_nonfinite,
            self.outputs,
            self.losses,
            self.target,
            self.advice,
            self.notes,
        )

    def html(self, preface: str = "") -> str:
        """A whole page, with no script and nothing to fetch."""
        shares = {x.op: x.share for x in self._causes}
        first = self._sighting and self._sighting.op
        drawn = page.Drawn(self._module, self._study.readings, shares, first)
        return page.html(self._findings(), drawn, preface)

    def write_html(self, path: str | os.PathLike[str], preface: str = "") -> None:
        write_output(Path(path), self.html(preface).encode(errors="replace"))

    def _repr_html_(self) -> str:
        return page.framed(self.html())

    def __str__(self) -> str:
        return text.plain(self._findings())

    __repr__ = __str__


def analysed(
    module: Module,
    device_args: DeviceArgs | None,
    backend: Backend | None = None,
    target: float | None = None,
    seed: int = 0,
    devices: int | None = None,
    names: Sequence[str] = (),
) -> Numerics:
    """With no arguments, they are made up."""
    is_made_up = device_args is None and module.entry.parameters
    notes = ["the inputs are made up, and accuracy depends on them: give real ones"] * bool(
        is_made_up
    )
    return Numerics(
        module, device_args or make_inputs(module, seed, devices), backend, target, names, notes
    )
