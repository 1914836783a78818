"""Puts the answers of `numerics` together."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...ir import InputError, Instruction, Module
from ...ir.devices import device_grid, is_global
from ...ir.outputs import write_output
from ...ir.values import checked_arguments
from ...ref.running import check_runnable
from ..backends.base import Backend
from ..evidence.nonfinite import NonFinite, Sighting
from ..transform.runs import DeviceArgs
from ..transform.sources import original, source_of
from . import page, text
from .advice import default_target, widening
from .evaluators import wider
from .hazards import FoundHazard, HazardSearch, remedy
from .kinds import rounded_constant
from .origins import first_non_finite, non_finite_arguments
from .results import Advice, Hazard, Kept, Located, LoopError, Loss, NonFiniteOrigin, OutputError
from .runs import StudiedRun, non_finite_count

MADE_UP = "the inputs are made up, and accuracy depends on them, so give real ones"

_LEAST_SHARE = 1e-3
_SPOILING_SHARE = 0.1
"""An overflow that causes this share of the error is reported even if the result is finite."""
_MOST_ARGUMENTS = 3


class Numerics:
    """Where a program makes its first NaN, loses accuracy, or depends on the compiler's choices.

    It prints as a table. `backend` may list several ways to run the module, as `StudiedRun` says.
    """

    first_nonfinite: NonFiniteOrigin | None
    losses: tuple[Loss, ...]
    """The worst comes first."""
    outputs: tuple[OutputError, ...]
    loops: tuple[LoopError, ...]

    @np.errstate(all="ignore")
    def __init__(
        self,
        module: Module,
        device_args: DeviceArgs,
        backend: Backend | list[Backend] | None = None,
        target: float | None = None,
        names: Sequence[str] = (),
        notes: Sequence[str] = (),
        *,
        source_folders: Sequence[str | os.PathLike[str]] = (),
        with_unrounded_constants: Module | None = None,
    ) -> None:
        if target is not None and not target > 0:
            raise InputError(f"the target is a relative error above 0, such as 0.01, not {target}")
        self._folders = [Path(x).expanduser().resolve() for x in source_folders]
        for folder in (x for x in self._folders if not x.is_dir()):
            raise InputError(f"the source folder {folder} is not a folder")
        check_runnable(module, len(device_args))
        if len(device_args) != 1 or not is_global(module):
            device_grid(module, len(device_args))
        self._original = with_unrounded_constants or module
        self._args = [checked_arguments(module, args) for args in device_args]
        backends = backend if isinstance(backend, list) else [backend] if backend else []
        self._run = run = StudiedRun(module, self._original, self._args, backends)
        self._module, self._study, self._causes = run.module, run.study, run.study.causes()
        count = len(module.entry.root.shape.leaves())
        self._names = list(names) or [f"result{f' {n}' * (count > 1)}" for n in range(count)]
        self.target, self.notes = target or default_target(module), [*notes, *run.notes]
        self.computed_by = run.name_of(run.backend)
        self.outputs = self._outputs(run.results)
        self.losses = tuple(
            Loss(
                *self._site(op),
                kind,
                share,
                self._study.readings[op].error,
                tuple(self._site(x)[0] for x in magnified),
                rounded_constant(op),
            )
            for op, share, kind, magnified in self._causes
            if share >= _LEAST_SHARE
        )
        self.loops = tuple(
            LoopError(*self._site(op), tuple(errors))
            for op, errors in self._study.trip_errors.items()
        )
        self._sighting, reached = self._first_made()
        self.first_nonfinite = self._sighting and self._origin(self._sighting, reached)

    def _site(self, op: Instruction) -> tuple[str, str | None, str, str]:
        name = original(self._original, op).name
        return name, source_of(self._module, op), op.opcode, op.shape.text(layout=False)

    def _outputs(self, results: Sequence[Sequence[Any]]) -> tuple[OutputError, ...]:
        """With several devices, each output is that of the device where it is worst."""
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

    def _note_arguments(self) -> None:
        given = list(non_finite_arguments(self._module, self._args))
        for parameter, device, x in given[:_MOST_ARGUMENTS]:
            name = source_of(self._module, parameter) or f"%{parameter.name}"
            where = f" on device {device}" * (len(self._args) > 1)
            self.notes.append(f"the argument {name} already holds {NonFinite.of(x)}{where}")
        if (rest := len(given) - _MOST_ARGUMENTS) > 0:
            self.notes.append(f"{rest:,} more arguments are not all finite")

    def _first_made(self) -> tuple[Sighting | None, list[int]]:
        run, study = self._run, self._study
        if non_finite_count(run.results):
            self._note_arguments()
            evaluators = [run.evaluator_type]
            if not non_finite_count(study.results):
                # Only the real run goes wrong, so look for a choice that its compiler has made.
                evaluators = [x.evaluator_type for x in self._found_hazards if x.occurs]
            for evaluator in evaluators:
                if found := first_non_finite(self._module, self._args, evaluator, run.model):
                    return found
        elif non_finite_count(study.results):
            return None, []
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
        """The error of the worst output."""
        return max((output.error for output in self.outputs), default=0.0)

    @cached_property
    @np.errstate(all="ignore")
    def _found_hazards(self) -> list[FoundHazard]:
        run = self._run
        return HazardSearch(run.module, self._args, run.profile, run.study, run.actual).hazards()

    @cached_property
    def hazards(self) -> tuple[Hazard, ...]:
        """The places where a compiler's choice changes the result wholly, found when first read."""
        return tuple(
            Hazard(
                *self._site(x.choices[0].op),
                x.choices[0].kind,
                tuple(Located(*self._site(op)) for op in dict.fromkeys(c.value for c in x.choices)),
                tuple(self._names[n] for n in x.outputs),
                x.effect,
                x.occurs,
                remedy(x),
            )
            for x in self._found_hazards
        )

    @cached_property
    @np.errstate(all="ignore")
    def advice(self) -> Advice | None:
        """What to widen, found when first read. It is None if the error is under the target."""
        if self.error <= self.target:
            return None
        run, study = self._run, self._run.study_of_model()
        if (before := study.worst_error(study.results)) <= self.target:
            return None
        ops, after = widening(run.module, self._args, study, self.target, run.model, run.tape_bytes)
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
            "loops": list(map(asdict, self.loops)),
            "hazards": list(map(asdict, self.hazards)),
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
            self.loops,
            self.hazards,
            self.target,
            self.advice,
            self.notes,
        )

    def html(self, preface: str = "") -> str:
        """Return a whole page, which has no script and fetches nothing."""
        shares = {x.op: x.share for x in self._causes}
        first = self._sighting and self._sighting.op
        hazards = [x.choices[0].op for x in self._found_hazards]
        drawn = page.Drawn(
            self._module, self._study.readings, shares, first, hazards, self._folders
        )
        return page.html(self._findings(), drawn, preface)

    def write_html(self, path: str | os.PathLike[str], preface: str = "") -> None:
        write_output(path, self.html(preface))

    def _repr_html_(self) -> str:
        return page.framed(self.html())

    def __str__(self) -> str:
        return text.plain(self._findings())

    __repr__ = __str__
