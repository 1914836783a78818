"""Turns a failure into a small case on disk, with the command that replays it."""

import hashlib
import json
import re
import shlex
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...corpus.case import Case, load_inputs, save_case
from ...ir import InputError, Module, load
from ...ir.outputs import write_output
from ...ir.values import flatten
from ..backends import ReferenceBackend, get_backend
from ..blame.culprit import guilty_passes, repeats_for
from ..bounds import Interval
from ..evidence.expectation import Expectation
from ..evidence.policy import BOUNDS, QUICK, Policy
from ..judging import judge
from ..oracle.verdict import Verdict
from ..process.workers import heartbeat
from ..reducer.predicates import reduce_failure
from ..reducer.search import LARGE
from ..transform.runs import Run
from .legacy import upgraded_finding
from .pictures import pictures_of
from .reproducer import standalone_script

FORMAT_VERSION = 2
_FLAKY_REPLAYS = 100
SUFFIXES = (".npz", ".hlo", ".py", ".json")
"""A finding's files. The last is written last, and says that the others are whole."""
FINDING_NAME = re.compile(r"(?!reduced-)([a-z-]+)-[0-9a-f]{10}")


class NewerFormatError(InputError):
    """The file is not damaged, and is left alone."""


@dataclass(frozen=True)
class Finding:
    failure: str
    opcodes: list[str]
    instructions: int
    culprit: str | None
    message: str
    file: str
    replay: str
    backend: str = "gpu"
    device: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    passes: list[str] = field(default_factory=list)
    """Turning off any one of these hides the fault."""
    also_fails_as: list[str] = field(default_factory=list)
    """From a campaign: other element types with which it fails too."""
    flaky: bool = False
    """It did not fail on every run."""
    origin: dict[str, Any] | None = None
    """From a campaign: its `seed`, the module's `number`, and the `seconds` that had gone by."""
    flags: list[str] = field(default_factory=list)
    """Such as `--strict`, where the failure needs them."""
    wrong_op: str | None = None
    diagnostic: str = ""
    signal: str = ""
    nature: str | None = None
    """These four are the verdict's. An older record does not say its nature."""
    rebuilt: bool = False
    """Its record was damaged, and may have lost any of these."""

    @property
    def name(self) -> str:
        return Path(self.file).stem

    @property
    def cause(self) -> str:
        return f"{self.failure}: {' '.join(self.opcodes)}"

    def at(self, path: Path) -> "Finding":
        """The same finding, with its module in this `.hlo` file."""
        words, inputs = ["hlocheck", "diff", str(path)], path.with_suffix(".npz")
        words += ["--inputs", str(inputs)] * (inputs.exists() or not path.exists())
        words += ["--backend", self.backend, *self.flags]
        for name, value in self.options.items():
            words += ["--option", f"{name}={value}"]
        return replace(self, file=str(path), replay=shlex.join(words))


@dataclass(frozen=True)
class Evidence:
    """A finding with what goes in its files, before it has a folder."""

    finding: Finding
    case: Case
    script: str = ""
    pictures: tuple[dict[str, Any], ...] = ()


def failure_of(verdict: Verdict) -> str | None:
    """Every generated module is valid, so a refusal is a failure too."""
    return verdict.failure or ("unsupported" if verdict.verdict == "unsupported" else None)


def verdict_of(run: Run, backend: str) -> Verdict:
    return judge(run.module, run.device_args, get_backend(backend, **run.options), BOUNDS).verdict


def _as_case(run: Run, bounds: list[Any]) -> Case:
    """The expected values are the reference's, under the widest tolerance that any element has."""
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


def opcodes_of(module: Module) -> list[str]:
    opcodes = {op.opcode for op in module.entry.instructions}
    return sorted(opcodes - {"parameter", "constant", "tuple"})


