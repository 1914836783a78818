# pyright: reportMissingImports=false
"""Loads a `torch.nn.Module`, or a function of tensors."""

import inspect
import json
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....ir import Builder, HloError, InputError, Instruction, Module, UnsupportedError
from ....ir.readers.jax_bridge import from_lowered
from ....ir.rewrite import rewrite_module
from ...transform.frames import op_name
from ...transform.surgery import without_calls
from ..program import OwnCall, TracedProgram, summary
from ..trees import as_numpy, framework_of, is_array, leaves_by_path, map_leaves, named_results
from . import layers  # noqa: F401
from .recording import EscapeGuard, OpRecorder, RecordedValue
from .state import UserState, as_tensor, copied

_SCOPE = re.compile(r"\brecorded_(\d+)\b")
_EXPORTER = (
    "eager PyTorch was held to an export of its ops, so this may be the exporter's fault: the "
    "export was recorded from another call, and PyTorch's kernels may round in other places"
)


def _record(function: Any, args: Any, kwargs: Any) -> tuple[OpRecorder, dict[str, Any]]:
    recorder = OpRecorder(UserState())
    for x in leaves_by_path((args, kwargs)).values():
        if framework_of(x) == "torch":
            recorder.read_quietly(x)
    with (
        recorder.state.kept(),
        warnings.catch_warnings(),
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext(),
        # These leave PyTorch only the kernels that have a decomposition or a lowering.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        sdpa_kernel(SDPBackend.MATH) if torch.cuda.is_initialized() else nullcontext(),
        recorder.places.following(function, inspect.currentframe()),
    ):
        warnings.simplefilter("ignore")
        with recorder, EscapeGuard(recorder):
            results = named_results(function(*args, **kwargs))
        if recorder.refusal:
            raise UnsupportedError(recorder.refusal)
        if not any(framework_of(x) == "torch" for x in results.values()):
            raise UnsupportedError("the function returns no tensor")
        for name, x in results.items():
            if framework_of(x) != "torch" and recorder.reads:
                raise UnsupportedError(f"{name} is not a tensor, so its ops cannot be exported")
        values = {
            name: recorder.read_quietly(x) if framework_of(x) == "torch" else np.asarray(x)
            for name, x in results.items()
        }
    return recorder, values


def _needed(recorder: OpRecorder, results: Sequence[Any]) -> list[RecordedValue]:
    live = {x for x in results if isinstance(x, RecordedValue)}
    for value in reversed(recorder.values):
        if value in live:
            live.update(value.inputs)
    return [value for value in recorder.values if value in live]


def _replayed(
    values: list[RecordedValue], results: list[Any], arrays: dict[RecordedValue, Any], exact: bool
) -> Module:
    def main(*parameters: Any) -> Any:
        known = dict(zip(arrays, parameters, strict=True))
        for n, value in enumerate(values):
            if value.compute is None:
                continue
            try:
                with jax.named_scope(f"recorded_{n}"):
                    known[value] = value.compute(*(known[x] for x in value.inputs))
            except HloError:
                raise
            except Exception as error:
                name, file, line = value.place
                problem = f"{name}, at {file}:{line}, cannot be exported with these arguments"
                raise UnsupportedError(f"{problem}: {summary(error)}") from error
        return [known[x] if isinstance(x, RecordedValue) else x for x in results]

    def placed(b: Builder, op: Instruction) -> Instruction:
        fields = ""
        if scope := _SCOPE.search(op_name(op)):
            name, file, line = values[int(scope[1])].place
            name, file = (json.dumps(x, ensure_ascii=False) for x in (name, file))
            fields = f"op_name={name} source_file={file} source_line={line}"
        return b.copy(op, op.operands, metadata=f"{{{fields}}}")

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays.values()]
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest" if exact else "default"),
    ):
        lowered = jax.jit(main).trace(*shapes).lower(lowering_platforms=("cpu",))
        module = from_lowered(lowered, "<torch>")
    return replace(rewrite_module(without_calls(module), placed), stack_frames="")


def _result_leaves(result: Any) -> list[Any]:
    return [np.array(as_numpy(x)) for x in named_results(result).values()]


def load(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None
) -> TracedProgram:
    given = map_leaves(
        lambda _, x: x if framework_of(x) == "torch" else as_tensor(as_numpy(x)),
        (tuple(args), dict(kwargs)),
        is_leaf=lambda x: is_array(x) and not isinstance(x, np.generic),
    )
    tensors = [x for x in leaves_by_path(given).values() if framework_of(x) == "torch"]
    if any(x.is_meta for x in tensors):
        raise InputError("PyTorch is checked on real values, and a meta tensor has none")
    try:
        recorder, results = _record(function, *copied(given))
    except HloError:
        raise
    except Exception as error:
        raise UnsupportedError(f"the call raised {summary(error)}") from error
    values = _needed(recorder, list(results.values()))
    arrays = {
        x: np.asarray(as_numpy(recorder.parameters[x]), order="C") for x in values if not x.compute
    }
    devices = {recorder.parameters[x].device.type for x in arrays} - {"cpu"}
    module = _replayed(values, list(results.values()), arrays, exact=not devices)

    def run(others: Sequence[Any]) -> list[list[Any]]:
        pairs = zip(others, arrays.values(), strict=True)
        if not all(x is y or x.tobytes() == y.tobytes() for x, y in pairs):
            raise UnsupportedError("PyTorch's own call is made only on the arguments given")
        own, keywords = copied(given)
        with recorder.state.renewed().kept():
            try:
                return [_result_leaves(function(*own, **keywords))]
            except Exception as error:
                raise UnsupportedError(f"the call raised {summary(error)}") from None

    device = f"torch {torch.__version__}, {min(devices, default='cpu').upper()}"
    profile = "xla-gpu" if devices else "xla"
    call = OwnCall(run, "PyTorch's own call", "torch", device, profile, caveat=_EXPORTER)
    notes = [
        f"Python read a tensor's value at {file}:{line}; the export holds it as a constant, "
        "and follows only the branches that it led to"
        for _, file, line in recorder.reads[:1]
    ]
    return TracedProgram(
        module,
        list(arrays.values()),
        list(results),
        {},
        [call],
        notes,
        _result_leaves,
        holds_computed_floats=recorder.reads_floats,
    )
