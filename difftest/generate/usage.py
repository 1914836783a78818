"""What JAX and PyTorch programs are made of. A fault there hurts the most people."""

from ...ir.types import TYPES

COMMON_TYPES = {"f32": 8, "s32": 6, "pred": 1, "bf16": 2.5, "f16": 1.5, "u32": 2, "s8": 2, "u8": 2}
"""The common types, each with its weight."""
_WIDE_TYPES = {"f64": 3, "s64": 3, "u64": 2, "s16": 2, "u16": 1, "c64": 3, "c128": 1}
ALL_TYPES = COMMON_TYPES | _WIDE_TYPES
ALL_TYPES |= {name: 0.6 for name, t in TYPES.items() if t.is_array and name not in ALL_TYPES}
"""The weights in a module that may have rare types. The simplest type comes first."""

RARE_OPS = frozenset(
    """add-dependency after-all async-done async-start async-update batch-norm-grad
    batch-norm-inference batch-norm-training bitcast complex copy-done copy-start domain dot-general
    dynamic-reshape exp2 fft fma fusion get-dimension-size imag log2 map mulhi ragged-dot real rng
    rng-bit-generator scaled-dot scan set-dimension-size shuffle stochastic-convert""".split()
)
"""The ops that exported programs seldom have, or that need a rare type."""

RARE_SHARE = 0.15
"""The default share of modules that may have rare types and ops."""
