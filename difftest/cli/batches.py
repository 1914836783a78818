"""The commands that run many modules."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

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

_LOG_SECONDS = 30


@contextmanager
def _progress(total: float | None) -> Iterator[Callable[[float, str], None]]:
    """A live bar on a terminal; elsewhere, a line now and then."""
    import time

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console, logged = Console(stderr=True), time.monotonic()
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=total)

        def update(done: float, text: str) -> None:
            nonlocal logged
            bar.update(task, completed=done, description=text)
            if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                click.echo(text, err=True)

        yield update


def _device_counts(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[int, ...]:
    return tuple(
        click.IntRange(1, 64)(click.INT(word, parameter), parameter)
        for word in comma_separated(context, parameter, values)
    ) or (1,)


def _tally(report: Any) -> str:
    rate = report.modules / report.seconds if report.seconds else 0
    counts = (
        f"{report.verdicts['pass']:,} passed, {report.verdicts['inconclusive']:,} "
        f"inconclusive, {len(report.findings):,} findings"
    )
    return f"{report.modules:,} modules ({rate:.1f}/s): {counts}"


@click.command()
@backend_options
@click.option(
    "--examples",
    "-n",
    type=click.IntRange(1),
    help="Modules to check.  [default: 200, unless --time is given]",
)
@click.option(
    "--time",
    "seconds",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Start no module after this long.",
)
@click.option("--seed", type=click.IntRange(0), help="Repeat a campaign.  [default: random]")
@click.option(
    "--devices",
    multiple=True,
    callback=_device_counts,
    metavar="N[,N…]",
    help="Generate replicated modules.",
)
@click.option(
    "--ops",
    multiple=True,
    callback=comma_separated,
    metavar="OP[,OP…]",
    help="Keep to these opcodes.",
)
@click.option(
    "--types",
    multiple=True,
    callback=comma_separated,
    metavar="T[,T…]",
    help="Keep to these element types.",
)
@jobs_option
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="findings",
    show_default=True,
    help="Where findings go.",
)
@json_option
def fuzz(
    examples: int | None,
    seconds: float | None,
    seed: int | None,
    jobs: int,
    out: Path,
    as_json: bool,
    **chosen: Any,
) -> Status:
    """Check a backend on generated modules."""
    from ..backends import get_backend
    from ..campaign import Settings, run_campaign

    settings = Settings(
        seed=secrets.randbelow(1 << 32) if seed is None else seed, folder=out, **chosen
    )
    examples, executor = (
        examples or (None if seconds else 200),
        get_backend(settings.backend, **settings.options),
    )
    executor.require_available()
    click.echo(
        f"fuzzing {settings.backend} ({executor.device}) with --seed {settings.seed}", err=True
    )
    with _progress(examples or seconds) as update:
        report = run_campaign(
            settings,
            examples,
            seconds,
            jobs,
            lambda r: update(r.modules if examples else r.seconds, _tally(r)),
        )
    coverage: dict[str, dict[str, int]] = {}
    for (kind, name), count in sorted(report.coverage.items()):
        coverage.setdefault(kind, {})[name] = count
    if as_json:
        totals = {
            "modules": report.modules,
            "passed": report.verdicts["pass"],
            "inconclusive": report.verdicts["inconclusive"],
        }
        about = {
            "backend": settings.backend,
            "device": executor.device,
            "seed": settings.seed,
            "jobs": jobs,
            "seconds": report.seconds,
        }
        print_json(
            {
                **totals,
                "findings": list(map(asdict, report.findings)),
                **about,
                "interrupted": report.interrupted,
                "coverage": coverage,
            }
        )
    else:
        causes = Counter(finding.cause for finding in report.findings)
        for cause, count in causes.items():
            smallest = min(
                (f for f in report.findings if f.cause == cause), key=lambda f: f.instructions
            )
            click.echo(
                f"\n{cause} (found {count}×, {smallest.instructions} "
                f"instructions)\n{smallest.message}\nreplay: {smallest.replay}\n"
            )
        click.echo(f"{'interrupted after ' * report.interrupted}{_tally(report)}")
        click.echo(
            "covered "
            + ", ".join(
                f"{len(names)} {kind.replace('_', ' ')}" for kind, names in coverage.items()
            )
        )
    return (
        Status.FAILED
        if report.findings
        else Status.PASSED
        if report.verdicts["pass"]
        else Status.UNJUDGED
    )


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
    from ...corpus import runner
    from ...corpus.case import write_atomically
    from ...ir import InputError
    from ..backends import get_backend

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
    with _progress(len(cases)) as update:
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
