"""Moves tiles of a product's factors into shared memory, some stages ahead of their use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ..analysis.indexing import Index
from ..analysis.maps import Guards, Read
from ..codegen.code import Code, holds, within
from ..codegen.elements import Elements
from ..codegen.scalars import ctype
from ..lower.contraction import factor, multiply_add
from ..schemes.base import ceil_div
from ..schemes.factors import Engine, Factor
from ..targets import VECTOR_BYTES


def factor_tile(chunks: int, is_transposed: bool, offset: Index | int) -> str:
    return f"FactorTile<{chunks}, {int(is_transposed)}>{{dynamic_shared + ({offset})}}"


def panel_tile(rows: int, chunks: int, is_transposed: bool, offset: Index | int) -> str:
    return f"PanelTile<{rows}, {chunks}, {int(is_transposed)}>{{dynamic_shared + ({offset})}}"


def factor_cell(tile: str, engine: Engine, row: Index, along: Index) -> str:
    """A pointer to one element of a tile."""
    chunk = f"{tile}.chunk({row}, {along // engine.chunk})"
    return f"({ctype(engine.stored)}*){chunk} + ({along % engine.chunk})"


@dataclass
class Stager:
    """One factor's tiles, which lie one after another from `offset` on."""

    e: Elements
    factor: Factor
    outer: int
    depth: int
    offset: int
    threads: int
    batch: Mapping[Index, Index]
    """The batch axis, with its value in this block."""
    first_outer: Index | None
    """Where the tiles start, if they advance in depth. Otherwise each has the whole depth."""
    has_async_copies: bool
    in_panels: bool = False
    """Whether `wgmma` reads them."""

    def __post_init__(self) -> None:
        factor, sides = self.factor, (self.outer, self.depth)
        self.rows, length = sides[::-1] if factor.is_transposed else sides
        self.chunks = length // factor.engine.chunk
        self.tile_bytes = self.rows * self.chunks * VECTOR_BYTES
        self.is_async = self.has_async_copies and factor.source is not None
        self.is_gathered = not (factor.along_depth or factor.is_transposed)

    def tile(self, stage: Index) -> str:
        layout = self.chunks, self.factor.is_transposed, stage * self.tile_bytes + self.offset
        return panel_tile(self.rows, *layout) if self.in_panels else factor_tile(*layout)

    def _lane(self, outer: Index, depth: Index, lane: int) -> tuple[dict[Index, Index], Guards]:
        """The axes' values at one lane of a run, and when that factor is not padding."""
        factor = self.factor
        axes, first = (factor.outer, factor.depth), [outer, depth]
        own, along = first.copy(), 0 if factor.is_transposed else 1
        own[along] += lane
        values = {**self.batch, **dict(zip(axes, own, strict=True))}
        is_whole = (axes[along].high + 1) % factor.run == 0
        edges = zip(first if is_whole else own, (axis.high + 1 for axis in axes), strict=True)
        return values, (*edges, *((i.substitute(values), size) for i, size in factor.read.guards))

    def _copy(self, target: str, outer: Index, depth: Index) -> None:
        assert self.factor.source
        x, position, *_ = self.factor.source
        values, guards = self._lane(outer, depth, 0)
        address = position.substitute(values)
        valid = self.e.code.let("bool", holds(guards) or "true")
        pointer = self.e.kernel.input(x.attr("number"), address)
        self.e.code.line(f"copy_async({target}, {pointer} + ({valid} ? {address} : 0), {valid});")

    def _compute(self, vector: str, outer: Index, depth: Index) -> None:
        e, read, engine = self.e, self.factor.read, self.factor.engine
        lanes = [self._lane(outer, depth, lane) for lane in range(self.factor.run)]
        common = [guard for guard in lanes[0][1] if all(guard in guards for _, guards in lanes)]
        e.kernel.vector_width = 1 if self.is_gathered else self.factor.run
        with e.code.when(holds(common)):
            factors = []
            for values, guards in lanes:
                index = tuple(i.substitute(values) for i in read.index)
                own = tuple(guard for guard in guards if guard not in common)
                factors.append(factor(e, Read(read.operand, index, own), engine.stored))
            e.code.line(f"{vector} = {{{{{', '.join(factors)}}}}};")

    def _runs(self, number: Index) -> Iterator[tuple[str, Index, Index, tuple[Index, Index]]]:
        """The thread's runs of a tile: if it has each, its row and place, and its factors' axes."""
        run = self.factor.run
        runs = self.chunks * self.factor.engine.chunk // run
        count, thread = self.rows * runs, self.e.kernel.thread_in_block(self.threads)
        corner = (number * self.outer, Index())
        if self.first_outer is not None:
            corner = (self.first_outer, number * self.depth)
        for n in range(ceil_div(count, self.threads)):
            item = thread + n * self.threads
            row, along = item // runs, item % runs * run
            if self.is_gathered:
                row, along = item % self.rows, item // self.rows * run
            place = (row, along)[:: -1 if self.factor.is_transposed else 1]
            yield within(item, count), row, along, (corner[0] + place[0], corner[1] + place[1])

    def _vector(self, condition: str, outer: Index, depth: Index) -> str:
        value = self.e.code.variable(
            f"Vector<{ctype(self.factor.engine.stored)}, {self.factor.run}>"
        )
        with self.e.code.when(condition):
            self._compute(value, outer, depth)
        return value

    def vectors(self, number: Index) -> list[str]:
        """The thread's part of a tile, in registers."""
        return [self._vector(has_it, *axes) for has_it, _, _, axes in self._runs(number)]

    def fetch(self, number: Index, stage: Index, condition: str = "") -> list[tuple[str, str]]:
        """Start to bring a tile in. Returns the guarded statements that finish the job."""
        code, deposits = self.e.code, []
        # Copies share one branch. What passes through registers must outlive it.
        with code.when(condition if self.is_async else ""):
            for has_it, row, along, axes in self._runs(number):
                target = factor_cell(self.tile(stage), self.factor.engine, row, along)
                if self.is_async:
                    with code.when(has_it):
                        self._copy(target, *axes)
                    continue
                active = " && ".join(filter(None, (condition, has_it)))
                deposits.append((active, f"store_vector({target}, {self._vector(active, *axes)});"))
        return deposits


