"""Draws a computation as a layered graph."""

import itertools
import statistics
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from ...ir import Computation, Instruction
from ...ir.text.printer import instruction_text
from .markup import drawing, tag

MOST_NODES = 80
_CHARACTER, _HEIGHT, _GAP, _STEP = 7.3, 38, 14, 68
_LONGEST_LABEL, _LONGEST_TIP = 36, 400


@dataclass(eq=False)
class _Slot:
    """The place of an instruction, or of an edge that passes through a layer."""

    layer: int
    op: Instruction | None = None
    above: list["_Slot"] = field(default_factory=list)
    below: list["_Slot"] = field(default_factory=list)
    x: float = 0.0
    remark: str = ""

    @property
    def labels(self) -> list[str]:
        texts = (
            [self.op.opcode, " · ".join(filter(None, [repr(self.op.shape), self.remark]))]
            if self.op
            else []
        )
        return [t if len(t) <= _LONGEST_LABEL else t[: _LONGEST_LABEL - 1] + "…" for t in texts]

    @property
    def width(self) -> float:
        return _CHARACTER * max(map(len, self.labels)) + 16 if self.op else 0

    @property
    def top(self) -> float:
        return 2 + self.layer * _STEP


def _layers(computation: Computation, ops: Sequence[Instruction]) -> list[list[_Slot]]:
    """Each instruction goes just above its first user, which keeps the edges short."""
    heights: dict[Instruction, int] = {}
    for op in reversed(ops):
        users = (user for user in computation.users[op] if user in heights)
        heights[op] = max((heights[user] + 1 for user in users), default=0)
    last = max(heights.values())
    layers: list[list[_Slot]] = [[] for _ in range(last + 1)]
    lowest: dict[Instruction, dict[int, _Slot]] = {}

    def add(layer: int, op: Instruction | None, above: list[_Slot]) -> _Slot:
        slot = _Slot(layer, op, above)
        for source in above:
            source.below.append(slot)
        layers[layer].append(slot)
        return slot

    def carried(op: Instruction, layer: int) -> _Slot:
        slots = lowest[op]
        for n in range(max(slots) + 1, layer + 1):
            slots[n] = add(n, None, [slots[n - 1]])
        return slots[layer]

    for op in ops:
        layer = last - heights[op]
        above = [carried(x, layer - 1) for x in op.operands if x in heights]
        lowest[op] = {layer: add(layer, op, above)}
    return layers


def _place(layers: list[list[_Slot]]) -> None:
    """From the root up, each slot goes as near as it can to the inputs that it feeds."""
    for layer in reversed(layers):
        wanted = {
            slot: statistics.fmean([_inlet(user, slot) for user in slot.below] or [0])
            for slot in layer
        }
        layer.sort(key=wanted.__getitem__)
        layer[0].x = wanted[layer[0]]
        for left, slot in itertools.pairwise(layer):
            slot.x = max(wanted[slot], left.x + (left.width + slot.width) / 2 + _GAP)
        drift = statistics.fmean(slot.x - wanted[slot] for slot in layer)
        for slot in layer:
            slot.x -= drift
    edge = min(slot.x - slot.width / 2 for layer in layers for slot in layer)
    for slot in itertools.chain(*layers):
        slot.x += 2 - edge


def _inlet(slot: _Slot, source: _Slot | int) -> float:
    """Where an operand enters: they are in order from left to right."""
    n = source if isinstance(source, int) else slot.above.index(source)
    return slot.x + slot.width * ((n + 1) / (len(slot.above) + 1) - 0.5)


def _edges(slot: _Slot) -> list[Element]:
    paths = []
    for n, source in enumerate(slot.above):
        x, start, middle = _inlet(slot, n), source.top + _HEIGHT, slot.top - (_STEP - _HEIGHT) / 2
        curve = (
            f"M{source.x:.1f},{start}C{source.x:.1f},{middle} {x:.1f},{middle} {x:.1f},{slot.top}"
        )
        ending = "m-3,-5l3,5l3,-5" if slot.op else f"v{_HEIGHT}"
        paths.append(tag("path.edge", d=curve + ending))
    return paths


def _node(slot: _Slot, op: Instruction, culprits: Container[str | None]) -> Element:
    kind = "culprit" if op.name in culprits else "work" if op.operands else "source"
    opcode, shape = slot.labels
    return tag(
        f"g.{kind}",
        tag("title", instruction_text(op)[:_LONGEST_TIP]),
        tag("rect", x=slot.x - slot.width / 2, y=slot.top, width=slot.width, height=_HEIGHT, rx=6),
        tag("text.opcode", opcode, x=slot.x, y=slot.top + 16),
        tag("text.shape", shape, x=slot.x, y=slot.top + 31),
    )


def graph(
    computation: Computation,
    culprits: Container[str | None] = (),
    only: Container[Instruction] = (),
    remarks: Mapping[Instruction, str] | None = None,
) -> Element:
    layers = _layers(computation, [op for op in computation.instructions if not only or op in only])
    slots = list(itertools.chain(*layers))
    for slot in slots:
        slot.remark = remarks.get(slot.op, "") if remarks and slot.op else ""
    _place(layers)
    return drawing(
        f"The graph of {computation.name}",
        max(slot.x + slot.width / 2 for slot in slots) + 2,
        layers[-1][0].top + _HEIGHT + 2,
        map(_edges, slots),
        (_node(slot, slot.op, culprits) for slot in slots if slot.op),
    )
