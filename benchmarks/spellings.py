"""Other shapes and spellings of the bundled workloads, as JAX lowers them.

    python benchmarks/spellings.py FOLDER
    hlocheck bench FOLDER/*.hlo --xla-plans benchmarks/spellings.json

XLA:GPU's plans there are for the very text that jax 0.10.2 writes.
"""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax, nn

from hlocheck.ir.readers.jax_bridge import from_stablehlo
from hlocheck.ir.scanner import parse_shape

attend, attend_causally = (
    nn.dot_product_attention,
    partial(nn.dot_product_attention, is_causal=True),
)


def capped_attention(q, k, v):
    scores = jnp.tanh(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 240) * 30
    return jnp.einsum("bhqk,bhkd->bhqd", nn.softmax(scores), v)


def attention_by_logsumexp(q, k, v):
    scores = (q @ k.T).astype("float32")
    return jnp.exp(scores - nn.logsumexp(scores, -1, keepdims=True)).astype(q.dtype) @ v


def attention_with_keys_first(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bkqh", q, k).astype("float32")
    return jnp.einsum("bkqh,bkhd->bqhd", nn.softmax(scores, 1).astype(q.dtype), v)


def layer_norm(x, scale, bias):
    wide = x.astype("float32")
    mean = wide.mean(-1, keepdims=True)
    variance = jnp.maximum(0, (wide * wide).mean(-1, keepdims=True) - mean * mean)
    return ((wide - mean) * lax.rsqrt(variance + 1e-6) * scale + bias).astype(x.dtype)


def two_pass_layer_norm(x, scale, bias):
    deviation = jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - x.mean(-1, keepdims=True)) / deviation * scale + bias


def rms_norm(x, scale):
    square = jnp.square(x.astype("float32")).mean(-1, keepdims=True)
    return (x * lax.rsqrt(square + 1e-6)).astype(x.dtype) * (1 + scale)


def group_norm(x, scale):
    groups, axes = x.reshape(*x.shape[:3], -1, 8), (1, 2, 4)
    centred = groups - groups.mean(axes, keepdims=True)
    return (centred * lax.rsqrt(groups.var(axes, keepdims=True) + 1e-5)).reshape(x.shape) * scale


def backward(function):
    return lambda *args: jax.vjp(function, *args[:-1])[1](args[-1])


def loss_by_logsumexp(logits, labels):
    picked = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (nn.logsumexp(logits, -1) - picked).mean()


def loss_by_one_hot(logits, labels):
    one_hot = nn.one_hot(labels, logits.shape[-1])
    return -(one_hot * nn.log_softmax(logits.astype("float32"))).sum(-1).mean()


def loss_by_indexing(logits, labels):
    return -nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()


def quantised_matmul(x, weights, scale):
    return (lax.dot(x, weights, preferred_element_type="int32") * scale).astype("bfloat16")


def clipped_adamw(step, *arrays):
    """Each weight comes with its gradient and its two moments."""
    length = jnp.sqrt(sum((gradient * gradient).sum() for gradient in arrays[1::4]))
    updated = []
    for weight, gradient, mean, square in zip(*(arrays[n::4] for n in range(4)), strict=True):
        clipped = gradient * jnp.minimum(1, 1 / length)
        new_mean, new_square = 0.9 * mean + 0.1 * clipped, 0.99 * square + 0.01 * clipped**2
        change = new_mean / (1 - 0.9**step) / (jnp.sqrt(new_square / (1 - 0.99**step)) + 1e-8)
        updated += [weight - 1e-3 * (change + 0.1 * weight), new_mean, new_square]
    return updated


