"""Row and column reductions, alone or with all that shares their rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from ...ir import Instruction
from ..analysis.indexing import ZERO, Index
from ..analysis.tiling import axis
from ..codegen.code import within
from ..codegen.elements import Elements, at_positions
from ..codegen.kernel import Kernel
from ..codegen.scalars import ctype
from ..lower.reduction import reduced_lanes
from ..schemes.rows import RowScheme, Sweep
from ..targets import VECTOR_BYTES, WARP
from .reduction import Accumulator

_Totals = dict[Instruction, list[Accumulator]]
"""For each reduction, an accumulator for each of the thread's rows."""


class _RowEmitter:
    def __init__(self, e: Elements, scheme: RowScheme) -> None:
        self.kernel, self.code, self.scheme = e.kernel, e.code, scheme
        layout = self.layout = scheme.layout
        self.kernel.vector_width = layout.width
        self.thread = self.kernel.thread_in_block(layout.threads)
        self.team = self.thread // (layout.parts * layout.lanes)
        self.part = self.thread // layout.lanes % layout.parts
        count, self.lane = scheme.rows // layout.own_rows, self.thread % layout.lanes
        if layout.is_column:
            self.lane = (self.lane + self.part * -count % layout.aligns) % layout.lanes
        block = self.code.index("blockIdx.x", 0, scheme.work.blocks - 1)
        group = block * (layout.threads // layout.parts) + self.team * layout.lanes + self.lane
        self.is_live = within(group, count)
        first = self.code.clamped(group, count) * layout.own_rows
        self.rows = [first + n for n in range(layout.own_rows)]
        self.frames = [Elements(self.kernel) for _ in self.rows]
        self.head = ZERO
        """The elements of the row that come before its first vector."""
        if layout.peels:
            head = self.rows[0] % layout.peels * -scheme.length % layout.peels
            self.head = self.code.index(str(head), head.low, head.high)
        self.kept: dict[Instruction, str] = {}
        self.dynamic_bytes = 0
        elements = layout.threads * layout.steps(scheme.length) * layout.width
        for x in scheme.kept:
            self.kept[x] = f"({ctype(x.shape.type)}*)(dynamic_shared + {self.dynamic_bytes})"
            self.dynamic_bytes += elements * x.shape.type.dtype.itemsize

    def _points(self, sweep: Sweep, vector: Index) -> list[tuple[int, Index]]:
        """The thread's own row and the column, for each lane of one step."""
        layout, width = self.layout, self.layout.width_along(sweep.length)
        if layout.is_column:
            return [(n, vector) for n in range(layout.own_rows)]
        count = sweep.length // width
        if layout.is_peeled(sweep.length):
            first = self.code.index(str(vector * width + self.head), 0, sweep.length - width)
            self.kernel.declare_aligned(self.rows[0] * sweep.length + first, width)
            return [(0, first + lane) for lane in range(width)]
        if layout.aligns > 1 and sweep.length == self.scheme.length:
            turned = vector + self.rows[0] % layout.aligns * -count % layout.aligns
            text = f"{turned} < {count} ? {turned} : {turned - count}"
            vector = self.code.index(text, 0, count - 1)
        return [(0, vector * width + lane) for lane in range(width)]

    def _at(self, position: Index, sweep: Sweep, point: tuple[int, Index]) -> Index:
        row = axis("row", self.scheme.rows)
        return position.substitute({row: self.rows[point[0]], sweep.column: point[1]})

    def _kept_lanes(
        self, sweep: Sweep, step: Index, points: list[tuple[int, Index]]
    ) -> list[dict[Instruction, str]]:
        """Return each lane's inputs from shared memory, where a thread has its own slots."""
        lanes: list[dict[Instruction, str]] = [{} for _ in points]
        for x, (position, sweeps) in self.scheme.kept.items():
            element, run = (
                ctype(x.shape.type),
                min(len(points), VECTOR_BYTES // x.shape.type.dtype.itemsize),
            )
            for first in range(0, len(points), run) if sweep in sweeps else ():
                slot = (
                    (step * (len(points) // run) + first // run) * self.layout.threads + self.thread
                ) * run
                if sweep is sweeps[0]:
                    own = points[first : first + run]
                    values = [
                        self.frames[0].at_position(x, self._at(position, sweep, p)) for p in own
                    ]
                    vector = f"Vector<{element}, {run}>{{{{{', '.join(values)}}}}}"
                    self.code.line(f"store_vector({self.kept[x]} + ({slot}), {vector});")
                    continue
                vector = self.code.read("auto", f"load_vector<{run}>({self.kept[x]} + ({slot}))")
                for n in range(run):
                    lanes[first + n][x] = f"{vector}.at[{n}]"
        return lanes

    @contextmanager
    def _loop(self, sweep: Sweep, count: int) -> Iterator[Index]:
        unroll = self.layout.unroll(sweep.length)
        with (
            self.code.when(self.is_live),
            self.code.loop(count, self.part, self.layout.parts, unroll) as vector,
        ):
            yield vector

    def _step(
        self, sweep: Sweep, totals: _Totals, vector: Index, conditions: tuple[str, ...] = ()
    ) -> None:
        points = self._points(sweep, vector)
        frames = [self.frames[n] for n, _ in points]
        if self.kept:
            lanes = self._kept_lanes(sweep, vector // self.layout.parts, points)
            frames = [
                Elements(self.kernel, e.bound | own) for e, own in zip(frames, lanes, strict=True)
            ]
        self._visit(sweep, totals, frames, points, conditions)

    def _visit(
        self,
        sweep: Sweep,
        totals: _Totals,
        frames: list[Elements],
        points: list[tuple[int, Index]],
        conditions: tuple[str, ...],
    ) -> None:
        lanes = [(e, self.rows[n], column) for e, (n, column) in zip(frames, points, strict=True)]
        terms = {op: reduced_lanes(op, lanes) for op in sweep.reductions}
        stores = []
        for op, position in sweep.outputs.items():
            positions = [self._at(position, sweep, point) for point in points]
            stores.append((op, positions, at_positions(op, frames, positions)))
        with self.code.when(*conditions):
            for op, lane_terms in terms.items():
                for (n, _), values in zip(points, lane_terms, strict=True):
                    totals[op][n].add(values)
            for op, positions, values in stores:
                self.frames[0].store(self.scheme.region, op, positions, values)

    def _ends(self, sweep: Sweep, totals: _Totals) -> None:
        """The elements before a row's first vector and after its last, which stay in registers."""
        body = self.layout.vectors(sweep.length) * self.layout.width
        count = sweep.length - body
        for first in range(0, count, self.layout.parts):
            n = self.code.clamped(self.part + first, count)
            column = self.code.index(f"{n} < {self.head} ? {n} : {n + body}", 0, sweep.length - 1)
            conditions = within(self.part + first, count), self.is_live if sweep.outputs else ""
            self._visit(sweep, totals, self.frames, [(0, column)], conditions)

    def _sweep(self, sweep: Sweep, totals: _Totals) -> None:
        count = self.layout.vectors(sweep.length)
        if self.layout.is_peeled(sweep.length):
            self._ends(sweep, totals)
        if self.scheme.cache != "registers" or sweep.length != self.scheme.length:
            with self._loop(sweep, count) as vector:
                self._step(sweep, totals, vector)
            return
        # With no branch around them, the values of one sweep are still named in the next.
        for step in range(self.layout.steps(sweep.length)):
            vector = self.part + step * self.layout.parts
            conditions = within(vector, count), self.is_live if sweep.outputs else ""
            self._step(sweep, totals, self.code.clamped(vector, count), conditions)

    def _merge(self, totals: _Totals, is_for_all: bool) -> None:
        layout, code = self.layout, self.code
        in_warp = min(layout.parts, max(1, WARP // layout.lanes))
        warps, pitch = layout.parts // in_warp, layout.own_rows * layout.lanes
        pending = []
        for own in totals.values():
            size = layout.threads // in_warp * layout.own_rows
            arrays = own[0].shared_arrays(size) if warps > 1 else []
            for n, total in enumerate(own):
                total.merge_lanes(in_warp, layout.lanes)
                first = self.team * (warps * pitch) + self.lane + n * layout.lanes
                if arrays:
                    place = first + self.part // in_warp * pitch
                    with code.when(within(self.part % in_warp, 1)):
                        code.assign([f"{array}[{place}]" for array in arrays], total.slots)
                    pending.append((total, arrays, first))
                elif is_for_all:
                    total.spread(in_warp, layout.lanes)
        if pending:
            code.line("__syncthreads();")
            with code.when("" if is_for_all else within(self.part, 1)):
                for total, arrays, first in pending:
                    total.merge_shared(arrays, first, warps, pitch)
        for op, own in totals.items():
            for e, total in zip(self.frames, own, strict=True):
                e.bound[op] = op.shape.nest(total.result())

    def emit(self) -> Kernel:
        scheme = self.scheme
        for level, group in groupby(scheme.sweeps, lambda sweep: sweep.level):
            sweeps = list(group)
            reductions = [op for sweep in sweeps for op in sweep.reductions]
            totals = {op: [Accumulator(e, op) for e in self.frames] for op in reductions}
            for sweep in sweeps:
                self._sweep(sweep, totals)
            self._merge(totals, any(s.level > level and s.length > 1 for s in scheme.sweeps))
        return self.kernel.finish(
            scheme.name,
            scheme.work.blocks,
            self.layout.threads,
            stores_once=True,
            shared_bytes=self.dynamic_bytes,
            features=["peeled_rows"] * bool(self.layout.peels),
        )


def emit_rows(e: Elements, scheme: RowScheme) -> Kernel:
    return _RowEmitter(e, scheme).emit()
