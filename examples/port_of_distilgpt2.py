"""Compares the JAX port in distilgpt2.py with the PyTorch original, from Hugging Face.

pip install ".[torch]" torch transformers
python examples/port_of_distilgpt2.py

The port passes. With a wrong epsilon in one norm it fails, and the verdict names that layer.
"""

import sys

import jax
from distilgpt2 import gpt2, load
from transformers import AutoModelForCausalLM

from hlocheck import difftest

WRONG_NORM = "h.3.ln_2"


def main():
    weights, tokens = load()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()

    def original(_, tokens):
        return {"logits": model(tokens[None], use_cache=False).logits[0]}

    right = difftest.compare(jax.jit(gpt2), original, weights, tokens[:8])
    print(f"the port: {right}\n")
    faulty = jax.jit(lambda weights, tokens: gpt2(weights, tokens, {WRONG_NORM: 1e-6}))
    wrong = difftest.compare(faulty, original, weights, tokens[:8])
    print(f"the port with an epsilon of 1e-6 in {WRONG_NORM}: {wrong}")
    return not (right and wrong.verdict == "fail" and WRONG_NORM in wrong.plain_source)


if __name__ == "__main__":
    sys.exit(main())
