"""`hlocheck reduce`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from ...corpus import load_case
from ...corpus.case import save_case
from ...ir import InputError, UnsupportedError
from ..backends import get_backend
from ..findings.records import record
from ..inputs.arguments import make_inputs
from ..oracle.checking import briefly, prepared
from ..oracle.draws import check_made_up
from ..oracle.policy import Policy
from ..oracle.verdict import Verdict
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
    run: Run, verdict: Verdict, backend: str, policy: Policy, seconds: float, out: Path
) -> dict[str, Any]:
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

    module, device_args = module_and_inputs(file, **given)
    made_up = given["seed"], given["devices"]
    out.mkdir(parents=True, exist_ok=True)
    if command is not None:
        run = Run(module, device_args or make_inputs(module, *made_up), options)
        found = _by_command(run, command, policy.repeat or 1, seconds, out)
    else:
        executor = get_backend(backend, **options)
        if device_args:
            verdict = briefly(prepared(module, device_args, executor, policy))
        else:
            verdict, device_args = check_made_up(
                module, executor, policy, *made_up, conclude=briefly
            )
        if not device_args:
            raise UnsupportedError(verdict.message)
        run = Run(module, device_args, options)
        found = _by_backend(run, verdict, backend, policy, seconds, out)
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
