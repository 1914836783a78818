"""Draws a computation as a graph. Graphviz places the boxes and edges, but sees no text."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from markupsafe import Markup

from ...ir import Computation, Instruction
from ...ir.text.printer import instruction_text
from .markup import drawing, tag

MOST_NODES = 80
_CHARACTER, _HEIGHT, _PADDING, _MARGIN, _POINTS_PER_INCH = 7.3, 38, 16, 2, 72
_LONGEST_LABEL, _LONGEST_TIP = 36, 400


def _labels(op: Instruction, remark: str) -> list[str]:
    texts = op.opcode, " · ".join(filter(None, [repr(op.shape), remark]))
    return [t if len(t) <= _LONGEST_LABEL else t[: _LONGEST_LABEL - 1] + "…" for t in texts]


def _width(labels: list[str]) -> float:
    return _CHARACTER * max(map(len, labels)) + _PADDING


def _laid_out(labels: Mapping[Instruction, list[str]]) -> Any:
    """Nodes are named by their positions in `labels`, and operands enter from left to right."""
    import pygraphviz  # It is slow to import, and most commands draw nothing.

    # Graphviz's y axis points up and SVG's points down, so bottom-to-top comes out top-down.
    layout = pygraphviz.AGraph(
        directed=True, strict=False, rankdir="BT", ordering="in", nodesep=0.2, ranksep=0.4
    )
    layout.node_attr.update(shape="box", label="", height=_HEIGHT / _POINTS_PER_INCH)
    layout.edge_attr.update(arrowsize=0.6)
    numbers = {op: n for n, op in enumerate(labels)}
    for op, n in numbers.items():
        layout.add_node(n, width=_width(labels[op]) / _POINTS_PER_INCH)
        layout.add_edges_from((numbers[x], n) for x in op.operands if x in numbers)
    layout.layout("dot")
    return layout


def _edge(spline: str) -> list[Markup]:
    """Graphviz gives `e,` and the arrow's tip, and then the points of a Bézier curve."""
    tip, first, *rest = spline.removeprefix("e,").split()
    end, base = (complex(*map(float, point.split(","))) for point in (tip, rest[-1]))
    corners = end, base + 0.45j * (end - base), base - 0.45j * (end - base)
    return [
        tag("path.edge", d=f"M{first}C{' '.join(rest)}"),
        tag("polygon.arrow", points=" ".join(f"{z.real:.1f},{z.imag:.1f}" for z in corners)),
    ]


def _node(op: Instruction, labels: list[str], centre: str, is_culprit: bool) -> Markup:
    kind = "culprit" if is_culprit else "work" if op.operands else "source"
    shown = {k: v for k, v in op.attributes.items() if k != "metadata"}  # It holds whole paths.
    (x, y), width = map(float, centre.split(",")), _width(labels)
    return tag(
        f"g.{kind}",
        tag("title", instruction_text(replace(op, attributes=shown))[:_LONGEST_TIP]),
        tag("rect", x=x - width / 2, y=y - _HEIGHT / 2, width=width, height=_HEIGHT, rx=6),
        tag("text.opcode", labels[0], x=x, y=y - 3),
        tag("text.shape", labels[1], x=x, y=y + 12),
    )


def graph(
    computation: Computation,
    culprits: Container[str | None] = (),
    only: Container[Instruction] = (),
    remarks: Mapping[Instruction, str] | None = None,
) -> Markup:
    """Draws the instructions in `only`, or all of them, and marks those named in `culprits`."""
    ops = [op for op in computation.instructions if not only or op in only]
    labels = {op: _labels(op, (remarks or {}).get(op, "")) for op in ops}
    layout = _laid_out(labels)
    left, top, right, bottom = map(float, layout.graph_attr["bb"].split(","))
    nodes = [
        _node(op, labels[op], layout.get_node(n).attr["pos"], op.name in culprits)
        for n, op in enumerate(ops)
    ]
    edges = [_edge(edge.attr["pos"]) for edge in layout.edges()]
    return drawing(
        f"The graph of {computation.name}",
        right - left + 2 * _MARGIN,
        bottom - top + 2 * _MARGIN,
        tag("g", edges, nodes, transform=f"translate({_MARGIN - left:g} {_MARGIN - top:g})"),
    )
