"""Compiles CUDA C++ with NVRTC, which needs no GPU."""

import importlib
import re
from functools import cache
from typing import Any

from ...ir import ExecutionError, InputError, UnsupportedError
from ..devices.base import Binary
from .cache import cached

_FLAGS = [
    "--std=c++17",
    "--device-as-default-execution-space",
    "--minimal",
    "--disable-warnings",
    # Each op rounds as HLO says; kernels ask for fma where they mean it.
    "--fmad=false",
    "--ptxas-options=-v",
]


class CompileError(ExecutionError):
    """NVRTC refused a kernel."""


def resources(binary: Binary) -> dict[str, tuple[int, int]]:
    """Each kernel's registers and spilled bytes, from the assembler's report."""
    found = {}
    for report in binary.log.split("Compiling entry function '")[1:]:
        registers = re.search(r"Used (\d+) registers", report)
        spills = sum(map(int, re.findall(r"(\d+) bytes spill", report)))
        found[report.partition("'")[0]] = int(registers[1]) if registers else 0, spills
    return found


@cache
def _library() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise UnsupportedError(
            f"the gpu backend needs NVRTC ({error}); on Linux or Windows, "
            "pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12"
        ) from None
    return nvrtc


def version() -> str:
    return "{}.{}".format(*_library().nvrtcVersion()[1:])


def check_arch(arch: str) -> None:
    known = [f"sm_{n}" for n in _library().nvrtcGetSupportedArchs()[1] if n >= 60]
    if arch not in known:
        raise InputError(f"cannot compile for {arch!r}; NVRTC {version()} has {', '.join(known)}")


def _compile(source: str, flags: list[str]) -> tuple[str, str, str]:
    """The PTX, the cubin in hexadecimal, and the log."""
    nvrtc = _library()
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])[1]

    def fetch(what: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(flags), [flag.encode() for flag in flags]
        )
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed ({status.name}):\n{log[:4000]}")
        return fetch("PTX").decode().rstrip("\0"), fetch("CUBIN").hex(), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cuda(source: str, arch: str, use_cache: bool = True) -> Binary:
    """Always builds the cubin too: PTX alone accepts bad assembly and too much shared memory."""
    flags = [f"--gpu-architecture={arch}", *_FLAGS]
    identity = "kernels, version 2", version(), flags, source
    ptx, cubin, log = cached(identity, lambda: _compile(source, flags), use_cache)
    return Binary(ptx, bytes.fromhex(cubin), source, log)
