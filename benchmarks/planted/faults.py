"""Faults to plant in the GPU compiler. Each is a small edit of one file under gpu/."""

import re
from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    """Text that the file has exactly once, but for how it is spaced."""
    wrong: str

    def planted_in(self, gpu: Path) -> str:
        pattern = r"\s*".join(map(re.escape, self.right.split()))
        text, count = re.subn(pattern, lambda _: self.wrong, (gpu / self.file).read_text("utf-8"))
        if count != 1:
            raise LookupError(f"{self.name}: gpu/{self.file} has {self.right!r} {count} times")
        return text


_PASSES = [
    Fault("transposes composed backwards", "passes/simplify.py",
          '[x.attr("dimensions")[axis] for axis in order]',
          '[order[axis] for axis in x.attr("dimensions")]'),
    Fault("permuting broadcast taken for a reshape", "passes/simplify.py",
          "x.shape.size == op.shape.size and list(axes) == sorted(axes)",
          "x.shape.size == op.shape.size"),
    Fault("reverses of other axes cancel", "passes/simplify.py",
          'x.opcode == op.opcode and x.attr("dimensions") == op.attr("dimensions")',
          "x.opcode == op.opcode"),
    Fault("x + 0 is x, for -0 too", "passes/simplify.py",
          "value.tobytes() == np.array(number, value.dtype).tobytes()",
          "bool(value == np.array(number, value.dtype))"),
    Fault("signed to unsigned taken for lossless", "passes/simplify.py",
          "and target.limits[0] <= source.limits[0]", ""),
    Fault("pad that keeps the shape is dropped", "passes/simplify.py",
          'None if any(map(any, op.attr("padding"))) else', "None if op.shape != op.operands[0].shape else"),
    Fault("CSE ignores a comparison's direction", "passes/cleanup.py",
          '"metadata", "sharding",', '"metadata", "direction", "sharding",'),
    Fault("trip count rounded down", "passes/trip_counts.py",
          '-((start - stop - sign * (direction[1] == "E")) // step)',
          '(stop - start + sign * (direction[1] == "E")) // step'),
    Fault("trip count with the limit on the left", "passes/trip_counts.py",
          "limit, counter, _MIRRORED.get(direction, direction)",
          "limit, counter, _MIRRORED.get(direction, direction)[0] + 'T'"),
    Fault("parameter layout not inverted", "passes/layouts.py",
          "b.transpose(x, inverse(leaf.major_to_minor))", "b.transpose(x, leaf.major_to_minor)"),
    Fault("split reduction padded with zeros", "passes/split_reductions.py",
          "count * part, neutral)", "count * part, 0)"),
    Fault("split reduction drops its init", "passes/split_reductions.py",
          "*op.operands[len(arrays) :]]", "*neutrals]"),
]  # fmt: skip

_INDEXING = [
    Fault("quotient dropped one value too soon", "indexing.py",
          "if rest.high < divisor: return whole", "if rest.high <= divisor:\n            return whole"),
    Fault("remainder dropped one value too soon", "indexing.py",
          "if rest.high < divisor: return rest", "if rest.high <= divisor:\n            return rest"),
    Fault("nested quotient loses its offset", "indexing.py",
          "atom.dividend + rest.constant * atom.divisor", "atom.dividend + rest.constant"),
    Fault("range of a negative term", "indexing.py",
          "low += c * (atom.low if c > 0 else atom.high)", "low += c * atom.low"),
    Fault("nested remainder merged regardless", "indexing.py",
          "and atom.dividend and c * atom.divisor % divisor == 0", "and atom.dividend"),
    Fault("scatter keeps a window that sticks out", "lower/indexing.py",
          "dims[axis] - (window[kept.index(axis)] if axis in kept else 1)", "dims[axis] - 1"),
    Fault("scatter index checked in 32 bits", "lower/indexing.py",
          "b.convert(b.convert(start, S64), U64)", "b.convert(b.convert(start, element), U64)"),
    Fault("scatter batch axis after the index vector", "lower/indexing.py",
          "batch, paired if paired < vector else paired - 1", "batch, min(paired, len(batch) - 1)"),
    Fault("window dilation ignored", "lower/reduction.py",
          "k * w.window_dilation - w.low", "k - w.low"),
]  # fmt: skip

