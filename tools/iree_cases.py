"""Writes corpus/cases/iree, the faults that campaigns found in IREE: `python tools/iree_cases.py`.

The rows are as in opcode_cases.py. Every expected value is worked out here from XLA's semantics.
"""

import math
from pathlib import Path

from make_corpus import build

from hlocheck import corpus

CASES = []


def case(name, expected, *lines, check="bits"):
    CASES.append((name, "\n".join(lines), expected, check, 0))


case(
    "gather_clamps_its_index",
    "{20, 10, 20}",
    "A = s32[2] constant({10, 20})",
    "I = s32[3,1] constant({{1}, {0}, {3}})",
    "r = gather(A, I), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, "
    "index_vector_dim=1, slice_sizes={1}",
)
case(
    "scatter_drops_updates_out_of_range",
    "{{1}}",
    "A = s32[1,1] constant({{1}})",
    "I = s32[2,1] constant({{5}, {-100000000}})",
    "U = s32[2,1] constant({{10}, {20}})",
    "r = scatter(A, I, U), update_window_dims={1}, inserted_window_dims={0}, "
    "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply={add}",
)
case(
    "dynamic_slice_with_negative_s8_start",
    "{1, 2}",
    "A = s32[4] constant({1, 2, 3, 4})",
    "I = s8[] constant(-2)",
    "r = dynamic-slice(A, I), dynamic_slice_sizes={2}",
)
case(
    "update_with_negative_s16_start",
    "{9, 2, 3}",
    "A = s32[3] constant({1, 2, 3})",
    "U = s32[1] constant({9})",
    "I = s16[] constant(-1)",
    "r = dynamic-update-slice(A, U, I)",
)
case(
    "update_with_top_bit_of_u64_start",
    "{1, 2, 9}",
    "A = s32[3] constant({1, 2, 3})",
    "U = s32[1] constant({9})",
    f"i = u64[] constant({2**64 - 6})",
    "r = dynamic-update-slice(A, U, i)",
)
case(
    "variadic_reduce_of_a_broadcast",
    "(1, -4)",
    "A = f32[2] constant({1, 1})",
    "b = f32[2] broadcast(f32[] constant(-2)), dimensions={}",
    "low = f32[] constant(-inf)",
    "Z = f32[] constant(0)",
    "r = reduce(A, b, low, Z), dimensions={0}, to_apply={",
    "  a = f32[] parameter(0)\n b = f32[] parameter(1)",
    "  x = f32[] parameter(2)\n y = f32[] parameter(3)",
    "  both = tuple(f32[] maximum(a, x), f32[] add(b, y)) }",
)
case(
    "power_of_a_negative_base",
    "{-2, -8}",
    "A = f32[2] constant({-2, -2})",
    "B = f32[2] constant({1, 3})",
    "r = power(A, B)",
    check="ulp:4",
)
case(
    "power_with_top_bit_of_u64_exponent",
    f"{pow(3, 2**64 - 4, 2**64)}",
    "A = u64[] constant(3)",
    f"B = u64[] constant({2**64 - 4})",
    "r = power(A, B)",
)
case("cbrt_of_infinity", "{inf, -inf}", "A = f32[2] constant({inf, -inf})", "r = cbrt(A)")
case(
    "cosine_of_a_large_angle",
    f"{math.cos(3 * 2**35)}",
    f"A = f32[] constant({3 * 2**35})",
    "r = cosine(A)",
    check="ulp:4",
)
case(
    "log_plus_one_of_a_tiny_f64",
    "1e-20",
    "A = f64[] constant(1e-20)",
    "r = log-plus-one(A)",
    check="ulp:4",
)
case(
    "gather_with_batching_dimensions",
    "{{7}}",
    "A = f32[1,1] constant({{7}})",
    "I = s32[1,1] constant({{0}})",
    "r = gather(A, I), slice_sizes={1,1}, offset_dims={0}, collapsed_slice_dims={}, "
    "start_index_map={0}, operand_batching_dims={1}, start_indices_batching_dims={1}, "
    "index_vector_dim=0",
)
case(
    "integer_power_with_large_exponent",
    "0",
    "A = s32[] constant(2)",
    f"B = s32[] constant({2**30})",
    "r = power(A, B)",
)
case(
    "interior_pad_with_negative_edge",
    "{{0, 0, 0}, {0, 0, 0}, {0, 0, 0}, {0, 0, 0}, {0, 0, 0}, {0, 0, 0}, {2, 0, 0}}",
    "A = s32[1,2] constant({{1, 2}})",
    "zero = s32[] constant(0)",
    "first = pad(A, zero), padding=1_0x0_0",
    "r = pad(first, zero), padding=3_0_2x-2_2_1",
)
case(
    "scaled_dot_with_batches",
    "{{{{210}}}}",
    "A = f32[1,1,1,1] constant({{{{2}}}})",
    "B = f32[1,1,1,1] constant({{{{3}}}})",
    "S = f32[1,1,1,1] constant({{{{5}}}})",
    "T = f32[1,1,1,1] constant({{{{7}}}})",
    "r = f32[1,1,1,1] scaled-dot(A, B, S, T), lhs_batch_dims={0,1}, lhs_contracting_dims={2}, "
    "rhs_batch_dims={0,1}, rhs_contracting_dims={2}",
)
case(
    "loop_ends_when_its_counter_wraps",
    f"({2**31 - 1}, {{8, 8}})",
    f"first = s32[] constant({2 - 2**31})",
    "X = f32[2] constant({1, 1})",
    "r = while((s32[], f32[2]) tuple(first, X)), condition={",
    "  state = (s32[], f32[2]) parameter(0)\n i = get-tuple-element(state), index=0",
    f"  more = compare(i, s32[] constant({3 - 2**31})), direction=LT",
    "}, body={",
    "  state = (s32[], f32[2]) parameter(0)\n i = get-tuple-element(state), index=0",
    "  x = get-tuple-element(state), index=1",
    "  next = tuple(s32[] add(i, s32[] constant(-1)), f32[2] add(x, x)) }",
)
case("is_finite_of_f8e8m0fnu", "true", "a = f8e8m0fnu[] constant(2)", "r = is-finite(a)")
case(
    "complex_maximum_with_equal_real_parts",
    "{(1, 2), (1, 2)}",
    "A = c64[2] constant({(1, 0), (1, 2)})",
    "B = c64[2] constant({(1, 2), (1, 0)})",
    "r = maximum(A, B)",
)
case(
    "pad_of_complex",
    "{{(0, 0), (0, 0), (1, 2)}}",
    "A = c64[1,1] constant({{(1, 2)}})",
    "r = pad(A, c64[] constant((0, 0))), padding=0_0x2_0",
)
case(
    "ragged_dot_with_ragged_batch",
    "{{{6}}}",
    "A = f32[1,1,1] constant({{{2}}})",
    "B = f32[1,1,1] constant({{{3}}})",
    "G = s32[1] constant({1})",
    "r = f32[1,1,1] ragged-dot(A, B, G), lhs_ragged_dims={0}, lhs_batch_dims={0}, "
    "lhs_contracting_dims={1}, rhs_batch_dims={0}, rhs_contracting_dims={1}",
)

if __name__ == "__main__":
    for row in CASES:
        path = Path(__file__).parents[1] / "corpus/cases/iree" / f"{row[0]}.hlo"
        corpus.save_case(path, build(*row))
