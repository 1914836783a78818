"""Saves a failure that was seen in a recorded run, which a fresh compile may not repeat."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...corpus.case import Case, save_arrays
from ...ir.outputs import write_output
from ...ir.values import flatten
from ..backends import ReferenceBackend, get_backend
from ..evidence.compare import distance
from ..evidence.policy import Policy
from ..judging import judge
from ..oracle.verdict import Verdict
from ..transform.privacy import with_file_names_only, without_paths
from ..transform.runs import Run
from .markdown import write_lone_bug_report
from .records import investigate, save_lone_finding


class SavedFailure(NamedTuple):
    file: str
    """The path of the module."""
    replay: str
    """The command that shows the failure again."""


def save_recording(
    run: Run,
    results: list[Any],
    profile: str,
    verdict: Verdict,
    folder: Path,
    policy: Policy,
    ran_by: str,
) -> SavedFailure:
    """Write the whole module, its arguments, the wrong result and the verdict to `recorded/`."""
    name = re.sub(r"\W+", "_", run.module.name)[:60]
    path = folder / "recorded" / f"{name}-{run.fingerprint().hex()[:10]}.hlo"
    # Under the module's own stem, the arrays would be taken for a case with the right result.
    arrays = path.with_suffix(".run.npz")
    if len(results) > len(run.device_args):  # Devices held copies, of which the worst is kept.
        right = ReferenceBackend().run(run.module, run.device_args)
        results = [max(results, key=lambda result: distance([result], right))]
    save_arrays(arrays, Case(run.module, run.device_args, [flatten(x) for x in results]))
    write_output(path, str(with_file_names_only(run.module)))
    files = [str(path), "--inputs", str(arrays), "--outputs", str(arrays)]
    replay = shlex.join(["hlocheck", "diff", *files, "--profile", profile, *policy.flags()])
    text = f"{ran_by}\n{without_paths(str(verdict), run.module)}\nreplay with: {replay}\n"
    write_output(path.with_suffix(".log"), text)
    return SavedFailure(str(path), replay)


def reduced_failure(
    run: Run, backend: str, folder: Path, seconds: float, policy: Policy, ran_by: str
) -> SavedFailure | None:
    """Reduce the run to an ordinary finding. Returns None unless a fresh compile fails too."""
    executor = get_backend(backend, **run.options)
    verdict = judge(run.module, run.device_args, executor, policy.brief).verdict
    if not verdict.failure:
        return None
    evidence = investigate(run, backend, verdict, seconds, policy)
    finding = replace(evidence.finding, message=f"{evidence.finding.message}\n{ran_by}")
    finding = save_lone_finding(replace(evidence, finding=finding), folder)
    write_lone_bug_report(finding)
    return SavedFailure(finding.file, finding.replay)
