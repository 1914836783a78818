"""`hlocheck corpus`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ...corpus import runner
from ...corpus.storage import write_atomically
from ...ir import InputError
from ..backends import get_backend
from .common import (
    Status,
    backend_options,
    comma_separated,
    jobs_option,
    json_option,
    print_json,
    print_table,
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


@click.command()
@click.argument("folders", nargs=-1)
@backend_options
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
    type=click.File(errors="replace"),
    help="A file of case names or globs, one a line.",
)
@click.option("--strict", is_flag=True, help="Fail a case that is only close.")
@click.option("--by-opcode", is_flag=True, help="Also print a table by opcode.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write JUnit XML.")
@jobs_option
@json_option
@limit_options
def corpus(
    folders: tuple[str, ...],
    backend: str,
    options: dict[str, Any],
    patterns: tuple[str, ...],
    exclude: tuple[str, ...],
    ops: tuple[str, ...],
    expected_failures: Any,
    by_opcode: bool,
    junit: Path | None,
    as_json: bool,
    **how: Any,
) -> Status:
    """Run folders of cases, or the project's own, on a backend."""

    executor, outcomes = get_backend(backend, **options), []
    executor.require_available()
    wanted, unwanted = (
        [f"*{pattern}*" for pattern in given] for given in (patterns or ["*"], exclude)
    )
    cases = {
        name: path
        for name, path in runner.find_cases(folders).items()
        if runner.matches(name, wanted) and not runner.matches(name, unwanted)
    }
    known = [name for line in expected_failures or () if (name := line.partition("#")[0].strip())]
    with progress(len(cases)) as update:
        for outcome in runner.run_cases(
            cases, executor.run, opcodes=ops, expected_failures=known, **how
        ):
            outcomes.append(outcome)
            update(len(outcomes), f"{len(outcomes):,} of {len(cases):,} cases")
    if not outcomes:
        raise InputError("no case was found that fits")
    counts, table = Counter(outcome.status for outcome in outcomes), runner.by_opcode(outcomes)
    if junit:
        write_atomically(junit, runner.junit_xml(outcomes, f"hlocheck.{backend}"))
    if as_json:
        print_json(
            {
                "backend": backend,
                "device": executor.device,
                "counts": counts,
                "cases": list(map(asdict, outcomes)),
                "opcodes": table,
            }
        )
    else:
        for outcome in (outcome for outcome in outcomes if outcome.status in _STATUSES):
            click.echo(f"{outcome.name}: {outcome.status}: {outcome.detail}")
        if by_opcode:
            print_table(
                ["opcode", *counts],
                ([opcode, *(row[status] for status in counts)] for opcode, row in table.items()),
            )
        click.echo(
            f"{backend} ({executor.device}): {len(outcomes):,} cases, "
            + ", ".join(f"{n:,} {s}" for s, n in counts.most_common())
        )
    return worst(_STATUSES.get(status, Status.PASSED) for status in counts)
