"""How to call each public function of jax.lax, lax.linalg, jax.scipy.special and jax.random.

A recipe takes the function and `v`, whose fields are traced arrays.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class Values(NamedTuple):
    x: np.ndarray
    """Between 0.1 and 0.9, as is `y`."""
    y: np.ndarray
    i: np.ndarray
    """From 0 to 3, as is `j`."""
    j: np.ndarray
    m: np.ndarray
    """Symmetric and positive definite."""
    key: np.ndarray


def values():
    source = np.random.default_rng(0)
    x, y = source.uniform(0.1, 0.9, (2, 4, 4)).astype(np.float32)
    i, j = source.integers(0, 4, (2, 4, 4), np.int32)
    return Values(x, y, i, j, x @ x.T + np.diag(np.float32([1, 2, 3, 4])), np.uint32([1, 2]))


def table(*rows):
    return {name: recipe for names, recipe in rows for name in names.split()}


def per_device(recipe):
    def run(f, v):
        mesh = Mesh(np.array(jax.devices()[:4]), "d")
        body = functools.partial(recipe, f)
        return jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)(
            v.x
        )

    return run


def image(x):
    return x.reshape(1, 1, 4, 4)


def taps(v):
    return v.y[:2, :2].reshape(1, 1, 2, 2)


def magnitudes(results):
    """Factors are unique only up to their signs."""
    return jax.tree.map(jnp.abs, results)


def pooled(init, op):
    return lambda x: lax.reduce_window(x, init, op, (2, 2), (1, 2), "SAME")


def windows(_, v):
    pools = (
        pooled(-np.inf, lax.max),
        pooled(np.inf, lax.min),
        pooled(0.0, lax.add),
        pooled(1.0, lax.mul),
    )
    gradient = jax.grad(lambda x: pools[0](x).sum())(v.x)
    return [pool(v.x) for pool in pools], gradient, jax.jvp(pools[0], [v.x], [v.y])


def sharded(f, v):
    return f(v.x, NamedSharding(Mesh(np.array(jax.devices()[:4]), "d"), P("d")))


MATMUL = ((1,), (0,)), ((), ())
ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
SIZES = np.int32([1, 3])

ELEMENTWISE = table(
    (
        """abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos cosh
        cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p log2 log2p1
        logistic neg one_minus_square reciprocal round rsqrt sign sin sinh sinpi sqrt square stage
        stop_gradient tan tanh tanpi optimization_barrier""",
        lambda f, v: f(v.x),
    ),
    (
        """add atan2 atan2pi complex div eq ge gt igamma igamma_grad_a igammac le lt max min mul ne
        nextafter pow random_gamma_grad rem sub""",
        lambda f, v: f(v.x, v.y),
    ),
    ("acosh", lambda f, v: f(1 + v.x)),
    ("zeta", lambda f, v: f(2 + v.x, v.y)),
    ("polygamma", lambda f, v: f(np.float32(1), v.y)),
    ("betainc clamp fma fmuladd", lambda f, v: f(v.x, v.y, v.x.T)),
    ("bitwise_not clz population_count", lambda f, v: f(v.i)),
    (
        "bitwise_and bitwise_or bitwise_xor mulhi shift_left shift_right_arithmetic shift_right_logical",
        lambda f, v: f(v.i * -123456789, v.j + 9),
    ),
    ("conj real imag", lambda f, v: f(lax.complex(v.x, v.y))),
    ("bitcast_convert_type convert_element_type", lambda f, v: f(v.x * 64, np.int8)),
    ("integer_pow", lambda f, v: f(v.x, -3)),
    ("polynomial", lambda f, v: f(v.x, [1.0, -2.0, 0.5])),
    ("reduce_precision", lambda f, v: f(v.x, 5, 3)),
    ("select", lambda f, v: f(v.i > 1, v.x, v.y)),
    ("select_n", lambda f, v: f(v.i % 3, v.x, v.y, v.m)),
)

ARRAYS = table(
    ("approx_max_k approx_min_k top_k", lambda f, v: f(v.x, 2)),
    ("argmax argmin", lambda f, v: f(v.x, 1, np.int32)),
    ("batch_matmul dot broadcast_like", lambda f, v: f(v.x, v.y)),
    ("broadcast", lambda f, v: f(v.x, (2,))),
    ("broadcast_in_dim", lambda f, v: f(v.x, (4, 2, 4), (0, 2))),
    ("broadcast_to_rank index_in_dim", lambda f, v: f(v.x, 3)),
    ("broadcasted_iota", lambda f, v: f(np.int32, (2, 3), 1)),
    ("block_slice", lambda f, v: f(v.x, (2, 2), (v.i[0, 0] % 2, 1))),
    ("block_update", lambda f, v: f(v.x, v.y[:2, :2], (v.i[0, 0] % 2, 1))),
    ("collapse", lambda f, v: f(v.x, 0, 2)),
    ("concatenate stack", lambda f, v: f([v.x, v.y], 1)),
    (
        "conv conv_general_dilated",
        lambda f, v: f(image(v.x), taps(v), (2, 1), "SAME"),
    ),
    (
        "conv_with_general_padding",
        lambda f, v: f(image(v.x), taps(v), (1, 1), [(1, 0), (0, 2)], (2, 1), (1, 2)),
    ),
    (
        "conv_general_dilated_local",
        lambda f, v: f(image(v.x), v.y.reshape(1, 4, 2, 2), (2, 2), "VALID", (2, 2)),
    ),
    ("conv_general_dilated_patches", lambda f, v: f(image(v.x), (2, 2), (1, 1), "VALID")),
    ("conv_transpose", lambda f, v: f(v.x[None], v.y[None], (2,), "SAME")),
    ("cumlogsumexp cummax cummin cumprod cumsum sort unstack", lambda f, v: f(v.x, 1)),
    ("dot_general", lambda f, v: f(v.x, v.y, MATMUL)),
    (
        "scaled_dot",
        lambda f, v: f(
            v.x,
            v.y,
            lhs_scale=v.y[:, :2],
            rhs_scale=v.x[:2],
            dimension_numbers=MATMUL,
            preferred_element_type=np.float32,
        ),
    ),
    ("dynamic_index_in_dim", lambda f, v: f(v.x, v.i[0, 0])),
    ("dynamic_slice", lambda f, v: f(v.x, list(v.i[0, :2]), (2, 3))),
    ("dynamic_slice_in_dim", lambda f, v: f(v.x, v.i[0, 0], 2)),
    ("dynamic_update_slice", lambda f, v: f(v.x, v.y[:2], list(v.i[0, :2]))),
    (
        "dynamic_update_index_in_dim dynamic_update_slice_in_dim",
        lambda f, v: f(v.x, v.y[:1], v.i[0, 0], 0),
    ),
    ("empty", lambda f, v: f((4, 4), np.float32).at[:].set(v.x)),
    ("expand_dims rev", lambda f, v: f(v.x, (1,))),
    ("fft", lambda f, v: f(v.x, lax.FftType.RFFT, (4, 4))),
    ("full", lambda f, v: f((2,), v.x[0, 0])),
    ("full_like", lambda f, v: f(v.x, 3)),
    (
        "gather",
        lambda f, v: f(v.x, v.i[:, :1], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 3)),
    ),
    ("index_take", lambda f, v: f(v.x, [v.i[0]], [0])),
    ("iota", lambda f, v: f(np.float32, 3)),
    ("pad", lambda f, v: f(v.x, 0.5, [(1, -1, 1), (0, 2, 0)])),
    ("ragged_dot", lambda f, v: f(v.x, jnp.stack([v.y, v.m]), SIZES)),
    (
        "ragged_dot_general",
        lambda f, v: f(v.x, v.y, SIZES, lax.RaggedDotDimensionNumbers(MATMUL, [1], [])),
    ),
    ("reduce", lambda f, v: f(v.x, 1.0, lambda a, b: b * a, [0])),
    ("reduce_and reduce_or reduce_xor", lambda f, v: f(v.i, [0])),
    ("reduce_max reduce_min reduce_prod reduce_sum", lambda f, v: f(v.x, [0])),
    ("reduce_window", windows),
    ("reshape tile", lambda f, v: f(v.x, (2, 8))),
    (
        "rng_bit_generator",
        lambda f, v: f(jnp.tile(v.key, 2), (5,), algorithm=lax.RandomAlgorithm.RNG_PHILOX),
    ),
    ("rng_uniform", lambda f, v: jnp.floor(f(2.0, 3.0, (4,)))),
    ("scatter", lambda f, v: f(v.x, np.int32([[2], [0]]), v.y[:2], ROWS)),
    (
        "scatter_add scatter_max scatter_min scatter_mul scatter_sub",
        lambda f, v: f(v.x, v.i[:, :1], v.y, ROWS),
    ),
    ("scatter_apply", lambda f, v: f(v.x, v.i[:, :1], jnp.sin, ROWS, update_shape=(4, 4))),
    ("shape_as_value", lambda f, v: f((2, 3))),
    ("slice", lambda f, v: f(v.x, (0, 1), (4, 3), (2, 1))),
    ("slice_in_dim", lambda f, v: f(v.x, 1, 3)),
    ("sort_key_val", lambda f, v: f(v.i, v.x)),
    ("split", lambda f, v: f(v.x, [1, 3])),
    ("squeeze", lambda f, v: f(v.x[:1], [0])),
    ("transpose", lambda f, v: f(v.x, (1, 0))),
)

CONTROL = table(
    (
        "after_all create_token",
        lambda f, v: (lax.after_all(lax.create_token()), jnp.copy(jax.device_put(v.x)))[1],
    ),
    ("dce_sink", lambda f, v: (f(v.x), v.x)[1]),
    ("associative_scan", lambda f, v: f(jnp.add, v.x)),
    ("composite", lambda f, v: f(jnp.tanh, "my.tanh")(v.x)),
    ("cond", lambda f, v: f(v.i[0, 0] > 1, jnp.sin, jnp.cos, v.x)),
    ("custom_linear_solve", lambda f, v: f(lambda z: v.x * z, v.y, lambda _, z: z / v.x)),
    ("custom_root", lambda f, v: f(lambda z: z - v.x, v.y, lambda g, z: z - g(z), lambda _, z: z)),
    ("fori_loop", lambda f, v: f(0, 3, lambda n, z: z * v.y + n, v.x)),
    ("map", lambda f, v: f(jnp.cumsum, v.x)),
    ("nd_loop", lambda f, v: f((2, 2), lambda a, b, z: z * v.y + a - b, v.x)),
    ("platform_dependent", lambda f, v: f(v.x, cpu=jnp.sin, default=jnp.cos)),
    ("scan", lambda f, v: f(lambda c, z: (c + z, c * z), v.y[0], v.x)),
    ("switch", lambda f, v: f(v.i[0, 0], [jnp.sin, jnp.cos, jnp.exp], v.x)),
    ("while_loop", lambda f, v: f(lambda z: z.sum() < 99, lambda z: z * 2, v.x)),
)

COLLECTIVES = table(
    ("all_gather pmax pmean pmin psum", per_device(lambda f, x: f(x, "d"))),
    ("all_to_all", per_device(lambda f, x: f(x, "d", 1, 0))),
    ("axis_index axis_size", per_device(lambda f, x: x + f("d"))),
    ("pcast", per_device(lambda f, x: x + f(np.float32(1), "d", to="varying"))),
    ("ppermute", per_device(lambda f, x: f(x, "d", [(0, 1), (1, 3)]))),
    ("pshuffle", per_device(lambda f, x: f(x, "d", [2, 0, 3, 1]))),
    ("psum_scatter", per_device(lambda f, x: f(x, "d", scatter_dimension=1))),
    ("pswapaxes", per_device(lambda f, x: f(x, "d", 1))),
    ("with_sharding_constraint", sharded),
)

LINALG = table(
    ("cholesky lu hessenberg tridiagonal", lambda f, v: f(v.m)),
    ("eigh qr svd", lambda f, v: magnitudes(f(v.m))),
    ("eig", lambda f, v: jnp.sort(f(v.m)[0].real)),
    ("schur", lambda f, v: jnp.sort(jnp.diag(f(v.m)[0]))),
    ("qdwh", lambda f, v: f(v.m)[:2]),
    ("cholesky_update", lambda f, v: f(jnp.triu(v.m), v.x[0])),
    ("householder_product", lambda f, v: f(v.x, v.y[0])),
    ("lu_pivots_to_permutation", lambda f, v: f(v.i[0], 4)),
    ("ormqr", lambda f, v: [f(v.x, v.y[0], v.m), f(v.x, v.y[0], v.m, left=False, transpose=True)]),
    ("symmetric_product", lambda f, v: f(v.x, v.m, beta=0.5)),
    ("triangular_solve", lambda f, v: f(v.m, v.x)),
    (
        "tridiagonal_solve",
        lambda f, v: f(v.x[0].at[0].set(0), 2 + v.x[1], v.x[2].at[3].set(0), v.y),
    ),
)

SPECIAL = table(
    (
        """cosm1 dawsn digamma entr erf erfc erfcinv erfcx erfinv exp1 expi expit factorial fresnel gamma
        gammaln gammasgn i0 i0e i1 i1e log_ndtr log_softmax loggamma logit logsumexp ndtr ndtri sici softmax
        spence wofz""",
        lambda f, v: f(v.x[0]),
    ),
    (
        """beta betaln boxcox boxcox1p gammainc gammaincc gammainccinv gammaincinv kl_div owens_t poch
        rel_entr xlog1py xlogy""",
        lambda f, v: f(v.x[0], v.y[0]),
    ),
    ("bernoulli", lambda f, v: f(6)),
    ("bessel_jn", lambda f, v: f(4 + v.x[0], v=2, n_iter=15)),
    ("betainc betaincinv hyp1f1", lambda f, v: f(v.x[0], v.y[0], v.x[1])),
    ("comb", lambda f, v: f(v.i[0] + 4, v.j[0])),
    ("expn iv jn kn polygamma yn", lambda f, v: f(2, v.x[0])),
    ("hyp2f1", lambda f, v: f(v.x[0, 0], v.y[0, 0], 2.0, v.x[1, 0] / 2)),
    ("multigammaln", lambda f, v: f(2 + v.x[0], 3)),
    ("ndtri_exp", lambda f, v: f(-v.x[0])),
    ("sph_harm_y", lambda f, v: f(v.i[0], v.i[0] // 2, v.x[0], v.y[0], n_max=3)),
    ("zeta", lambda f, v: f(2 + v.x[0], v.y[0])),
)

RANDOM = table(
    (
        "bits cauchy exponential gumbel laplace logistic maxwell normal rademacher uniform",
        lambda f, v: f(v.key, (4,)),
    ),
    (
        """bernoulli categorical chisquare dirichlet gamma geometric loggamma lognormal pareto permutation
        rayleigh wald""",
        lambda f, v: f(v.key, v.x[0]),
    ),
    ("ball fold_in orthogonal split", lambda f, v: f(v.key, 3)),
    ("beta f", lambda f, v: f(v.key, 1 + v.x[0], 1 + v.y[0])),
    ("double_sided_maxwell weibull_min", lambda f, v: f(v.key, 1.0, 2.0, (4,))),
    ("binomial", lambda f, v: f(v.key, 40.0, v.x[0])),
    ("choice", lambda f, v: f(v.key, v.x[0], (2,), replace=False, p=v.y[0])),
    ("generalized_normal t", lambda f, v: f(v.key, 1.5, (4,))),
    ("multinomial", lambda f, v: f(v.key, 9.0, v.x[0] / v.x[0].sum())),
    ("multivariate_normal", lambda f, v: f(v.key, v.x[0], v.m)),
    ("poisson", lambda f, v: f(v.key, 20 * v.x[0])),
    ("randint", lambda f, v: f(v.key, (4,), -5, 100)),
    ("triangular", lambda f, v: f(v.key, 0.0, v.x[0], 1.0)),
    ("truncated_normal", lambda f, v: f(v.key, -1.0, v.x[0])),
    ("PRNGKey key", lambda f, v: jax.random.key_data(f(v.i[0, 0]))),
    ("clone key_data wrap_key_data", lambda f, v: jax.random.key_data(f(v.key))),
)

GROUPS = {
    "elementwise": (lax, ELEMENTWISE),
    "arrays": (lax, ARRAYS),
    "control": (lax, CONTROL),
    "collectives": (lax, COLLECTIVES),
    "linalg": (lax.linalg, LINALG),
    "special": (jax.scipy.special, SPECIAL),
    "random": (jax.random, RANDOM),
}

REASONS = table(
    (
        """broadcast_shapes conv_dimension_numbers conv_general_permutations conv_general_shape_tuple
        conv_shape_tuple conv_transpose_shape_tuple dtype padtype_to_pads reduce_window_shape_tuple key_dtype
        key_impl""",
        "it computes on shapes and types, and adds no op",
    ),
    ("ConvGeneralDilatedDimensionNumbers DotDimensionNumbers PrecisionLike Key", "it is a type"),
    (
        "pbroadcast precv psend psum_scatter_start ragged_all_to_all ragged_all_to_all_p",
        "XLA:CPU cannot run it, so there is nothing to compare; the corpus has its opcode",
    ),
    ("dot_general_ext", "XLA:CPU cannot run it; a test of its own holds it to NumPy"),
    ("stage_p", "it leaves no equation once it is traced"),
    ("eq_to_p le_to_p lt_to_p select_and_scatter_p", "only other lowerings bind it"),
)
