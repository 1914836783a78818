"""`hlocheck diff`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ... import ir
from ..backends import Backend, get_backend
from ..evidence.policy import Policy
from ..findings.markdown import write_lone_bug_report
from ..findings.records import record
from ..judging import judge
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
from .saving import save_pair, saving_on_interrupt


def _page(
    module: ir.Module, device_args: DeviceArgs, backend: Backend, verdict: str, path: Path
) -> str:
    """Of the first module that does not pass. Its verdict stands, whatever happens here."""
    from ..accuracy.analysis import Numerics

    try:
        Numerics(module, device_args, backend).write_html(path, preface=verdict)
    except (ir.HloError, OSError) as error:
        return f"{path} was not written: {error}"
    return f"see {path}"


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
    out: Path | None,
    html: Path | None,
    as_json: bool,
    policy: Policy,
    **given: Any,
) -> Status:
    """Compare a backend with the reference."""

    executor, rows = get_backend(backend, **options), []
    for source in ir.find_modules(*files):
        file = source.name
        try:
            module, device_args = module_and_inputs(original or source, **given)
            subject, against = (
                (source.load(device_args and device_args[0]), module)
                if original
                else (module, None)
            )
            with activity(file) as say, listening(say):
                made_up = {"seed": given["seed"], "devices": given["devices"]}
                verdict, device_args, _ = judge(
                    subject, device_args, executor, policy, against=against, **made_up
                )
            row, text = {"file": file, **asdict(verdict)}, str(verdict)
            if out and verdict.verdict == "fail" and against:
                run = Run(subject, device_args, options)
                row["replay"] = save_pair(run, against, backend, policy, out)
                text += f"\nsaved both modules, not reduced; replay with\n  {row['replay']}"
            elif out and verdict.verdict == "fail":
                with saving_on_interrupt(out, backend, policy):
                    run = Run(module, device_args, options)
                    finding = record(run, backend, verdict, out, policy=policy)
                row["finding"] = asdict(finding)
                write_lone_bug_report(finding)
                text += (
                    f"\nshrunk to {finding.instructions} instructions; "
                    f"replay with\n  {finding.replay}"
                )
            if html and verdict.verdict in ("fail", "inconclusive") and device_args:
                text += f"\n{_page(subject, device_args, executor, text, html)}"
                html = None
        except ir.HloError as error:
            outcome = "unsupported" if isinstance(error, ir.UnsupportedError) else "error"
            row = {
                "file": file,
                "verdict": outcome,
                "tight_fraction": 0.0,
                "outputs": [],
                "culprit": None,
                "message": str(error),
            }
            text = f"{outcome}\n{error}"
        rows.append(row)
        if row["verdict"] == "error":
            print_error(row["message"])
        elif not as_json:
            click.echo(f"{file}: {text}".replace("\n", "\n  "))
    if as_json:
        print_json(rows)
    return worst(STATUSES.get(row["verdict"], Status.UNJUDGED) for row in rows)
