"""A campaign's report: one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from markupsafe import Markup

from ...ir import HloError, Module, load
from ...ir.outputs import write_output
from ..findings.causes import Cause
from ..findings.markdown import write_bug_report
from ..findings.ownership import contents, own_path
from ..findings.records import load_pictures
from ..report.charts import coverage_table, duration, over_time, wrong_elements
from ..report.graph import MOST_NODES, graph
from ..report.markup import Content, document, listing, table, tag
from ..transform.privacy import with_file_names_only, without_paths
from .summary import Report

_MOST_LISTED = 200
_HEADING = tag("h1", "hlocheck campaign")
_TABULATED = ("opcodes", "types", "opcode_types")


def _graphs(module: Module, culprit: str | None) -> Content:
    if sum(len(c.instructions) for c in module.entry.reachable) > MOST_NODES:
        return tag("p.note", f"There is no graph of more than {MOST_NODES} instructions.")
    # A reducer of one op says no more than its name does.
    callees = [c for c in module.entry.reachable[:-1] if len(c.instructions) > 3]
    return [
        tag("figure", graph(c, [culprit] if c is module.entry else []), tag("figcaption", c.name))
        for c in (module.entry, *callees)
    ]


def _evidence(cause: Cause) -> Content:
    finding = cause.finding
    try:
        module, pictures = load(finding.file), list(map(wrong_elements, load_pictures(finding)))
    except (HloError, KeyError, TypeError, ValueError) as error:
        return tag("p.note", f"The files of {finding.name} cannot be read: {error}")
    message, module = without_paths(finding.message, module), with_file_names_only(module)
    facts = {
        **cause.facts(),
        "Replay": finding.replay,
        "Bug report": str(report)
        if (report := Path(finding.file).with_suffix(".md")).exists()
        else "",
    }
    return [
        listing(message),
        tag("dl", ((tag("dt", k), tag("dd", tag("code", v))) for k, v in facts.items() if v)),
        tag("div.figures", tag("div.figures", _graphs(module, finding.culprit)), pictures),
        listing(str(module)),
    ]


def _standing(cause: Cause) -> str:
    words = {
        "regression": cause.is_regression,
        "known": cause.known,
        "muted": cause.muted,
        "not met in this campaign": not (cause.count or cause.muted),
    }
    return ", ".join(word for word, holds in words.items() if holds)


def _cause(number: int, cause: Cause) -> Markup:
    others = [
        tag("details", tag("summary", f"Also reduced to {e.finding.name}"), _evidence(Cause([e])))
        for e in cause.examples[1:]
    ]
    return tag(
        "article",
        tag("h3", f"{number}. {cause.title}"),
        tag("p.note", " · ".join(filter(None, [cause.finding.name, _standing(cause)]))),
        _evidence(cause),
        others,
        id=f"finding-{number}",
    )


def _findings(report: Report) -> Content:
    causes = sorted(report.known, key=lambda cause: (cause.muted, not cause.count))
    rows = [
        [
            str(n),
            tag("a", cause.title, href=f"#finding-{n}"),
            str(cause.reach),
            tag("b.bad" if cause.is_regression else "span", _standing(cause)),
            f"{cause.count:,}",
            str(cause.finding.instructions),
        ]
        for n, cause in enumerate(causes, start=1)
    ]
    if not rows:
        return tag("p", "There are none.")
    headings = ["#", "Cause", "Types and ops", "", "Modules", "Instructions"]
    return [table(headings, rows), (_cause(n, c) for n, c in enumerate(causes, start=1))]


def _progress(report: Report) -> Content:
    rows, seconds = report.state.timeline, report.seconds
    if not rows:
        return None
    steps: list[tuple[float, float]] = [(0, 0)]
    for n, time in enumerate(sorted(map(report.first_met, report.causes))):
        steps += [(time, n), (time, n + 1)]
    charts = [
        over_time(title, [(row[0], row[column]) for row in rows], seconds)
        for column, title in enumerate(["Modules", "Failures", "Features covered"], start=1)
    ]
    charts.insert(2, over_time("Causes", [*steps, (seconds, len(report.causes))], seconds))
    return tag("h2", "Progress", id="progress"), tag("div.figures", charts)


def _folded_list(heading: str, items: Sequence[str]) -> Markup:
    shown = list(items[:_MOST_LISTED])
    if len(items) > len(shown):
        shown.append(f"and {len(items) - len(shown):,} more")
    return tag("details", tag("summary", heading), tag("ul.many", (tag("li", x) for x in shown)))


def _coverage(report: Report) -> Content:
    coverage = report.coverage_by_kind()
    if not coverage:
        return None
    lists = {
        f"{len(counts):,} {kind.replace('_', ' ')}": [
            f"{name} ({counts[name]:,})" for name in sorted(counts, key=lambda n: -counts[n])
        ]
        for kind, counts in coverage.items()
        if kind not in _TABULATED
    }
    if lacking := report.state.guidance.lacking():
        lists[f"{len(lacking):,} things that the backend was seen not to support"] = lacking
    if refusals := report.state.refusals:
        heading = f"{len(refusals):,} kinds of refusal"
        lists[heading] = [f"{message} ({count:,})" for message, count in refusals.most_common()]
    return [
        tag("h2", "Coverage", id="coverage"),
        tag("p.note", "The modules that had each opcode, by the type of its result."),
        tag("div.scroll.tall", coverage_table(coverage)),
        (_folded_list(heading, names) for heading, names in lists.items()),
    ]


def _totals(report: Report) -> Content:
    state = report.state
    always: dict[str, Any] = {
        "findings": len(report.causes),
        "modules": report.modules,
        "passed": report.verdicts["pass"],
        "inconclusive": report.verdicts["inconclusive"],
    }
    counts = always | report.unusual_counts()
    tiles = {**{name: f"{n:,}" for name, n in counts.items()}, "run": duration(report.seconds)}
    trouble = [[message, f"{count:,}"] for message, count in state.errors.items()]
    return [
        tag("div.totals", (tag("div", tag("b", n), " ", name) for name, n in tiles.items())),
        table(["hlocheck itself failed with", "Modules"], trouble) if trouble else None,
    ]


def _subtitle(report: Report) -> str:
    settings = report.state.settings
    if not settings:
        return "Findings with no record of a campaign"
    limits = [f"{k} {', '.join(map(str, settings[k]))}" for k in ("ops", "types") if settings[k]]
    standing = "finished" if report.state.finished else "not finished"
    place = f"{settings['backend']} on {report.state.device or 'an unknown device'}"
    return " · ".join([place, f"seed {settings['seed']}", *limits, standing])


def report_file(folder: Path) -> Path:
    """Returns the default place of the page, which is never a file of the user's."""
    return own_path(folder / "report.html", lambda path: _HEADING.encode() in contents(path))


def write_report(report: Report, path: Path) -> None:
    """Writes the page, and updates each cause's bug report if its folder can be written."""
    for cause in (cause for cause in report.known if not cause.muted):
        with suppress(HloError, OSError):
            write_bug_report(cause)
    text = document(
        f"hlocheck: {_subtitle(report)}",
        _HEADING,
        tag("p.note", _subtitle(report)),
        _totals(report) if report.state.settings else None,
        (tag("p.alarm", warning) for warning in report.warnings),
        (tag("p.alarm", f"Not settled: {doubt}.") for doubt in report.doubts()),
        tag("h2", "Findings", id="findings"),
        _findings(report),
        _progress(report),
        _coverage(report),
    )
    write_output(path, text)
