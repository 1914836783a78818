"""The charts on the page of `numerics`, which show relative errors on a logarithmic scale."""

import math
from collections.abc import Container, Mapping, Sequence

from ...ir import Instruction
from ..report.markup import Content, drawing, tag
from .results import LoopError
from .shadow import Reading

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 760, 260, 52, 36, 14
_RIGHT, _FLOOR = _WIDTH - _MARGIN, _HEIGHT - _BOTTOM
_MOST_POINTS, _MOST_DOTS = 3000, 60


def _power(error: float) -> float:
    return min(max(math.log10(error), -18), 6)


class _Axes:
    def __init__(self, errors: Sequence[float], last: int) -> None:
        powers = list(map(_power, errors))
        self._low, self._high = math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1
        self._last = last

    def x(self, step: float) -> float:
        return _LEFT + _MARGIN + (_RIGHT - _LEFT - 2 * _MARGIN) * step / max(self._last, 1)

    def y(self, error: float) -> float:
        """An error of 0 lies on the axis."""
        share = (_power(error) - self._low) / (self._high - self._low) if error else 0
        return _FLOOR - (_FLOOR - _MARGIN) * max(share, 0)

    def drawn(self, title: str, label: str, *content: Content) -> Content:
        powers = range(self._low, self._high + 1, (self._high - self._low) // 8 + 1)
        scale = [
            (
                tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=y, y2=y),
                tag("text.tick.end", f"1e{power}" if power else "1", x=_LEFT - 6, y=y + 4),
            )
            for power, y in ((power, self.y(10.0**power)) for power in powers)
        ]
        steps = sorted({round(self._last * n / 4) for n in range(5)})
        ticks = [tag("text.tick.middle", f"{n:,}", x=self.x(n), y=_FLOOR + 16) for n in steps]
        name = tag("text.tick.middle", label, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 3)
        return drawing(title, _WIDTH, _HEIGHT, scale, ticks, name, content)


def error_against_depth(
    readings: Mapping[Instruction, Reading],
    notable: Container[Instruction],
    sources: Mapping[Instruction, str],
) -> Content:
    points = [(op, x) for op, x in readings.items() if x.error > 0]
    step = len(points) // _MOST_POINTS + 1
    points = [x for n, x in enumerate(points) if n % step == 0 or x[0] in notable]
    if not points:
        return None
    axes = _Axes([x.error for _, x in points], max(x.depth for _, x in points))
    dots = [
        tag(
            "circle.notable" if op in notable else "circle.dot",
            tag("title", f"{op!r}: {x.error:.2g}\n{sources[op]}"),
            cx=axes.x(x.depth),
            cy=axes.y(x.error),
            r=5 if op in notable else 3,
        )
        for op, x in sorted(points, key=lambda x: x[0] in notable)
    ]
    picture = axes.drawn("Error against depth", "steps from the arguments", dots)
    caption = (
        "Each dot is the worst relative error of one instruction. "
        "The red ones cause most of the result's error."
    )
    return tag("h2", "Error against depth"), tag("figure", picture, tag("figcaption", caption))


def error_per_trip(loop: LoopError, name: str) -> Content:
    """Draw a loop that has some error. Of many trips, each point shows the worst of its stretch."""
    errors, step = loop.errors, len(loop.errors) // _MOST_POINTS + 1
    points = [(n, max(errors[n : n + step])) for n in range(0, len(errors), step)]
    axes = _Axes([x for x in errors if x], len(errors) - 1)
    line = " ".join(f"{axes.x(n):.1f},{axes.y(x):.1f}" for n, x in points)
    dots = [
        tag("circle.dot", tag("title", f"trip {n}: {x:.2g}"), cx=axes.x(n), cy=axes.y(x), r=3)
        for n, x in points[:: len(points) // _MOST_DOTS + 1]
    ]
    picture = axes.drawn("Error for each trip", "trip", tag("polyline.series", points=line), dots)
    caption = f"The relative error of the state of {name}, after each trip."
    return tag("figure", picture, tag("figcaption", caption))
