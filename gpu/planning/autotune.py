"""Times the cost model's best few schemes on a GPU, and remembers which won."""

import contextlib
import hashlib
import json
import os
import statistics
import tempfile
from pathlib import Path

from ...ir import Computation
from ..codegen import nvrtc
from ..codegen.kernel import MAX_DIRECT_ARGUMENTS, Kernel, program_source
from ..devices.base import Device, OutOfMemoryError
from ..emit.choose import emit_scheme
from ..options import Options
from ..schemes.base import Scheme

_FORMAT = 1
_CANDIDATES, _RUNS = 4, 7
_WORTH_TIMING = 20e-6
"""Modelled seconds. A shorter kernel is mostly its launch."""
_FILLER = 0x3C
"""Repeated, this byte is an ordinary number in every floating-point type."""


class Tuner:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self._winners: dict[str, str] = {}

    def __call__(self, fusion: Computation, schemes: list[Scheme]) -> Scheme:
        is_short = schemes[0].work.seconds(self.options.machine) < _WORTH_TIMING
        may_not_end = any(op.opcode == "while" for op in fusion.walk())  # On made-up inputs.
        is_wide = len(fusion.parameters) + len(fusion.root.shape.leaves()) > MAX_DIRECT_ARGUMENTS
        if len(schemes) == 1 or is_short or may_not_end or is_wide:
            return schemes[0]
        emitted = [(emit_scheme(fusion, s, self.options), s) for s in schemes[:_CANDIDATES]]
        candidates = {kernel.source()[0]: (kernel, scheme) for kernel, scheme in emitted}
        identity = (self.device.name, self.options.arch, nvrtc.version(), sorted(candidates))
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        winner = self._winners.get(key) or self._recall(key)
        if winner not in candidates:
            try:
                winner = self._fastest(fusion, {name: k for name, (k, _) in candidates.items()})
            except OutOfMemoryError:
                return schemes[0]
            self._remember(key, winner)
        self._winners[key] = winner
        return candidates[winner][1]

    def _fastest(self, fusion: Computation, kernels: dict[str, Kernel]) -> str:
        device, shapes = self.device, [p.shape for p in fusion.parameters]
        source = program_source([kernel.source()[1] for kernel in kernels.values()])
        binary = nvrtc.compile_cuda(source, self.options.arch or device.arch, self.options.cache)

        def milliseconds(name: str) -> float:
            kernel = kernels[name]
            arguments = [spans[number] for number, _ in kernel.buffers]
            launch = binary, name, *kernel.extents, arguments
            runs = [
                device.launch(*launch, measure=True, shared_bytes=kernel.shared_bytes)
                for _ in range(1 + _RUNS)
            ]
            return statistics.median(run["milliseconds"] for run in runs[1:])

        with device.activate():
            spans = [device.allocate(s.nbytes) for s in (*shapes, *fusion.root.shape.leaves())]
            for span in spans:
                device.fill(span, _FILLER)
            return min(kernels, key=milliseconds)

    def _path(self, key: str) -> Path | None:
        folder = nvrtc.cache_folder() if self.options.cache else None
        return folder and folder / f"{key}.tuned"

    def _recall(self, key: str) -> str | None:
        if path := self._path(key):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                entry = json.loads(path.read_text(encoding="utf-8"))
                return str(entry["kernel"]) if entry["version"] == _FORMAT else None
        return None

    def _remember(self, key: str, winner: str) -> None:
        if path := self._path(key):
            with contextlib.suppress(OSError):  # A read-only or full disk only costs time.
                path.parent.mkdir(parents=True, exist_ok=True)
                handle, scratch = tempfile.mkstemp(dir=path.parent)
                with os.fdopen(handle, "w", encoding="utf-8") as file:
                    json.dump({"version": _FORMAT, "kernel": winner}, file)
                os.replace(scratch, path)
