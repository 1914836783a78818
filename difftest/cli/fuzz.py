"""`hlocheck fuzz`."""

import secrets
from collections import Counter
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
)
from .progress import progress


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
    with progress(examples or seconds) as update:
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
