"""Saves failures that are not findings: half-reduced ones, and those of `diff --against`."""

import hashlib
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import click

from ...corpus.case import Case, save_arrays, save_case
from ...ir import Module
from ...ir.outputs import write_output
from ..evidence.policy import Policy
from ..reducer.predicates import as_case
from ..reducer.rescue import on_interrupt
from ..transform.privacy import with_file_names_only
from ..transform.runs import Run


def _backend_words(run: Run, backend: str, policy: Policy) -> list[str]:
    options = (word for name, value in run.options.items() for word in ("-O", f"{name}={value}"))
    return ["--backend", backend, *policy.flags(), *options]


def save_reduced(run: Run, folder: Path) -> Path:
    """Save a run as a plain case, and return the path of its module."""
    path = folder / f"reduced-{run.fingerprint().hex()[:10]}.hlo"
    save_case(path, as_case(replace(run, module=with_file_names_only(run.module))))
    return path


def saving_on_interrupt(
    folder: Path, backend: str, policy: Policy, test: Sequence[str] = ()
) -> AbstractContextManager[None]:
    """`test` holds the options that take the backend's place, if a command shows the failure."""

    def save(run: Run) -> None:
        path = save_reduced(run, folder)
        words = ["hlocheck", "reduce", str(path), "--inputs", str(path.with_suffix(".npz"))]
        words += [*(test or _backend_words(run, backend, policy)), "--out", str(folder)]
        click.echo(
            f"saved the smallest failing module so far, of {run.operations} instructions; "
            f"to go on, run\n  {shlex.join(words)}",
            err=True,
        )

    return on_interrupt(save)


def save_pair(run: Run, against: Module, backend: str, policy: Policy, folder: Path) -> str:
    """Save two modules that disagree and their inputs, and return the command that shows it."""
    digest = hashlib.sha256(run.fingerprint() + str(against).encode()).hexdigest()
    folder /= f"against-{digest[:10]}"
    module, other, inputs = (folder / name for name in ("module.hlo", "against.hlo", "inputs.npz"))
    write_output(module, str(with_file_names_only(run.module)))
    write_output(other, str(with_file_names_only(against)))
    save_arrays(inputs, Case(against, run.device_args))
    words = ["hlocheck", "diff", str(module), "--against", str(other), "--inputs", str(inputs)]
    return shlex.join(words + _backend_words(run, backend, policy))
