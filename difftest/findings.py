"""Turns a failure into a small case on disk, with the command that replays it."""

import hashlib
import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ..corpus.case import Case, save_case, write_atomically
from ..ir.values import flatten
from .backends import ReferenceBackend, get_backend
from .bounds import Interval, result_bounds
from .checking import check_replicated
from .shrink import Run, shrink
from .verdict import Verdict, judge

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    failure: str
    opcodes: list[str]
    instructions: int
    culprit: str | None
    message: str
    file: str
    replay: str

    @property
    def cause(self) -> str:
        """Findings that agree in this are taken for one fault."""
        return f"{self.failure}: {' '.join(self.opcodes)}"


def verdict_of(run: Run, backend: str) -> Verdict:
    return judge(run.module, run.device_args, get_backend(backend, **run.options))[0]


def _as_case(run: Run, backend: str) -> Case:
    """The expected values are the reference's, under the widest tolerance that any element has."""
    bounds = result_bounds(run.module, run.device_args, get_backend(backend).profile)
    with np.errstate(all="ignore"):
        widths = [
            np.abs(x.high - x.low)[x.is_finite]
            for x in flatten(tuple(bounds))
            if isinstance(x, Interval) and x.is_inexact_type
        ]
    check = f"abs:{max(float(width.max(initial=0)) for width in widths):.17g}" if widths else "bits"
    return Case(
        run.module,
        run.device_args,
        [flatten(r) for r in ReferenceBackend().run(run.module, run.device_args)],
        check,
    )


def record(run: Run, backend: str, verdict: Verdict, folder: Path, seconds: float = 120) -> Finding:
    """Shrink a run that got this verdict, and save it."""

    def fails_alike(candidate: Run) -> bool:
        found = verdict_of(candidate, backend)
        return (found.verdict, found.failure) == (verdict.verdict, verdict.failure)

    run = shrink(run, fails_alike, seconds)
    final = check_replicated(run.module, run.device_args, backend, **run.options)
    final = final if final.verdict == verdict.verdict else verdict  # It may fail only on some runs.
    failure = verdict.failure or verdict.verdict
    digest = hashlib.sha256(f"{run.module}{run.options}".encode()).hexdigest()[:10]
    path = folder / f"{failure.replace(' ', '-')}-{digest}.hlo"
    options = [
        word
        for name, value in run.options.items()
        if name != "cache"
        for word in ("--option", f"{name}={value}")
    ]
    replay = shlex.join(
        [
            "hlocheck",
            "diff",
            str(path),
            "--inputs",
            str(path.with_suffix(".npz")),
            "--backend",
            backend,
            *options,
        ]
    )
    opcodes = sorted(
        {op.opcode for op in run.module.entry.instructions} - {"parameter", "constant", "tuple"}
    )
    finding = Finding(
        failure, opcodes, run.instructions, final.culprit, str(final), str(path), replay
    )
    save_case(path, _as_case(run, backend))
    write_atomically(
        path.with_suffix(".json"),
        json.dumps({"version": FORMAT_VERSION, **asdict(finding)}, indent=1).encode(),
    )
    return finding
