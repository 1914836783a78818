"""The corpus's edge cases for each opcode. Every expected value is worked out here, not run.

A case is a name, HLO text, and the result as an HLO literal. Constants named with a capital
letter become parameters, so that no compiler can fold them. `{op}` stands for a reducer.
"""

import math

CASES = []


def case(name, text, expected, check="bits", devices=0):
    """For several devices, parameters and the expected value have a leading device axis."""
    CASES.append((name, text, expected, check, devices))


def elementwise(name, op, element, operands, expected, result=None, check="bits", extra=""):
    count = len(expected.replace("), (", ";").split(";" if "(" in expected else ","))
    lines = [f"{'ABC'[n]} = {element}[{count}] constant({{{x}}})" for n, x in enumerate(operands)]
    lines.append(f"r = {result or element}[{count}] {op}({', '.join('ABC'[: len(operands)])}){extra}")
    case(f"{op.replace('-', '_')}_{name}", "\n".join(lines), f"{{{expected}}}", check)


MIN, MAX = -(2**31), 2**31 - 1
for row in [
    ("wraps", "add", "s8", ["127, -128, 5", "1, -1, -7"], "-128, 127, -2"),
    ("zeros", "add", "f32", ["-0, -0, inf, 16777216", "-0, 0, -inf, 1"], "-0, 0, nan, 16777216"),
    ("ties_to_even", "add", "bf16", ["256, 258", "1, 1"], "256, 260"),
    ("pred_is_or", "add", "pred", ["true, true, false", "true, false, false"], "true, true, false"),
    ("wraps", "subtract", "u4", ["0, 3", "1, 3"], "15, 0"),
    ("wraps", "multiply", "s16", ["256, -32768, -3", "256, -1, 5"], "0, -32768, -15"),
    ("subnormal", "multiply", "f16", ["6.103515625e-05, 0, 65504", "0.5, inf, 2"], "3.0517578125e-05, nan, inf"),
    ("complex", "multiply", "c64", ["(1, 2), (0, 1)", "(3, 4), (0, 1)"], "(-5, 10), (-1, 0)"),
    ("edges", "divide", "s32", [f"7, -7, 5, {MIN}", "-2, 2, 0, -1"], f"-3, -3, -1, {MIN}"),
    ("by_zero", "divide", "u8", ["5, 255", "0, 2"], "255, 127"),
    ("zeros", "divide", "f64", ["1, -1, 0, 1", "-0, inf, 0, 4"], "-inf, -0, nan, 0.25"),
    ("edges", "remainder", "s32", [f"7, -7, 5, {MIN}", "-2, 2, 0, -1"], "1, -1, 5, 0"),
    ("sign_of_dividend", "remainder", "f32", ["-5.5, 4, -4, 3", "2, 0, 2, inf"], "-1.5, nan, -0, 3"),
    ("integers", "power", "s32", ["2, -3, 1, 5, 0, 2", "10, 3, -4, -1, 0, 32"], "1024, -27, 1, 0, 1, 0"),
    ("specials", "power", "f32", ["nan, 1, -2, -0, -inf", "0, nan, 0.5, -1, 0.5"], "1, 1, nan, -inf, inf"),
    ("keeps_nan", "maximum", "f32", ["nan, 1, -inf", "1, nan, -3"], "nan, nan, -3"),
    ("unsigned", "minimum", "u32", ["4294967295, 2", "1, 3"], "1, 2"),
    ("bits", "and", "s8", ["-1, 12", "-128, 10"], "-128, 8"),
    ("bits", "or", "u16", ["32768, 12", "1, 10"], "32769, 14"),
    ("bits", "xor", "s4", ["-1, 5", "7, 3"], "-8, 6"),
    ("bits", "not", "u2", ["0, 2"], "3, 1"),
    ("past_width", "shift-left", "s8", ["1, 1, 1, -3", "7, 8, -1, 1"], "-128, 0, 0, -6"),
    ("past_width", "shift-right-logical", "s8", ["-128, -1, -1", "7, 8, 1"], "1, 0, 127"),
    ("unsigned_keeps_top_bit", "shift-right-arithmetic", "u8", ["128, 128, 64", "1, 200, 9"], "192, 255, 0"),
    ("signed", "mulhi", "s64", [f"-1, {2**62}, {-(2**63)}", f"1, 8, {-(2**63)}"], f"-1, 2, {2**62}"),
    ("unsigned", "mulhi", "u8", ["255, 16", "255, 16"], "254, 1"),
    ("narrow", "popcnt", "s16", ["-1, 0, 257"], "16, 0, 2"),
    ("narrow", "count-leading-zeros", "s8", ["0, -1, 1, 16"], "8, 0, 7, 3"),
    ("of_minimum", "abs", "s32", [f"{MIN}, -4"], f"{MIN}, 4"),
    ("zeros", "negate", "bf16", ["0, -0, -inf"], "-0, 0, inf"),
    ("zeros", "sign", "f32", ["-0, 0, nan, -1e-45, inf"], "-0, 0, nan, -1, 1"),
    ("negative", "floor", "f32", ["-0.5, -0, 2.5, inf"], "-1, -0, 2, inf"),
    ("negative", "ceil", "f16", ["-0.5, 2.25"], "-0, 3"),
    ("ties", "round-nearest-afz", "f32", ["0.5, -2.5, 0.49999997, -0.25, 8388609"], "1, -3, 0, -0, 8388609"),
    ("ties", "round-nearest-even", "f64", ["0.5, -0.5, 1.5, 2.5"], "0, -0, 2, 2"),
    ("edges", "sqrt", "f32", ["-0, -1, inf, 2.25"], "-0, nan, inf, 1.5"),
    ("edges", "rsqrt", "f32", ["0, -0, inf, -1"], "inf, -inf, 0, nan"),
    ("edges", "log", "f32", ["0, -0, -1, 1, inf"], "-inf, -inf, nan, 0, inf"),
    ("edges", "log-plus-one", "f32", ["-1, -0, -2, 1e-30"], "-inf, -0, nan, 1e-30"),
    ("edges", "exponential", "f32", ["-inf, 0, 89, nan"], "0, 1, inf, nan"),
    ("edges", "exponential-minus-one", "f32", ["-inf, -0, 1e-30"], "-1, -0, 1e-30"),
    ("edges", "exp2", "f32", ["-inf, 0, 128, nan, 10, -3"], "0, 1, inf, nan, 1024, 0.125"),
    ("edges", "log2", "f32", ["0, -0, -1, 1, inf, 8"], "-inf, -inf, nan, 0, inf, 3"),
    ("rounds_once", "fma", "f32", [f"{1 + 2**-12}, 3e38, 0, -0", f"{1 + 2**-12}, 2, inf, 1", f"{2**-60}, -3e38, 1, -0"], f"{1 + 2**-11 + 2**-23}, 3e38, nan, -0"),
    ("rounds_once_in_f64", "fma", "f64", [f"{1 + 2**-30}, 1.5e308, 1e300", f"{1 - 2**-30}, 2, 1e300", "-1, -1.5e308, -inf"], f"{-(2**-60)}, 1.5e308, -inf"),
    ("breaks_a_tie_in_bf16", "fma", "bf16", ["17, 17, 17", "17, 17, 17", "1e-30, 0, -1e-30"], "290, 288, 288"),
    ("edges", "logistic", "f32", ["-inf, 0, inf"], "0, 0.5, 1"),
    ("edges", "tanh", "f32", ["-inf, -0, 50"], "-1, -0, 1"),
    ("edges", "atanh", "f32", ["1, -1, 2"], "inf, -inf, nan"),
    ("edges", "erf", "f64", ["-inf, -0, 7"], "-1, -0, 1"),
    ("limits_cross", "clamp", "s32", ["0, 0, 5", "-3, 9, 3", "4, 4, 2"], "0, 4, 2"),
    ("specials", "is-finite", "f16", ["nan, -inf, 65504"], "false, false, true", "pred"),
    ("modulus", "abs", "c64", ["(3, -4), (0, -2)"], "5, 2", "f32", "ulp:2"),
    ("keeps_zeros", "complex", "f32", ["-0, inf", "inf, -0"], "(-0, inf), (inf, -0)", "c64"),
    ("part", "real", "c128", ["(-0, 1), (2, 3)"], "-0, 2", "f64"),
    ("of_a_real", "imag", "f32", ["-3, nan"], "0, 0"),
    ("on_the_cut", "sqrt", "c64", ["(-4, 0), (-4, -0)"], "(0, 2), (0, -2)", None, "ulp:2"),
    ("saturates", "convert", "f32", ["nan, 3e9, -inf, -1.9"], f"0, {MAX}, {MIN}, -1", "s32"),
    ("saturates_u64", "convert", "f64", ["-5, 1.8446744073709552e19, 1e19"], f"0, {2**64 - 1}, {10**19}", "u64"),
    ("rounds_once", "convert", "f64", [f"{1 + 2**-8 + 2**-40}, {1 + 2**-8}"], "1.0078125, 1", "bf16"),
    ("integer_rounds_once", "convert", "s64", [f"{2**62 + 2**54 + 1}"], f"{2**62 + 2**55}", "bf16"),
    ("overflow_is_nan", "convert", "f32", ["464, 465, 0.0009765625, 0.001"], "448, nan, 0, 0.001953125", "f8e4m3fn"),
    ("no_negative_zero", "convert", "f32", ["-0, -1e-9, inf"], "0, 0, nan", "f8e5m2fnuz"),
    ("f4_saturates", "convert", "f32", ["100, -inf, 0.25, 2.5"], "6, -6, 0, 2", "f4e2m1fn"),
    ("f6", "convert", "f32", ["0.3, 9"], "0.25, 7.5", "f6e2m3fn"),
    ("truncates", "convert", "s32", ["9, -9"], "-7, 7", "s4"),
    ("to_pred", "convert", "f32", ["nan, -0, 0.5"], "true, false, true", "pred"),
    ("same_width", "bitcast-convert", "f32", ["1, -0"], f"1065353216, {MIN}", "s32"),
    ("nan", "compare", "f32", ["nan, -0, 1", "nan, 0, 2"], "true, false, true", "pred", "bits", ", direction=NE"),
    ("complex_nan_is_unordered", "compare", "c64", ["(2, nan), (2, 0), (1, 1)", "(1, 0), (1, 9), (1, 0)"], "false, true, true", "pred", "bits", ", direction=GT"),
    ("total_order", "compare", "f32", ["-nan, -0, inf", "-inf, 0, nan"], "true, true, true", "pred", "bits", ", direction=LT, type=TOTALORDER"),
    ("to_half", "reduce-precision", "f32", ["65520, 1.00048828125, 1.00146484375, -3e-5"], "inf, 1, 1.001953125, -0", None, "bits", ", exponent_bits=5, mantissa_bits=10"),
]:
    elementwise(*row)

