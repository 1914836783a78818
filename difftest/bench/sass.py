"""What NVIDIA's assembler makes of each kernel: its registers, occupancy and inner loop."""

import importlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ... import ir
from ...gpu.codegen.cubin import resources
from ...gpu.devices.base import Binary
from ...gpu.runtime.executable import Executable
from ...gpu.runtime.thunks import KernelLaunch, walk
from ...gpu.targets import Target
from ..process.programs import run_program
from ..process.supervisor import WorkerLostError

_TIMEOUT_SECONDS = 600
_SHORTEST_LOOP = 12
"""A loop of fewer instructions than this only waits."""


def _run(tool: str, *words: str | Path) -> str:
    if not (path := importlib.import_module("cuda.pathfinder").find_nvidia_binary_utility(tool)):
        raise ir.UnsupportedError(f"{tool} is not installed (it comes with the `bench` extra)")
    try:
        status, output = run_program([path, *map(str, words)], _TIMEOUT_SECONDS)
    except WorkerLostError as error:
        raise ir.UnsupportedError(f"{tool} did not finish: {error}") from None
    if status:
        raise ir.UnsupportedError(f"{tool} failed: {output.strip()}")
    return output


def inner_loop(listing: str) -> int:
    """The instructions in the longest of a kernel's loops that holds no other, or 0."""
    labels, loops, count = {}, [], 0
    for label, text in re.findall(r"(?m)^(\.L\w+):|^\s+/\*[0-9a-f]+\*/(.*)", listing):
        labels[label], count = count, count + bool(text)
        target = re.search(r"\bBRA\b.*\((\.L\w+)\)", text)
        if target and count - labels.get(target[1], count) >= _SHORTEST_LOOP:
            loops.append((labels[target[1]], count))
        if re.match(r"\s*EXIT", text):  # What branches back from beyond here is not a loop.
            labels.clear()
    inner = (a for a in loops if not any(a[0] < b[0] and b[1] <= a[1] for b in loops))
    return max((end - start for start, end in inner), default=0)


def _assembled(binary: Binary) -> Iterator[tuple[str, dict[str, int]]]:
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        if binary.cubin:
            cubin.write_bytes(binary.cubin)
        else:
            ptx.write_text(binary.ptx, encoding="utf-8")
            _run("ptxas", "-arch", re.findall(r"\.target\s+(\w+)", binary.ptx)[0], ptx, "-o", cubin)
        found, text = resources(cubin.read_bytes(), binary.ptx), _run("nvdisasm", "-c", cubin)
    for name, listing in re.findall(r"(?ms)^\.text\.([\w$]+):$(.*?)(?=^//-|\Z)", text):
        if name in found:
            instructions = len(re.findall(r"\*/\s+(?!NOP|\s)", listing))
            sass = {"instructions": instructions, "inner_loop": inner_loop(listing)}
            yield name, found[name]._asdict() | sass


def describe_kernels(executable: Executable, target: Target) -> list[dict[str, Any]]:
    """Describe each distinct kernel that is launched, with the bytes of its buffers."""
    launches = {t.name: t for t in walk(executable.thunks) if isinstance(t, KernelLaunch)}
    binaries = dict.fromkeys(executable.binaries[t.binary or t.name] for t in launches.values())
    figures = {name: row for binary in binaries for name, row in _assembled(binary)}
    rows = []
    for name, launch in launches.items():
        row, threads = figures[name], launch.block[0] * launch.block[1] * launch.block[2]
        shared = row["shared_bytes"] + launch.shared_bytes
        resident = target.resident_blocks(threads, row["registers"], shared) * threads
        size = sum(buffer.size for buffer in {*launch.reads, *launch.writes})
        rows.append(
            {"kernel": name, **row, "occupancy": resident / target.most_threads, "bytes": size}
        )
    return rows
