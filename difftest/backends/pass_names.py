"""Refuses to disable a pass that XLA does not have, since XLA itself ignores such a name.

XLA has no list of its passes, so the names are read from a dump of a few tiny modules.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...ir import ExecutionError, InputError, UnsupportedError, limits, parse
from ...ir.scanner import suggestion
from .base import Backend, split_names

_NAMING_OPTIONS = ("disable", "xla_disable_hlo_passes")
_DUMP_OF_EVERY_PASS = {
    # With `.*`, XLA leaves out the passes that changed nothing.
    "xla_dump_hlo_pass_re": ".+",
    "xla_dump_hlo_module_re": ".*",
}
_DUMPED = re.compile(r"\.\d{4,}\.([^.]+)\.after_([^.]+)\.before_([^.]+)\.")
_PROBES = [
    f"HloModule probe, num_partitions={devices}\n"
    f"ENTRY e {{\nx = f32[2] parameter(0){attribute}\ny = f32[2] negate(x)\n}}"
    for devices, attribute in [
        (1, ""),
        (2, ", sharding={devices=[2]<=[2]}"),
        (2, ', sharding={devices=[2]<=[2]}, frontend_attributes={xla.sdy.probe="1"}'),
    ]
]
"""XLA has other pipelines for a plain module, for GSPMD and for Shardy."""

_seen: dict[tuple[Any, ...], set[str]] = defaultdict(set)


def _passes_run(make: Callable[..., Backend], options: dict[str, Any], text: str) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        backend = make(**options | _DUMP_OF_EVERY_PASS | {"xla_dump_to": folder})
        with suppress(ExecutionError, UnsupportedError), limits(max_devices=2):
            backend.run(parse(text), [[np.zeros(2, np.float32)]])
        files = " ".join(path.name for path in Path(folder).rglob("*"))
    names = {name for found in _DUMPED.findall(files) for name in found}
    return names - {"pipeline-start", "pipeline-end"}


def with_checked_passes(make: Callable[..., Backend], *switches: str) -> Callable[..., Backend]:
    """Wrap an XLA backend's constructor. `switches` are its own names that are not passes."""

    def checked(**options: Any) -> Backend:
        backend, probes = make(**options), iter(_PROBES)
        known = _seen[make, *(str(options.get(name)) for name in ("python", "platform"))]
        others = {k: v for k, v in options.items() if k not in (*_NAMING_OPTIONS, "dump")}
        for name in (x for key in _NAMING_OPTIONS for x in split_names(options.get(key, ()))):
            # This is how XLA spells the name in that of a file.
            while re.sub(r"[ /\\\[\]|]", "_", name) not in {*known, *switches}:
                if (probe := next(probes, None)) is None:
                    raise InputError(
                        f"cannot disable {name!r}: XLA runs no such pass here"
                        f"{suggestion(name, {*known, *switches})}"
                    )
                known |= _passes_run(make, others, probe)
        return backend

    return checked
