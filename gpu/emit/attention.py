"""Attention in one kernel. A warp takes 16 queries, of which each thread has two."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...ir import Instruction
from ...ir.types import F32
from ..analysis.indexing import ZERO, Index, delinearize
from ..analysis.maps import Read
from ..analysis.products import contraction_of
from ..codegen.code import within
from ..codegen.elements import Elements
from ..codegen.kernel import Kernel
from ..codegen.scalars import ctype, literal
from ..lower.contraction import factor, rounded
from ..lower.reduction import reduced_elements
from ..schemes.attention import WARP_QUERIES, AttentionScheme, KeySweep
from ..schemes.base import ceil_div
from ..schemes.factors import Factor
from ..targets import WARP
from .matmul import Side, emit_epilogue
from .pipeline import Stager, declare_sums, deposit, factor_cell, factor_tile, multiply, pipeline
from .reduction import Accumulator

_STAGES = 2
_QUAD = 4
"""The neighbouring threads that share a row of a fragment."""
_NO_SCORE = literal(F32, -math.inf)


class _Score(NamedTuple):
    """One of a thread's scores in a tile of keys."""

    frame: Elements
    key: Index
    is_valid: str


class _AttentionEmitter:
    def __init__(self, e: Elements, scheme: AttentionScheme, has_async_copies: bool) -> None:
        self.e, self.code, self.scheme, self.chain = e, e.code, scheme, scheme.chain
        chain, self.has_async_copies = scheme.chain, has_async_copies
        height, self.length = chain.query.high + 1, chain.key.high + 1
        block = e.code.index("blockIdx.x", 0, scheme.work.blocks - 1)
        grid = chain.batch.high + 1, ceil_div(height, scheme.block_queries)
        self.batch, tile = delinearize(block, grid)
        thread = e.kernel.thread_in_block(scheme.work.threads)
        self.first_query, self.warp_first = (
            tile * scheme.block_queries,
            thread // WARP * WARP_QUERIES,
        )
        self.member = thread % _QUAD
        self.rows = [self.warp_first + thread % WARP // _QUAD + n for n in (0, 8)]
        """The thread's queries within the block. `queries` has them within the batch."""
        self.queries = [e.code.clamped(self.first_query + row, height) for row in self.rows]
        self.is_live = [within(self.first_query + row, height) for row in self.rows]
        self.frames = [Elements(e.kernel) for _ in self.rows]
        self.used_bytes = 0
        self.query_tiles = self._stager(chain.queries, scheme.block_queries, scheme.head, 1)
        self.key_tiles = self._stager(chain.keys, scheme.block_keys, scheme.head, _STAGES)
        self.value_tiles = self._stager(chain.values, scheme.value_head, scheme.block_keys, _STAGES)

    def _stager(self, factor: Factor, outer: int, depth: int, stages: int) -> Stager:
        batch, threads = {self.chain.batch: self.batch}, self.scheme.work.threads
        first = ZERO if factor is self.chain.values else None
        stager = Stager(
            self.e,
            factor,
            outer,
            depth,
            self.used_bytes,
            threads,
            batch,
            first,
            self.has_async_copies,
        )
        self.used_bytes += stages * stager.tile_bytes
        return stager

    def _values(self, own: int, key: Index = ZERO) -> dict[Index, Index]:
        return {
            self.chain.batch: self.batch,
            self.chain.query: self.queries[own],
            self.chain.key: key,
        }

    @contextmanager
    def _each_tile(self, stagers: Sequence[Stager]) -> Iterator[tuple[list[list[_Score]], Index]]:
        """Gives the scores of each of the thread's queries, and the stage that holds the tile."""
        code, chain, keys = self.code, self.chain, self.scheme.block_keys
        engine, product = chain.keys.engine, contraction_of(chain.scores)
        with pipeline(code, stagers, ceil_div(self.length, keys), _STAGES) as (number, stage):
            sums = declare_sums(code, engine, WARP_QUERIES, keys)
            left = self.query_tiles.tile(ZERO), self.warp_first
            multiply(code, engine, sums, left, (self.key_tiles.tile(stage), ZERO), product.sizes[3])
            width = self.e.kernel.vector_width = math.gcd(self.length, 2)
            scores: list[list[_Score]] = [[], []]
            for fragment in range(keys // 8):
                for lane in range(2):
                    key = number * keys + fragment * 8 + self.member * 2 + lane
                    inside = code.clamped(key // width, self.length // width) * width + lane % width
                    for own, frame in enumerate(self.frames):
                        total = code.read("auto", f"{sums}[0][{fragment}][{2 * own + lane}]")
                        bound = frame.bound | {chain.scores: rounded(self.e, product, total)}
                        valid = within(key - lane % width, self.length)
                        scores[own].append(_Score(Elements(self.e.kernel, bound), inside, valid))
            yield scores, stage

    def _terms(self, op: Instruction, own: int, scores: list[_Score]) -> list[str]:
        row = self.chain.rows[op].substitute(self._values(own))
        return [reduced_elements(score.frame, op, row, score.key)[0] for score in scores]

    def _rescale(self, total: Accumulator, old: str, new: str) -> None:
        self.code.line(f"{total.slots[0]} *= exp({old} - {new});")

    def _add_online(
        self, total: Accumulator, old: str, new: str, terms: list[str], scores: list[_Score]
    ) -> None:
        """The sum so far was of `exp(x - old)`, and from now on is of `exp(x - new)`."""
        shift = self.e.let(F32, f"{new} == {_NO_SCORE} ? 0.f : {new}")
        self._rescale(total, old, shift)
        for term, score in zip(terms, scores, strict=True):
            with self.code.when(score.is_valid):
                total.add([self.e.let(F32, f"exp({term} - {shift})")])

    def _reduce(self, sweep: KeySweep) -> None:
        code = self.code
        totals = [
            {op: Accumulator(e, op) for op in (*sweep.reductions, *sweep.online)}
            for e in self.frames
        ]

        def maxima(own: int) -> dict[Instruction, str]:
            return {
                op: code.read("float", totals[own][m].slots[0]) for op, m in sweep.online.items()
            }

        with self._each_tile([self.key_tiles]) as (rows, _):
            for own, scores in enumerate(rows):
                old, terms = (
                    maxima(own),
                    {op: self._terms(op, own, scores) for op in sweep.reductions},
                )
                for op in sweep.reductions:
                    for term, score in zip(terms[op], scores, strict=True):
                        with code.when(score.is_valid):
                            totals[own][op].add([term])
                for op, new in maxima(own).items():
                    self._add_online(totals[own][op], old[op], new, terms[sweep.online[op]], scores)
        for own, frame in enumerate(self.frames):
            local = maxima(own)
            for op, total in totals[own].items():
                if op in sweep.online:
                    self._rescale(total, local[op], frame.bound[sweep.online[op]])
                total.merge_lanes(_QUAD)
                total.spread(_QUAD)
                (frame.bound[op],) = total.result()

    def _store_scores(self, own: int, pair: list[_Score]) -> None:
        runs = [pair] if self.length % 2 == 0 else [pair[:1], pair[1:]]
        for op, position in self.chain.score_outputs.items():
            for run in runs:
                positions = [position.substitute(self._values(own, score.key)) for score in run]
                values = [s.frame.at_position(op, p) for s, p in zip(run, positions, strict=True)]
                with self.code.when(self.is_live[own], run[0].is_valid):
                    self.e.store(self.scheme.region, op, positions, values)

    def _weight(self, own: int, score: _Score) -> str:
        read, element = self.chain.weights, self.chain.values.engine.stored
        index = tuple(i.substitute(self._values(own, score.key)) for i in read.index)
        value = factor(score.frame, Read(read.operand, index), element)
        return f"{score.is_valid} ? {value} : {ctype(element)}{{}}" if score.is_valid else value

    def _weigh_values(self) -> str:
        """The weights pass through shared memory, in rows that belong to their warp."""
        code, engine, keys = self.code, self.chain.values.engine, self.scheme.block_keys
        element, tile = (
            ctype(engine.stored),
            factor_tile(keys // engine.chunk, False, self.used_bytes),
        )
        sums = declare_sums(code, engine, WARP_QUERIES, self.scheme.value_head)
        with self._each_tile([self.key_tiles, self.value_tiles]) as (rows, stage):
            for own, scores in enumerate(rows):
                for fragment in range(keys // 8):
                    pair = scores[2 * fragment : 2 * fragment + 2]
                    weights = [self._weight(own, score) for score in pair]
                    places = [self.member * 2 + fragment * 8 + lane for lane in range(2)]
                    cells = [factor_cell(tile, engine, self.rows[own], place) for place in places]
                    if engine.chunk > 1:
                        code.line(f"store_pair<{element}>({cells[0]}, {weights[0]}, {weights[1]});")
                    else:
                        code.assign([f"*({cell})" for cell in cells], weights)
                    self._store_scores(own, pair)
            code.line("__syncwarp();")
            multiply(
                code,
                engine,
                sums,
                (tile, self.warp_first),
                (self.value_tiles.tile(stage), ZERO),
                keys,
            )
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
        deposit(code, self.query_tiles.fetch(self.first_query // scheme.block_queries, ZERO))
        if self.query_tiles.is_async:
            code.line("commit_copies(); await_copies<0>();")
        for sweep in chain.sweeps[:-1]:
            self._reduce(sweep)
        arrays, sums = self._store_rows(), self._weigh_values()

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
            scheme.name, work.blocks, work.threads, shared_bytes=work.shared_bytes
        )


def emit_attention(e: Elements, scheme: AttentionScheme, has_async_copies: bool) -> Kernel:
    return _AttentionEmitter(e, scheme, has_async_copies).emit()
