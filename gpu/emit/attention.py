"""Attention in one kernel. A warp takes 16 queries, of which each thread has two."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from ...ir import Instruction
from ...ir.types import F32
from ..analysis.indexing import ZERO, Index, delinearize
from ..analysis.monoids import monoid_opcodes
from ..analysis.products import contraction_of
from ..codegen.code import within
from ..codegen.elements import Elements, together
from ..codegen.kernel import Kernel
from ..codegen.scalars import converted, ctype, decoded, literal
from ..lower.contraction import rounded_together
from ..lower.reduction import reduced_lanes
from ..schemes.attention import (
    PANEL_ALIGNMENT,
    STAGES,
    WARP_QUERIES,
    AttentionScheme,
    has_16_bit_fragments,
    padded_head,
)
from ..schemes.base import ceil_div
from ..schemes.chain import KeySweep, ScoreProduct
from ..schemes.factors import GROUP_ROWS, Factor
from ..targets import WARP, WARPGROUP
from .masked_tiles import are_finite, live_first
from .matmul import Side, emit_epilogue
from .pipeline import (
    Stager,
    TileRun,
    declare_sums,
    deposit,
    factor_cell,
    factor_tile,
    multiply,
    pipeline,
)
from .reduction import Accumulator
from .wgmma import ALIGN_SHARED, Operand, finish_products, start_products

_QUAD = 4
"""The neighbouring threads that share a row of a fragment."""
_NO_SCORE = literal(F32, -math.inf)

_Totals = dict[Instruction, Accumulator]


class _Score(NamedTuple):
    """One of a thread's scores in a tile of keys."""

    frame: Elements
    key: Index
    is_valid: str = ""

    def or_else(self, value: str, otherwise: str) -> str:
        return f"({self.is_valid} ? {value} : {otherwise})" if self.is_valid else value


class _Rescaling(NamedTuple):
    """One tile's step of an online sum."""

    factor: str
    """The factor for everything that was summed under the old maximum."""
    terms: list[str]