_WEIGHTS = "f32[1024,4096] f32[4096] f32[4096,1024] f32[1024] f32[32000,1024]".split()
WORKLOADS = {
    "attention": (attend, "bf16[4,2048,16,64] " * 3),
    "attention_causal": (attend_causally, "bf16[4,2048,16,128] " * 3),
    "attention_grouped": (attend_causally, "bf16[2,1024,32,128] " + "bf16[2,1024,8,128] " * 2),
    "attention_odd": (attend, "f32[8,577,12,80] " * 3),
    "attention_biased": (attend, "bf16[8,1024,12,64] " * 3 + "bf16[1,12,1024,1024]"),
    "attention_decoding": (attend, "bf16[32,1,32,128] " + "bf16[32,4096,32,128] " * 2),
    "attention_wide": (attend, "bf16[2,2048,8,256] " * 3),
    "attention_capped": (capped_attention, "bf16[4,16,2048,64] " * 3),
    "attention_logsumexp": (attention_by_logsumexp, "bf16[8192,64] " * 3),
    "attention_keys_first": (attention_with_keys_first, "bf16[4,1024,16,64] " * 3),
    "layer_norm": (layer_norm, "bf16[16,2048,1280] f32[1280] f32[1280]"),
    "layer_norm_two_pass": (two_pass_layer_norm, "f32[8191,1001] f32[1001] f32[1001]"),
    "layer_norm_long": (nn.standardize, "f32[64,262144]"),
    "layer_norm_backward": (
        backward(layer_norm),
        "bf16[8192,4096] f32[4096] f32[4096] bf16[8192,4096]",
    ),
    "rms_norm": (
        lambda x, y, s: (x + y, rms_norm(x + y, s)),
        "bf16[4,2048,5120] " * 2 + "bf16[5120]",
    ),
    "rms_norm_backward": (backward(rms_norm), "bf16[8192,4096] bf16[4096] bf16[8192,4096]"),
    "group_norm": (group_norm, "f32[32,64,64,256] f32[256]"),
    "softmax_columns": (partial(nn.softmax, axis=0), "f32[4096,8192]"),
    "softmax_long": (nn.softmax, "f32[256,262144]"),
    "softmax_short": (nn.softmax, "f32[2097152,10]"),
    "softmax_log": (nn.log_softmax, "bf16[8,1024,32000]"),
    "softmax_backward": (backward(nn.softmax), "f32[8192,4096] " * 2),
    "loss_logsumexp": (loss_by_logsumexp, "f32[4096,50257] s32[4096]"),
    "loss_logsumexp_gradient": (jax.value_and_grad(loss_by_logsumexp), "f32[4096,50257] s32[4096]"),
    "loss_one_hot": (loss_by_one_hot, "bf16[8,512,32000] s32[8,512]"),
    "loss_one_hot_gradient": (jax.value_and_grad(loss_by_one_hot), "bf16[8,512,32000] s32[8,512]"),
    "loss_indexing": (loss_by_indexing, "f32[4096,32000] s32[4096]"),
    "gelu_erf": (lambda x, b: nn.gelu(x + b, approximate=False), "bf16[8191,3073] bf16[3073]"),
    "matmul_gated": (
        lambda x, a, b: nn.silu(x @ a) * (x @ b),
        "bf16[4096,4096] " + "bf16[4096,11008] " * 2,
    ),
    "matmul_transposed": (
        lambda x, w, b, y: nn.relu(x @ w.T + b) + y,
        "f16[16,512,1024] f16[4096,1024] f16[4096] f16[16,512,4096]",
    ),
    "matmul_quantised": (quantised_matmul, "s8[4096,4096] s8[4096,4096] f32[4096]"),
    "matmul_dequantised": (lambda x, w, s: x @ (w * s), "bf16[16,4096] s8[4096,14336] bf16[14336]"),
    "adamw_clipped": (clipped_adamw, "f32[] " + "".join(f"{shape} " * 4 for shape in _WEIGHTS)),
    "transpose_batched": (lambda x: x.transpose(0, 2, 1) * 2, "bf16[64,1023,513]"),
    "sum_all": (jnp.sum, "f32[8192,8192]"),
    "sum_middle": (partial(jnp.sum, axis=1), "f32[64,4096,256]"),
    "sum_narrow_columns": (partial(jnp.sum, axis=0), "f32[1048576,64]"),
    "batch_statistics": (
        lambda x: (x.mean((0, 1, 2)), (x * x).mean((0, 1, 2))),
        "f32[64,56,56,256]",
    ),
    "argmax": (partial(jnp.argmax, axis=-1), "f32[1024,50257]"),
}


def lowered(name, resize=lambda size: size):
    function, shapes = WORKLOADS[name]
    arguments = [
        jax.ShapeDtypeStruct(tuple(map(resize, shape.dims)), shape.type.dtype)
        for shape in map(parse_shape, shapes.split())
    ]
    # Without debug information, which would tie the text to this file's path.
    return from_stablehlo(jax.jit(function).lower(*arguments).as_text(), name)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in WORKLOADS:
        (folder / f"{name}.hlo").write_text(str(lowered(name)), encoding="utf-8")
