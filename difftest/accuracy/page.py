"""The findings of `numerics` as one HTML page."""

import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from ...ir import Computation, Instruction, Module
from ...ir.readers.jax_tracer import was_traced
from ..report.graph import graph
from ..report.markup import Content, document, listing, table, tag
from ..transform.privacy import file_name, without_paths
from ..transform.sources import source_of, user_frame
from .charts import error_against_depth, error_per_trip
from .kinds import MEANINGS
from .shadow import Reading
from .text import Findings, output_remark

_MOST_ROWS, _MOST_NODES, _MOST_LINES = 15, 30, 12
_CONTEXT = 2
_NOTABLE = 0.05
"""An instruction that causes this share of the error is marked."""


class Drawn(NamedTuple):
    module: Module
    readings: Mapping[Instruction, Reading]
    shares: Mapping[Instruction, float]
    """The worst comes first."""
    first_nonfinite: Instruction | None
    hazards: Sequence[Instruction]
    source_folders: Sequence[Path]

    def without_paths(self, texts: Iterable[str]) -> list[str]:
        return without_paths("\0".join(texts), self.module).split("\0")

    def may_quote(self, file: str) -> bool:
        """A module from elsewhere can name any file, so its word alone never opens one."""
        if was_traced(file):
            return True
        path = Path(os.path.realpath(file)) if "\0" not in file else Path()
        return path.suffix == ".py" and any(map(path.is_relative_to, self.source_folders))

    @property
    def notable(self) -> list[Instruction]:
        ops = [
            op for n, (op, share) in enumerate(self.shares.items()) if share >= _NOTABLE or not n
        ]
        return list(filter(None, [self.first_nonfinite, *self.hazards, *ops]))


def _bar(share: float) -> Markup:
    return tag("span.share", f"{share:.1%}", style=f"--share: {100 * share:.1f}%")


def _losses(found: Findings, drawn: Drawn) -> Content:
    shown = found.losses[:_MOST_ROWS]
    sources = drawn.without_paths(x.source or "" for x in shown)
    rows = (
        [
            _bar(x.share),
            tag("span.kind", x.kind),
            f"{x.error:.2g}",
            [tag("code", x.op), tag("div.note", x.detail) if x.detail else None],
            tag("code.source", source),
        ]
        for x, source in zip(shown, sources, strict=False)
    )
    kinds = {x.kind: MEANINGS[x.kind] for x in shown}
    return [
        tag("h2", "Where accuracy is lost"),
        table(["Share", "Kind", "Error there", "Instruction", "Source"], rows),
        tag("dl.note", ((tag("dt", kind), tag("dd", text)) for kind, text in kinds.items())),
    ]


def _charts(found: Findings, drawn: Drawn) -> Content:
    loops, ops = found.worst_loops, list(drawn.readings)
    names = drawn.without_paths(map(str, loops))
    sources = drawn.without_paths(source_of(drawn.module, op) or "" for op in ops)
    return [
        [tag("h2", "Error for each trip"), map(error_per_trip, loops, names)] if loops else None,
        error_against_depth(drawn.readings, drawn.notable, dict(zip(ops, sources, strict=False))),
    ]


def _around(computation: Computation, centre: Instruction) -> list[Instruction]:
    """Search breadth first, but do not go on from a constant to its other users."""
    found = [centre]
    for op in found:
        is_fixed = not op.operands or (op.opcode == "broadcast" and not op.attr("dimensions"))
        users = [] if is_fixed and op is not centre else computation.users[op]
        found += [x for x in dict.fromkeys([*op.operands, *users]) if x not in found]
        if len(found) >= _MOST_NODES:
            break
    return found[:_MOST_NODES]


def _graph(drawn: Drawn) -> Content:
    if not drawn.notable:
        return None
    centre = drawn.notable[0]
    whole = next(c for c in drawn.module.entry.reachable if centre in c.users)
    shown = _around(whole, centre)
    errors = {op: f"error {drawn.readings[op].error:.2g}" for op in shown if op in drawn.readings}
    caption = f"{len(shown)} of the {len(whole.instructions):,} instructions of {whole.name}."
    picture = graph(whole, {op.name for op in drawn.notable}, shown, errors)
    return tag("h2", "The graph"), tag("figure", picture, tag("figcaption", caption))


def _source(drawn: Drawn) -> Content:
    shares: Any = Counter()
    for op, share in drawn.shares.items():
        shares[(user_frame(drawn.module, op) or ("", ""))[:2]] += share
    flagged = [*((op, "hazard") for op in drawn.hazards), (drawn.first_nonfinite, "not finite")]
    frames = [(op and user_frame(drawn.module, op), words) for op, words in flagged]
    marks: dict[str, dict[int, Content]] = defaultdict(dict)
    for (file, line), mark in [
        *((place, _bar(x)) for place, x in shares.most_common(_MOST_LINES) if x >= 0.005),
        *((frame[:2], tag("b.bad", words)) for frame, words in frames if frame),
    ]:
        if line.isdecimal() and drawn.may_quote(file) and linecache.getline(file, int(line)):
            marks[file][int(line)] = mark

    def excerpt(file: str, marked: dict[int, Content]) -> Content:
        near = sorted({n + d for n in marked for d in range(-_CONTEXT, _CONTEXT + 1)})
        rows = (
            tag(
                f"tr.{'marked' * (n in marked)}.{'apart' * (n - 1 not in near)}",
                tag("td", marked.get(n)),
                tag("td.note", str(n)),
                tag("td", tag("code", line.rstrip())),
            )
            for n in near
            if (line := linecache.getline(file, n))
        )
        return tag("p.note", file_name(file)), tag("div.scroll", tag("table.lines", rows))

    return [tag("h2", "Source"), map(excerpt, marks, marks.values())] if marks else None


def html(found: Findings, drawn: Drawn, preface: str = "") -> str:
    outputs = found.worst_outputs(_MOST_ROWS)
    rows = ([x.name, tag("code", x.shape), f"{x.error:.2g}", output_remark(x)] for x in outputs)
    rest = len(found.outputs) - len(outputs)
    texts = [preface, found.about_non_finite, found.about_advice, *map(str, found.hazards)]
    preface, non_finite, advice, *hazards = drawn.without_paths(texts)
    return document(
        f"Numerics of {found.name}",
        tag("h1", f"Numerics of {found.name}"),
        tag("p.note", f"As computed by {found.computed_by}, against a run in f64."),
        (tag("p.note", f"Note: {note}.") for note in drawn.without_paths(found.notes) if note),
        listing(preface) if preface else None,
        tag("pre.alarm" if found.first_nonfinite else "pre", non_finite),
        table(["Output", "Shape", "Error", ""], rows),
        tag("p.note", f"And {rest:,} more, none worse.") if rest else None,
        [tag("h2", "Hazards"), (tag("pre.alarm", x) for x in hazards)] if hazards else None,
        _losses(found, drawn) if found.losses else None,
        tag("h2", "Advice"),
        listing(advice),
        _source(drawn),
        _charts(found, drawn),
        _graph(drawn),
    )


def framed(page: str) -> str:
    """Put the page in a frame, so that its styles and a notebook's do not mix."""
    style = "width: 100%; height: 40em; border: 0; resize: vertical"
    return tag("iframe", srcdoc=page, sandbox="", style=style)
