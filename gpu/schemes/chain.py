"""Recognises a chain of dots, as in attention: some give scores, and the last sums over their keys.

Between them lie elementwise ops, and reductions over the keys. Each level of those takes a sweep.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import Instruction
from ...ir.types import BF16, F16, F32
from ..analysis.indexing import Index, delinearize
from ..analysis.maps import Read, reduced_length, reduced_reads
from ..analysis.monoids import monoid_opcodes
from ..analysis.products import contraction_of
from ..analysis.tiling import (
    FusionRegion,
    Tracer,
    UnfitError,
    Visit,
    axis,
    place,
    require_only_at,
    size_of,
)
from ..options import Options
from .factors import Factor, engine_for, factor_of
from .masked_tiles import Mask, find_mask
from .matmul import Epilogue, epilogue_of

_WIDEST_HEAD = 512
_MOST_SCORE_PRODUCTS = 2


class ScoreProduct(NamedTuple):
    op: Instruction
    queries: Factor
    keys: Factor


@dataclass(eq=False)
class KeySweep:
    reductions: list[Instruction] = field(default_factory=list)
    online: dict[Instruction, Instruction] = field(default_factory=dict)
    """Sums of `exp(x - max x)`, each with its maximum, which this sweep finds as it goes."""
    visits: list[Visit] = field(default_factory=list)
    scores: list[ScoreProduct] = field(default_factory=list)
    mask: Mask | None = None


class OneSweep(NamedTuple):
    """The weights are the terms of an online sum, so the last sweep can find that sum too."""

    weights: Instruction
    """The last dot's weights, before any conversion."""
    total: Instruction
    divides: bool
    """Whether the weights are divided by the sum."""


@dataclass(frozen=True, eq=False)
class Chain:
    """What holds for a region whatever its tiles."""

    scores: list[ScoreProduct]
    batch: Index
    query: Index
    key: Index
    values: Factor
    weights: Read
    rows: Mapping[Instruction, Index]
    """Where each reduction is needed, for a batch and a query."""
    sweeps: list[KeySweep]
    """The last computes the weights, and has no reductions unless it is `one_sweep`."""
    one_sweep: OneSweep | None
    score_outputs: Mapping[Instruction, Index]
    row_outputs: Mapping[Instruction, Index]
    epilogue: Epilogue
    row_visits: list[Visit]
    is_flipped: bool
    """Whether the queries are the second dot's columns."""


def _beneath(op: Instruction, *opcodes: str) -> Instruction:
    while op.opcode in opcodes:
        op = op.operands[0]
    return op


def _starts_from(reduction: Instruction, value: float) -> bool:
    init = reduction.operands[1]
    return init.opcode == "constant" and init.attr("value") == value


def _maximum_under(
    total: Instruction, rows: Mapping[Instruction, Index], key: Index
) -> Instruction | None:
    """Return the maximum in a sum of `exp(x - max x)` in f32."""
    if total.shape.type is not F32 or monoid_opcodes(total.attr("to_apply")) != ["add"]:
        return None
    term = _beneath(total.operands[0], "reshape")
    exponent = _beneath(term.operands[0], "reshape") if term.opcode == "exponential" else None
    if exponent is None or exponent.opcode != "subtract":
        return None
    x, shift = exponent.operands[0], _beneath(exponent.operands[1], "broadcast", "reshape")
    if shift not in rows or monoid_opcodes(shift.attr("to_apply")) != ["maximum"]:
        return None
    # A term of exactly 1 hides what rescaling does to the others. A greater init leaves none.
    if not (_starts_from(shift, -math.inf) and _starts_from(total, 0)):
        return None
    positions = {reduced_reads(op, rows[op], key)[0].position for op in (shift, total)}
    is_of_x = _beneath(shift.operands[0], "reshape") is _beneath(x, "reshape")
    return shift if is_of_x and len(positions) == 1 else None


