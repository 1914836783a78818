"""The calls of GPU libraries, against NumPy and against JAX's own derivatives."""

import json

import ml_dtypes
import numpy as np
import pytest
from support import normal

from hlocheck import difftest, gpu, ir, ref
from hlocheck.ir.library import with_definitions

F8 = ml_dtypes.float8_e4m3fn
PRODUCT = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}


def calling(target, results, operands, config=None, extra=""):
    shapes = [ir.Shape(ir.element_type(x.dtype), x.shape) for x in operands]
    lines = [f"p{n} = {shape} parameter({n})" for n, shape in enumerate(shapes)]
    config = config if isinstance(config, str) else json.dumps(config or {})
    names = ", ".join(f"p{n}" for n in range(len(operands)))
    lines.append(
        f'call = ({results}) custom-call({names}), custom_call_target="{target}", backend_config={config}{extra}'
    )
    return ir.parse("\n".join(lines))


def called(target, results, operands, config=None, extra=""):
    return ref.run(calling(target, results, operands, config, extra), *operands)


def gemm(**config):
    return {"gemm_backend_config": {"alpha_real": 1, "dot_dimension_numbers": PRODUCT, **config}}


def close(got, wanted, tolerance=2e-5):
    for ours, theirs in zip(got, wanted, strict=False):
        np.testing.assert_allclose(
            ours.astype(float), np.asarray(theirs, float), tolerance, tolerance
        )


X, W, C, BIAS = normal(4, 3), normal(3, 4, seed=1), normal(4, 4, seed=2), normal(4, seed=3)
ACTIVATIONS = {
    "RELU": lambda y: np.maximum(y, 0),
    "GELU": lambda y: y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))),
    "SILU": lambda y: y / (1 + np.exp(-y)),
}


@pytest.mark.parametrize(
    "epilogue",
    "DEFAULT BIAS RELU BIAS_RELU GELU GELU_AUX BIAS_GELU BIAS_GELU_AUX SILU BIAS_SILU".split(),
)
def test_every_epilogue(epilogue):
    operands, y = (
        [X, W, C, *[BIAS] * ("BIAS" in epilogue)],
        2 * X @ W - C + BIAS * ("BIAS" in epilogue),
    )
    results = "f32[4,4], " * (1 + ("AUX" in epilogue)) + "s8[9]"
    got = called(
        "__cublas$lt$matmul", results, operands, gemm(alpha_real=2, beta=-1, epilogue=epilogue)
    )
    activated = next((f(y) for name, f in ACTIVATIONS.items() if name in epilogue), y)
    close(got[:-1], [activated, y])


def test_a_bias_runs_along_the_minor_dimension():
    got = called("__cublas$lt$matmul", "f32[4,4]{0,1}", [X, W, BIAS], gemm(epilogue="BIAS"))
    close(got, [X @ W + BIAS[:, None]])


def test_a_bias_that_was_fused_across_a_slice_covers_only_the_first_columns():
    got = called("__cublas$lt$matmul", "f32[4,4]", [X, W, BIAS[:3]], gemm(epilogue="BIAS"))
    close([got[0][:, :3]], [(X @ W + BIAS)[:, :3]])
    assert np.isnan(got[0][:, 3]).all()


def test_an_older_dump_has_a_bare_config_in_a_string():
    config = json.dumps(json.dumps(gemm(beta=1)["gemm_backend_config"]))
    close(called("__cublas$gemm", "f32[4,4]", [X, W, C], config), [X @ W + C])


@pytest.mark.parametrize("is_old", [False, True])
def test_an_f8_product_is_scaled_and_saturates(is_old):
    x, w, (a, b, one, d) = X.astype(F8), W.astype(F8), map(np.asarray, np.float32([2, 4, 1, 64]))
    operands = [x, w, a, b, one, d, BIAS] if is_old else [x, w, a, b, BIAS, d]
    got = called(
        "__cublas$lt$matmul$f8",
        "f8e4m3fn[4,4], f32[]",
        operands,
        gemm(epilogue="BIAS", damax_output=True),
    )
    y = 8 * x.astype(float) @ w.astype(float) + BIAS
    assert np.abs(64 * y).max() > 448
    close(got, [np.clip(64 * y, -448, 448).astype(F8), np.abs(y).max()])


