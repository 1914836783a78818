"""Classic troubles, as people write them in JAX. Each marks the line that should be named."""

import inspect
from pathlib import Path

import numpy as np
import pytest

from hlocheck import difftest, ir

jax = pytest.importorskip("jax")
jnp = jax.numpy

BF16, F16 = jnp.bfloat16, np.float16


def normal(*dims, dtype=np.float32, mean=0.0, scale=1.0, seed=0):
    return (mean + scale * np.random.default_rng(seed).standard_normal(dims)).astype(dtype)


def unshifted_softmax(x):
    weights = jnp.exp(x)  # here
    return weights / weights.sum(-1, keepdims=True)


def norm_gradient(x):
    def length(x):
        squares = (x * x).sum(-1)
        return jnp.sqrt(squares).sum()  # here

    return jax.grad(length)(x)


def attention(q, k, v):
    scores = q @ k.T  # here
    weights = jax.nn.softmax(scores / 8)
    return weights @ v


def guarded_root_gradient(x):
    def loss(x):
        root = jnp.sqrt(x)  # here
        return jnp.where(x > 0, root, 0).sum()

    return jax.grad(loss)(x)


def wholly_masked_row(x, mask):
    masked = jnp.where(mask, x, -jnp.inf)
    return jax.nn.softmax(masked)  # here


def after_a_decoy(x):
    safe = jnp.where(x > 0, jnp.log(x), 0)
    ratio = safe / (x - 2)  # here
    return ratio * 2


def log_of_softmax(x):
    probabilities = jax.nn.softmax(x)  # lost
    return jnp.log(probabilities)  # here


def diverging(x):
    def trip(x, _):
        squared = x * x  # here
        return squared + 1, x

    return jax.lax.scan(trip, x, length=12)


def indefinite(a):
    factor = jnp.linalg.cholesky(a)  # here
    return factor @ factor.T


def rms_norm(x):
    squares = x * x  # here
    return x * jax.lax.rsqrt(squares.mean(-1, keepdims=True))


NOT_FINITE = {
    unshifted_softmax: [normal(4, 16, scale=60)],
    norm_gradient: [np.float32([[1, 2], [0, 0]])],
    attention: [normal(8, 64, dtype=F16, scale=80, seed=n) for n in range(3)],
    guarded_root_gradient: [np.float32([4, -1])],
    wholly_masked_row: [normal(2, 3), np.array([[1, 0, 1], [0, 0, 0]], bool)],
    after_a_decoy: [np.float32([-1, 0, 2, 3])],
    log_of_softmax: [np.float32([0, 200])],
    diverging: [np.float32([0.5, 2])],
    indefinite: [np.float32([[1, 2], [2, 1]])],
    rms_norm: [normal(4, 32, dtype=F16, scale=200)],
}


def one_pass_variance(x):
    mean = x.mean(-1)
    mean_square = (x * x).mean(-1)
    return mean_square - mean * mean  # here


def lost_update(w, gradient):
    step = 1e-4 * gradient
    return w - step  # here


def adam(w, m, v, gradient):
    m = 0.9 * m + 0.1 * gradient
    v = 0.99 * v + 0.01 * gradient * gradient
    step = 1e-4 * m / (jnp.sqrt(v) + 1e-8)
    w = w - step  # here
    return {"w": w, "m": m, "v": v}


def measured_update(w, gradient):
    new = w - 1e-4 * gradient  # here
    return new - w


def running_total(x):
    def trip(total, row):
        return total + row, None  # here

    return jax.lax.scan(trip, x[0], x)[0]


def narrow_sum(x):
    scaled = x * 1.5
    total = jax.lax.reduce(scaled, BF16(0), jax.lax.add, [0])  # here
    return total / 3


def tiny_gradient(x):
    product = x * x  # here
    return product.astype(np.float32) * 1e9


def one_minus_cosine(x):
    cosine = jnp.cos(x)
    difference = 1 - cosine  # here
    return difference / (x * x)


def routing(x, w, experts):
    scores = x @ w + 30
    chosen = scores.argmax(-1)  # here
    return experts[chosen]


