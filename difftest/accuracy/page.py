"""The findings of `numerics` as one HTML page."""

import linecache
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from markupsafe import Markup

from ...ir import Computation, Instruction, Module
from ..report.graph import graph
from ..report.markup import Content, document, drawing, listing, table, tag
from ..transform.sources import source_of, user_frame
from .kinds import MEANINGS
from .shadow import Reading
from .text import Findings, output_remark

_MOST_ROWS, _MOST_NODES, _MOST_POINTS, _MOST_LINES = 15, 30, 3000, 12
_CONTEXT = 2
_FOLDERS = re.compile(r"^[^(]*[/\\](?=[^/\\]*:\d)")
_NOTABLE = 0.05
"""A share of the error."""
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 760, 260, 52, 36, 14


class Drawn(NamedTuple):
    module: Module
    readings: Mapping[Instruction, Reading]
    shares: Mapping[Instruction, float]
    """The worst first."""
    first_nonfinite: Instruction | None

    @property
    def notable(self) -> list[Instruction]:
        ops = [
            op for n, (op, share) in enumerate(self.shares.items()) if share >= _NOTABLE or not n
        ]
        return [self.first_nonfinite, *ops] if self.first_nonfinite else ops


def _bar(share: float) -> Markup:
    return tag("span.share", f"{share:.1%}", style=f"--share: {100 * share:.1f}%")


def _losses(found: Findings) -> Content:
    shown = found.losses[:_MOST_ROWS]
    rows = (
        [
            _bar(x.share),
            tag("span.kind", x.kind),
            f"{x.error:.2g}",
            [tag("code", x.op), tag("div.note", x.detail) if x.detail else None],
            tag("code.source", _FOLDERS.sub("", x.source or ""), title=x.source or ""),
        ]
        for x in shown
    )
    kinds = {x.kind: MEANINGS[x.kind] for x in shown}
    return [
        tag("h2", "Where accuracy is lost"),
        table(["Share", "Kind", "Error there", "Instruction", "Source"], rows),
        tag("dl.note", ((tag("dt", kind), tag("dd", text)) for kind, text in kinds.items())),
    ]


def _against_depth(drawn: Drawn) -> Content:
    notable = drawn.notable
    points = [(op, x) for op, x in drawn.readings.items() if x.error > 0]
    step = len(points) // _MOST_POINTS + 1
    points = [x for n, x in enumerate(points) if n % step == 0 or x[0] in notable]
    if not points:
        return None
    powers = [min(max(math.log10(x.error), -18), 6) for _, x in points]
    low, high = math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1
    deepest, right, floor = max(x.depth for _, x in points), _WIDTH - _MARGIN, _HEIGHT - _BOTTOM

    def x_of(depth: float) -> float:
        return _LEFT + _MARGIN + (right - _LEFT - 2 * _MARGIN) * depth / max(deepest, 1)

    def y_of(power: float) -> float:
        return floor - (floor - _MARGIN) * (power - low) / (high - low)

    scale = [
        (
            tag("line.grid", x1=_LEFT, x2=right, y1=y_of(power), y2=y_of(power)),
            tag("text.tick.end", f"1e{power}" if power else "1", x=_LEFT - 6, y=y_of(power) + 4),
        )
        for power in range(low, high + 1, (high - low) // 8 + 1)
    ]
    depths = sorted({round(deepest * n / 4) for n in range(5)})
    ticks = [tag("text.tick.middle", f"{n:,}", x=x_of(n), y=floor + 16) for n in depths]
    dots = [
        tag(
            "circle.notable" if op in notable else "circle.dot",
            tag("title", f"{op!r}: {x.error:.2g}\n{source_of(drawn.module, op) or ''}"),
            cx=x_of(x.depth),
            cy=y_of(power),
            r=5 if op in notable else 3,
        )
        for (op, x), power in sorted(
            zip(points, powers, strict=True), key=lambda x: x[0][0] in notable
        )
    ]
    label = tag("text.tick.middle", "steps from the arguments", x=x_of(deepest / 2), y=_HEIGHT - 3)
    caption = "Each instruction's relative error. The red ones cause the most of the result's."
    picture = drawing("Error against depth", _WIDTH, _HEIGHT, scale, ticks, label, dots)
    return tag("h2", "Error against depth"), tag("figure", picture, tag("figcaption", caption))


def _around(computation: Computation, centre: Instruction) -> list[Instruction]:
    """Breadth first, but a constant does not lead on to its other users."""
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
    """Only Python is read, since a module from elsewhere could name any file."""
    shares: Any = Counter()
    for op, share in drawn.shares.items():
        shares[(user_frame(drawn.module, op) or ("", ""))[:2]] += share
    first = drawn.first_nonfinite and user_frame(drawn.module, drawn.first_nonfinite)
    marks: dict[str, dict[int, Content]] = defaultdict(dict)
    worst = [(place, _bar(x)) for place, x in shares.most_common(_MOST_LINES) if x >= 0.005]
    for (file, line), mark in [
        *worst,
        *([(first[:2], tag("b.bad", "not finite"))] if first else []),
    ]:
        is_python = file.endswith(".py") or file in linecache.cache
        if is_python and line.isdecimal() and linecache.getline(file, int(line)):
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
        return tag("p.note", file), tag("div.scroll", tag("table.lines", rows))

    return [tag("h2", "Source"), map(excerpt, marks, marks.values())] if marks else None


def html(found: Findings, drawn: Drawn, preface: str = "") -> str:
    outputs = found.worst_outputs(_MOST_ROWS)
    rows = ([x.name, tag("code", x.shape), f"{x.error:.2g}", output_remark(x)] for x in outputs)
    rest = len(found.outputs) - len(outputs)
    return document(
        f"Numerics of {found.name}",
        tag("h1", f"Numerics of {found.name}"),
        tag("p.note", f"As computed by {found.computed_by}, against a run in f64."),
        (tag("p.note", f"Note: {note}.") for note in found.notes),
        listing(preface) if preface else None,
        tag("pre.alarm" if found.first_nonfinite else "pre", found.about_non_finite),
        table(["Output", "Shape", "Error", ""], rows),
        tag("p.note", f"And {rest:,} more, none worse.") if rest else None,
        _losses(found) if found.losses else None,
        tag("h2", "Advice"),
        listing(found.about_advice),
        _source(drawn),
        _against_depth(drawn),
        _graph(drawn),
    )


def framed(page: str) -> str:
    """For a notebook, whose styles and the page's must not meet."""
    style = "width: 100%; height: 40em; border: 0; resize: vertical"
    return tag("iframe", srcdoc=page, sandbox="", style=style)