class _AttentionEmitter:
    def __init__(self, e: Elements, scheme: AttentionScheme, has_async_copies: bool) -> None:
        self.e, self.code, self.scheme, self.chain = e, e.code, scheme, scheme.chain
        chain, self.has_async_copies = scheme.chain, has_async_copies
        height, self.length = chain.query.high + 1, chain.key.high + 1
        self.tiles = ceil_div(self.length, scheme.block_keys)
        block = e.code.index("blockIdx.x", 0, scheme.work.blocks - 1)
        grid = chain.batch.high + 1, ceil_div(height, scheme.block_queries)
        self.batch, self.query_tile = delinearize(block, grid)
        thread = self.thread = e.kernel.thread_in_block(scheme.work.threads)
        self.first_query = self.query_tile * scheme.block_queries
        self.warp_first, self.member = thread // WARP * WARP_QUERIES, thread % _QUAD
        self.group_first = ZERO
        if scheme.by_warpgroups:
            e.code.line(ALIGN_SHARED)
            group = thread // WARPGROUP
            self.group_first = e.code.index(f"shuffle({group}, 0)", 0, group.high) * GROUP_ROWS
        self.rows = [self.warp_first + thread % WARP // _QUAD + n for n in (0, 8)]
        """The thread's queries within the block. `queries` has them within the batch."""
        self.queries = [e.code.clamped(self.first_query + row, height) for row in self.rows]
        self.is_live = [within(self.first_query + row, height) for row in self.rows]
        self.frames = [Elements(e.kernel) for _ in self.rows]
        self.used_bytes, self.query_tiles, self.key_tiles = 0, {}, {}
        for product in chain.scores:
            (op, queries, keys), head = product, padded_head(product)
            self.query_tiles[op] = self._stager(queries, scheme.block_queries, head, 1)
            self.key_tiles[op] = self._stager(keys, scheme.block_keys, head, STAGES)
        self.value_tiles = self._stager(chain.values, scheme.value_head, scheme.block_keys, STAGES)
        self.weights_offset, engine = self.used_bytes, chain.values.engine
        if not has_16_bit_fragments(engine):
            self.used_bytes += scheme.block_queries * scheme.block_keys * engine.itemsize

    def _stager(self, factor: Factor, outer: int, depth: int, stages: int) -> Stager:
        scheme, first = self.scheme, ZERO if factor is self.chain.values else None
        place = self.used_bytes, scheme.work.threads, {self.chain.batch: self.batch}, first
        means = self.has_async_copies, scheme.uses_wgmma(factor.engine)
        stager = Stager(self.e, factor, outer, depth, *place, *means)
        unit = PANEL_ALIGNMENT if scheme.by_warpgroups else 1
        self.used_bytes += ceil_div(stages * stager.tile_bytes, unit) * unit
        return stager

    def _values(self, own: int, key: Index = ZERO) -> dict[Index, Index]:
        return {
            self.chain.batch: self.batch,
            self.chain.query: self.queries[own],
            self.chain.key: key,
        }

    def _multiply_scores(self, product: ScoreProduct, stage: Index) -> str:
        code, engine, keys = self.code, product.keys.engine, self.scheme.block_keys
        sums, depth = declare_sums(code, engine, WARP_QUERIES, keys), product.keys.depth.high + 1
        left, right = (
            self.query_tiles[product.op].tile(ZERO),
            self.key_tiles[product.op].tile(stage),
        )
        if self.scheme.uses_wgmma(engine):
            operands = (
                Operand(product.queries, left, self.group_first),
                Operand(product.keys, right),
            )
            start_products(code, sums, keys, *operands, ceil_div(depth, 2 * engine.chunk))
            finish_products(code, sums)
        else:
            multiply(code, engine, sums, (left, self.warp_first), (right, ZERO), depth)
        return sums

    def _scores(self, sweep: KeySweep, number: Index, stage: Index) -> list[list[_Score]]:
        """Return the scores for each of the thread's queries."""
        code, keys, scores = self.code, self.scheme.block_keys, [[], []]
        sums = {product.op: self._multiply_scores(product, stage) for product in sweep.scores}
        width = self.e.kernel.vector_width = math.gcd(self.length, 2)
        for fragment in range(keys // 8):
            for own, frame in enumerate(self.frames):
                pairs = {}
                for op, name in sums.items():
                    totals = [
                        code.read("auto", f"{name}[0][{fragment}][{2 * own + n}]") for n in (0, 1)
                    ]
                    pairs[op] = rounded_together(self.e, contraction_of(op), totals)
                for lane in range(2):
                    key = number * keys + fragment * 8 + self.member * 2 + lane
                    inside = code.clamped(key // width, self.length // width) * width + lane % width
                    bound = frame.bound | {op: pair[lane] for op, pair in pairs.items()}
                    valid = within(key - lane % width, self.length)
                    scores[own].append(_Score(Elements(self.e.kernel, bound), inside, valid))
        return scores

    @contextmanager
    def _each_tile(
        self, sweep: KeySweep, adds_nothing: Callable[[TileRun], list[str]]
    ) -> Iterator[tuple[list[list[_Score]], Index]]:
        """Loop over the tiles of keys, giving the scores and the stage that holds the tile."""
        stagers = [self.key_tiles[product.op] for product in sweep.scores]
        stagers += [self.value_tiles] * (sweep is self.chain.sweeps[-1])
        runs: Any = nullcontext()
        if live := self.scheme.live.get(sweep):
            values = {self.chain.batch: self.batch, live.query_tile: self.query_tile}
            votes = self.scheme.work.threads, self.used_bytes
            runs = live_first(self.code, live, values, self.tiles, adds_nothing, *votes)
        with runs as run, pipeline(self.code, stagers, self.tiles, STAGES, run) as (number, stage):
            yield self._scores(sweep, number, stage), stage

    def _masked(self, sweep: KeySweep, own: int, key: Index = ZERO) -> _Score:
        assert sweep.mask
        self.e.kernel.vector_width, frame = 1, self.frames[own]
        fills = {op: frame.at(fill) for op, fill in sweep.mask.fills.items()}
        return _Score(Elements(self.e.kernel, frame.bound | fills), key)

    def _terms(self, op: Instruction, own: int, scores: list[_Score]) -> list[str]:
        row = self.chain.rows[op].substitute(self._values(own))
        return [term for (term,) in reduced_lanes(op, [(s.frame, row, s.key) for s in scores])]

    def _start_totals(self, sweep: KeySweep) -> list[_Totals]:
        ops = *sweep.reductions, *sweep.online
        return [{op: Accumulator(e, op) for op in ops} for e in self.frames]

    def _add_online(self, total: Accumulator, old: str, new: str, terms: list[str]) -> _Rescaling:
        """The sum so far was of `exp(x - old)`, and from now on is of `exp(x - new)`."""
        shift = self.e.let(F32, f"{new} == {_NO_SCORE} ? 0.f : {new}")
        factor, *added = (self.e.let(F32, f"float_quick_exp({x} - {shift})") for x in (old, *terms))
        self.code.line(f"{total.slots[0]} *= {factor};")
        for term in added:
            total.add([term])
        return _Rescaling(factor, added)

    def _add_tile(
        self, sweep: KeySweep, own: int, totals: _Totals, scores: list[_Score]
    ) -> dict[Instruction, _Rescaling]:
        code, steps = self.code, {}
        for op in sweep.reductions:
            pairs, total = list(zip(scores, self._terms(op, own, scores), strict=True)), totals[op]
            if op not in sweep.online.values():
                for score, term in pairs:
                    with code.when(score.is_valid):
                        total.add([term])
                continue
            (old,) = self.e.current(total.slots)
            terms = [self.e.let(F32, score.or_else(term, _NO_SCORE)) for score, term in pairs]
            for term in terms:
                total.add([term])
            total.merge_lanes(_QUAD)
            (new,) = self.e.current(total.slots)
            for summed in (x for x, maximum in sweep.online.items() if maximum is op):
                steps[summed] = self._add_online(totals[summed], old, new, terms)
        return steps

    def _masked_terms_add_nothing(self, sweep: KeySweep, totals: list[_Totals]) -> list[str]:
        conditions = []
        for own in range(2):
            for op in sweep.reductions:
                (term,), total = self._terms(op, own, [self._masked(sweep, own)]), totals[own][op]
                if op in sweep.online.values():
                    vanishes = f"float_quick_exp({term} - {total.slots[0]}) == 0"
                    conditions.append(f"({term} == {_NO_SCORE} || {vanishes})")
                elif monoid_opcodes(op.attr("to_apply")) == ["add"]:
                    conditions.append(f"{decoded(op.shape.type, term)} == 0")
                else:  # To a maximum or a minimum, one such term is as good as all of them.
                    total.add([term])
        return conditions

    def _finish_totals(self, sweep: KeySweep, totals: list[_Totals]) -> None:
        for frame, own in zip(self.frames, totals, strict=True):
            for op, total in own.items():
                if op in sweep.online:  # Under an infinite maximum, some term is a NaN.
                    maximum = frame.bound[sweep.online[op]]
                    total.add([self.e.let(F32, f"{maximum} - {maximum}")])
                total.merge_lanes(_QUAD)
                total.spread(_QUAD)
                (frame.bound[op],) = total.result()

    def _reduce(self, sweep: KeySweep) -> None:
        totals = self._start_totals(sweep)
        with self._each_tile(
            sweep, lambda _: self._masked_terms_add_nothing(sweep, totals)
        ) as tile:
            for own, scores in enumerate(tile[0]):
                self._add_tile(sweep, own, totals[own], scores)
        self._finish_totals(sweep, totals)

    def _store_scores(self, own: int, pair: list[_Score]) -> None:
        runs = [pair] if self.length % 2 == 0 else [pair[:1], pair[1:]]
        for op, position in self.chain.score_outputs.items():
            for run in runs:
                positions = [position.substitute(self._values(own, score.key)) for score in run]
                values = [s.frame.at_position(op, p) for s, p in zip(run, positions, strict=True)]
                with self.code.when(self.is_live[own], run[0].is_valid):
                    self.e.store(self.scheme.region, op, positions, values)

    def _weights(self, own: int, scores: Sequence[_Score]) -> list[str]:
        read, element = self.chain.weights, self.chain.values.engine.stored
        lanes = [
            (score.frame, tuple(i.substitute(self._values(own, score.key)) for i in read.index))
            for score in scores
        ]
        source, zero = read.operand.shape.type, f"{ctype(element)}{{}}"
        return [
            self.e.let(element, score.or_else(converted(source, element, value), zero))
            for score, value in zip(scores, together(read.operand, lanes), strict=True)
        ]

    def _masked_weights_are_zero(self, sweep: KeySweep, rest: TileRun) -> list[str]:
        code, keys = self.code, self.scheme.block_keys

        def is_zero(own: int, key: Index = ZERO) -> str:
            (weight,) = self._weights(own, [self._masked(sweep, own, key)])
            return f"{decoded(self.chain.values.engine.stored, weight)} == 0"

        if not (sweep.mask and sweep.mask.varies_by_key):
            return [is_zero(own) for own in range(2)]
        holds = code.variable("bool", "true")
        with code.loop(rest.length * keys, self.thread, self.scheme.work.threads) as n:
            key = rest.tile(code, n // keys, self.tiles) * keys + n % keys
            code.line(f"{holds} &= {is_zero(0, code.clamped(key, self.length))};")
        return [holds]

    def _multiply_values(self, sums: str, weights: list[list[str]], stage: Index) -> None:
        code, scheme, values = self.code, self.scheme, self.chain.values
        engine, keys, right = values.engine, scheme.block_keys, self.value_tiles.tile(stage)
        if has_16_bit_fragments(engine):
            pairs = [(own[n], own[n + 1]) for n in range(0, keys // 4, 2) for own in weights]
            words, left = ", ".join(f"paired({a}, {b})" for a, b in pairs), code.fresh("weights")
            code.line(f"uint4 {left}[{keys // 16}] = {{{words}}};")
            if scheme.uses_wgmma(engine):
                start_products(
                    code, sums, scheme.value_head, left, Operand(values, right), keys // 16
                )
                finish_products(code, sums, left)
            else:
                code.line(f"multiply_tiles_from<mma_{engine.name}>({sums}, {left}, {right});")
            return
        # Other weights pass through shared memory, in rows that belong to their warp.
        left = factor_tile(keys // engine.chunk, False, self.weights_offset)
        for row, own in zip(self.rows, weights, strict=True):
            for fragment in range(keys // 8):
                pair = own[2 * fragment : 2 * fragment + 2]
                places = [self.member * 2 + fragment * 8 + lane for lane in range(2)]
                cells = [factor_cell(left, engine, row, place) for place in places]
                if engine.chunk > 1:
                    code.line(f"store_pair<{ctype(engine.stored)}>({cells[0]}, {', '.join(pair)});")
                else:
                    code.assign([f"*({cell})" for cell in cells], pair)
        code.line("__syncwarp();")
        multiply(code, engine, sums, (left, self.warp_first), (right, ZERO), keys)

    def _scale(self, sums: str, own: int, factor: str) -> None:
        count = self.scheme.value_head // 4
        with self.code.loop(count, unroll=count) as n:
            self.code.line(f"{sums}[0][{n // 2}][{n % 2 + 2 * own}] *= {factor};")

    def _weigh_values(self, sweep: KeySweep) -> str:
        code, one, totals = self.code, self.chain.one_sweep, self._start_totals(sweep)
        sums = declare_sums(code, self.chain.values.engine, WARP_QUERIES, self.scheme.value_head)

        def adds_nothing(rest: TileRun) -> list[str]:
            # A weight of 0 still makes a NaN of a value that is not finite.
            finite = are_finite(self.value_tiles, rest, self.tiles)
            if one:
                return [finite, *self._masked_terms_add_nothing(sweep, totals)]
            return [finite, *self._masked_weights_are_zero(sweep, rest)]

        with self._each_tile(sweep, adds_nothing) as (rows, stage):
            weights = []
            for own, scores in enumerate(rows):
                if one:
                    factor, terms = self._add_tile(sweep, own, totals[own], scores)[one.total]
                    self._scale(sums, own, factor)
                    frames = (Elements(self.e.kernel, {one.weights: term}) for term in terms)
                    scores = [_Score(e, s.key) for e, s in zip(frames, scores, strict=True)]
                weights.append(self._weights(own, scores))
                for n in range(0, len(scores), 2):
                    self._store_scores(own, scores[n : n + 2])
            self._multiply_values(sums, weights, stage)
        self._finish_totals(sweep, totals)
        for own, frame in enumerate(self.frames if one else ()):
            assert one
            total = frame.bound[one.total]
            factor = f"1 / {total}" if one.divides else f"{total} == {total} ? 1 : {total}"
            self._scale(sums, own, self.e.let(F32, factor))
        return sums

    def _store_rows(self) -> dict[Instruction, str]:
        """Store what each query has one of. Returns the arrays that the epilogue reads."""
        chain, arrays, end = self.chain, {}, self.scheme.work.shared_bytes
        for op in dict.fromkeys(v.op for v in chain.epilogue.visits if v.op in chain.rows):
            end -= self.scheme.block_queries * op.shape.type.dtype.itemsize
            arrays[op] = f"(({ctype(op.shape.type)}*)(dynamic_shared + {end}))"
        self.e.kernel.vector_width = 1
        for own, frame in enumerate(self.frames if arrays or chain.row_outputs else ()):
            with self.code.when(f"{self.member} == 0", self.is_live[own]):
                for op, array in arrays.items():
                    self.code.line(f"{array}[{self.rows[own]}] = {frame.bound[op]};")
                values = self._values(own)
                outputs = [(op, [at.substitute(values)]) for op, at in chain.row_outputs.items()]
                frame.compute_and_store(self.scheme.region, outputs)
        return arrays

    def emit(self) -> Kernel:
        code, chain, scheme = self.code, self.chain, self.scheme
        for stager in self.query_tiles.values():
            deposit(code, stager.fetch(self.query_tile, ZERO))
        if any(stager.is_async for stager in self.query_tiles.values()):
            code.line("commit_copies(); await_copies<0>();")
        for sweep in chain.sweeps[:-1]:
            self._reduce(sweep)
        sums, arrays = self._weigh_values(chain.sweeps[-1]), self._store_rows()

        def known(row: Index) -> dict[Instruction, Any]:
            return {op: code.read("auto", f"{array}[{row}]") for op, array in arrays.items()}

        sides = (
            Side(chain.query, self.first_query, scheme.block_queries, self.warp_first),
            Side(chain.values.outer, ZERO, scheme.value_head, ZERO),
        )
        is_transposed = chain.epilogue.is_transposed != chain.is_flipped
        emit_epilogue(self.e, scheme, chain.epilogue, sums, self.batch, sides, is_transposed, known)
        work = scheme.work
        return self.e.kernel.finish(
            scheme.name,
            work.blocks,
            work.threads,
            shared_bytes=work.shared_bytes,
            features=scheme.features,
        )


def emit_attention(e: Elements, scheme: AttentionScheme, has_async_copies: bool) -> Kernel:
    return _AttentionEmitter(e, scheme, has_async_copies).emit()