def positions(frequencies):
    places = jnp.arange(4096).astype(BF16)  # here
    return jnp.sin(places.astype(np.float32)[:, None] * frequencies)


def harmless_cancellation(x, y):
    noise = (x * 1.01 - x) * 1e-6
    return noise.astype(np.float32) + (y * y).astype(BF16).astype(np.float32)  # here


UPDATED = [normal(256, dtype=BF16, mean=1, scale=0.1), normal(256, dtype=BF16, seed=1)]
LOSSES = {
    one_pass_variance: ("cancellation", [normal(16, 256, dtype=BF16, mean=100)]),
    lost_update: ("absorption", UPDATED),
    adam: ("absorption", [UPDATED[0], normal(256, dtype=BF16), UPDATED[0] * 2, UPDATED[1]]),
    measured_update: ("absorption", UPDATED),
    running_total: ("absorption", [normal(600, 4, dtype=BF16, mean=1, scale=0.1)]),
    narrow_sum: ("narrow sum", [normal(2048, 4, dtype=BF16, mean=1, scale=0.1)]),
    tiny_gradient: ("underflow", [normal(64, dtype=F16, scale=1e-4)]),
    one_minus_cosine: ("cancellation", [np.logspace(-4, 0, 64, dtype=np.float32)]),
    routing: ("flipped comparison", [normal(*d, dtype=BF16) for d in [(64, 2), (2, 8), (8, 4)]]),
    positions: ("rounding", [np.float32([0.01, 0.1])]),
    harmless_cancellation: ("rounding", [normal(64, dtype=BF16), normal(64)]),
    attention: ("overflow", NOT_FINITE[attention]),
    unshifted_softmax: ("overflow", NOT_FINITE[unshifted_softmax]),
    log_of_softmax: ("underflow", NOT_FINITE[log_of_softmax]),
}


def marked_line(function, *marks):
    lines, first = inspect.getsourcelines(function)
    found = (n for mark in (*marks, "# here") for n, x in enumerate(lines) if mark in x)
    return f"{__file__}:{first + next(found)} "


@pytest.mark.parametrize("function", NOT_FINITE, ids=lambda f: f.__name__)
def test_the_first_non_finite_value_is_traced_to_its_line(function):
    found = difftest.numerics(function, *NOT_FINITE[function])
    assert found.first_nonfinite.source.startswith(marked_line(function)), found


@pytest.mark.parametrize("function", LOSSES, ids=lambda f: f.__name__)
def test_the_worst_loss_has_its_line_and_kind(function):
    kind, args = LOSSES[function]
    # XLA:CPU keeps this sum in f32, so only the module as written loses it.
    program = ir.from_jax(function, *args) if function is narrow_sum else function
    found = difftest.numerics(program, *args)
    worst = found.losses[0]
    assert worst.kind == kind, found
    assert worst.source.startswith(marked_line(function, "# lost")), found
    assert function is harmless_cancellation or found.advice.after <= found.target < found.error


def test_an_origin_has_its_trip_its_operands_and_the_outputs_that_it_reaches():
    def grows(x):
        last, _ = diverging(x)
        return {"last": last, "untouched": x + 1}

    origin = difftest.numerics(grows, np.float32([0.5, 2])).first_nonfinite
    # 2, 5, 26, 677, 458330, 2.1e11, 4.4e22
    assert ([trip for _, trip in origin.trips], origin.index) == ([6], (1,))
    assert (origin.value, origin.operands) == ("inf", ("4.41279e+22",) * 2)
    assert origin.outputs == ("result['last']",)


def test_the_advice_holds_when_it_is_followed():
    x = LOSSES[one_pass_variance][1][0]
    advice = difftest.numerics(one_pass_variance, x).advice
    assert {kept.type for kept in advice.keep} == {"f32"}
    assert sorted(kept.opcode for kept in advice.keep) == ["convert"] * 2 + ["multiply"] * 2
    truth = np.float64(x).var(-1)
    followed = np.float64(jax.jit(one_pass_variance)(np.float32(x)).astype(BF16))
    error = np.linalg.norm(followed - truth) / np.linalg.norm(truth)
    assert advice.before > 10 and error / 2 < advice.after < 2 * error


