import itertools
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import hlo

from hlocheck import ref
from hlocheck.gpu.analysis.indexing import Index, delinearize, linearize
from hlocheck.gpu.analysis.maps import reads_of
from hlocheck.gpu.analysis.tiling import FusionRegion, Tracer, axis, tile_of

OPERATIONS = st.tuples(st.sampled_from(["+", "*", "//", "%", "+y"]), st.integers(-12, 24))


@given(st.integers(1, 20), st.integers(1, 6), st.lists(OPERATIONS, max_size=6))
def test_simplified_expressions_keep_their_values_and_ranges(x_limit, y_limit, operations):
    def build(x, y):
        for name, n in operations:
            x = {
                "+": x + n,
                "*": x * n,
                "+y": x + y * n,
                "//": x // (abs(n) + 1),
                "%": x % (abs(n) + 1),
            }[name]
        return x

    def unsigned(value):
        assert value >= 0
        return value

    index = build(Index.symbol("x", 0, x_limit), Index.symbol("y", 0, y_limit))
    code = re.sub(r"(?<=\d)(u|LL)", "", index.text).replace("/", "//")
    for x, y in itertools.product(range(x_limit + 1), range(y_limit + 1)):
        assert (
            index.low
            <= eval(code, {"x": x, "y": y, "u32": unsigned, "u64": unsigned, "s64": int})
            == build(x, y)
            <= index.high
        )


def test_a_reshape_of_contiguous_data_costs_nothing():
    position = Index.symbol("t", 0, 119) * 4 + 3
    assert linearize(delinearize(position, (5, 1, 8, 12)), (5, 1, 8, 12)) == position


def test_indices_are_wide_only_when_they_must_be():
    assert not (Index.symbol("t", 0, 1 << 20) * 1024).wide
    assert "LL" in (Index.symbol("t", 0, 1 << 21) * 1024).text


@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 9), st.integers(1, 9))
def test_substitution_keeps_values(count, width, divisor, modulus):
    x, major, minor = axis("x", count * width), axis("major", count), axis("minor", width)
    before = x // divisor % modulus * 7 + x % divisor
    after = before.substitute({x: major * width + minor})
    for a, b in itertools.product(range(count), range(width)):
        n = a * width + b
        expected = n // divisor % modulus * 7 + n % divisor
        assert after.evaluate({major.text: a, minor.text: b}) == expected


