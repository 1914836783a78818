"""`hlocheck reduce`."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ...corpus import load_case
from ...ir import HloError, InputError, UnsupportedError, parse
from ..backends import Backend, get_backend
from ..evidence.policy import Policy
from ..findings.markdown import write_lone_bug_report
from ..findings.records import record
from ..inputs.arguments import make_inputs
from ..judging import judge
from ..oracle.verdict import Verdict
from ..reducer.edits import much_smaller
from ..reducer.predicates import CommandTest
from ..reducer.search import LARGE, shrink
from ..transform.runs import Run
from .common import Status, backend_options, input_options, json_option, policy_options, print_json
from .limits import limit_options
from .loading import module_and_inputs
from .saving import save_reduced, saving_on_interrupt

_PATIENCE_SECONDS = 600
"""Without --timeout, this is how long the command may take on the original module."""
_ELEMENTS_PER_SECOND = 200_000
"""The rough speed of a check that fails, including its search for the culprit."""
_CONTROLS = ("x = f32[2] parameter(0)\ny = f32[2] add(x, x)", "c = s32[] constant(1)")
"""A command that fails on all of these would fail on anything."""


def _left(seconds: float, started: float) -> float:
    """Return the seconds left for reducing, which are at least a quarter of those given."""
    return max(seconds - (time.monotonic() - started), seconds / 4)


def _by_command(
    run: Run, command: str, repeat: int, seconds: float, timeout: float | None, out: Path
) -> dict[str, Any]:
    started = time.monotonic()
    test = CommandTest(command, timeout or max(seconds, _PATIENCE_SECONDS), repeat)
    if (status := test.failure(run)) is None:
        raise InputError(f"there is nothing to reduce: `{command}` exits with 0, and must fail")
    if timeout is None:
        if status == "hang":
            raise InputError(
                f"`{command}` has not ended after {test.timeout:g} s; if that is the failure, "
                "say with --timeout after how many seconds it counts as a hang"
            )
        # An edit may make the command hang, which is not the failure that is being kept.
        test.timeout = 10 + 10 * (time.monotonic() - started)
    run = shrink(run, lambda candidate: test.failure(candidate) == status, _left(seconds, started))
    failure = status if isinstance(status, str) else f"exit status {status}"
    controls = (Run(module, make_inputs(module)) for module in map(parse, _CONTROLS))
    if all(test.failure(control) == status for control in controls):
        said = f"; it says:\n{test.output.strip()[-2000:]}" if test.output.strip() else ""
        raise InputError(
            f"`{command}` fails in the same way ({failure}) on trivial modules that have nothing "
            f"to do with this one, so it does not test the module{said}"
        )
    return {"file": str(save_reduced(run, out)), "failure": failure, "run": run}


def _failure(
    run: Run, executor: Backend, policy: Policy, made_up: tuple[int, int | None], seconds: float
) -> tuple[Run, Verdict]:
    """Return a run and its verdict. With no time to check the whole, a smaller run that fails is
    used.
    """
    if run.elements > max(LARGE, seconds * _ELEMENTS_PER_SECOND):
        whole = replace(run, device_args=run.device_args or make_inputs(run.module, *made_up))
        for attempt in much_smaller(whole):
            with suppress(HloError):
                if (small := attempt()).elements > LARGE:
                    break
                verdict = judge(small.module, small.device_args, executor, policy.brief).verdict
                if verdict.failure:
                    click.echo("it fails with smaller arrays, and was not run whole", err=True)
                    return small, verdict
        click.echo("it has to be run whole, which may take longer than --time", err=True)
    seed, devices = made_up
    verdict, device_args, _ = judge(
        run.module, run.device_args, executor, policy.brief, seed=seed, devices=devices
    )
    if not device_args:
        raise UnsupportedError(verdict.message)
    return replace(run, device_args=device_args), verdict


def _by_backend(
    run: Run, verdict: Verdict, backend: str, policy: Policy, seconds: float, out: Path
) -> dict[str, Any]:
    if verdict.verdict not in ("fail", "unsupported"):
        raise InputError(f"there is nothing to reduce: {verdict}")
    finding = record(run, backend, verdict, out, seconds, policy)
    script = Path(finding.file).with_suffix(".py")
    found = {**asdict(finding), "script": str(script) if script.exists() else None}
    found["bug_report"] = str(write_lone_bug_report(finding))
    case = load_case(finding.file)
    return {**found, "run": replace(run, module=case.module, device_args=case.device_args)}


@click.command()
@click.argument("file")
@backend_options
@input_options
@policy_options
@click.option(
    "--test",
    "command",
    metavar="COMMAND",
    help="Let this command decide what fails. {} is the module's path, and {inputs} its arrays'.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="With --test, a run that takes longer is a hang, which counts as a failure.",
)
@click.option(
    "--time",
    "seconds",
    type=click.FloatRange(0, min_open=True),
    default=100,
    show_default=True,
    metavar="SECONDS",
    help="Stop trying edits after this long.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="findings",
    show_default=True,
    help="The folder for the reduced case, its script and its bug report.",
)
@limit_options
@json_option
def reduce(
    file: str,
    backend: str,
    options: dict[str, Any],
    policy: Policy,
    command: str | None,
    timeout: float | None,
    seconds: float,
    out: Path,
    as_json: bool,
    **given: Any,
) -> Status:
    """Shrink a failing module to a minimal reproducer."""

    started, source = time.monotonic(), click.get_current_context().get_parameter_source("backend")
    if command is None and timeout:
        raise InputError("--timeout goes with --test; for a backend, write -O timeout=SECONDS")
    judges = source != ParameterSource.DEFAULT or options or replace(policy, repeat=None).flags()
    if command is not None and judges:
        raise InputError("--test alone decides what fails, so give no backend or tolerance with it")
    module, device_args = module_and_inputs(file, **given)
    made_up = given["seed"], given["devices"]
    out.mkdir(parents=True, exist_ok=True)
    if command is not None:
        run = Run(module, device_args or make_inputs(module, *made_up), options)
        test = ["--test", command, *policy.flags(), *[f"--timeout={timeout}"] * bool(timeout)]
        with saving_on_interrupt(out, backend, policy, test):
            found = _by_command(run, command, policy.repeat or 1, seconds, timeout, out)
    else:
        run, executor = Run(module, device_args or [], options), get_backend(backend, **options)
        failing, verdict = _failure(run, executor, policy, made_up, seconds)
        with saving_on_interrupt(out, backend, policy):
            found = _by_backend(failing, verdict, backend, policy, _left(seconds, started), out)
    small = found.pop("run")
    if as_json:
        sizes = {"instructions": small.operations, "original_instructions": run.operations}
        print_json({**found, **sizes, "devices": len(small.device_args)})
        return Status.PASSED
    click.echo(f"{small.module}\n{found.get('message') or found['failure']}\n")
    click.echo(
        f"reduced from {run.operations} instructions to {small.operations}, "
        "not counting parameters and constants"
    )
    for name in ("file", "script", "bug_report", "replay"):
        if found.get(name):
            click.echo(f"{name.replace('_', ' ')}: {found[name]}")
    return Status.PASSED
