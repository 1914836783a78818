"""Draws progress, coverage and the maps of wrong elements."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from ...ir.types import TYPES
from .markup import drawing, tag

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 280, 150, 52, 22, 10
_SHADES = 5
_CELL_KINDS = {".": "right", "+": "partly", "#": "wrong"}


def duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.3g} {unit}"


def _round_up(value: float) -> float:
    """Rounds up to an even number, so that half of it is a whole label."""
    power = 10 ** math.floor(math.log10(max(value, 2)))
    return next(n * power for n in (1, 2, 4, 6, 8, 10) if n * power >= max(value, 2))


def over_time(title: str, points: Sequence[tuple[float, float]], seconds: float) -> Markup:
    top, right, floor = _round_up(max(y for _, y in points)), _WIDTH - _MARGIN, _HEIGHT - _BOTTOM

    def x_of(time: float) -> float:
        return _LEFT + (right - _LEFT) * time / (seconds or 1)

    def y_of(value: float) -> float:
        return floor - (floor - _MARGIN) * value / top

    scale = [
        (
            tag("line.grid", x1=_LEFT, x2=right, y1=y_of(value), y2=y_of(value)),
            tag("text.tick.end", f"{value:,.0f}", x=_LEFT - 6, y=y_of(value) + 4),
        )
        for value in (0, top / 2, top)
    ]
    line = " ".join(f"{x_of(time):.1f},{y_of(value):.1f}" for time, value in points)
    return tag(
        "figure",
        tag("figcaption", title),
        drawing(
            f"{title} over time",
            _WIDTH,
            _HEIGHT,
            scale,
            tag("text.tick", "0", x=_LEFT, y=_HEIGHT - 5),
            tag("text.tick.end", duration(seconds), x=right, y=_HEIGHT - 5),
            tag("polyline.series", points=line),
        ),
    )


def coverage_table(coverage: Mapping[str, Mapping[str, int]]) -> Markup:
    """Tabulates the modules that had each opcode with each type of result."""
    opcodes, pairs = coverage.get("opcodes", {}), coverage.get("opcode_types", {})
    types = [name for name in TYPES if name in coverage.get("types", {})]
    most = max(pairs.values(), default=1)

    def cell(opcode: str, element: str) -> Markup:
        if not (count := pairs.get(f"{opcode} {element}")):
            return tag("td")
        shade = math.ceil(_SHADES * math.log1p(count) / math.log1p(most))
        text = str(count) if count < 1000 else f"{count // 1000}k"
        return tag(f"td.shade{shade}", text, title=f"{opcode} {element}: {count:,} modules")

    headings = (tag("th.turned", tag("span", name), scope="col") for name in types)
    rows = (
        tag(
            "tr",
            tag("th", opcode, scope="row"),
            tag("td.total", f"{count:,}"),
            (cell(opcode, element) for element in types),
        )
        for opcode, count in opcodes.items()
    )
    head = tag("tr", tag("th", "opcode"), tag("th.total", "modules"), headings)
    return tag("table.coverage", tag("thead", head), tag("tbody", rows))


def wrong_elements(picture: Mapping[str, Any]) -> Markup:
    rows = picture["rows"]
    columns = max(map(len, rows))
    size = max(6, min(22, 384 // max(columns, len(rows))))
    runs = []
    for y, row in enumerate(rows):
        x = 0
        for character, run in itertools.groupby(row):
            length = len(list(run))
            if kind := _CELL_KINDS.get(character):
                box = {"x": x * size, "y": y * size, "width": length * size, "height": size}
                runs.append(tag(f"rect.{kind}", **box))
            x += length
    width, height = columns * size, len(rows) * size
    lines = [f"M{x},0V{height}" for x in range(size, width, size)]
    lines += [f"M0,{y}H{width}" for y in range(size, height, size)]
    caption = (
        f"{picture['where']}, shape {picture['shape']}: "
        f"{picture['wrong']:,} of {math.prod(picture['shape']):,} wrong"
    )
    return tag(
        "figure.elements",
        drawing(caption, width, height, runs, tag("path.between", d="".join(lines))),
        tag("figcaption", caption, picture["note"] and f"; {picture['note']}"),
    )
