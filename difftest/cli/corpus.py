"""`hlocheck corpus`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ...corpus import runner
from ...ir import InputError
from ...ir.outputs import write_output
from ..backends import get_backend
from ..backends.options import parse_backend
from ..report.conformance import Conformance, write_conformance
from .common import (
    Status,
    comma_separated,
    jobs_option,
    json_option,
    print_json,
    print_table,
    settings_option,
    worst,
)
from .limits import limit_options
from .progress import progress

_STATUSES = {
    "fail": Status.FAILED,
    "unexpected-pass": Status.FAILED,
    "invalid": Status.BAD_INPUT,
    "unsupported": Status.UNJUDGED,
}


def _expected_of(backend: str, lines: Sequence[str]) -> list[str]:
    """A line that starts with `NAME: ` is for that backend alone."""
    entries = (line.partition("#")[0].strip().rpartition(": ") for line in lines)
    owners = ("", backend, backend.split()[0])
    return [glob.strip() for owner, _, glob in entries if glob and owner in owners]


def _to_json(result: Conformance) -> dict[str, Any]:
    return {
        "backend": result.backend,
        "device": result.device,
        "counts": result.counts,
        "cases": list(map(asdict, result.outcomes)),
        "opcodes": runner.by_opcode(result.outcomes),
    }


def _print(result: Conformance, by_opcode: bool) -> None:
    outcomes, counts = result.outcomes, result.counts
    for outcome in (outcome for outcome in outcomes if outcome.status in _STATUSES):
        click.echo(f"{outcome.name}: {outcome.status}: {outcome.detail}")
    if by_opcode:
        rows = runner.by_opcode(outcomes).items()
        print_table(["opcode", *counts], ([op, *(row[s] for s in counts)] for op, row in rows))
    click.echo(
        f"{result.backend} ({result.device}): {len(outcomes):,} cases, "
        + ", ".join(f"{n:,} {s}" for s, n in counts.most_common())
    )


@click.command()
@click.argument("folders", nargs=-1)
@click.option(
    "--backend",
    "-b",
    "backends",
    multiple=True,
    default=["gpu"],
    metavar="'NAME [OPTION=VALUE …]'",
    help="Give it again for each further backend or version.  [default: gpu]",
)
@settings_option
@click.option(
    "--match",
    "-k",
    "patterns",
    multiple=True,
    metavar="GLOB",
    help="Only cases whose names hold this.",
)
@click.option("--exclude", multiple=True, metavar="GLOB", help="No cases whose names hold this.")
@click.option(
    "--ops",
    multiple=True,
    callback=comma_separated,
    metavar="OP[,OP…]",
    help="Only cases that use one of these.",
)
@click.option(
    "--expected-failures",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    help="A file of case names or globs, one a line.",
)
@click.option("--strict", is_flag=True, help="Fail a case that is only close.")
@click.option("--by-opcode", is_flag=True, help="Also print a table by opcode.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write JUnit XML.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a table of conformance by opcode and type.",
)
@jobs_option
@json_option
@limit_options
def corpus(
    folders: tuple[str, ...],
    backends: tuple[str, ...],
    options: dict[str, Any],
    patterns: tuple[str, ...],
    exclude: tuple[str, ...],
    ops: tuple[str, ...],
    expected_failures: Any,
    by_opcode: bool,
    junit: Path | None,
    html: Path | None,
    as_json: bool,
    **how: Any,
) -> Status:
    """Run folders of cases, or the project's own, on one backend or several."""

    executors = {}
    for text in backends:
        name, own = parse_backend(text)
        executors[text] = get_backend(name, **options | own)
        executors[text].require_available()
    wanted, unwanted = (
        [f"*{pattern}*" for pattern in given] for given in (patterns or ["*"], exclude)
    )
    cases = {
        name: path
        for name, path in runner.find_cases(folders).items()
        if runner.matches(name, wanted) and not runner.matches(name, unwanted)
    }
    lines, results = list(expected_failures or ()), []
    for text, executor in executors.items():
        known, outcomes = _expected_of(text, lines), []
        with progress(len(cases)) as update:
            for outcome in runner.run_cases(
                cases, executor.run, opcodes=ops, expected_failures=known, **how
            ):
                outcomes.append(outcome)
                update(len(outcomes), f"{text}: {len(outcomes):,} of {len(cases):,} cases")
        if not outcomes:
            raise InputError("no case was found that fits")
        results.append(Conformance(text, executor.device, outcomes))
        if not as_json:
            _print(results[-1], by_opcode)
    if junit:
        suites = {f"hlocheck.{result.backend}": result.outcomes for result in results}
        write_output(junit, runner.junit_suites(suites))
    if html:
        write_conformance(results, html)
    if as_json:
        each = list(map(_to_json, results))
        print_json({"backends": each} if each[1:] else each[0])
    return worst(_STATUSES.get(status, Status.PASSED) for r in results for status in r.counts)
