"""Checks a real model on its real weights: distilbert/distilgpt2, from Hugging Face.

pip install ".[xla]" huggingface_hub safetensors
python examples/distilgpt2.py [BACKEND] [FOLDER]

FOLDER holds model.safetensors and vocab.json. Without it, they are downloaded.
"""

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from hlocheck import difftest, ir, ref

HEADS = 12
# Each word is one token of the model's vocabulary.
TEXT = (
    "a compiler turns a program into faster code that should give the same answers and when it "
    "does not the hard part is to tell a real fault from the rounding that every order of a sum "
    "brings and then to find the one instruction that is to blame"
)


def load(folder=None):
    """The weights by name, and the text's tokens."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    def path(name):
        return str(Path(folder, name)) if folder else hf_hub_download("distilbert/distilgpt2", name)

    weights = {
        name.removeprefix("transformer."): x
        for name, x in load_file(path("model.safetensors")).items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))
    }
    vocabulary = json.loads(Path(path("vocab.json")).read_bytes())
    return weights, np.int32([vocabulary[f"Ġ{word}"] for word in TEXT.split()])


def gpt2(weights, tokens, epsilons=None):
    """`epsilons` gives some of the norms, by name, another epsilon than the model's."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        with jax.named_scope(name):
            epsilon = (epsilons or {}).get(name, 1e-5)
            standard = jax.nn.standardize(x.astype(jnp.float32), epsilon=epsilon).astype(x.dtype)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in range(sum(name.endswith("ln_1.bias") for name in weights)):
        projected = dense(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        q, k, v = (part.reshape(len(x), HEADS, -1) for part in jnp.split(projected, 3, -1))
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += dense(f"h.{layer}.attn.c_proj", attended)
        hidden = jax.nn.gelu(dense(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x)))
        x += dense(f"h.{layer}.mlp.c_proj", hidden)
    return {"logits": norm("ln_f", x) @ weights["wte.weight"].T}


def reference_seconds(weights, tokens):
    module, started = ir.from_jax(gpt2, weights, tokens), time.perf_counter()
    ref.run(module, *jax.tree.leaves((weights, tokens)))
    return time.perf_counter() - started


def main(backend="xla", folder=None):
    weights, tokens = load(folder)
    verdicts = []
    for dtype in (jnp.float32, jnp.bfloat16):
        typed = {name: x.astype(dtype) for name, x in weights.items()}
        once, started = min(reference_seconds(typed, tokens) for _ in range(2)), time.perf_counter()
        verdicts.append(difftest.check(gpt2, typed, tokens, backend=backend))
        took = time.perf_counter() - started
        print(f"{dtype.__name__}, {len(tokens)} tokens: {verdicts[-1]}")
        print(f"{took:.1f} s, or {took / once:.0f} times one run of the reference\n")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
