"""Takes a module through the passes, the emitters, buffer assignment and NVRTC."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..ir import Module
from . import nvrtc
from .buffers import aligned, assign_buffers
from .emit.kernel import Kernel, program_source
from .options import Options, Topology
from .passes import run_passes
from .passes.cleanup import is_collective
from .sequence import Sequencer
from .thunks import Collective, Copy, CustomLaunch, Launch, PeerCollective, Transfer, listing, walk

_KERNELS_PER_UNIT = 24
"""NVRTC has a fixed cost per program, but separate programs compile in parallel."""


_COLLECTIVE_REWRITES = ("ragged-by-host", "ragged-to-dense", "combine-all-reduces")


def _collectives(module: Module) -> int:
    return sum(map(is_collective, module.entry.walk()))


def unrestricted_source(kernel: Kernel) -> tuple[str, str]:
    """For kernels whose buffers other devices write."""
    return kernel.source(frozenset(number for number, _ in kernel.buffers))


class Plan:
    """A module compiled for one topology."""

    def __init__(
        self,
        module: Module,
        options: Options,
        topology: Topology,
        arch: str,
        keep_stages: bool = False,
    ) -> None:
        self.topology, self.arch = topology, arch
        self.stages = [("input", module)]
        self._rewrites: set[str] = set()
        for stage in run_passes(module, options, topology):
            if stage[0] in _COLLECTIVE_REWRITES and _collectives(stage[1]) != _collectives(
                self.stages[-1][1]
            ):
                self._rewrites.add(stage[0].replace("-", "_"))
            self.stages = [*self.stages, stage] if keep_stages else [stage]
        sequence = Sequencer(self.stages[-1][1], options, topology)
        self.thunks, self.constants = sequence.thunks, sequence.constants
        self.arguments, self.results = sequence.arguments, sequence.results
        self.symmetric_bytes = sequence.symmetric_bytes
        self.temp_bytes = assign_buffers(self.thunks, [buffer for buffer in self.results if buffer])
        self.constant_bytes = 0
        for buffer in self.constants:
            buffer.offset = self.constant_bytes
            self.constant_bytes += aligned(buffer.size)
        self.peer_kernel_names: dict[Kernel, str] = {}
        self.binaries = self._compile(options.cache)
        """By kernel name, or by source for a user's kernel."""

    def _compile(self, use_cache: bool) -> dict[str, nvrtc.Binary]:
        sources: dict[str, str] = {}
        units: dict[str, list[str]] = {}
        for thunk in walk(self.thunks):
            if isinstance(thunk, Launch):
                written = {buffer.storage for buffer in thunk.writes}
                uses = Counter(buffer.storage for buffer in thunk.arguments)
                pairs = zip(thunk.kernel.buffers, thunk.arguments, strict=True)
                aliased = frozenset(
                    n for (n, _), b in pairs if b.storage in written and uses[b.storage] > 1
                )
                thunk.name, source = thunk.kernel.source(aliased)
                sources[thunk.name] = source
            elif isinstance(thunk, PeerCollective):
                for kernel in filter(None, (thunk.kernel, thunk.barrier)):
                    name, source = unrestricted_source(kernel)
                    sources[name] = source
                    self.peer_kernel_names[kernel] = name
            elif isinstance(thunk, CustomLaunch):
                units[thunk.source] = [thunk.source]
        names = list(sources)
        for first in range(0, len(names), _KERNELS_PER_UNIT):
            chosen = names[first : first + _KERNELS_PER_UNIT]
            units[program_source([sources[name] for name in chosen])] = chosen
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            mapper: Any = pool.map if len(units) > 1 else map
            binaries = list(
                mapper(lambda source: nvrtc.compile_cuda(source, self.arch, use_cache), units)
            )
        return {
            key: binary
            for binary, keys in zip(binaries, units.values(), strict=True)
            for key in keys
        }

    def summary(self) -> dict[str, Any]:
        """Loop bodies and branches count once. Bytes are each launch's distinct buffers, whole."""
        work = [
            t
            for t in walk(self.thunks)
            if isinstance(t, Launch | CustomLaunch | Copy | Collective | PeerCollective | Transfer)
        ]
        resources = {
            name: r
            for binary in set(self.binaries.values())
            for name, r in binary.resources.items()
        }
        return {
            "arch": self.arch,
            "launches": len(work),
            "kernels": len(resources),
            "bytes_accessed": sum(
                b.size for t in work for b in (*set(t.reads) - set(t.writes), *t.writes)
            ),
            "temp_bytes": self.temp_bytes,
            "spill_bytes": sum(spills for _, spills in resources.values()),
            "max_registers": max((registers for registers, _ in resources.values()), default=0),
        }

    def strategies(self) -> set[str]:
        """The emitters and the kinds of communication that it uses."""
        found = set(self._rewrites)
        for thunk in walk(self.thunks):
            if isinstance(thunk, Launch | PeerCollective):
                found.add(thunk.kernel.emitter)
            if isinstance(thunk, PeerCollective) and thunk.op.opcode != "all-reduce":
                found.add("barrier_kernel" if thunk.barrier else "nccl_barrier")
            if isinstance(thunk, Collective | Transfer):
                found.add(f"nccl_{thunk.op.opcode.replace('-', '_')}")
            if isinstance(thunk, Collective) and thunk.asynchronous:
                found.add("side_stream")
        return found

    def dump(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files = {f"{n:02}-{name}.hlo": str(module) for n, (name, module) in enumerate(self.stages)}
        for n, binary in enumerate(dict.fromkeys(self.binaries.values())):
            files |= {
                f"kernels-{n}.cu": binary.source,
                f"kernels-{n}.ptx": binary.ptx,
                f"kernels-{n}.log": binary.log,
            }
        buffers = dict.fromkeys(b for t in walk(self.thunks) for b in t.reads + t.writes)
        files["buffers.txt"] = "".join(
            [f"arena: {self.temp_bytes} bytes\n", *(f"{b.name}: {b}\n" for b in buffers)]
        )
        files["thunks.txt"] = "".join(f"{line}\n" for line in listing(self.thunks))
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
