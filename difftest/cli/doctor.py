"""Says what this machine can run."""

import platform
from importlib import metadata

import click

from ... import ir
from ...gpu.codegen import cache, nvrtc
from ...gpu.devices import cuda, nccl
from ..api import check
from ..backends import backend_names
from .common import Status, json_option, print_json

_TRIAL = "x = f32[2] constant({1, 2})\ny = f32[2] add(x, x)"


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _about(backend: str) -> str:
    """Describe another compiler. These are optional, so they do not change the exit status."""

    try:
        verdict = check(ir.parse(_TRIAL), backend=backend, repeat=1)
    except ir.HloError as error:
        return f"missing: {error}"
    return f"works, on {verdict.device}" if verdict else f"{verdict.verdict}: {verdict.message}"


@click.command()
@json_option
def doctor(as_json: bool) -> Status:
    """Say what this machine can run."""

    gpus, reason = cuda.probe()
    facts: dict[str, object] = {"python": platform.python_version()}
    facts |= {package: _installed(package) for package in ("hlocheck", "numpy", "ml_dtypes")}
    try:
        facts["nvrtc"] = nvrtc.version()
    except ir.UnsupportedError as error:
        facts["nvrtc"] = f"missing: {error}"
    facts["gpus"] = gpus or f"none: {reason}"
    facts["nccl"] = (
        nccl.installed_version()
        or "missing: it comes with the `cuda12` or `cuda13` extra, and is needed for several GPUs"
    )
    facts["jax"] = (
        _installed("jax")
        or "missing: it comes with the `xla` extra, and is needed for StableHLO and protos"
    )
    facts["cache"] = cache.cache_folder() or "off"
    verdicts = [check(ir.parse(_TRIAL), backend=backend) for backend in ("ref", "gpu")]
    facts |= {
        v.backend: f"works, on {v.device}" if v else f"{v.verdict}: {v.message}" for v in verdicts
    }
    for name in backend_names():
        if name not in facts:
            facts[name] = _about(name)
    if as_json:
        print_json(facts)
    else:
        click.echo("\n".join(f"{name:<10} {value}" for name, value in facts.items()))
    return (
        Status.PASSED
        if all(verdicts)
        else Status.FAILED
        if any(v.failure for v in verdicts)
        else Status.UNJUDGED
    )