def investigate(
    original: Run, backend: str, verdict: Verdict, seconds: float, policy: Policy = QUICK
) -> Evidence:
    """Reduce a run that got this verdict, and describe what is left.

    Once the time is up, a run that is still large is not run again.
    """
    deadline = time.monotonic() + seconds
    run = reduce_failure(original, backend, verdict, seconds, policy)
    is_affordable = run.elements <= LARGE or time.monotonic() + seconds / 2 < deadline
    heartbeat()
    executor = get_backend(backend, **run.options)
    failure = verdict.failure or verdict.verdict
    final = verdict
    if is_affordable or run is not original:
        final = judge(run.module, run.device_args, executor, policy.brief).verdict
    flaky = failure_of(final) != failure or max(final.runs, verdict.runs) > 1
    final = final if failure_of(final) == failure else verdict
    options = {name: value for name, value in run.options.items() if name != "cache"}
    digest = hashlib.sha256(f"{backend}{run.module}{options}".encode()).hexdigest()[:10]
    seeks_passes = is_affordable and verdict.failure and not flaky
    finding = Finding(
        failure,
        opcodes_of(run.module),
        run.instructions,
        final.culprit,
        str(final),
        file=f"{failure.replace(' ', '-')}-{digest}.hlo",
        replay="",
        backend=backend,
        device=executor.device,
        options=options,
        passes=guilty_passes(run, backend, policy) if seeks_passes else [],
        flaky=flaky,
        flags=policy.flags(),
        wrong_op=final.wrong_op,
        diagnostic=final.diagnostic,
        signal=final.signal,
        nature=final.nature,
    )
    bounds = Expectation(run.module, run.device_args, executor.profile, policy).bounds
    pictures = []
    if failure == "wrong result" and is_affordable:
        pictures = pictures_of(run, executor)
    if failure == "wrong result" and original.elements <= LARGE:
        # Reduction often leaves one element, where the original showed a pattern.
        first = get_backend(backend, **original.options)
        pictures += pictures_of(original, first, "before reduction, ")[:1]
    runs = max(100, repeats_for(final)) if flaky else 1
    script = standalone_script(run, backend, runs, policy) if is_affordable else ""
    return Evidence(finding, _as_case(run, bounds), script, pictures=tuple(pictures))


def write_json(path: Path, value: Mapping[str, Any], indent: int | None = 1) -> None:
    write_output(path, json.dumps(value, indent=indent).encode())


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """A stored object, whose format is no newer than this."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
        raise InputError(f"{path} was not written by hlocheck: it has no version")
    if stored["version"] > newest:
        raise NewerFormatError(
            f"{path} has format version {stored['version']}; this hlocheck reads up to {newest}"
        )
    return stored


def save_finding(evidence: Evidence, folder: Path) -> Finding:
    path = folder / Path(evidence.finding.file).name
    save_case(path, evidence.case)
    finding = evidence.finding.at(path)
    if evidence.script:
        write_output(path.with_suffix(".py"), evidence.script.encode())
    stored = {"version": FORMAT_VERSION, **asdict(finding), "pictures": evidence.pictures}
    write_json(path.with_suffix(".json"), stored)
    return finding


def record(
    run: Run,
    backend: str,
    verdict: Verdict,
    folder: Path,
    seconds: float = 120,
    policy: Policy = QUICK,
) -> Finding:
    """Reduce a run that got this verdict, and save it."""
    return save_finding(investigate(run, backend, verdict, seconds, policy), folder)


def is_finding(path: Path) -> bool:
    """Whether this `.hlo` file has a finding's `.json` beside it, whole or not."""
    try:
        stored = path.with_suffix(".json").read_bytes()
        return b'"replay"' in stored or bool(FINDING_NAME.fullmatch(path.stem))
    except OSError:
        return False


def load_finding(path: Path) -> Finding:
    """Read the finding that this is a file of, wherever it has been moved to."""
    stored = read_json(path.with_suffix(".json"), FORMAT_VERSION)
    try:
        stored = upgraded_finding(stored) if stored["version"] == 1 else stored
        given = {f.name: stored[f.name] for f in fields(Finding) if f.name in stored}
        return Finding(**given).at(path.with_suffix(".hlo"))
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"{path.with_suffix('.json')} is not a finding: {error}") from None


def replay(finding: Finding, backend: str, options: Mapping[str, Any]) -> Verdict:
    """A flaky finding has to pass many times."""
    module = load(finding.file)
    device_args = load_inputs(Path(finding.file).with_suffix(".npz"), module)
    policy: dict[str, Any] = {"repeat": _FLAKY_REPLAYS} if finding.flaky else {}
    for name, _, value in (flag.removeprefix("--").partition("=") for flag in finding.flags):
        policy[name] = json.loads(value or "true")
    return judge(module, device_args, get_backend(backend, **options), Policy(**policy)).verdict


def load_pictures(finding: Finding) -> list[dict[str, Any]]:
    record = Path(finding.file).with_suffix(".json")
    return [] if finding.rebuilt else read_json(record, FORMAT_VERSION).get("pictures", [])