class _Finder:
    def __init__(self, region: FusionRegion, heroes: list[Instruction], options: Options) -> None:
        self.region, self.options = region, options
        *self.firsts, self.second = (op for op in heroes if op.opcode != "reduce")
        self.reductions = [op for op in heroes if op.opcode == "reduce"]
        self.stops = dict.fromkeys(heroes)
        follows = region.levels(set(self.firsts))
        sides = [n for n, x in enumerate(self.second.operands) if follows[x]]
        are_dots = all(op.opcode == "dot" for op in (*self.firsts, self.second))
        if len(sides) != 1 or not are_dots or len(self.firsts) > _MOST_SCORE_PRODUCTS:
            raise UnfitError("its products are not a chain of dots")
        (self.side,), self.product = sides, contraction_of(self.second)
        batches, *outers, keys = self.product.sizes
        self.batch, self.key = axis("batch", batches), axis("key", keys)
        self.query, self.value = (
            axis("query", outers[self.side]),
            axis("value", outers[1 - self.side]),
        )
        if (
            max(outers[1 - self.side], *(contraction_of(x).sizes[3] for x in self.firsts))
            > _WIDEST_HEAD
        ):
            raise UnfitError("its heads are too wide for a block")
        self.rows: dict[Instruction, Index] = {}
        self.score_positions: dict[Instruction, Index] = {}

    def trace(self, starts: list[tuple[Instruction, Index]], has_scores: bool) -> list[Visit]:
        visits = Tracer(self.region, self.stops).trace(starts)
        self.check(visits, has_scores)
        return visits

    def check(self, visits: list[Visit], has_scores: bool) -> None:
        """Require each dot or reduction to be needed only where it was first visited."""
        own_row = {self.batch.text, self.query.text}
        for op, position, scope, _ in visits:
            if op in self.firsts and has_scores and not scope and position.is_known:
                self.score_positions.setdefault(op, position)
            elif (
                op in self.reductions
                and position.symbols().keys() <= own_row
                and position.is_known
                and not scope
            ):
                self.rows.setdefault(op, position)
            elif op in self.stops:
                raise UnfitError(f"%{op.name} is needed where a block does not have it")
        require_only_at(visits, self.rows | self.score_positions, "the tile that computes it")

    def starts(self, reductions: list[Instruction]) -> list[tuple[Instruction, Index]]:
        reads = (r for op in reductions for r in reduced_reads(op, self.rows[op], self.key))
        return [(read.operand, read.position) for read in reads]

    def sweeps(self) -> list[KeySweep]:
        for op in reversed(self.reductions):
            if op not in self.rows or op.shape.is_tuple or reduced_length(op) != self.key.high + 1:
                raise UnfitError(f"%{op.name} does not reduce over the keys of %{self.second.name}")
            array, init = self.starts([op])
            self.trace([array], has_scores=True)
            self.trace([init], has_scores=False)
        is_online = self.options.attention != "exact"
        maxima = {
            op: m
            for op in self.reductions
            if is_online and (m := _maximum_under(op, self.rows, self.key))
        }
        levels = self.region.levels(set(self.reductions))
        sweeps = [KeySweep() for _ in range(max((levels[op] for op in self.reductions), default=0))]
        for op in self.reductions:
            if op in maxima and levels[op] == levels[maxima[op]] + 1:
                sweeps[levels[op] - 2].online[op] = maxima[op]
            else:
                sweeps[levels[op] - 1].reductions.append(op)
        for sweep in sweeps:
            sweep.visits = self.trace(self.starts(sweep.reductions), has_scores=True)
        return [sweep for sweep in sweeps if sweep.reductions]

    def one_sweep(self, sweep: KeySweep, weights: Read, visits: list[Visit]) -> OneSweep | None:
        """`sweep` is the last that has reductions, and `visits` are for the weights."""
        if len(sweep.online) != 1 or len(sweep.reductions) != 1:
            return None
        (total,), top = sweep.online, _beneath(weights.operand, "reshape", "transpose")
        if top.opcode == "convert" and top.shape.type in (F16, BF16):
            top = _beneath(top.operands[0], "reshape", "transpose")
        divides = top.opcode == "divide"
        if divides and _beneath(top.operands[1], "broadcast", "reshape") is not total:
            return None
        term = _beneath(top.operands[0], "reshape") if divides else top
        if (
            term is not _beneath(total.operands[0], "reshape")
            or self.product.accumulator is not F32
        ):
            return None
        summed = Tracer(self.region, self.stops).trace(self.starts([total]))
        places = {visit.position for visit in (*visits, *summed) if visit.op is term}
        return OneSweep(top, total, divides) if len(places) == 1 else None

    def mask(self, sweep: KeySweep, starts: list[tuple[Instruction, Index]]) -> Mask | None:
        """Return a mask only if the kernel can tell that the masked terms add nothing."""
        opcodes = [monoid_opcodes(op.attr("to_apply")) for op in sweep.reductions]
        types = [op.shape.type for op in sweep.reductions]
        if any(x not in (["add"], ["maximum"], ["minimum"]) for x in opcodes):
            return None
        if not all(element.is_float for element in (*types, self.product.accumulator)):
            return None
        mask = find_mask(self.region, starts, self.stops, self.query, self.key)
        return None if mask and mask.varies_by_key and sweep.reductions else mask

    def factor(self, dot: Instruction, read: Read, outer: Index, depth: Index) -> Factor:
        factor = factor_of(
            self.region, read, outer, depth, engine_for(dot, self.options), self.stops
        )
        if hero := next((v.op for v in factor.visits if v.op in self.stops), None):
            raise UnfitError(f"%{hero.name} is needed before a block has it")
        return factor

    def score_product(self, dot: Instruction) -> ScoreProduct:
        product = contraction_of(dot)
        if dot not in self.score_positions:
            raise UnfitError(f"%{dot.name} gives no scores to %{self.second.name}")
        batch, *outers = product.coordinates(delinearize(self.score_positions[dot], dot.shape.dims))
        query, key, depth = self.query, self.key, axis("depth", product.sizes[3])
        for side in range(2):
            is_split = (
                key.text not in outers[side].symbols()
                and query.text not in outers[1 - side].symbols()
            )
            if is_split and batch.symbols().keys() <= {self.batch.text}:
                queries, keys = (
                    self.factor(dot, product.read(n, batch, outers[n], depth), outer, depth)
                    for n, outer in ((side, query), (1 - side, key))
                )
                return ScoreProduct(dot, queries, keys)
        raise UnfitError(f"the tiles of %{dot.name} do not match those of %{self.second.name}")

    def chain(self) -> Chain:
        region, batch, query, key = self.region, self.batch, self.query, self.key
        weights = self.product.read(self.side, batch, query, key)
        follows, row = region.levels({self.second}), batch * (query.high + 1) + query
        if any(op.shape.is_tuple for op in region.outputs):
            raise UnfitError("attention cannot end in a variadic op")
        places = place(region, {weights.operand: weights.position})
        early = [op for op in region.outputs if not follows[op]]
        score_outputs = {op: places[op] for op in early if op in places}
        last = self.trace(
            [(weights.operand, weights.position), *score_outputs.items()], has_scores=True
        )
        axes = (batch, self.value, query) if self.side else (batch, query, self.value)
        late = [op for op in region.outputs if follows[op]]
        epilogue = epilogue_of(region, self.product, axes, late, self.stops)
        self.check([v for v in epilogue.visits if v.op is not self.second], has_scores=False)
        row_outputs = {op: row for op in early if op not in places}
        for op in row_outputs:
            if size_of(op) != row.high + 1:
                raise UnfitError(
                    f"%{op.name} has neither a value for each query nor one for each score"
                )
        row_visits = self.trace(list(row_outputs.items()), has_scores=False)
        sweeps, one_sweep = self.sweeps(), None
        if sweeps and not score_outputs:
            one_sweep = self.one_sweep(sweeps[-1], weights, last)
        sweeps += [] if one_sweep else [KeySweep(visits=last)]
        scores = list(map(self.score_product, self.firsts))
        for sweep in sweeps:
            needed = {visit.op for visit in sweep.visits}
            sweep.scores = [product for product in scores if product.op in needed]
            if sweep.reductions or not score_outputs:
                starts = self.starts(sweep.reductions) or [(weights.operand, weights.position)]
                sweep.mask = self.mask(sweep, starts)
        values = self.factor(
            self.second, self.product.read(1 - self.side, batch, self.value, key), self.value, key
        )
        return Chain(
            scores,
            batch,
            query,
            key,
            values,
            weights,
            self.rows,
            sweeps,
            one_sweep,
            score_outputs,
            row_outputs,
            epilogue,
            row_visits,
            bool(self.side),
        )


def find_chain(region: FusionRegion, heroes: list[Instruction], options: Options) -> Chain:
    return _Finder(region, heroes, options).chain()
