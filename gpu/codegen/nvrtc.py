"""Compiles CUDA C++ with NVRTC, which needs no GPU, and keeps the results on disk."""

import contextlib
import hashlib
import importlib
import os
import re
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from ...ir import ExecutionError, InputError, UnsupportedError
from ..devices.base import Binary

_FLAGS = [
    "--std=c++17",
    "--device-as-default-execution-space",
    "--minimal",
    "--disable-warnings",
    # Each op rounds as HLO says; kernels ask for fma where they mean it.
    "--fmad=false",
    "--ptxas-options=-v",
]
_CACHE_BYTES = 1 << 30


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


def _compile(source: str, flags: list[str]) -> Binary:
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
        return Binary(fetch("PTX").decode().rstrip("\0"), fetch("CUBIN"), source, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_folder() -> Path | None:
    """HLOCHECK_CACHE names it; an empty value turns the cache off."""
    default = os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hlocheck"
    )
    folder = os.environ.get("HLOCHECK_CACHE", default)
    return Path(folder) if folder else None


def _store(path: Path, binary: Binary) -> None:
    """A rename is atomic, so other processes see a whole entry or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with zipfile.ZipFile(Path(scratch, "entry"), "w", zipfile.ZIP_DEFLATED) as archive:
            for name in ("ptx", "cubin", "log"):
                archive.writestr(name, getattr(binary, name))
        Path(scratch, "entry").replace(path)
    if path.name.startswith("00"):  # One store in 256 also trims the cache.
        total = 0
        for entry in sorted(path.parent.glob("*.kernels"), key=lambda p: -p.stat().st_mtime):
            total += entry.stat().st_size
            if total > _CACHE_BYTES:
                entry.unlink(missing_ok=True)


def compile_cuda(source: str, arch: str, use_cache: bool = True) -> Binary:
    """Always builds the cubin too: PTX alone accepts bad assembly and too much shared memory."""
    flags, folder = [f"--gpu-architecture={arch}", *_FLAGS], cache_folder() if use_cache else None
    if folder is None:
        return _compile(source, flags)
    path = (
        folder / f"{hashlib.sha256(repr((version(), flags, source)).encode()).hexdigest()}.kernels"
    )
    with (
        contextlib.suppress(OSError, KeyError, zipfile.BadZipFile, zlib.error),
        zipfile.ZipFile(path) as archive,
    ):
        return Binary(
            archive.read("ptx").decode(),
            archive.read("cubin"),
            source,
            archive.read("log").decode(),
        )
    binary = _compile(source, flags)
    with contextlib.suppress(OSError):  # A read-only or full disk only costs time.
        _store(path, binary)
    return binary
