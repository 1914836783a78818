"""`hlocheck reduce`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from ...corpus import load_case
from ...corpus.case import save_case
from ...ir import InputError
from ..backends import get_backend
from ..findings.records import record
from ..oracle.checking import check_for_reducing
from ..oracle.policy import Policy
from ..reducer.predicates import CommandTest, as_case
from ..reducer.search import shrink
from ..transform.runs import Run
from .common import Status, backend_options, input_options, json_option, policy_options, print_json
from .limits import limit_options
from .loading import module_and_inputs

_COMMAND_SECONDS = 60


def _by_command(run: Run, command: str, repeat: int, seconds: float, out: Path) -> dict[str, Any]:

    test = CommandTest(command, min(seconds, _COMMAND_SECONDS), repeat)
    if (status := test.failure(run)) is None:
        raise InputError(f"there is nothing to reduce: `{command}` exits with 0, and must fail")
    run = shrink(run, lambda candidate: test.failure(candidate) == status, seconds)
    path = out / f"reduced-{run.fingerprint().hex()[:10]}.hlo"
    save_case(path, as_case(run))
    return {"file": str(path), "failure": f"exit status {status}", "run": run}


def _by_backend(
    run: Run, backend: str, policy: Policy, seconds: float, out: Path
) -> dict[str, Any]:

    executor = get_backend(backend, **run.options)
    verdict = check_for_reducing(run.module, run.device_args, executor, policy)
    if verdict.verdict not in ("fail", "unsupported"):
        raise InputError(f"there is nothing to reduce: {verdict}")
    finding = record(run, backend, verdict, out, seconds, policy)
    script = Path(finding.file).with_suffix(".py")
    found = {**asdict(finding), "script": str(script) if script.exists() else None}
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
    help="Keep to this command's exit status instead. {} is the module, {inputs} its arrays.",
)
@click.option(
    "--time",
    "seconds",
    type=click.FloatRange(0, min_open=True),
    default=100,
    show_default=True,
    metavar="SECONDS",
    help="Try no further edit after this long.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="findings",
    show_default=True,
    help="Where the case and the script go.",
)
@limit_options
@json_option
def reduce(
    file: str,
    backend: str,
    options: dict[str, Any],
    policy: Policy,
    command: str | None,
    seconds: float,
    out: Path,
    as_json: bool,
    **given: Any,
) -> Status:
    """Shrink a failing module to a minimal reproducer."""

    profile = None if command else get_backend(backend, **options).profile
    run = Run(*module_and_inputs(file, profile, **given), options)
    out.mkdir(parents=True, exist_ok=True)
    if command is None:
        found = _by_backend(run, backend, policy, seconds, out)
    else:
        found = _by_command(run, command, policy.repeat or 1, seconds, out)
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
    for name in ("file", "script", "replay"):
        if found.get(name):
            click.echo(f"{name}: {found[name]}")
    return Status.PASSED