for op, function, points in [
    *((op, getattr(math, op), [-0.75, 0.25]) for op in "acos asin asinh atanh cbrt cosh erf sinh tan tanh".split()),
    ("acosh", math.acosh, [1.0, 9.5]),
    ("sine", math.sin, [3.140625, 1e9]),
    ("cosine", math.cos, [1.5, -1e9]),
    ("exponential", math.exp, [-20.0, 1.5]),
    ("exp2", math.exp2, [-20.5, 1.5]),
    ("log2", math.log2, [0.9375, 1e9]),
    ("log", math.log, [0.9375, 1e9]),
]:
    for element in ("f32", "f64"):
        values = [", ".join(map(repr, column)) for column in (points, map(function, points))]
        elementwise(element, op, element, values[:1], values[1], check="ulp:5")
elementwise("quadrants", "atan2", "f64", ["0, -0, 1", "-1, -1, 0"], f"{math.pi}, {-math.pi}, {math.pi / 2}", check="ulp:2")

V = "A = s32[5] constant({1, 2, 3, 4, 5})\n"
M = "A = s32[2,3] constant({{1, 2, 3}, {4, 5, 6}})\n"
ZERO = "z = s32[] constant(0)\n"
LESS = "{ a = s32[] parameter(0)\nb = s32[] parameter(1)\nr = pred[] compare(a, b), direction=LT }"
DOUBLE = "{ p = s32[5] parameter(0)\nr = s32[5] add(p, p) }"
NEGATE = "{ p = s32[5] parameter(0)\nr = s32[5] negate(p) }"
SCATTER = "update_window_dims={1}, inserted_window_dims={}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"
NORM = "A = f32[2,2] constant({{1, 10}, {3, 14}})\nS = f32[2] constant({2, 4})\nU = f32[2] constant({2, 12})\nW = f32[2] constant({1, 4})\n"
for row in [
    ("select_scalar_condition", V + "P = pred[] constant(false)\nn = s32[5] negate(A)\nr = s32[5] select(P, A, n)", "{-1, -2, -3, -4, -5}"),
    ("bitcast_convert_splits_little_end_first", "A = u16[1] constant({4660})\nr = u4[1,4] bitcast-convert(A)", "{{4, 3, 2, 1}}"),
    ("bitcast_convert_joins", "A = u8[2] constant({1, 2})\nr = s16[] bitcast-convert(A)", "513"),
    ("stochastic_convert_thresholds", f"A = f32[4] constant({{1.25, 1.25, -1.5, 300}})\nB = u32[4] constant({{{2**30 - 1}, {2**30}, 0, 0}})\nr = s8[4] stochastic-convert(A, B)", "{2, 1, -2, 127}"),
    ("iota_minor_dimension", "r = f16[2,3] iota(), iota_dimension=1", "{{0, 1, 2}, {0, 1, 2}}"),
    ("broadcast_transposing", M + "r = s32[3,1,2] broadcast(A), dimensions={2,0}", "{{{1, 4}}, {{2, 5}}, {{3, 6}}}"),
    ("reshape_of_transpose", M + "t = s32[3,2] transpose(A), dimensions={1,0}\nr = s32[6] reshape(t)", "{1, 4, 2, 5, 3, 6}"),
    ("bitcast_follows_layout", M + "c = s32[2,3]{0,1} copy(A)\nr = s32[6]{0} bitcast(c)", "{1, 4, 2, 5, 3, 6}"),
    ("bitcast_root_keeps_layout", "A = s32[6] constant({1, 2, 3, 4, 5, 6})\nr = s32[2,3]{0,1} bitcast(A)", "{{1, 3, 5}, {2, 4, 6}}"),
    ("reverse_both", M + "r = s32[2,3] reverse(A), dimensions={0,1}", "{{6, 5, 4}, {3, 2, 1}}"),
    ("slice_strided", V + "r = s32[2] slice(A), slice={[1:5:3]}", "{2, 5}"),
    ("pad_interior_before_negative", V + ZERO + "r = s32[7] pad(A, z), padding=-1_-1_1", "{0, 2, 0, 3, 0, 4, 0}"),
    ("concatenate_with_empty", V + "e = s32[0] constant({})\nr = s32[10] concatenate(A, e, A), dimensions={0}", "{1, 2, 3, 4, 5, 1, 2, 3, 4, 5}"),
    ("dynamic_slice_clamps", V + "I = u32[] constant(4294967295)\nr = s32[2] dynamic-slice(A, I), dynamic_slice_sizes={2}", "{4, 5}"),
    ("dynamic_update_slice_clamps", V + "I = s8[] constant(-3)\nU = s32[2] constant({8, 9})\nr = s32[5] dynamic-update-slice(A, U, I)", "{8, 9, 3, 4, 5}"),
    ("gather_batching", M + "I = s32[2,1] constant({{7}, {1}})\nr = s32[2] gather(A, I), offset_dims={}, collapsed_slice_dims={1}, start_index_map={1}, operand_batching_dims={0}, start_indices_batching_dims={0}, index_vector_dim=1, slice_sizes={1,1}", "{3, 5}"),
    ("scatter_drops_whole_window", V + "I = s32[4,1] constant({{4}, {-1}, {0}, {1}})\nU = s32[4,2] constant({{7, 7}, {8, 8}, {10, 20}, {30, 40}})\nr = s32[5] scatter(A, I, U), " + SCATTER + ", to_apply={add}", "{11, 52, 43, 4, 5}"),
    ("reduce_of_nothing_is_init", "e = s32[2,0] constant({{}, {}})\nI = s32[] constant(7)\nr = s32[2] reduce(e, I), dimensions={1}, to_apply={maximum}", "{7, 7}"),
    ("reduce_window_dilated", V + ZERO + "r = s32[3] reduce-window(A, z), window={size=2 stride=3 pad=1_0 lhs_dilate=2 rhs_dilate=3}, to_apply={add}", "{2, 2, 5}"),
    ("reduce_window_running_backwards", V + ZERO + "r = s32[5] reduce-window(A, z), window={size=5 pad=0_4}, to_apply={add}", "{15, 14, 12, 9, 5}"),
    ("select_and_scatter_first_tie_wins", "A = s32[4] constant({1, 5, 5, 2})\nS = s32[3] constant({10, 20, 40})\n" + ZERO + "r = s32[4] select-and-scatter(A, S, z), window={size=2}, select=" + LESS.replace("LT", "GE") + ", scatter={add}", "{0, 30, 40, 0}"),
    ("sort_is_stable", "A = s32[5] constant({2, 1, 2, 1, 0})\ni = s32[5] iota(), iota_dimension=0\nr = (s32[5], s32[5]) sort(A, i), dimensions={0}, is_stable=true, to_apply=" + LESS.replace("r = ", "c = s32[] parameter(2)\nd = s32[] parameter(3)\nr = "), "({0, 1, 1, 2, 2}, {4, 1, 3, 0, 2})"),
    ("topk_ties_keep_order", "A = f32[5] constant({1, nan, 3, 3, -0})\nr = (f32[3], s32[3]) topk(A), k=3, largest=true", "({nan, 3, 3}, {1, 2, 3})"),
    ("topk_fnuz_nan_is_below_the_least_number", "A = f8e4m3fnuz[3] constant({-240, 1, nan})\nr = (f8e4m3fnuz[2], s32[2]) topk(A), k=2, largest=false", "({nan, -240}, {2, 0})"),
    ("reduce_sums_in_f32_beside_a_type_with_no_zero", "A = f16[3] constant({2048, 1, 1})\nB = f8e8m0fnu[3] constant({1, 4, 2})\nr = (f16[], f8e8m0fnu[]) reduce(A, B, f16[] constant(0), f8e8m0fnu[] constant(1)), dimensions={0}, to_apply={ a = f16[] parameter(0)\nb = f8e8m0fnu[] parameter(1)\nc = f16[] parameter(2)\nd = f8e8m0fnu[] parameter(3)\nr = tuple(add(a, c), maximum(b, d)) }", "(2050, 4)"),
    ("batch_norm_training", NORM + "r = (f32[2,2], f32[2], f32[2]) batch-norm-training(A, S, W), epsilon=0, feature_index=1", "({{-1, 0}, {3, 8}}, {2, 12}, {1, 4})"),
    ("batch_norm_inference", NORM + "r = f32[2,2] batch-norm-inference(A, S, S, U, W), epsilon=0, feature_index=1", "{{0, 0}, {4, 8}}", "eq"),
    ("batch_norm_grad", NORM + "r = (f32[2,2], f32[2], f32[2]) batch-norm-grad(A, S, U, W, A), epsilon=0, feature_index=1", "({{0, 0}, {0, 0}}, {2, 4}, {4, 24})", "eq"),
    ("dot_widens", "A = s8[2] constant({127, -128})\nr = s32[] dot(A, A), lhs_contracting_dims={0}, rhs_contracting_dims={0}", "32513"),
    ("dot_zero_times_infinity", "A = f32[2,1] constant({{0}, {1}})\nB = f32[1,1] constant({{inf}})\nr = f32[2,1] dot(A, B), lhs_contracting_dims={1}, rhs_contracting_dims={0}", "{{nan}, {inf}}"),
    ("shuffle_rotates_towards_the_start", M + "r = s32[2,3] shuffle(A), dimensions={1,0}, mode=rotate, shifts={1,-3}", "{{5, 6, 4}, {2, 3, 1}}"),
    ("dot_general_interleaved_blocks", "A = f32[4] constant({1, 2, 3, 4})\nS = f32[2] constant({10, 100})\nZ = f32[2] constant({0, 1})\nB = f32[4] constant({1, 1, 2, 1})\nr = f32[] dot-general(A, B, S, Z), lhs_contracting_dims={0}, rhs_contracting_dims={0}, block_scaling_config={lhs={scale_idx=2 zero_idx=3 strides=2 steps=1}}", "470"),
    ("dot_general_strided_sparsity", "A = f32[8] constant({1, 2, 3, 4, 5, 6, 7, 8})\nB = f32[2] constant({10, 100})\nI = s8[2] constant({1, 2})\nr = f32[] dot-general(A, B, I), lhs_contracting_dims={0}, rhs_contracting_dims={0}, sparsity_config={rhs={sparsity=1x4 dimension=0 stride=2 idx=2}}", "630"),
    ("scaled_dot_blocks", "A = bf16[1,4] constant({{1, 2, 3, 4}})\nS = f8e8m0fnu[1,2] constant({{2, 0.5}})\nr = f32[1,1] scaled-dot(A, A, S, S), lhs_contracting_dims={1}, rhs_contracting_dims={1}", "{{26.25}}"),
    ("ragged_dot_empty_group_and_leftover", "A = f32[3,1] constant({{1}, {2}, {3}})\nB = f32[3,1,1] constant({{{10}}, {{20}}, {{30}}})\nG = s32[3] constant({1, 0, 1})\nr = f32[3,1] ragged-dot(A, B, G), lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}", "{{10}, {60}, {0}}"),
    ("ragged_dot_masks_a_type_with_no_zero", "A = f8e8m0fnu[2] constant({2, 4})\nG = s32[2] constant({1, 1})\nr = f32[2] ragged-dot(A, A, G), lhs_contracting_dims={0}, rhs_contracting_dims={0}, lhs_ragged_dims={0}", "{4, 16}"),
    ("dot_masks_a_dynamic_type_with_no_zero", "A = f8e8m0fnu[2] constant({2, 4})\nN = s32[] constant(1)\nd = f8e8m0fnu[<=2] set-dimension-size(A, N), dimensions={0}\nr = f32[] dot(d, d), lhs_contracting_dims={0}, rhs_contracting_dims={0}", "4"),
    ("convolution_groups_reversed", "A = f32[1,2,3] constant({{{1, 2, 3}, {4, 5, 6}}})\nK = f32[2,1,2] constant({{{1, 10}}, {{2, 0}}})\nr = f32[1,2,2] convolution(A, K), window={size=2 rhs_reversal=1}, dim_labels=bf0_oi0->bf0, feature_group_count=2", "{{{12, 23}, {10, 12}}}"),
    ("cholesky_reads_one_triangle", "A = f32[2,2] constant({{4, nan}, {2, 10}})\nc = f32[2,2] cholesky(A), lower=true\nr = f32[1,2] slice(c), slice={[1:2], [0:2]}", "{{1, 3}}"),
    ("triangular_solve_right_transposed", "A = f32[2,2] constant({{2, 9}, {1, 4}})\nB = f32[1,2] constant({{6, 11}})\nr = f32[1,2] triangular-solve(A, B), lower=true, transpose_a=TRANSPOSE", "{{3, 2}}"),
    ("fft_real_and_back", "A = f32[4] constant({1, 2, 3, 4})\nf = c64[3] fft(A), fft_type=RFFT, fft_length={4}\nb = f32[4] fft(f), fft_type=IRFFT, fft_length={4}\nr = (c64[3], f32[4]) tuple(f, b)", "({(10, 0), (-2, 2), (-2, 0)}, {1, 2, 3, 4})", "abs:1e-5"),
    # The known answers for a zero key and counter, from the generators' authors (Salmon et al., 2011).
    ("rng_bit_generator_threefry", "A = u64[2] constant({0, 0})\nr = (u64[2], u32[2]) rng-bit-generator(A), algorithm=rng_three_fry", f"({{0, 1}}, {{{0x6B200159}, {0x99BA4EFE}}})"),
    ("rng_bit_generator_philox", "A = u64[3] constant({0, 0, 0})\nr = (u64[3], u32[4]) rng-bit-generator(A), algorithm=rng_philox", f"({{0, 1, 0}}, {{{0x6627E8D5}, {0xE169C58D}, {0xBC57AC4C}, {0x9B00DBD8}}})"),
    ("rng_excludes_its_upper_limit", "A = s32[] constant(3)\nB = s32[] constant(4)\nr = s32[4] rng(A, B), distribution=rng_uniform", "{3, 3, 3, 3}"),
    ("rng_get_and_update_state_advances", "a = u64[2] rng-get-and-update-state(), delta=5\nb = u64[2] rng-get-and-update-state(), delta=1\nr = u64[2] subtract(b, a)", "{5, 0}"),
    ("call_and_fusion", V + f"c = s32[5] call(A), to_apply={DOUBLE}\nr = s32[5] fusion(c), kind=kLoop, calls={NEGATE}", "{-2, -4, -6, -8, -10}"),
    ("map_two_operands", V + "r = s32[5] map(A, A), dimensions={0}, to_apply={multiply}", "{1, 4, 9, 16, 25}"),
    ("conditional_out_of_range_takes_last", V + f"I = s32[] constant(-1)\nr = s32[5] conditional(I, A, A), branch_computations={{{DOUBLE}, {NEGATE}}}", "{-1, -2, -3, -4, -5}"),
    ("while_swaps_its_state", "A = s32[] constant(0)\nB = s32[] constant(1)\nt = (s32[], s32[]) tuple(A, B)\nr = (s32[], s32[]) while(t), condition={ p = (s32[], s32[]) parameter(0)\na = s32[] get-tuple-element(p), index=0\nr = pred[] compare(a, s32[] constant(10)), direction=LT }, body={ p = (s32[], s32[]) parameter(0)\na = s32[] get-tuple-element(p), index=0\nb = s32[] get-tuple-element(p), index=1\nr = (s32[], s32[]) tuple(b, add(a, b)) }", "(13, 21)"),
    ("scan_reversed", V + ZERO + "r = (s32[5], s32[]) scan(A, z), dimensions={0}, num_carries=1, is_reverse=true, to_apply={ x = s32[] parameter(0)\nc = s32[] parameter(1)\nr = (s32[], s32[]) tuple(c, add(x, c)) }", "({14, 12, 9, 5, 0}, 15)"),
    ("scan_with_a_dynamic_body", M + "r = s32[2] scan(A), dimensions={0}, num_carries=0, to_apply={ x = s32[3] parameter(0)\nd = s32[<=3] set-dimension-size(x, s32[] constant(2)), dimensions={0}\nr = s32[] reduce(d, s32[] constant(0)), dimensions={0}, to_apply={add} }", "{3, 9}"),
    ("async_wrappers", V + f"s = ((s32[5]), s32[5], s32[]) async-start(A), calls={DOUBLE}\nu = ((s32[5]), s32[5], s32[]) async-update(s)\nd = s32[5] async-done(u)\nc = (s32[5], s32[5], u32[]) copy-start(d)\nr = s32[5] copy-done(c)", "{2, 4, 6, 8, 10}"),
    ("tokens_and_barriers", V + 't = token[] after-all()\no = token[] outfeed(A, t)\na = s32[5] add-dependency(A, o)\nb = s32[5] opt-barrier(a)\nr = s32[5] domain(b), domain={kind="sharding", entry={replicated}, exit={replicated}}', "{1, 2, 3, 4, 5}"),
    ("infeed_in_a_branch_not_taken", V + f"P = pred[] constant(true)\nr = s32[5] conditional(P, A, A), true_computation={DOUBLE}, false_computation={{ p = s32[5] parameter(0)\ni = (s32[5], token[]) infeed(after-all())\nr = s32[5] get-tuple-element(i), index=0 }}", "{2, 4, 6, 8, 10}"),
    ("dynamic_reshape_packs_real_elements", M + 'N = s32[] constant(2)\nd = s32[2,<=3] set-dimension-size(A, N), dimensions={1}\nn = s32[] get-dimension-size(d), dimensions={1}\nf = s32[<=6] dynamic-reshape(d, add(n, n))\nr = s32[<=6] reverse(f), dimensions={0}', "{5, 4, 2, 1}"),
    ("slice_to_dynamic_with_a_larger_bound", V + 'N = s32[] constant(3)\nr = s32[<=9] custom-call(A, N), custom_call_target="SliceToDynamic"', "{1, 2, 3}"),
    ("slice_to_dynamic_and_back", V + 'N = s32[] constant(3)\nd = s32[<=5] custom-call(A, N), custom_call_target="SliceToDynamic"\np = (s32[5], s32[]) custom-call(d), custom_call_target="PadToStatic"\nr = s32[] get-tuple-element(p), index=1', "3"),
]:
    case(*row)

