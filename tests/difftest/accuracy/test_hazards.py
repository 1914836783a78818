"""Programs whose result rests on a choice of the compiler, and healthy ones that look like them."""

import inspect

import numpy as np
import pytest

from hlocheck import difftest

jax = pytest.importorskip("jax")
jnp = jax.numpy

BF16, F16 = jnp.bfloat16, np.float16


def normal(*dims, dtype=np.float32, scale=1.0, seed=0):
    return (scale * np.random.default_rng(seed).standard_normal(dims)).astype(dtype)


def as_it_is(x):
    return x


def most_likely(x, pin=as_it_is):
    logits = pin(x * 1.3)
    return (logits == logits.max(-1, keepdims=True)).sum(-1)  # here


def widened_then_compared(x, w, pin=as_it_is):
    logits = pin(x @ w).astype(np.float32)
    top = logits.max(-1, keepdims=True)
    return jnp.where(logits >= top, logits, 0)  # here


def top_k_filter(x, pin=as_it_is):
    logits = pin(x / 0.7)
    least = jax.lax.top_k(logits, 4)[0][:, -1:]
    return jnp.where(logits < least, -jnp.inf, logits)  # here


def gradient_of_maximum(x, pin=as_it_is):
    def loss(x):
        scores = pin(jnp.tanh(x) * 3)
        return scores.max(-1).sum()  # here

    return jax.grad(loss)(x)


def attention(q, pin=as_it_is):
    scores = pin(q @ q.T / 5**0.5)
    return jax.nn.softmax(scores)  # here


def difference_of_squares(a, b, pin=as_it_is):
    return jnp.sqrt(pin(a * a) - pin(b * b))  # here


def low_part(x, pin=as_it_is):
    high = pin(x.astype(BF16))
    return x - high.astype(np.float32)  # here


def inside_a_loop(x, pin=as_it_is):
    return jax.lax.map(lambda rows: most_likely(rows, pin), x)


PINNED = {
    most_likely: ("excess precision", [normal(8, 32, dtype=F16)]),
    widened_then_compared: (
        "excess precision",
        [normal(16, 8, dtype=BF16), normal(8, 9, dtype=BF16)],
    ),
    top_k_filter: ("excess precision", [normal(16, 32, dtype=BF16)]),
    gradient_of_maximum: ("excess precision", [normal(16, 4, dtype=BF16, scale=0.5)]),
    attention: ("fused multiply-add", [normal(8, 32, scale=1e5)]),
    difference_of_squares: ("fused multiply-add", [normal(64), normal(64)]),
    low_part: ("excess precision", [normal(64)]),
    inside_a_loop: ("excess precision", [normal(3, 8, 32, dtype=BF16)]),
}


def marked_line(function):
    lines, first = inspect.getsourcelines(most_likely if function is inside_a_loop else function)
    return f"{__file__}:{first + next(n for n, x in enumerate(lines) if '# here' in x)} "


@pytest.mark.parametrize("function", PINNED, ids=lambda f: f.__name__)
def test_a_hazard_has_its_line_and_goes_when_the_advice_is_followed(function):
    kind, args = PINNED[function]
    found = difftest.numerics(jax.jit(function), *args)
    assert [x.kind for x in found.hazards] == [kind], found
    assert found.hazards[0].source.startswith(marked_line(function)), found
    pin = eval(f"lambda x: {found.hazards[0].remedy.partition('x = ')[2]}")
    pinned = difftest.numerics(jax.jit(lambda *args: function(*args, pin=pin)), *args)
    assert not pinned.hazards and not pinned.outputs[0].nans, pinned


def test_a_barrier_pins_a_value_unless_the_real_run_shows_otherwise():
    def with_barrier(function):
        return jax.jit(lambda *args: function(*args, pin=jax.lax.optimization_barrier))

    assert not difftest.numerics(with_barrier(most_likely), *PINNED[most_likely][1]).hazards
    function, args = with_barrier(attention), PINNED[attention][1]
    is_nan = bool(np.isnan(function(*args)).any())
    assert [x.occurs for x in difftest.numerics(function, *args).hazards] == [True] * is_nan


def entropy(x):
    p = jax.nn.softmax(x)  # here
    return -(p * jnp.log(p)).sum()


def cancelling_sum(x):
    return x.sum()  # here


def remaining_probability(x):
    total = x.sum(-1)  # here
    return jnp.sqrt(1 - total)


@pytest.mark.parametrize(
    ("function", "kind", "x"),
    [
        (entropy, "flushing", np.float32([0, 1, -95])),
        (cancelling_sum, "order of a sum", np.float32([1e8, 1, -1e8])),
        (remaining_probability, "order of a sum", np.full((2, 10), 0.1, np.float32)),
    ],
)
def test_flushing_and_the_order_of_a_sum(function, kind, x):
    found = difftest.numerics(jax.jit(function), x)
    assert [x.kind for x in found.hazards] == [kind], found
    assert found.hazards[0].source.startswith(marked_line(function))


def attention_step(x, w, bias):
    """The gradient of the keys' bias is rounding residue, which Adam's first step blows up."""

    def loss(w, bias):
        weights = jax.nn.softmax((x @ w) @ (x @ w.T + bias).T / 4)
        return (jnp.maximum(weights @ x, 0) ** 2).mean()

    gradients = jax.grad(loss, (0, 1))(w, bias)
    return gradients, [g / (jnp.abs(g) + 1e-8) for g in gradients]


def lorenz(x):
    def step(s, _):
        slope = jnp.stack([10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 2.7 * s[2]])
        return s + 0.02 * slope, None

    return jax.lax.scan(step, x, length=60)[0]


def step_arguments(dtype):
    return [normal(8, 16, dtype=dtype), normal(16, 16, dtype=dtype, scale=0.2), np.zeros(16, dtype)]


HEALTHY = {
    "f32 step": (attention_step, step_arguments(np.float32)),
    "bf16 step": (attention_step, step_arguments(BF16)),
    "near ties": (lambda x: (x * 0.3 + 9).argmax(-1), [normal(64, 16, dtype=BF16)]),
    "quantising": (lambda x: jnp.round(x / abs(x).max() * 127), [normal(64, dtype=BF16)]),
    "its own maximum": (lambda x: x == x.max(-1, keepdims=True), [normal(8, 9, dtype=BF16)]),
    "f32 maximum": (most_likely, [normal(8, 32)]),
    "mean of centred data": (lambda x: (x - x.mean()).mean(), [normal(4096)]),
    "residual": (lambda a, b: a @ jnp.linalg.solve(a, b) - b, [normal(8, 8), normal(8)]),
    "subnormal result": (jnp.exp, [np.float32([-95, -99])]),
    "chaos": (lorenz, [np.ones(3, BF16)]),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_has_no_hazard(name):
    function, args = HEALTHY[name]
    found = difftest.numerics(jax.jit(function), *args)
    assert not found.hazards, found