@pytest.mark.parametrize("function", [one_pass_variance, running_total, lost_update])
def test_with_a_backend_the_table_is_of_what_that_computed(function):
    kind, args = LOSSES[function]
    found = difftest.numerics(function, *args, backend="xla")
    assert found.computed_by.startswith("xla") and found.losses[0].kind == kind
    assert found.losses[0].source.startswith(marked_line(function))


def test_a_function_is_explained_as_its_call_computes_it():
    def entropy(x):
        p = jax.nn.softmax(x)
        return -(p * jnp.log(p)).sum()  # here

    x = np.float32([0, 1, -95])
    assert difftest.numerics(ir.from_jax(entropy, x), x).first_nonfinite is None
    found = difftest.numerics(entropy, x)
    assert found.first_nonfinite.source.startswith(marked_line(entropy))
    assert found.losses[0].kind == "underflow" and found.advice.after < 1e-6
    rows = LOSSES[narrow_sum][1][0]
    truth, real = np.float64(rows).sum(0) / 2, np.float64(jax.jit(narrow_sum)(rows))
    error = np.linalg.norm(real - truth) / np.linalg.norm(truth)
    assert difftest.numerics(jax.jit(narrow_sum), rows).error == pytest.approx(error)


def test_the_outputs_are_the_calls_own_where_no_copy_can_show_its_values():
    mesh, spec = jax.make_mesh((1,), ("x",)), jax.sharding.PartitionSpec()
    function = jax.jit(jax.shard_map(jnp.log, mesh=mesh, in_specs=spec, out_specs=spec))
    found = difftest.numerics(function, np.float32([1e-40, 1]))
    assert found.first_nonfinite.opcode == "log" and found.outputs[0].infinities == 1


def test_a_nan_in_an_argument_is_blamed_only_where_it_is_the_cause():
    def step(scale, weights):
        is_best = weights == weights.max(-1, keepdims=True)
        return scale * is_best / is_best.sum(-1, keepdims=True)

    x = np.float32([[1, 2], [3, np.nan]])
    origin = difftest.numerics(step, np.float32(2), x).first_nonfinite
    assert (origin.opcode, origin.source, origin.index) == ("parameter", "weights", (1, 1))
    found = difftest.numerics(lambda padded: jnp.log(jnp.nansum(padded) - 7), x)
    assert found.first_nonfinite.opcode == "log"
    assert found.notes == ["the argument padded already holds a NaN"]


@jax.jit
def decay(v):
    return jax.lax.fori_loop(0, 50, lambda _, v: 0.999 * v, v)


def test_a_constant_that_rounds_shows_in_each_trip():
    v = np.ones(2, BF16)
    before = decay.lower(v).as_text()
    found = difftest.numerics(decay, v)
    expected = [0.999**-n - 1 for n in range(1, 51)]
    assert found.loops[0].errors == pytest.approx(expected, rel=1e-3)
    assert found.error == pytest.approx(1) and found.outputs[0].update_of
    worst = found.losses[0]
    assert (worst.kind, worst.constant) == ("rounded constant", "0.999 becomes 1 in bf16")
    assert "each of the 50 trips" in str(found) and "<polyline" in found.html()
    assert decay.lower(v).as_text() == before


def test_a_function_that_traces_differently_the_second_time_keeps_its_own_module():
    factors = [0.999]
    function = jax.jit(lambda v: factors[0] * v)
    function(v := np.ones(2, BF16))
    factors[0] = 0.3
    assert difftest.numerics(function, v).error == 0


def test_the_page_quotes_traced_code_and_shows_no_folder():
    page = difftest.numerics(log_of_softmax, *NOT_FINITE[log_of_softmax]).html()
    assert "return jnp.log(probabilities)" in page
    assert Path(__file__).name in page and str(Path(__file__).parent) not in page