def test_remembered_results_tell_ranges_apart():
    assert (Index.symbol("t", 0, 7) // 8).text == "0"
    assert (Index.symbol("t", 0, 63) // 8).high == 7


class Known:
    """Symbols whose offsets come from real arrays."""

    def __init__(self, arrays, point):
        self.arrays, self.point, self.steps = arrays, point, 1

    def step(self, *sizes):
        self.steps = math.prod(sizes)
        return axis("step", self.steps)

    def start(self, read, limit):
        value = self.arrays[read.operand][tuple(i.evaluate(self.point) for i in read.index)]
        return Index(constant=int(np.clip(value, 0, limit)))


def holding(reads, arrays, point):
    return [
        arrays[read.operand][tuple(i.evaluate(point) for i in read.index)]
        for read in reads
        if all(0 <= i.evaluate(point) < size for i, size in read.guards)
    ]


def by_its_map(op, arrays):
    """Moves take their last read, reductions add theirs, and products add those of pairs."""
    position, result = axis("at", op.shape.size), []
    for n in range(op.shape.size):
        symbols = Known(arrays, {position.text: n})
        reads = reads_of(op, delinearize(position, op.shape.dims), symbols)
        points = [symbols.point | {f"step_{symbols.steps}": k} for k in range(symbols.steps)]
        steps = [holding(reads, arrays, point) for point in points]
        if op.opcode in ("dot", "convolution"):
            result.append(sum(values[0] * values[1] for values in steps if len(values) == 2))
        elif op.opcode.startswith("reduce"):
            result.append(steps[0][-1] + sum(sum(values[:-1]) for values in steps))
        else:
            result.append(sum(steps[0]) if op.opcode == "add" else steps[0][-1])
    return np.reshape(result, op.shape.dims)


X = "x = s32[4,3,6] parameter(0)\n"
SCALAR = "s = s32[] parameter(1)\n"


@pytest.mark.parametrize(
    "text",
    [
        X + "r = add(x, x)",
        X + "r = s32[2,4,3,5,6] broadcast(x), dimensions={1,2,4}",
        X + "r = s32[9,2,4] reshape(x)",
        X + "r = transpose(x), dimensions={2,0,1}",
        X + "r = reverse(x), dimensions={0,2}",
        X + "r = slice(x), slice={[1:4:2], [0:3], [1:6:3]}",
        X + SCALAR + "r = pad(x, s), padding=1_-1x-2_2_1x0_1_2",
        X + "y = s32[4,2,6] parameter(1)\nr = concatenate(x, y, x), dimensions={1}",
        X + SCALAR + "r = dynamic-slice(x, s, s, s), dynamic_slice_sizes={2,3,1}",
        X + SCALAR + "u = s32[2,1,3] parameter(2)\nr = dynamic-update-slice(x, u, s, s, s)",
        X + "i = s32[4,5,1] parameter(1)\nr = s32[4,5,3,2] gather(x, i), offset_dims={2,3}, collapsed_slice_dims={}, start_index_map={2}, operand_batching_dims={0}, start_indices_batching_dims={0}, index_vector_dim=2, slice_sizes={1,3,2}",
        X + SCALAR + "r = reduce(x, s), dimensions={0,2}, to_apply={add s32}",
        X + SCALAR + "r = reduce-window(x, s), window={size=2x1x3 stride=1x2x2 pad=1_0x0_0x2_1 rhs_dilate=2x1x1}, to_apply={add s32}",
        X + "y = s32[6,5,4] parameter(1)\nr = dot(x, y), lhs_batch_dims={0}, rhs_batch_dims={2}, lhs_contracting_dims={2}, rhs_contracting_dims={0}",
        X + "k = s32[2,3,4] parameter(1)\nr = convolution(x, k), window={size=2 pad=1_2 lhs_dilate=2 rhs_reversal=1}, dim_labels=b0f_0io->bf0, feature_group_count=2",
    ],
    ids=lambda text: re.search(r"r = (?:\S+ )?([\w-]+)\(", text)[1],
)  # fmt: skip
def test_each_map_gives_the_references_result(text):
    module, source = hlo(text), np.random.default_rng(0)
    arrays = {p: source.integers(-2, 9, p.shape.dims, np.int32) for p in module.entry.parameters}
    expected = ref.run(module, *arrays.values())
    np.testing.assert_array_equal(by_its_map(module.entry.root, arrays), expected)


def test_the_map_of_an_all_gather_names_the_device():
    text = "x = s32[2,3] parameter(0)\nr = s32[2,9] all-gather(x), dimensions={1}, replica_groups={{2,0,1}}"
    module, parts = hlo(text, "replica_count=3"), np.arange(18, dtype=np.int32).reshape(3, 2, 3)
    expected = ref.run_replicated(module, [[part] for part in parts])[0]
    (read,) = reads_of(module.entry.root, (axis("i", 2), axis("j", 9)), Known({}, {}))
    for i, j in np.ndindex(2, 9):
        peer, *index = (n.evaluate({"i_2": i, "j_9": j}) for n in (read.peer, *read.index))
        assert parts[(2, 0, 1)[peer], *index] == expected[i, j]


@pytest.mark.parametrize(
    ("text", "tile"),
    [
        ("x = f32[8,12] parameter(0)\nr = transpose(x), dimensions={1,0}", "[4,2]"),
        ("x = f32[8] parameter(0)\nr = f32[12,8] broadcast(x), dimensions={1}", "[4]"),
        ("x = f32[3,4,8] parameter(0)\nr = f32[12,8] reshape(x)", "[1,2,4]"),
        ("x = f32[25,9] parameter(0)\nr = slice(x), slice={[1:25:2], [1:9]}", "[2 by 2,4]"),
        ("x = f32[10,8] parameter(0)\nr = pad(x, f32[] constant(0)), padding=1_1x0_0", "[2,4]"),
        ("x = f32[4,8] parameter(0)\ny = f32[8,8] iota(), iota_dimension=0\nr = concatenate(x, y), dimensions={0}", "[2,4]"),
        ("x = f32[12,5,8] parameter(0)\nr = reduce(x, f32[] constant(0)), dimensions={1}, to_apply={add f32}", "[2,5,4]"),
        ("x = f32[7,12] parameter(0)\ny = f32[7,8] iota(), iota_dimension=0\nr = dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}", "[7,2]"),
    ],
)  # fmt: skip
def test_a_tile_of_the_result_propagates_to_the_operand(text, tile):
    entry, row, column = hlo(text).entry, axis("row", 12), axis("column", 8)
    (x,) = entry.parameters
    visits = Tracer(FusionRegion.of_fusion(entry)).trace([(entry.root, row * 8 + column)])
    (position,) = (visit.position for visit in visits if visit.op is x)
    found = tile_of(position, x.shape.dims, {row: 2, column: 4})
    assert str(found) == tile
    # The second block down and across reads exactly that box.
    block = {"row_12_tile_6": 1, "column_8_tile_2": 1}
    sides = zip(found.offsets, found.sizes, found.strides, strict=True)
    box = itertools.product(*(o.evaluate(block) + step * np.arange(n) for o, n, step in sides))
    ranges = {name: range(n) for name, n in position.symbols().items()}
    ranges |= {row.text: range(2, 4), column.text: range(4, 8)}
    points = (dict(zip(ranges, p, strict=True)) for p in itertools.product(*ranges.values()))
    reached = {np.unravel_index(position.evaluate(point), x.shape.dims) for point in points}
    assert reached == set(box)


def test_a_remainder_that_was_split_is_put_together_again():
    rest = Index.symbol("x", 0, 199) // 2 % 10
    assert linearize([rest // 5, rest % 5], [2, 5]) == rest


def test_putting_remainders_together_keeps_the_value():
    values = np.arange(200)
    for shift, outer, inner, own in itertools.product([0, 3], [4, 6, 10, 12], [2, 3, 4, 5], [0, 1]):
        x = Index.symbol("x", 0, 199) // 2 + shift
        joined = linearize([x % outer // inner, (x + own) % inner], [outer, inner])
        plain = values // 2 + shift
        expected = plain % outer // inner * inner + (plain + own) % inner
        np.testing.assert_array_equal(joined.evaluate({"x": values}), expected)