def deposit(code: Code, deposits: Sequence[tuple[str, str]]) -> None:
    for condition, statement in deposits:
        with code.when(condition):
            code.line(statement)


class TileRun(NamedTuple):
    """A run of tiles, which wraps from the last to the first."""

    first: Index
    length: Index

    def tile(self, code: Code, step: Index, tiles: int) -> Index:
        at = self.first + step
        return code.index(f"{at} < {tiles} ? {at} : {at - tiles}", 0, tiles - 1)


@contextmanager
def pipeline(
    code: Code, stagers: Sequence[Stager], count: int, stages: int, run: TileRun | None = None
) -> Iterator[tuple[Index, Index]]:
    """A loop over `count` tiles, or a run of them. Its body gets a tile's number and the stage that
    holds it, and runs while a later tile is on its way."""
    is_async, lead = any(stager.is_async for stager in stagers), stages - 1

    def tile(step: Index) -> Index:
        return run.tile(code, step, count) if run else step

    with code.loop((run.length if run else Index(constant=count)) + lead) as trip:
        if is_async:
            code.line(f"await_copies<{lead - 1}>();")
        if any(stager.in_panels for stager in stagers):
            code.line("publish_tiles();")
        code.line("__syncthreads();")
        coming = code.narrowed(trip, count)
        condition = f"{trip} < {run.length}" if run else within(trip, count)
        deposits = [d for s in stagers for d in s.fetch(tile(coming), coming % stages, condition)]
        if is_async:
            code.line("commit_copies();")
        with code.when(f"{trip} >= {lead}"):
            step = code.narrowed(trip - lead, count)
            yield tile(step), step % stages
        deposit(code, deposits)


def declare_sums(code: Code, engine: Engine, rows: int, columns: int) -> str:
    name = code.fresh("sums")
    code.line(f"{ctype(engine.accumulator)} {name}[{rows // 16}][{columns // 8}][4] = {{}};")
    return name


def multiply(
    code: Code,
    engine: Engine,
    sums: str,
    left: tuple[str, Index],
    right: tuple[str, Index],
    depth: int,
) -> None:
    """Multiply two factors, each given as a tile and the warp's first row or column in it."""
    arguments = ", ".join(map(str, (sums, *left, *right)))
    if engine.is_tensor:
        steps = ceil_div(depth, 2 * engine.chunk)
        code.line(f"multiply_tiles<mma_{engine.name}, {steps}>({arguments});")
        return
    t = ctype(engine.stored)
    step = (
        f"[]({t} a, {t} b, {t} c) {{ return {t}({multiply_add(engine.stored, 'a', 'b', 'c')}); }}"
    )
    code.line(f"multiply_tiles_plainly<{ceil_div(depth, engine.chunk)}>({arguments}, {step});")
