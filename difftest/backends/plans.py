"""Draws the GPU compiler's options, so that small modules reach every emitter and strategy."""

import random
from collections.abc import Collection
from typing import Any

from ...gpu.options import CHOICES
from ...gpu.passes import OPTIONAL_PASSES

_REPLICATED = ("all_reduce", "ragged", "barrier")


def draw_options(
    source: random.Random, devices: int, wanted: Collection[str] = ()
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    share = source.choice([0, 0.3, 0.6])
    for name, choices in CHOICES.items():
        if source.random() < (0.6 * (devices > 1) if name in _REPLICATED else share):
            options[name] = source.choice(choices)
    # Without fusion a module has many times the kernels to compile.
    odds = {name: share / (12 if name == "fusion" else 4) for name in OPTIONAL_PASSES}
    if disabled := [name for name in odds if source.random() < odds[name]]:
        options["disable"] = ",".join(disabled)
    if source.random() < share / 3:
        options["deterministic"] = True
    if source.random() < share / 2:
        options["tf32"] = True
    if source.random() < share:
        options["fp8"] = True
    # Few products are large enough for the cost model to give them to warpgroups.
    if source.random() < share * 2 / 3:
        options.setdefault("matmul", "warpgroup")
    if devices > 1:
        options["simulator_seed"] = source.getrandbits(16)
        rare = {
            "host_size": source.choice([1, 2, 2, 4]),
            "simulator_peer_access": False,
            "simulator_nccl_version": source.choice([0, 2708]),
        }
        options |= {
            name: value
            for name, value in rare.items()
            if source.random() < (0.4 if name == "host_size" else 0.15)
        }
    if source.random() < 0.3:
        options["simulator_approximation_seed"] = source.getrandbits(16)
    return options | {k: v for k, values in CHOICES.items() for v in values if f"{k}={v}" in wanted}
