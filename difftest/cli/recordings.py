"""Finds the recorded result that `hlocheck diff` is to judge: in `--outputs`, or in a snapshot."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...ir import HloError, InputError, Module, Source, load, verify
from ...ir.values import elided_constant_error
from ..judging.checking import same_signature
from ..transform.runs import DeviceArgs
from .loading import outputs_for

_PROFILES = {"cuda": "xla-gpu", "gpu": "xla-gpu", "rocm": "xla-gpu", "tpu": "tpu"}
"""The profile for each platform that a snapshot may name. XLA:CPU leaves the name empty."""
_ONLY_OPTIMISED = (
    "the snapshot holds the module after optimisation, so a fault of an HLO pass would not show; "
    "to check the passes too, also dump with --xla_dump_hlo_as_text --xla_dump_large_constants"
)


class RecordedRun(NamedTuple):
    module: Module
    results: list[Any]
    description: str
    profile: str | None = None
    """The profile of the platform that the recording names, if it names one."""
    notes: tuple[str, ...] = ()


def _before_optimisation(snapshot: str, optimised: Module) -> Module | None:
    """XLA may have dumped the user's own module beside the snapshot of the optimised one."""
    stem = Path(snapshot).name.partition(".snapshot.")[0]
    for suffix in ("hlo.pb", "txt"):
        with suppress(HloError):
            module = load(Path(snapshot).with_name(f"{stem}.before_optimizations.{suffix}"))
            verify(module)
            if same_signature(module, optimised) and not elided_constant_error(module):
                return module
    return None


def recording_of(
    source: Source,
    module: Module,
    device_args: DeviceArgs | None,
    inputs: str | None,
    outputs: str | None,
) -> RecordedRun | None:
    """Return the recorded result for these arguments, or None if a backend must run."""
    if outputs:
        if device_args is None and module.entry.parameters:
            raise InputError("--outputs needs the arguments that gave them, as --inputs")
        results = outputs_for(module, outputs, len(device_args or [[]]))
        return RecordedRun(module, results, f"the result in {outputs}")
    snapshot = None if inputs else source.snapshot(module)
    if snapshot is None or snapshot.result is None:
        return None
    profile, what = _PROFILES.get(snapshot.platform, "xla"), "the result that the snapshot records"
    found = RecordedRun(module, [snapshot.result], what, profile)
    if not module.attributes.get("is_scheduled"):
        return found
    if original := _before_optimisation(source.name, module):
        description = f"{what}, held to the module that was dumped before optimisation"
        return found._replace(module=original, description=description)
    return found._replace(notes=(_ONLY_OPTIMISED,))
