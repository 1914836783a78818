"""A cheap look at what the GPU compiler's passes make of a module, to choose which to check.

Every pass gives valid HLO, so the reference can run its output in a tenth of the time that NVRTC
and the simulator need. This only picks a module; the verdict comes from the full check.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ... import ref
from ...gpu.options import Options, Topology
from ...gpu.passes import run_passes
from ...gpu.passes.dynamic import is_dynamic
from ...ir import Module
from ..bounds import Profile
from ..oracle.verdict import DeviceArgs, judge
from ..transform.runs import Run


@dataclass
class _AfterPasses:
    options: Mapping[str, Any]
    name: str = "gpu"
    device: str = "the reference, after the passes"
    profile: Profile = field(default_factory=Profile)

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        known = {option.name for option in fields(Options)}
        options = Options.of(**{k: v for k, v in self.options.items() if k in known})
        # One would change the order in which arguments are stored; the other only groups ops.
        options = replace(options, disable=(*options.disable, "layouts", "fusion"))
        *_, (_, lowered) = run_passes(module, options, Topology())
        return [ref.run(lowered, *device_args[0])]

    def require_available(self) -> None:
        return None


def looks_miscompiled(run: Run) -> bool:
    """For a module on one device."""
    if is_dynamic(run.module):  # The passes pad its results.
        return False
    return judge(run.module, run.device_args, _AfterPasses(run.options))[0].verdict == "fail"
