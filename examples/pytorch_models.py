"""Checks three models from Hugging Face as they are: PyTorch's own call, and its export on XLA.

pip install ".[torch]" torch transformers
python examples/pytorch_models.py [MODEL ...]
"""

import sys
import time

import torch
import transformers

from hlocheck import difftest

torch.manual_seed(0)
TOKENS = torch.randint(1000, (1, 8))
MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", {"input_ids": TOKENS}),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        {"pixel_values": torch.randn(1, 3, 64, 64)},
    ),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        {"input_ids": TOKENS, "decoder_input_ids": TOKENS[:, :4]},
    ),
}


def main(names):
    transformers.logging.disable_progress_bar()
    verdicts = []
    for name in names or MODELS:
        kind, inputs = MODELS[name]
        model = getattr(transformers, kind).from_pretrained(name).eval()
        for backend in None, "xla":
            started = time.process_time()
            verdicts.append(difftest.check(model, kwargs=inputs, backend=backend))
            print(f"{name}: {verdicts[-1]}\n{time.process_time() - started:.0f} CPU seconds\n")
        if name == "distilbert/distilgpt2":
            print(difftest.numerics(model.bfloat16(), kwargs={**inputs, "use_cache": False}), "\n")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