def test_rocms_grouped_and_block_scaled_products():
    ragged = {"dot_dimension_numbers": {**PRODUCT, "rhs_contracting_dimensions": ["1"]}}
    ragged |= {"lhs_ragged_dimensions": ["0"], "rhs_group_dimensions": ["0"]}
    config = {"grouped_gemm_backend_config": {**gemm(), "ragged_dot_dimension_numbers": ragged}}
    got = called(
        "__cublas$lt$groupedMatmul", "f32[4,4]", [X, np.stack([W, -W]), np.int32([1, 3])], config
    )
    close(got, [X @ W * [[1], [-1], [-1], [-1]]])
    got = called("__cublas$lt$matmul$mx", "f32[4,4]", [X, W, C[:, :1], C[:1]], gemm())
    close(got, [(X * C[:, :1]) @ (W * C[:1])])


def test_a_triangular_solve_and_a_cholesky_factor():
    a = C @ C.T + np.eye(4, dtype=np.float32)
    options = {"left_side": True, "lower": True, "transpose_a": "TRANSPOSE"}
    close(
        called("__cublas$triangularSolve", "f32[4,3], s8[0]", [a, X], options),
        [np.linalg.solve(np.tril(a).T, X)],
    )
    factor, _, info = called(
        "__cusolver$cholesky", "f32[2,4,4], f32[9], s32[2]", [np.stack([a, -a])], {"lower": True}
    )
    close([np.tril(factor[0])], [np.linalg.cholesky(a)])
    assert info.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("window", "groups"),
    [
        ("size=3x2 stride=2x1 pad=1_1x0_2", 1),
        ("size=3x2 stride=1x3 pad=-1_2x1_1 rhs_dilate=2x2", 2),
        ("size=3x2 pad=2_1x0_0 lhs_dilate=2x1 rhs_reversal=1x1", 4),
    ],
)
def test_the_backward_convolutions_are_the_adjoints_of_the_forward_one(window, groups):
    x, w = normal(2, 7, 8, 4), normal(8, 3, 2, 4 // groups, seed=1)
    extra = f", window={{{window}}}, dim_labels=b01f_o01i->b01f, feature_group_count={groups}"
    plain = ir.parse(f"y = convolution(f32[2,7,8,4] x, f32[8,3,2,{4 // groups}] w){extra}")
    y, config = ref.run(plain, x, w), {"cudnn_conv_backend_config": {"conv_result_scale": 1}}
    dy = normal(*y.shape, seed=2)

    def result(kind, like, *operands):
        return called(
            f"__cudnn$conv{kind}", f"f32{list(like.shape)}, u8[0]", operands, config, extra
        )[0]

    close([result("Forward", y, x, w)], [y])
    sums = (
        np.vdot(result("BackwardInput", x, dy, w), x),
        np.vdot(result("BackwardFilter", w, x, dy), w),
    )
    close(sums, [np.vdot(y, dy)] * 2, 1e-4)


POINTWISE = ", window={size=1}, dim_labels=b0f_0io->b0f"


@pytest.mark.parametrize(
    ("mode", "activation"),
    [
        ("kRelu6", lambda y: np.clip(y, 0, 6)),
        ("kElu", lambda y: np.where(y > 0, y, np.expm1(y))),
        ("kLeakyRelu", lambda y: np.where(y > 0, y, y / 4)),
    ],
)
def test_a_fused_convolution(mode, activation):
    config = {
        "conv_result_scale": 4,
        "side_input_scale": 2,
        "activation_mode": mode,
        "leakyrelu_alpha": 0.25,
    }
    got = called(
        "__cudnn$convBiasActivationForward",
        "f32[1,4,4], u8[0]",
        [X[None], W[None], BIAS, C[None]],
        config,
        POINTWISE,
    )
    close(got, [activation(4 * X @ W + 2 * C + BIAS)[None]])


def test_a_convolution_of_int8_in_vectors():
    x, w = (9 * normal(1, 8, 3)).astype(np.int8), (9 * normal(4, 8, seed=1)).astype(np.int8)
    operands = [x.reshape(1, 2, 4, 3).transpose(0, 1, 3, 2), w.reshape(4, 2, 1, 4)]
    extra = ", window={size=1}, dim_labels=bf0?_oi0?->bf0?"
    got, _ = called(
        "__cudnn$convForward", "s8[1,1,3,4], u8[0]", operands, {"conv_result_scale": 0.5}, extra
    )
    assert got[0, 0].T.tolist() == np.clip(np.rint(w.astype(int) @ x[0] / 2), -128, 127).tolist()


def test_a_convolution_graph():
    graph = "7:[f32]conv();8:[f32]invscale(7);9:[f32]add(8);3:[f32]relu(9);4:[f32]max(3,7);5:[f32]amax(8);"
    operands = [X[None], W[None], np.array(4, np.float32), C[None]]
    got = called(
        "__cudnn$convForwardGraph",
        "f32[1,4,4], f32[], u8[0]",
        operands,
        {"serialized_graph": graph},
        POINTWISE,
    )
    close(got, [np.maximum(np.maximum(X @ W / 4 + C, 0), X @ W)[None], np.abs(X @ W / 4).max()])


def test_layer_norm_and_its_gradient():
    jax = pytest.importorskip("jax")
    x, dy, scale, bias = (
        normal(3, 4, 2, 1),
        normal(3, 4, 2, 1, seed=1),
        normal(1, 4, 2, 1),
        normal(1, 4, 2, 1, seed=2),
    )
    y, pull = jax.vjp(
        lambda x, s, b: jax.nn.standardize(x, (1, 2), epsilon=0.1) * s + b, x, scale, bias
    )
    got, *statistics, _ = called(
        "__cudnn$norm",
        "f32[3,4,2,1], f32[3,1,1,1], f32[3,1,1,1], u8[0]",
        [x, scale, bias],
        {"epsilon": 0.1},
    )
    close([got], [y])
    close(
        called(
            "__cudnn$norm",
            "f32[3,4,2,1], f32[1,4,2,1], f32[1,4,2,1], u8[0]",
            [x, scale, dy, *statistics],
        ),
        pull(dy),
    )


def attention_config(**config):
    """For arrays in the order batch, position, head, feature."""
    summed = {
        "bmm1": 3,
        "bmm2": 1,
        "bmm1_grad_gemm1": 1,
        "bmm1_grad_gemm2": 1,
        "bmm2_grad_gemm1": 1,
        "bmm2_grad_gemm2": 3,
    }
    numbers = {
        f"{name}_dot_dimension_numbers": {
            **{f"{side}_batch_dimensions": ["0", "2"] for side in ("lhs", "rhs")},
            **{f"{side}_contracting_dimensions": [str(axis)] for side in ("lhs", "rhs")},
        }
        for name, axis in summed.items()
    }
    return {"cudnn_fmha_backend_config": {"fmha_scale": 0.5, **numbers, **config}}


Q, DY = normal(2, 5, 4, 3), normal(2, 5, 4, 3, seed=1)
K, V = normal(2, 5, 2, 3, seed=2), normal(2, 5, 2, 3, seed=3)


def test_attention_and_its_gradient():
    jax = pytest.importorskip("jax")
    bias, lengths = normal(1, 4, 5, 5), [np.int32([5, 3]), np.int32([4, 3])]
    options = {
        "query_seq_lengths": lengths[0],
        "key_value_seq_lengths": lengths[1],
        "local_window_size": (2, 0),
    }
    y, pull = jax.vjp(
        lambda *x: jax.nn.dot_product_attention(*x, scale=0.5, is_causal=True, **options),
        Q,
        K,
        V,
        bias,
    )
    config = attention_config(mask_type="PADDING_CAUSAL", sliding_window_length=3)
    target = "__cudnn$fmhaScaleBiasSoftmax"
    out, logs, _ = called(
        target, "f32[2,4,5,3], f32[2,4,5], u8[0]", [Q, K, V, bias, *lengths], config
    )
    close([out.swapaxes(1, 2)], [y])
    results = "f32[2,4,5,3], f32[2,2,5,3], f32[2,2,5,3], f32[1,4,5,5], u8[0]"
    *got, dbias, _ = called(
        f"{target}Backward", results, [Q, K, V, logs, DY, bias, np.asarray(y), *lengths], config
    )
    close([*(x.swapaxes(1, 2) for x in got), dbias], pull(DY))


def test_attention_in_f8_is_attention_between_its_scales():
    config, four, one = (
        attention_config(),
        np.full((1, 1, 1, 1), 4, np.float32),
        np.ones((1, 1, 1, 1), np.float32),
    )
    out, logs, _ = called(
        "__cudnn$fmhaSoftmax", "f32[2,4,5,3], f32[2,4,5], u8[0]", [Q, K, V], config
    )
    results = "f32[2,4,5,3], f32[1,1,1,1], f32[1,1,1,1], u8[0]"
    got = called(
        "__cudnn$fmhaSoftmaxF8",
        results,
        [Q / 4, K, V * 4, four, one, 1 / four, four, 1 / four, four],
        config,
    )
    close([got[0], got[2]], [4 * out, np.abs(out).max()])
    results, out = "f32[2,4,5,3], f32[2,2,5,3], f32[2,2,5,3]", out.swapaxes(1, 2)
    wanted = called(
        "__cudnn$fmhaSoftmaxBackward", f"{results}, u8[0]", [Q, K, V, logs, DY, out], config
    )
    operands = [Q, K / 4, V, out, DY, logs, one, four, *[one] * 6, four, one, one, one]
    got = called(
        "__cudnn$fmhaSoftmaxBackwardF8",
        results + ", f32[1,1,1,1]" * 4 + ", u8[0]",
        operands,
        config,
    )
    close(got, [4 * wanted[0], *wanted[1:3], *(np.abs(x).max() for x in wanted[:3])])


def test_cubs_sort_and_scan():
    keys, values = np.float32([[0, 2, -0.0, np.nan, 2]]), np.int32([[0, 1, 2, 3, 4]])
    for target, config in (
        ("__cub$DeviceRadixSort", {"descending": True}),
        ("xla.gpu.ext.cub_sort_pairs", "{descending = true, batch_size = 1 : i64}"),
    ):
        assert called(target, "f32[1,5], s32[1,5], u8[1]", [keys, values], config)[1].tolist() == [
            [3, 1, 4, 0, 2]
        ]
    config = "{vector_length = 1 : i64, row_length = 3 : i64, column_length = 4 : i64, kind = 1 : i32, is_reverse = false}"
    close(called("xla.gpu.ext.cub_scan", "f32[4,3], u8[1]", [X], config), [X.cumsum(1)])


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_what_jax_lowers_for_other_hardware_gives_the_cpus_values(platform):
    jax = pytest.importorskip("jax")
    from hlocheck.ir.readers.jax_bridge import from_lowered

    def f(a, x, key):
        linalg = jax.numpy.linalg
        factors = (
            linalg.eigh(a),
            linalg.qr(x),
            linalg.svd(x.T, full_matrices=False),
            linalg.cholesky(a),
        )
        return jax.tree.map(abs, factors), linalg.solve(a, x), jax.random.uniform(key, (3,))

    arguments = C @ C.T + np.eye(4, dtype=np.float32), X, np.uint32([1, 2])
    module = from_lowered(jax.jit(f).trace(*arguments).lower(lowering_platforms=(platform,)))
    assert "lapack" not in str(module)
    close(
        ref.run(module, *arguments),
        jax.tree.leaves(ref.run(ir.from_jax(f, *arguments), *arguments)),
        1e-3,
    )


@pytest.mark.parametrize("name", ["lgamma", "digamma"])
def test_the_definition_of_a_gamma_function_agrees_with_the_reference(name):
    x = np.concatenate(
        [9 * normal(200), np.float32([0, -0.0, 1, 2, -3, 1e30, 1e-30, np.inf, np.nan])]
    )
    module = calling(f"cpu_{name}_ffi", "f32[209]", [x])
    module = ir.parse(str(module).replace("(f32[209])", "f32[209]"))
    close([ref.run(with_definitions(module), x)], [ref.run(module, x)], 2e-7)


def test_tpu_code_splits_and_joins_values(device):
    module = ir.parse(
        """x = s64[2] parameter(0)
        low = u32[2] custom-call(x), custom_call_target="X64SplitLow"
        high = u32[2] custom-call(x), custom_call_target="X64SplitHigh"
        marked = u32[2] custom-call(high), custom_call_target="AssumeGatherIndicesInBound"
        turned = s64[2] custom-call(marked, low), custom_call_target="X64Combine"
        y = s64[4] custom-call(x, turned), custom_call_target="ConcatBitcast" """
    )
    x, wanted = np.int64([5, -(2**32)]), [5, -(2**32), 5 << 32, 2**32 - 1]
    assert (
        ref.run(module, x).tolist() == gpu.compile(module, device=device).run(x).tolist() == wanted
    )


def test_what_is_not_defined_is_named(device):
    with pytest.raises(ir.UnsupportedError, match=r"%call: .* with dropout"):
        called(
            "__cudnn$fmhaSoftmaxDropout",
            "f32[2,4,5,3], u8[0]",
            [Q, K, V],
            attention_config(dropout_rate=0.1),
        )
    with pytest.raises(
        ir.VerifyError, match="%call: its operands, result and backend_config do not suit"
    ):
        called("__cublas$lt$matmul", "f32[4,4]", [X, W], gemm(epilogue="BIAS"))
    with pytest.raises(ir.UnsupportedError, match="cublas"):
        gpu.compile(calling("__cublas$lt$matmul", "f32[4,4]", [X, W], gemm()), device=device)


def test_a_library_call_is_bounded_by_its_definition():
    module = calling("__cublas$lt$matmul", "f32[4,4]", [X, W, BIAS], gemm(epilogue="BIAS_GELU"))
    assert difftest.check(module, X, W, BIAS, backend="ref").verdict == "pass"
