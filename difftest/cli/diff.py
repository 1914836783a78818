"""`hlocheck diff`."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from ... import ir
from ..backends import Backend, get_backend
from ..bounds.profile import PROFILES
from ..evidence.policy import Policy
from ..findings.markdown import write_lone_bug_report
from ..findings.recorded import save_recording
from ..findings.records import record
from ..frontends.program import TracedProgram
from ..judging import judge
from ..judging.programs import judge_recording
from ..oracle.verdict import Verdict
from ..process.progress import listening
from ..transform.runs import DeviceArgs, Run
from .common import (
    STATUSES,
    Status,
    backend_options,
    html_option,
    input_options,
    json_option,
    policy_options,
    print_error,
    print_json,
    worst,
)
from .limits import limit_options
from .loading import module_and_inputs
from .progress import activity
from .recordings import Recording, recording_of
from .saving import save_pair, saving_on_interrupt


def _page(
    module: ir.Module, device_args: DeviceArgs, backend: Backend | None, verdict: str, path: Path
) -> str:
    """Of the first module that does not pass. Its verdict stands, whatever happens here."""
    from ..accuracy.analysis import Numerics

    try:
        Numerics(module, device_args, backend).write_html(path, preface=verdict)
    except (ir.HloError, OSError) as error:
        return f"{path} was not written: {error}"
    return f"see {path}"


@dataclass
class _Diff:
    """What the command line says, for all its files."""

    backend: str
    options: dict[str, Any]
    is_backend_named: bool
    original: str | None
    outputs: str | None
    profile: str | None
    out: Path | None
    html: Path | None
    policy: Policy
    given: dict[str, Any]

    @cached_property
    def executor(self) -> Backend:
        return get_backend(self.backend, **self.options)

    def check(self, source: ir.Source) -> tuple[dict[str, Any], str]:
        """The row for --json, and the text."""
        given, against = self.given, None
        module, device_args = module_and_inputs(self.original or source, **given)
        if self.original:
            module, against = source.load(device_args and device_args[0]), module
            if not given["inputs"] and (snapshot := source.snapshot(module)):
                device_args = snapshot.device_args
        recording = recording_of(source, module, device_args, given["inputs"], self.outputs)
        if self.profile and not recording:
            raise ir.InputError("--profile says where a recorded result came from: give --outputs")
        with activity(source.name) as say, listening(say):
            if recording:
                return self._recorded(recording, device_args or [[]], against)
            made_up = {"seed": given["seed"], "devices": given["devices"]}
            verdict, device_args, _ = judge(
                module, device_args, self.executor, self.policy, against=against, **made_up
            )
        return self._compiled(verdict, Run(module, device_args, self.options), against)

    def _compiled(
        self, verdict: Verdict, run: Run, against: ir.Module | None
    ) -> tuple[dict[str, Any], str]:
        row, text, out, policy = asdict(verdict), str(verdict), self.out, self.policy
        if out and verdict.failure and against:
            row["replay"] = save_pair(run, against, self.backend, policy, out)
            text += f"\nsaved both modules, not reduced; replay with\n  {row['replay']}"
        elif out and verdict.failure:
            with saving_on_interrupt(out, self.backend, policy):
                finding = record(run, self.backend, verdict, out, policy=policy)
            row["finding"] = asdict(finding)
            write_lone_bug_report(finding)
            text += (
                f"\nshrunk to {finding.instructions} instructions; replay with\n  {finding.replay}"
            )
        return row, self._with_page(text, verdict, run, self.executor)

    def _recorded(
        self, recording: Recording, device_args: DeviceArgs, against: ir.Module | None
    ) -> tuple[dict[str, Any], str]:
        """Only a backend that is named, or XLA for a snapshot from a CPU, runs the copies."""
        copies = self.executor if self.is_backend_named else None
        profile, module = self.profile or recording.profile, recording.module
        if recording.is_from_cpu:
            copies, profile = copies or get_backend("xla", platform="cpu"), profile or "xla"
        program = TracedProgram(module, None, notes=() if against else recording.notes)
        verdict = judge_recording(
            program,
            device_args,
            recording.results,
            profile,
            copies,
            self.policy,
            recording.description,
            against=against,
        ).verdict
        row, text = asdict(verdict), str(verdict)
        run = Run(against or module, device_args, self.options)
        if self.out and verdict.failure:
            rules = profile or (self.backend if copies and self.backend in PROFILES else "xla")
            facts = verdict, self.out, self.policy, recording.description
            row["replay"] = save_recording(run, recording.results, rules, *facts).replay
            text += f"\nsaved the recording, not reduced; replay with\n  {row['replay']}"
        return row, self._with_page(text, verdict, run, copies)

    def _with_page(self, text: str, verdict: Verdict, run: Run, backend: Backend | None) -> str:
        if not (self.html and verdict.verdict in ("fail", "inconclusive") and run.device_args):
            return text
        path, self.html = self.html, None
        return f"{text}\n{_page(run.module, run.device_args, backend, text, path)}"


@click.command()
@click.argument("files", nargs=-1, required=True)
@backend_options
@input_options
@click.option(
    "--against",
    "original",
    metavar="B.hlo",
    help="Hold the results to this module's, such as the same before a pass or partitioning.",
)
@click.option(
    "--outputs",
    metavar="Y.npz",
    help="Judge this result, which was computed elsewhere from --inputs; or A.npy,B.npy.",
)
@click.option(
    "--profile",
    type=click.Choice(list(PROFILES)),
    help="What the recorded result's compiler may do with floating point.  [default: xla]",
)
@policy_options
@limit_options
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Shrink each failure, and save it in this folder.",
)
@html_option
@json_option
def diff(
    files: tuple[str, ...],
    backend: str,
    options: dict[str, Any],
    original: str | None,
    outputs: str | None,
    profile: str | None,
    out: Path | None,
    html: Path | None,
    as_json: bool,
    policy: Policy,
    **given: Any,
) -> Status:
    """Compare a backend, or a recorded result, with the reference."""
    chosen_by = click.get_current_context().get_parameter_source("backend")
    is_named = chosen_by is not click.core.ParameterSource.DEFAULT or bool(options)
    job = _Diff(backend, options, is_named, original, outputs, profile, out, html, policy, given)
    job.executor  # noqa: B018 - a bad name or option is reported once, and not for each file
    rows = []
    for source in ir.find_modules(*files):
        try:
            row, text = job.check(source)
        except ir.HloError as error:
            outcome = "unsupported" if isinstance(error, ir.UnsupportedError) else "error"
            row = {
                "verdict": outcome,
                "tight_fraction": 0.0,
                "outputs": [],
                "culprit": None,
                "message": str(error),
            }
            text = f"{outcome}\n{error}"
        rows.append({"file": source.name, **row})
        if row["verdict"] == "error":
            print_error(row["message"])
        elif not as_json:
            click.echo(f"{source.name}: {text}".replace("\n", "\n  "))
    if as_json:
        print_json(rows)
    return worst(STATUSES.get(row["verdict"], Status.UNJUDGED) for row in rows)
