"""Compares the GPU kernels that ship with JAX with plain functions, on `xla-gpu`.

python benchmarks/jax_kernels.py [NAME...]
"""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np

from hlocheck import difftest


def normal(dtype, *shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def plain_attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def plain_rms_norm(x, weight, bias):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight + bias


def plain_layer_norm(x, weight, bias):
    return plain_rms_norm(x - x.mean(-1, keepdims=True), weight, bias)


HEADS = [x / 2 for x in normal(np.float16, *[(1, 256, 1, 64)] * 3)]
FACTORS = normal(np.float16, (128, 256), (256, 128))
FEATURES = normal(np.float32, (1, 8, 200), 200, 200)
KERNELS = {
    "attention": (lambda m, *xs: m.mha(*xs, None, causal=True), plain_attention, HEADS),
    "layer_norm": (lambda m, *xs: m.layer_norm(*xs), plain_layer_norm, FEATURES),
    "rms_norm": (lambda m, *xs: m.rms_norm(*xs), plain_rms_norm, FEATURES),
    "softmax": (lambda m, x: m.softmax(x), jax.nn.softmax, FEATURES[:1]),
    "attention_mgpu": (
        lambda m, *xs: m.attention(*xs, m.TuningConfig(64, 64, 2, causal=True)),
        plain_attention,
        HEADS,
    ),
    "hopper_matmul_mgpu": (
        lambda m, a, b: m.matmul(a, b, None, m.TuningConfig(64, 64, 64, 2)),
        jnp.matmul,
        FACTORS,
    ),
    "blackwell_matmul_mgpu": (
        lambda m, a, b: m.matmul_kernel(a, b, m.TuningConfig(128, 128, 64, 2, False)),
        jnp.matmul,
        FACTORS,
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or KERNELS:
        try:
            module = importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")
        except ImportError:
            print(f"{name}: this version of JAX does not have it")
            continue
        kernel, plain, args = KERNELS[name]
        target = "B200" if "blackwell" in name else "H100"
        candidate = lambda *xs, kernel=kernel, module=module: kernel(module, *xs)  # noqa: E731
        verdict = difftest.compare(candidate, plain, *args, backend="xla-gpu", target=target)
        print(f"{name}: {verdict}\n", flush=True)
