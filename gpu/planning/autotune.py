"""Times the cost model's best few schemes on a GPU, and remembers which won."""

import statistics
from functools import partial

from ...ir import Computation
from ..codegen import nvrtc
from ..codegen.cache import cached
from ..codegen.kernel import MAX_DIRECT_ARGUMENTS, Kernel, program_source
from ..devices.base import Device, OutOfMemoryError
from ..emit.choose import emit_scheme
from ..options import Options
from ..schemes.base import Scheme

_CANDIDATES, _RUNS = 4, 7
_WORTH_TIMING = 20e-6
"""Modelled seconds. A shorter kernel is mostly its launch."""
_FILLER = 0x3C
"""Repeated, this byte is an ordinary number in every floating-point type."""


class Tuner:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self._winners: dict[object, str] = {}

    def __call__(self, fusion: Computation, schemes: list[Scheme]) -> Scheme:
        is_short = schemes[0].work.seconds(self.options.machine) < _WORTH_TIMING
        may_not_end = any(op.opcode == "while" for op in fusion.walk())  # On made-up inputs.
        is_wide = len(fusion.parameters) + len(fusion.root.shape.leaves()) > MAX_DIRECT_ARGUMENTS
        if len(schemes) == 1 or is_short or may_not_end or is_wide:
            return schemes[0]
        emitted = [(emit_scheme(fusion, s, self.options), s) for s in schemes[:_CANDIDATES]]
        candidates = {kernel.source()[0]: (kernel, scheme) for kernel, scheme in emitted}
        kernels = {name: kernel for name, (kernel, _) in candidates.items()}
        key = (
            "winner, version 2",
            self.device.name,
            self.options.arch,
            nvrtc.version(),
            *sorted(kernels),
        )
        if key not in self._winners:
            try:
                time = partial(self._fastest, fusion, kernels)
                self._winners[key] = cached(key, time, self.options.cache)
            except OutOfMemoryError:
                return schemes[0]
        return candidates[self._winners[key]][1]

    def _fastest(self, fusion: Computation, kernels: dict[str, Kernel]) -> str:
        device, shapes = self.device, [p.shape for p in fusion.parameters]
        source = program_source([kernel.source()[1] for kernel in kernels.values()])
        binary = nvrtc.compile_cuda(source, self.options.arch or device.arch, self.options.cache)

        def milliseconds(name: str) -> float:
            kernel = kernels[name]
            arguments = [*(spans[n] for n, _ in kernel.buffers), *kernel.tensor_maps(spans)]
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
