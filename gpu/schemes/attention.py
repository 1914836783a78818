"""Two dots, with reductions along the rows of the first between them, as in attention.

A block takes some queries, and sweeps over the keys a tile at a time, computing their scores afresh
in each sweep. The last sweep weights the values. So the scores are never stored, and every op
between the dots rounds as it is written.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...ir import Instruction
from ...ir.types import F32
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
from ..codegen.kernel import power_of_two_at_least
from ..options import Options
from ..targets import WARP
from .base import Scheme, ceil_div
from .cost import Work, instructions_for
from .factors import Factor, engine_for, factor_of
from .matmul import Epilogue, epilogue_of

WARP_QUERIES = 16
_OTHER_REGISTERS = 72
_MOST_CODE = 6000
_WIDEST_HEAD = 512


@dataclass(eq=False)
class KeySweep:
    reductions: list[Instruction] = field(default_factory=list)
    online: dict[Instruction, Instruction] = field(default_factory=dict)
    """Sums of `exp(x - max x)`, each with its maximum, which this sweep finds as it goes."""
    visits: list[Visit] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Chain:
    """What holds for a region whatever its tiles."""

    scores: Instruction
    batch: Index
    query: Index
    key: Index
    queries: Factor
    keys: Factor
    values: Factor
    weights: Read
    rows: Mapping[Instruction, Index]
    """Where each reduction is needed, for a batch and a query."""
    sweeps: list[KeySweep]
    """The last has no reductions: it computes the weights."""
    score_outputs: Mapping[Instruction, Index]
    row_outputs: Mapping[Instruction, Index]
    epilogue: Epilogue
    row_visits: list[Visit]
    is_flipped: bool
    """Whether the queries are the second dot's columns."""


@dataclass(frozen=True, eq=False)
class AttentionScheme(Scheme):
    chain: Chain
    block_queries: int
    block_keys: int
    head: int
    value_head: int
    """The depth of the first dot and the breadth of the second, padded to powers of two."""

    @property
    def name(self) -> str:
        return "online_attention" if any(s.online for s in self.chain.sweeps) else "attention"

    def __str__(self) -> str:
        return (
            f"{self.name.replace('_', ' ')}, {self.block_queries} queries by {self.block_keys} "
            f"keys, sweeps: {len(self.chain.sweeps)}"
        )


def _beneath(op: Instruction, *opcodes: str) -> Instruction:
    while op.opcode in opcodes:
        op = op.operands[0]
    return op


def _maximum_under(
    total: Instruction, rows: Mapping[Instruction, Index], key: Index
) -> Instruction | None:
    """For a sum of `exp(x - max x)` in f32, the maximum."""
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
    if shift.operands[1].opcode != "constant" or shift.operands[1].attr("value") != -math.inf:
        return None
    positions = {reduced_reads(op, rows[op], key)[0].position for op in (shift, total)}
    is_of_x = _beneath(shift.operands[0], "reshape") is _beneath(x, "reshape")
    return shift if is_of_x and len(positions) == 1 else None


class _Finder:
    def __init__(self, region: FusionRegion, heroes: list[Instruction], options: Options) -> None:
        self.region, self.options = region, options
        self.first, self.second = (op for op in heroes if op.opcode != "reduce")
        self.reductions = [op for op in heroes if op.opcode == "reduce"]
        self.stops = dict.fromkeys(heroes)
        follows = region.levels({self.first})
        sides = [n for n, x in enumerate(self.second.operands) if follows[x]]
        if len(sides) != 1 or not self.first.opcode == self.second.opcode == "dot":
            raise UnfitError("its two products are not a chain of dots")
        (self.side,), self.product = sides, contraction_of(self.second)
        batches, *outers, keys = self.product.sizes
        self.batch, self.key = axis("batch", batches), axis("key", keys)
        self.query, self.value = (
            axis("query", outers[self.side]),
            axis("value", outers[1 - self.side]),
        )
        if max(contraction_of(self.first).sizes[3], outers[1 - self.side]) > _WIDEST_HEAD:
            raise UnfitError("its heads are too wide for a block")
        self.rows: dict[Instruction, Index] = {}
        self.score_position: Index | None = None

    def trace(self, starts: list[tuple[Instruction, Index]], has_scores: bool) -> list[Visit]:
        visits = Tracer(self.region, self.stops).trace(starts)
        self.check(visits, has_scores)
        return visits

    def check(self, visits: list[Visit], has_scores: bool) -> None:
        """Each hero must be needed at one place only, which its first visit fixes."""
        own_row = {self.batch.text, self.query.text}
        for op, position, scope, _ in visits:
            if op is self.first and has_scores and not scope and position.is_known:
                self.score_position = self.score_position or position
            elif (
                op in self.reductions
                and position.symbols().keys() <= own_row
                and position.is_known
                and not scope
            ):
                self.rows.setdefault(op, position)
            elif op in self.stops:
                raise UnfitError(f"%{op.name} is needed where a block does not have it")
        scores = {self.first: self.score_position} if self.score_position else {}
        require_only_at(visits, self.rows | scores, "the tile that computes it")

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

    def factor(self, dot: Instruction, read: Read, outer: Index, depth: Index) -> Factor:
        factor = factor_of(
            self.region, read, outer, depth, engine_for(dot, self.options), self.stops
        )
        if hero := next((v.op for v in factor.visits if v.op in self.stops), None):
            raise UnfitError(f"%{hero.name} is needed before a block has it")
        return factor

    def score_factors(self) -> tuple[Factor, Factor]:
        product = contraction_of(self.first)
        if self.score_position is None:
            raise UnfitError(f"%{self.first.name} is not needed")
        batch, *outers = product.coordinates(
            delinearize(self.score_position, self.first.shape.dims)
        )
        query, key, depth = self.query, self.key, axis("depth", product.sizes[3])
        for side in range(2):
            is_split = (
                key.text not in outers[side].symbols()
                and query.text not in outers[1 - side].symbols()
            )
            if is_split and batch.symbols().keys() <= {self.batch.text}:
                return (
                    self.factor(
                        self.first, product.read(side, batch, outers[side], depth), query, depth
                    ),
                    self.factor(
                        self.first,
                        product.read(1 - side, batch, outers[1 - side], depth),
                        key,
                        depth,
                    ),
                )
        raise UnfitError(
            f"the tiles of %{self.first.name} do not match those of %{self.second.name}"
        )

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
        sweeps = [*self.sweeps(), KeySweep(visits=last)]
        values = self.factor(
            self.second, self.product.read(1 - self.side, batch, self.value, key), self.value, key
        )
        return Chain(
            self.first,
            batch,
            query,
            key,
            *self.score_factors(),
            values,
            weights,
            self.rows,
            sweeps,
            score_outputs,
            row_outputs,
            epilogue,
            row_visits,
            bool(self.side),
        )


