"""Writes one device's share of an op, once its operands are tiled as its work needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...ir import Builder, Computation, Instruction, Shape
from ...ir.registry import registrar
from ...ir.types import F32, PRED, S64, element_type
from ..analysis.monoids import identity
from ..lower.expanders import able_to_hold_zero, apply
from .exchange import Exchange
from .halos import reached, with_halo
from .resharding import Moving
from .rules import Link, LoopNest, combiner
from .tilings import WHOLE, Tiling, joint, local_shape


@dataclass
class Share:
    ex: Exchange
    op: Instruction
    rule: LoopNest
    work: Tiling
    operands: list[Instruction]
    wanted: Tiling
    """The tiling that the result should have. Partial results are scattered towards it."""

    def __post_init__(self) -> None:
        self.b = self.ex.b
        self.tiling = self.work[: self.rule.rank]
        """The tiling of the result so far."""
        self.partial = joint(self.work[self.rule.rank :])
        self.shape = self.op.shape
        if self.op.shape.is_array:
            self.shape = local_shape(self.op.shape, self.tiling)
        else:
            self.shape = Shape.tuple_of(local_shape(s, self.tiling) for s in self.shape.elements)

    def links(self, n: int) -> list[Link]:
        """Return the links of those dimensions of an operand that are split."""
        return [x for x in self.rule.links if x.operand == n and self.work[x.loop] != WHOLE]

    def trips(self, link: Link) -> int:
        return self.work[link.loop].tile(self.rule.sizes[link.loop])

    def fill(self, n: int, value: Instruction | None) -> None:
        """Gives an operand its halos, and hides from a reduction the padding of its tiles."""
        x, tiling = self.operands[n], self.rule.operand_tiling(n, self.work)
        for link in self.links(n):
            axis, size = link.axis, self.rule.operands[n].dims[link.axis]
            if link.reach:
                x = with_halo(self.ex, x, tiling, axis, size, link.reach, self.trips(link), value)
            if value and link.loop >= self.rule.rank:
                x = self._masked(x, link, value)
        self.operands[n] = x

    def _masked(self, x: Instruction, link: Link, value: Instruction) -> Instruction:
        split, size = self.work[link.loop], self.rule.sizes[link.loop]
        return x if link.reach else self.ex.masked(x, link.axis, split, size, value)

    def changed(self, name: str, n: int, change: Callable[[Link, Any], Any]) -> dict[str, Any]:
        """An attribute with an entry for each dimension of an operand."""
        entries = list(self.op.attr(name))
        for link in self.links(n):
            entries[link.axis] = change(link, entries[link.axis])
        return {name: tuple(entries)}

    def copy(self, shape: Shape | None = None, **changes: Any) -> Instruction:
        return self.b.copy(self.op, self.operands, shape or self.shape, **changes)

    def totals(self, parts: Sequence[Instruction], opcodes: Sequence[str]) -> list[Instruction]:
        dims = self.op.shape.leaves()[0].dims
        moving = [Moving(self.ex, x, dims, self.tiling) for x in parts]
        for array, opcode in zip(moving, opcodes, strict=True):
            array.total(opcode, self.partial, self.wanted)
        self.tiling = moving[0].tiling
        return [array.x for array in moving]

    def identity(self, opcode: str, n: int) -> Instruction:
        element = self.operands[n].shape.type
        return self.b.constant(identity(opcode, element), element)

    def picked(self, x: Instruction, is_here: Instruction) -> Instruction:
        """Take each element from the one device that has it, with every bit kept."""
        b, element = self.b, x.shape.type
        bits = element_type(f"u{element.bits}") if element.is_float else element
        x = x if bits is element else b.op("bitcast-convert", x, result_type=bits)
        own = b.op("select", is_here, x, b.full(0, x.shape))
        (total,) = self.totals([own], ["or" if element is PRED else "add"])
        return total if bits is element else b.op("bitcast-convert", total, result_type=element)


FORMS: dict[str, Callable[[Share], Instruction]] = {}
"""The writers for ops whose attributes hold sizes or places, and so need more than smaller
operands."""
shares = registrar(FORMS)


@shares("reshape")
def _reshape(s: Share) -> Instruction:
    return s.b.reshape(s.operands[0], s.shape.dims)


@shares("iota")
def _iota(s: Share) -> Instruction:
    b, axis = s.b, s.op.attr("iota_dimension")
    if s.work[axis] == WHOLE:
        return s.copy()
    offset = s.ex.offset(s.work[axis], s.op.shape.dims[axis])
    return b.convert(apply(b, "add", b.iota(S64, s.shape.dims, axis), offset), s.shape.type)


@shares("reverse")
def _reverse(s: Share) -> Instruction:
    s.fill(0, None)
    return s.copy()


@shares("slice")
def _slice(s: Share) -> Instruction:
    s.fill(0, None)
    dims = s.operands[0].shape.dims
    return s.copy(**s.changed("slice", 0, lambda link, old: (0, dims[link.axis], old[2])))


@shares("pad")
def _pad(s: Share) -> Instruction:
    s.fill(0, s.operands[1])
    return s.copy(**s.changed("padding", 0, lambda *_: (0, 0, 0)))


@shares("concatenate")
def _concatenate(s: Share) -> Instruction:
    (axis,), result = s.op.attr("dimensions"), None
    if s.work[axis] == WHOLE:
        return s.copy()
    for n, shape in enumerate(s.rule.operands):
        s.fill(n, None)
        reach = next(link.reach for link in s.links(n) if link.axis == axis)
        if result and reach:
            starts, _ = reached(reach, s.work[axis].parts, s.shape.dims[axis])
            spans = [(-start, shape.dims[axis] - start) for start in starts]
            is_own = s.ex.within(s.shape.dims, axis, s.work[axis], spans)
            result = s.b.op("select", is_own, s.operands[n], result)
        result = result or s.operands[n]
    assert result
    return result


def _unpadded(link: Link, window: Any) -> Any:
    return window._replace(low=0, high=0, base_dilation=1) if link.reach else window


@shares("reduce-window")
def _reduce_window(s: Share) -> Instruction:
    for n, opcode in enumerate(combiner(s.op.attr("to_apply")) or ()):
        s.fill(n, s.identity(opcode, n))
    return s.copy(**s.changed("window", 0, _unpadded))


def _local_convolution(s: Share) -> dict[str, Any]:
    labels, (x, kernel) = s.op.attr("dim_labels"), (y.shape.dims for y in s.operands)
    links = {link.axis: link for link in s.links(0)}
    window = (
        (_unpadded(links[axis], w) if axis in links else w)._replace(size=kernel[tap])
        for w, axis, tap in zip(
            s.op.attr("window"), labels.input[2:], labels.kernel[2:], strict=True
        )
    )
    counts = {
        "feature_group_count": x[labels.input[1]] // kernel[labels.kernel[0]],
        "batch_group_count": x[labels.input[0]] // s.shape.dims[labels.output[0]],
    }
    return {"window": tuple(window), **{k: n for k, n in counts.items() if s.op.attr(k) > 1}}


@shares("dot convolution")
def _product(s: Share) -> Instruction:
    b, element = s.b, s.shape.type
    for n, x in enumerate(s.operands):
        if any(link.reach or link.loop >= s.rule.rank for link in s.links(n)):
            s.operands[n] = able_to_hold_zero(b, x)
            s.fill(n, b.constant(0, s.operands[n].shape.type))
    changes = _local_convolution(s) if s.op.opcode == "convolution" else {}
    if s.partial == WHOLE:
        return s.copy(**changes)
    is_narrow = element.is_float and element.bits < 16
    part = s.copy(s.shape.with_type(F32 if is_narrow else element), **changes)
    return b.convert(s.totals([part], ["or" if element is PRED else "add"])[0], element)


def _with_identity(reducer: Computation) -> Computation:
    """A reducer with one more operand, which is false for what stands for nothing."""
    b, count = Builder(f"{reducer.name}_or_nothing"), len(reducer.parameters) // 2
    shapes = [*(p.shape for p in reducer.parameters[:count]), Shape(PRED)]
    *left, has_left = map(b.parameter, shapes)
    *right, has_right = map(b.parameter, shapes)
    both = b.leaves(b.inline(reducer, left + right))
    results = (
        b.op("select", has_right, b.op("select", has_left, z, y), x)
        for x, y, z in zip(left, right, both, strict=True)
    )
    return b.build(b.op("tuple", *results, b.op("or", has_left, has_right)))


def _reduce_by_any(s: Share, count: int) -> Instruction:
    """Write a reduction that has no known identity, and no collective for its reducer."""
    b, reducer, inits = s.b, _with_identity(s.op.attr("to_apply")), s.operands[count:]
    real, no, yes = (
        b.full(True, s.operands[0].shape.with_type(PRED)),
        *map(b.constant, (False, True)),
    )
    for link in (link for link in s.links(0) if link.loop >= s.rule.rank):
        real = s.ex.masked(real, link.axis, s.work[link.loop], s.rule.sizes[link.loop], no)
    arrays, axes = [*s.operands[:count], real], s.op.attr("dimensions")
    parts = b.leaves(b.op("reduce", *arrays, *inits, no, dimensions=axes, to_apply=reducer))
    stacked = [
        s.ex.all_gather(b.reshape(x, [1, *x.shape.dims]), 0, s.partial, s.tiling) for x in parts
    ]
    total = b.op("reduce", *stacked, *inits, yes, dimensions=[0], to_apply=reducer)
    return b.one_or_tuple(b.leaves(total)[:count])


@shares("reduce")
def _reduce(s: Share) -> Instruction:
    count, opcodes = len(s.operands) // 2, combiner(s.op.attr("to_apply"))
    if s.partial == WHOLE:
        return s.copy()
    if not opcodes:
        return _reduce_by_any(s, count)
    inits = s.operands[count:]
    for n, opcode in enumerate(opcodes):
        s.operands[count + n] = s.identity(opcode, n)
        s.fill(n, s.operands[count + n])
    totals = zip(opcodes, inits, s.totals(s.b.leaves(s.copy()), opcodes), strict=True)
    return s.b.one_or_tuple([apply(s.b, opcode, init, x) for opcode, init, x in totals])
