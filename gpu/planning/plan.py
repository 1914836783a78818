"""Takes a module through the passes, the emitters, buffer assignment and NVRTC."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from ...ir import Computation, Module
from ..analysis.tiling import Region
from ..codegen import nvrtc
from ..codegen.kernel import Kernel, program_source
from ..emit.choose import Chooser
from ..fusion.log import FusionLog
from ..options import Options, Topology
from ..passes import run_passes
from ..passes.cleanup import is_collective
from ..runtime.thunks import (
    Collective,
    Copy,
    CustomLaunch,
    Launch,
    PeerCollective,
    Thunk,
    Transfer,
    listing,
    walk,
)
from ..schemes.cost import LAUNCH_SECONDS
from .buffers import aligned, assign_buffers
from .sequence import Sequencer

_UNIT_CHARACTERS = 100_000
"""Of source. NVRTC has a fixed cost per program, but separate programs compile in parallel."""


_COLLECTIVE_REWRITES = ("ragged-by-host", "ragged-to-dense", "combine-all-reduces")


def _collectives(module: Module) -> int:
    return sum(map(is_collective, module.entry.walk()))


def _outline(module: Module) -> list[tuple[Any, ...]]:
    """Enough of a module to tell whether a pass changed it."""
    return [
        (op.name, op.opcode, op.attr("backend_config"), *(x.name for x in op.operands))
        for op in module.entry.walk()
    ]


def _parts(fusion: Computation) -> list[Computation]:
    return [op.attr("calls") for op in fusion.instructions if op.opcode == "fusion"] or [fusion]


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
        choose: Chooser | None = None,
    ) -> None:
        self.topology, self.arch = topology, arch
        self.stages = [("input", module)]
        options = self.options = replace(options, arch=arch)
        self._rewrites: set[str] = set()
        self._log, before = FusionLog(explains=keep_stages), _outline(module)
        for name, result in run_passes(module, options, topology, self._log):
            previous, after = self.stages[-1][1], _outline(result)
            if name in _COLLECTIVE_REWRITES and _collectives(result) != _collectives(previous):
                self._rewrites.add(name.replace("-", "_"))
            if after != before and name != "fusion":
                self._rewrites.add(f"pass:{name}")
            self.stages, before = [*(self.stages if keep_stages else ()), (name, result)], after
        self._rewrites |= {f"pass:{name}" for name in self._log.passes}
        sequence = Sequencer(self.stages[-1][1], options, topology, choose)
        self.schemes = sequence.schemes
        self.thunks, self.constants = sequence.thunks, sequence.constants
        self.arguments, self.results = sequence.arguments, sequence.results
        self.symmetric_bytes = sequence.symmetric_bytes
        self.temp_bytes = assign_buffers(self.thunks, [buffer for buffer in self.results if buffer])
        self.constant_bytes = 0
        for buffer in self.constants:
            buffer.offset = self.constant_bytes
            self.constant_bytes += aligned(buffer.size)
        self.peer_kernel_names: dict[Kernel, str] = {}
        self.binaries = self._compile(list(walk(self.thunks)))
        """By kernel name, or by source for a user's kernel."""
        # The assembler may spill a little to fit one more block in, which seldom pays.
        spilling = [t for t in self.schemes if self._resources(t)[1]]
        self.binaries |= self._compile(spilling, is_roomy=True)

    def _resources(self, launch: Launch) -> tuple[int, int]:
        return self.binaries[launch.name].resources[launch.name]

    def _compile(self, thunks: Sequence[Thunk], is_roomy: bool = False) -> dict[str, nvrtc.Binary]:
        sources: dict[str, str] = {}
        units: dict[str, list[str]] = {}
        for thunk in thunks:
            if isinstance(thunk, Launch):
                written = {buffer.storage for buffer in thunk.writes}
                uses = Counter(buffer.storage for buffer in thunk.arguments)
                pairs = zip(thunk.kernel.buffers, thunk.arguments, strict=True)
                aliased = frozenset(
                    n for (n, _), b in pairs if b.storage in written and uses[b.storage] > 1
                )
                thunk.name, source = thunk.kernel.source(aliased, is_roomy)
                sources[thunk.name] = source
            elif isinstance(thunk, PeerCollective):
                for kernel in filter(None, (thunk.kernel, thunk.barrier)):
                    name, source = unrestricted_source(kernel)
                    sources[name] = source
                    self.peer_kernel_names[kernel] = name
            elif isinstance(thunk, CustomLaunch):
                units[thunk.source] = [thunk.source]
        ends = accumulate(map(len, sources.values()))
        for _, group in groupby(
            zip(sources, ends, strict=True), lambda pair: pair[1] // _UNIT_CHARACTERS
        ):
            chosen = [name for name, _ in group]
            units[program_source([sources[name] for name in chosen])] = chosen
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            mapper: Any = pool.map if len(units) > 1 else map
            binaries = list(
                mapper(
                    lambda source: nvrtc.compile_cuda(source, self.arch, self.options.cache), units
                )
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
        resources = {t.name: self._resources(t) for t in self.schemes}
        for key, binary in self.binaries.items():
            if key in self.peer_kernel_names.values():
                resources[key] = binary.resources[key]
            elif key == binary.source:  # A user's.
                resources |= binary.resources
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
        """Its emitters, its kinds of communication, and the passes that changed the module."""
        found = set(self._rewrites)
        for thunk in walk(self.thunks):
            if isinstance(thunk, Launch | PeerCollective):
                found |= {thunk.kernel.emitter, *thunk.kernel.parts}
            if isinstance(thunk, PeerCollective) and thunk.op.opcode != "all-reduce":
                found.add("barrier_kernel" if thunk.barrier else "nccl_barrier")
            if isinstance(thunk, Collective | Transfer):
                found.add(f"nccl_{thunk.op.opcode.replace('-', '_')}")
            if isinstance(thunk, Collective) and thunk.asynchronous:
                found.add("side_stream")
        return found

    def kernels(self) -> list[dict[str, Any]]:
        """Each launch, with what the cost model made of it. Some emitters have no model."""
        rows = []
        for launch, schemes in self.schemes.items():
            registers, spills = self._resources(launch)
            fusion, works = launch.op.attr("calls"), [scheme.work for scheme in schemes]
            row = {
                "kernel": launch.name,
                "fusion": launch.op.name,
                "scheme": "; ".join(map(str, schemes)) or launch.kernel.emitter.replace("_", " "),
                "blocks": launch.kernel.blocks,
                "threads": launch.kernel.threads,
                "registers": registers,
                "spill_bytes": spills,
                "instructions": [
                    op.name
                    for c in _parts(fusion)
                    for op in Region.of_fusion(c).members
                    if op.opcode != "constant"
                ],
                "tiles": [
                    f"{x.shape} in {tile}" for s in schemes for x, tile in s.tiles() if x.shape.dims
                ],
            }
            if works:
                seconds = sum(work.seconds(self.options.machine) - LAUNCH_SECONDS for work in works)
                row["modelled_seconds"] = LAUNCH_SECONDS + seconds
                row["modelled_memory_bytes"] = sum(work.memory_bytes for work in works)
                row["modelled_requested_bytes"] = round(sum(work.requested_bytes for work in works))
            rows.append(row)
        return rows

    def explain(self) -> dict[str, Any]:
        """Only a plan that keeps its stages knows the edges."""
        return {
            "target": self.options.machine.name,
            "kernels": self.kernels(),
            "edges": self._log.edges,
        }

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