def _scheme(
    region: FusionRegion, chain: Chain, queries: int, keys: int, options: Options
) -> AttentionScheme | None:
    first, second = chain.keys.engine, chain.values.engine
    batches, height, length, depth, breadth = (
        a.high + 1
        for a in (chain.batch, chain.query, chain.key, chain.keys.depth, chain.values.outer)
    )
    keys = max(keys, 2 * second.chunk)
    head = max(2 * first.chunk, power_of_two_at_least(depth))
    value_head = max(16, power_of_two_at_least(breadth))
    work = Work(region, batches * ceil_div(height, queries), queries // WARP_QUERIES * WARP)
    tiles = (queries + 2 * keys) * head * first.itemsize + (
        queries + 2 * value_head
    ) * keys * second.itemsize
    sums = queries * value_head * second.accumulator.dtype.itemsize
    work.shared_bytes = max(tiles, sums) + queries * sum(
        op.shape.type.dtype.itemsize for op in chain.rows
    )
    work.registers = (
        _OTHER_REGISTERS
        + 2 * first.registers(WARP_QUERIES, keys)
        + second.registers(WARP_QUERIES, value_head)
    )
    inside = [v.op for sweep in chain.sweeps for v in sweep.visits if v.op in region.inside]
    code = sum(map(instructions_for, inside)) * keys // 2
    code += (
        (
            len(chain.sweeps) * chain.keys.code(region) * head
            + chain.values.code(region) * value_head
        )
        * keys
        // work.threads
    )
    if not work.resident_blocks(options.machine) or (code > _MOST_CODE and keys > 16):
        return None
    scores, tiles = batches * height * length, ceil_div(length, keys)
    padded, order = work.blocks * queries * tiles * keys, (chain.key, chain.query)
    chain.queries.count(work, batches * height * depth)
    for sweep in chain.sweeps:
        chain.keys.count(work, work.blocks * length * depth)
        first.count(work, padded * head, WARP_QUERIES, keys)
        work.compute(sweep.visits, scores, order, {chain.query: 2, chain.key: tiles * keys // 4})
        work.instructions += scores * (len(sweep.reductions) + 12 * len(sweep.online))
    chain.values.count(work, work.blocks * length * breadth)
    second.count(work, padded * value_head, WARP_QUERIES, value_head)
    work.compute(chain.row_visits, batches * height, order[1:])
    for op, position in (*chain.score_outputs.items(), *chain.row_outputs.items()):
        work.store(op, position, order if op in chain.score_outputs else order[1:])
    chain.epilogue.count(work)
    work.round_trips = max(work.round_trips, 1 + len(chain.sweeps) * tiles / 2)
    block = {chain.batch: 1, chain.query: queries}
    return AttentionScheme(work, block, chain, queries, keys, head, value_head)


def attention_schemes(
    region: FusionRegion, heroes: list[Instruction], options: Options
) -> Iterator[AttentionScheme]:
    if options.attention == "unfused":
        raise UnfitError("the option attention=unfused keeps two dots apart")
    chain = _Finder(region, heroes, options).chain()
    if forced := options.attention_tile:
        tiles = [(n, n) for n in (64, 32, 16) if n <= forced]
    else:
        most_queries, most_keys = (
            max(16, power_of_two_at_least(a.high + 1)) for a in (chain.query, chain.key)
        )
        usual = (128, 64), (64, 64), (64, 32), (32, 32), (16, 16)
        tiles = dict.fromkeys((min(m, most_queries), min(n, most_keys)) for m, n in usual)
    for queries, keys in tiles:
        if scheme := _scheme(region, chain, queries, keys, options):
            yield scheme
            if forced:
                return