D = "A = s32[3,1] constant({{1}, {2}, {4}})\n"
ROUTE = 'frontend_attributes={_xla_send_recv_source_target_pairs="{{0,2},{2,1}}"}'
for name, text, expected in [
    ("all_reduce_uneven_groups", "s = s32[1] all-reduce-start(A), replica_groups={{2,0},{1}}, to_apply={add}\nr = s32[1] all-reduce-done(s)", "{{5}, {2}, {5}}"),
    ("all_gather_unsorted_group", "s = (s32[1], s32[3]) all-gather-start(A), dimensions={0}, replica_groups={{2,0,1}}\nr = s32[3] all-gather-done(s)", "{{4, 1, 2}, {4, 1, 2}, {4, 1, 2}}"),
    ("collective_permute_untargeted_gets_zero", "s = (s32[1], s32[1]) collective-permute-start(A), source_target_pairs={{0,1},{2,2}}\nr = s32[1] collective-permute-done(s)", "{{0}, {1}, {4}}"),
    ("collective_reduce_to_first_listed", "r = s32[1] collective-reduce(A), replica_groups={{2,1}}, to_apply={add}", "{{0}, {0}, {6}}"),
    ("collective_reduce_to_a_dynamic_root", "n = s32[1] constant({2})\nr = s32[1] collective-reduce(A, n), replica_groups={{2,0,1}}, has_dynamic_root=true, to_apply={add}", "{{0}, {7}, {0}}"),
    ("collective_broadcast_from_a_dynamic_root", "n = s32[1] constant({1})\nr = s32[1] collective-broadcast(A, n), replica_groups={{2,1}}, has_dynamic_root=true", "{{0}, {2}, {2}}"),
    ("collective_broadcast_from_first_listed", "r = s32[1] collective-broadcast(A), replica_groups={{2,1}}", "{{0}, {4}, {4}}"),
    ("send_and_recv_beside_a_dynamic_shape", f"t = token[] after-all()\nv = (s32[1], u32[], token[]) recv(t), {ROUTE}\ns = (s32[1], u32[], token[]) send(s32[1] copy(A), t), {ROUTE}\nd = (s32[1], token[]) recv-done(v)\ne = token[] send-done(s)\nx = s32[1] get-tuple-element(d), index=0\nr = s32[<=1] set-dimension-size(x, s32[] constant(1)), dimensions={{0}}", "{{0}, {4}, {1}}"),
]:
    case(name, D + text, expected, devices=3)
