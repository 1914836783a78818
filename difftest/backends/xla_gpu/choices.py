"""Draws XLA's own choices, so that a campaign reaches more than its defaults."""

import random
from collections.abc import Collection
from typing import Any

from .autotuning import CANDIDATES
from .targets import CARDS

_TILE_SIDES = (16, 32, 64, 128)
"""The autotuner tries a K as small as 16 for every type, 8-bit factors included."""
TRITON = {"triton_warps": (2, 4, 8), "triton_stages": (1, 2, 3, 4), "triton_tma": (False, True)}
_FLAGS: dict[str, tuple[Any, ...]] = {
    # Each keeps a module's meaning, and is one that people set.
    "xla_allow_excess_precision": (False,),
    "xla_gpu_enable_triton_gemm": (False,),
    "xla_gpu_gemm_rewrite_size_threshold": (0, 1 << 30),
    "xla_gpu_deterministic_ops": (True,),
    "xla_gpu_enable_scatter_determinism_expander": (True,),
    "xla_gpu_enable_dynamic_slice_fusion": (True, False),
    "xla_gpu_enable_latency_hiding_scheduler": (True,),
    "xla_gpu_enable_while_loop_double_buffering": (True,),
    "xla_gpu_copy_insertion_use_region_analysis": (True,),
    "xla_gpu_experimental_disable_binary_libraries": (True,),
    "xla_gpu_experimental_enable_triton_heroless_priority_fusion": (True,),
    "xla_gpu_unsupported_enable_triton_multi_output_fusion": (True,),
    "xla_gpu_force_conv_nchw": (True,),
}
_FLAGS_FOR_SEVERAL: dict[str, tuple[Any, ...]] = {
    "xla_gpu_all_reduce_combine_threshold_bytes": (0,),
    "xla_gpu_unsupported_use_all_reduce_one_shot_kernel": (True, False),
    "xla_gpu_unsupported_enable_ragged_all_to_all_decomposer": (True,),
    "xla_gpu_collective_permute_decomposer_threshold": (0,),
}


def draw_options(
    source: random.Random, devices: int, wanted: Collection[str], known_flags: Collection[str]
) -> dict[str, Any]:
    flags = _FLAGS | (_FLAGS_FOR_SEVERAL if devices > 1 else {})
    choices = {name: values for name, values in flags.items() if name in known_flags}
    share = source.choice([0, 0.1, 0.3])
    options = {
        name: source.choice(values) for name, values in choices.items() if source.random() < share
    }
    options["target"] = source.choices(list(CARDS), [2, 1, 4, 2, 2])[0]
    # A candidate is always named, so that no check goes on to the other ones.
    if source.random() < 0.15:
        options["triton_tile"] = "x".join(str(source.choice(_TILE_SIDES)) for _ in "mnk")
        options |= {name: source.choice(values) for name, values in TRITON.items()}
    else:
        options["candidate"] = source.choices(CANDIDATES, [3, 4, 2, 3, 2, 4])[0]
    if source.random() < 0.3:
        options["simulator_approximation_seed"] = source.getrandbits(16)
    if source.random() < 0.1:
        options["discarded_reads"] = "fail"
    choices |= {**TRITON, "target": tuple(CARDS), "candidate": CANDIDATES}
    kept = {k: v for k, values in choices.items() for v in values if f"{k}={v}" in wanted}
    # A tile and a candidate exclude each other, and the one that is wanted wins.
    rival = "triton_" if "candidate" in kept else "candidate" if kept.keys() & TRITON else None
    return {k: v for k, v in (options | kept).items() if not (rival and k.startswith(rival))}