_ARITHMETIC = [
    Fault("oversized shift wraps", "emit/cuda/integers.cuh",
          "bits(n) < B ? wrap(U(a) << bits(n)) : T(0)", "wrap(U(a) << (bits(n) & (B - 1)))"),
    Fault("remainder by zero is zero", "emit/cuda/integers.cuh", "b == 0 ? a :", "b == 0 ? T(0) :"),
    Fault("float to integer overflows at the limit", "emit/cuda/integers.cuh",
          "if (x >= limit)", "if (x > limit)"),
    Fault("maximum drops a NaN", "emit/cuda/floats.cuh", "a < b || b != b ? b : a", "a < b ? b : a"),
    Fault("sign of -0 is +0", "emit/cuda/floats.cuh", "a < 0 ? F(-1) : a;", "a < 0 ? F(-1) : a + F(0);"),
    Fault("f64 to a narrow float rounds twice", "emit/cuda/floats.cuh",
          "float t = __double2float_rz(x); return marked(t, double(t) != x);", "return float(x);"),
    Fault("fp8 ties round away", "emit/cuda/floats.cuh",
          "(1 << (drop - 1)) - 1 + (bits >> drop & 1)", "(1 << (drop - 1))"),
    Fault("clamp applies its limits in the other order", "lower/elementwise.py",
          '"minimum", op.shape.type, high, arithmetic(e, "maximum", op.shape.type, x, low)',
          '"maximum", op.shape.type, low, arithmetic(e, "minimum", op.shape.type, x, high)'),
]  # fmt: skip

_EMITTERS = [
    Fault("unstable sort", "lower/sorting.py",
          'inner.compare(left, "LT", right)', 'inner.compare(left, "GT", right)'),
    Fault("sort lacks its last barrier", "emit/sort.py",
          'code.line("__syncthreads();") with code.loop(tile', "with code.loop(tile"),
    Fault("sort skips a global step", "emit/sort.py",
          "tile.bit_length() - 2, -1)", "tile.bit_length() - 1, -1)"),
    Fault("block scan stops shuffling early", "emit/scan.py", "(1, 2, 4, 8, 16)", "(1, 2, 4, 8)"),
    Fault("block scan reuses shared memory too soon", "emit/scan.py",
          'code.line("__syncthreads();") with code.when(within', "with code.when(within"),
    Fault("strided window taken for a scan", "emit/scan.py",
          "w._replace(low=0, high=0)", "w._replace(low=0, high=0, stride=1)"),
    Fault("signed 64-bit atomic maximum is unsigned", "emit/scatter.py",
          'and function[6:] not in ("Max", "Min")', ""),
    Fault("compare-and-swap is not retried", "emit/cuda/atomics.cuh",
          "while (seen != expected)", "while (false)"),
    Fault("overlapping pooling windows taken for disjoint", "lower/reduction.py",
          "w.stride > (w.size - 1) * w.window_dilation", "w.stride >= (w.size - 1) * w.window_dilation"),
]  # fmt: skip

_BUFFERS = [
    Fault("loop liveness misses the back edge", "buffers.py", "for _ in range(2):", "for _ in range(1):"),
    Fault("lives that touch share memory", "buffers.py",
          "(first[:n] <= last[n]) & (first[n] <= last[:n])", "(first[:n] < last[n]) & (first[n] < last[:n])"),
    Fault("arguments are overwritten", "buffers.py",
          'keep.kind == "temporary" or keep in writable', "True"),
    Fault("merged buffer keeps its old life", "buffers.py",
          "times[keep] |= times.pop(drop)", "times.pop(drop)"),
    Fault("only the last branch keeps its inputs alive", "buffers.py",
          "before |= self._flow(branch, live)", "before = reads | self._flow(branch, live)"),
    Fault("swapped loop values copied in turn", "sequence.py", "if source in overwritten:", "if False:"),
    Fault("permuted loop state taken for unchanged", "sequence.py",
          'x.operands == body.parameters and x.attr("index") == n', "x.operands == body.parameters"),
]  # fmt: skip

_COLLECTIVES = [
    Fault("replica groups sorted", "lower/collective.py",
          "return tuple(map(tuple, groups))", "return tuple(tuple(sorted(g)) for g in groups)"),
    Fault("partitions ordered before replicas", "lower/collective.py",
          "for r in group for p in partitions] for group", "for p in partitions for r in group] for group"),
    Fault("reduce-scatter sliced by device id", "lower/collective.py",
          "g.index(d) * size", "d % len(g) * size"),
    Fault("uneven groups reduce their padding", "lower/collective.py",
          'b.op("select", present, combined, total) if present else combined', "combined"),
    Fault("all-reduces of other groups combined", "passes/combine.py",
          'op.shape.type, op.attr("replica_groups"), mode', "op.shape.type, mode"),
    Fault("peer barrier does not wait", "emit/cuda/peers.cuh",
          "s32(load_acquire(flag) - epoch) < 0", "s32(load_acquire(flag) - epoch) < -1"),
    Fault("ragged update at the end is dropped", "emit/peer.py",
          "{first} <= {rows} - {size}", "{first} < {rows} - {size}"),
    Fault("asynchronous result read too soon", "sequence.py",
          "or set(flying.writes) & set(thunk.reads)", ""),
]  # fmt: skip

FAULTS = {
    "passes": _PASSES,
    "indexing": _INDEXING,
    "arithmetic": _ARITHMETIC,
    "emitters": _EMITTERS,
    "buffers": _BUFFERS,
    "collectives": _COLLECTIVES,
}
