"""Small but deep networks in JAX, in which rounding noise is large enough to hide a fault."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from hlocheck import ir

_SIZES = [(8, 16, 2), (24, 32, 4), (48, 16, 7)]
"""The rows, the width and the number of layers."""


def _rms_norm(x):
    y = x.astype(np.float32)
    return (y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _layer_norm(x):
    y = x.astype(np.float32)
    return _rms_norm(y - y.mean(-1, keepdims=True)).astype(x.dtype)


def _attention(x, w, b):
    y = _rms_norm(x)
    scores = (y @ w) @ y.T / x.shape[-1] ** 0.5
    causal = jnp.where(jnp.tri(len(x), dtype=bool), scores, -1e4)
    return x + jax.nn.softmax(causal) @ (y + b)


_LAYERS = {
    "relu": lambda x, w, b: jax.nn.relu(x @ w * 1.4 + b),
    "tanh": lambda x, w, b: jnp.tanh(x @ w + b),
    "residual": lambda x, w, b: x + jnp.tanh(_rms_norm(x) @ w) + b,
    "gelu": lambda x, w, b: x + jax.nn.gelu(_layer_norm(x) @ w + b),
    "gated": lambda x, w, b: _rms_norm(x + jax.nn.silu(x @ w) * (x @ w.T + b)),
    "attention": _attention,
}


def _function(layer, mode):
    def forward(x, ws, bs):
        if mode == "scan":
            return jax.lax.scan(lambda x, wb: (layer(x, *wb), None), x, (ws, bs))[0]
        for w, b in zip(ws, bs, strict=True):
            x = layer(x, w, b)
        return x

    def loss(*args):
        return jnp.sin(forward(*args).astype(np.float32)).sum()

    def step(x, ws, bs):
        value, (of_ws, of_bs) = jax.value_and_grad(loss, (1, 2))(x, ws, bs)
        return value, ws - 0.1 * of_ws, of_bs

    return {"gradient": jax.grad(loss), "step": step}.get(mode, forward)


def _arguments(generator, dtype, rows, width, depth):
    scales = {(rows, width): 1, (depth, width, width): width**-0.5, (depth, width): 0.05}
    return [(generator.standard_normal(dims) * s).astype(dtype) for dims, s in scales.items()]


@cache
def _traced(layer, mode, dtype, size):
    args = _arguments(np.random.default_rng(0), dtype, *size)
    return ir.parse(str(ir.from_jax(_function(_LAYERS[layer], mode), *args)))


def draw_net(source, type_name):
    """Return a name, a module and its arguments."""
    layer = source.choice(list(_LAYERS))
    mode = source.choice(["forward", "forward", "scan", "gradient", "step"])
    is_costly = mode in ("gradient", "step") and layer not in ("relu", "tanh")
    size = source.choice(_SIZES[: 3 - is_costly - (is_costly and layer != "residual")])
    dtype = ir.element_type(type_name).dtype
    args = _arguments(np.random.default_rng(source.getrandbits(32)), dtype, *size)
    if source.random() < 0.2:  # A quiet row is where a norm of the whole array sees nothing.
        args[0][source.randrange(size[0])] *= dtype.type(0.01)
    name = f"{layer} {mode} {'x'.join(map(str, size))} {type_name}"
    return name, _traced(layer, mode, dtype, size), args
