"""Launches Liger-Kernel's ops, forward and backward, at sizes that do not divide their blocks.

pip install --no-deps liger-kernel
hlocheck sanitize benchmarks/liger_kernels.py [OP...]
"""

import importlib
import sys

import torch

torch.manual_seed(0)


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype).requires_grad_()


def halves(*shape):
    return floats(*shape, dtype=torch.bfloat16)


def shares(*shape):
    return floats(*shape).softmax(-1)


def labels(count, classes):
    return torch.randint(classes, (count,), device="cuda")


def heads(count):
    return floats(2, 5, count, 24).transpose(1, 2)


OPS = {
    "rms_norm.RMSNorm": lambda: (halves(2, 5, 200), halves(200), 1e-6),
    "layer_norm.LayerNorm": lambda: (floats(7, 200), floats(200), floats(200), 1e-6),
    "group_norm.GroupNorm": lambda: (floats(2, 6, 50), floats(6), floats(6), 6, 3, 1e-6),
    "poly_norm.PolyNorm": lambda: (floats(7, 200), floats(3), floats()),
    "fused_add_rms_norm.FusedAddRMSNorm": lambda: (floats(7, 90), floats(7, 90), floats(90), 1e-6),
    "dyt.DyT": lambda: (floats(7, 200), floats(1), floats(200), floats(200)),
    "geglu.GELUMul": lambda: (halves(2, 3, 300), halves(2, 3, 300)),
    "swiglu.SiLUMul": lambda: (halves(2, 3, 300), halves(2, 3, 300)),
    "relu_squared.ReLUSquared": lambda: (floats(7, 200),),
    "softmax.Softmax": lambda: (floats(7, 200),),
    "sparsemax.Sparsemax": lambda: (floats(7, 200), -1),
    "cross_entropy.CrossEntropy": lambda: (floats(7, 333), labels(7, 333), None),
    "kl_div.KLDivLoss": lambda: (shares(7, 200).log(), shares(7, 200).detach()),
    "jsd.JSD": lambda: (shares(7, 200).log(), shares(7, 200).log().detach()),
    "tvd.TVDLoss": lambda: (shares(7, 200), shares(7, 200).detach()),
    "rope.Rope": lambda: (heads(6), heads(3), floats(1, 5, 24), floats(1, 5, 24)),
    "qwen2vl_mrope.Qwen2VLMRope": lambda: (heads(6), heads(3), *floats(2, 3, 2, 5, 24), [4, 4, 4]),
    "multi_token_attention.MultiTokenAttention": lambda: (floats(1, 2, 9, 9), floats(2, 2, 1, 1)),
    "fused_neighborhood_attention.FusedNeighborhoodAttention": lambda: [*halves(3, 1, 2, 20, 32)],
    "experimental.embedding.Embedding": lambda: (floats(50, 72), labels(13, 50)),
}

if __name__ == "__main__":
    for name, arguments in OPS.items():
        file, _, op = name.rpartition(".")
        if op in (sys.argv[1:] or [op]):
            module = importlib.import_module(f"liger_kernel.ops.{file}")
            results = getattr(module, f"Liger{op}Function").apply(*arguments())
            results = results if isinstance(results, tuple) else [results]
            results = [x for x in results if x is not None and x.requires_grad]
            torch.autograd.backward(results, [torch.randn_like(x) for x in results])
            print(op, "is finite:", all(x.isfinite().all() for x in results), flush=True)
