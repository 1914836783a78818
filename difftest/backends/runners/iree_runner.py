"""Runs StableHLO text on IREE's CPU backend."""

import functools
from importlib.metadata import version
from typing import Any

import iree.compiler  # pyright: ignore[reportMissingImports]
import iree.runtime  # pyright: ignore[reportMissingImports]
import numpy as np


def describe() -> str:
    return f"IREE {version('iree-base-compiler')}, llvm-cpu"


@functools.lru_cache(4)
def _compile(stablehlo: str, flags: tuple[str, ...]) -> Any:
    binary: Any = iree.compiler.compile_str(
        stablehlo,
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=[
            # By default, IREE computes f64 in f32.
            "--iree-input-demote-f64-to-f32=false",
            "--iree-llvmcpu-target-cpu=host",
            "--mlir-disable-threading",
            *flags,
        ],
    )
    return iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")


def run(stablehlo: str, device_args: list[list[Any]], flags: list[str]) -> list[list[Any]]:
    results = _compile(stablehlo, tuple(flags)).main(*device_args[0])
    results = results if isinstance(results, tuple | list) else [results]
    return [[np.array(result.to_host()) for result in results]]
