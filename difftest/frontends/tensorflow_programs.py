# pyright: reportMissingImports=false, reportMissingModuleSource=false
"""Loads a `tf.function`, a Keras model, or a function of TensorFlow's tensors."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ...ir import Builder, HloError, Instruction, Module, UnsupportedError
from ...ir.module import ENTRY_ATTRIBUTES
from ...ir.readers.jax_bridge import from_proto
from ...ir.rewrite import rewrite_module
from ..transform.frames import op_name
from ..transform.surgery import returning
from .program import OwnCall, TracedProgram, summary
from .trees import as_numpy, framework_of, leaves_by_path, map_leaves, named_results

_OWN = f"{Path(__file__).parents[1]}{os.sep}"
_EXPORTER = (
    "TensorFlow's own call was held to the HLO that its XLA bridge writes, so this may be the "
    "exporter's fault: the two may round in other places"
)


def as_tf_tensor(array: Any) -> Any:
    return tf.constant(as_numpy(array))


@contextmanager
def keeping(variables: Sequence[Any]) -> Iterator[None]:
    saved = [tf.identity(x) for x in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(value)


def _operations(graph: Any) -> Iterator[Any]:
    yield from graph.get_operations()
    for function in graph._functions.values():
        if getattr(function, "graph", None) is not None:
            yield from function.graph.get_operations()


def _line(op: Any) -> tuple[str, int] | None:
    """The user's innermost line in the traced call, or else Keras's."""
    frames: list[Any] = []
    for frame in reversed(op.traceback or ()):
        if frame.filename == __file__:
            break
        frames.append(frame)
    own = (x for x in frames if "-packages" not in x.filename and not x.filename.startswith(_OWN))
    layers = (x for x in frames if f"{os.sep}layers{os.sep}" in x.filename and x.name == "call")
    frame = next(own, None) or next(layers, None)
    return frame and (frame.filename, frame.lineno)


def _with_user_lines(module: Module, graph: Any) -> Module:
    """The bridge's own source lines point into TensorFlow."""
    ops = {op.name: op for op in _operations(graph)}

    def placed(b: Builder, op: Instruction) -> Instruction:
        parts = op_name(op).split("/")
        tails = ("/".join(parts[n:]) for n in range(len(parts)))
        fields = f"op_name={json.dumps(op_name(op))}"
        if place := next((_line(ops[tail]) for tail in tails if tail in ops), None):
            file = json.dumps(place[0], ensure_ascii=False)
            fields += f" source_file={file} source_line={place[1]}"
        return b.copy(op, op.operands, metadata=f"{{{fields}}}")

    return rewrite_module(module, placed, without=ENTRY_ATTRIBUTES)


def _exported(function: Any, given: Any, inputs: dict[str, Any]) -> tuple[Module, Any, list[str]]:
    """`inputs` has the arguments that become parameters, by their paths."""
    names: list[str] = []

    def main(*values: Any) -> list[Any]:
        traced = dict(zip(inputs, values, strict=True))
        args, kwargs = map_leaves(lambda path, x: traced.get(path, x), given)
        results = named_results(function(*args, **kwargs))
        names[:] = results
        return [tf.convert_to_tensor(x) for x in results.values()]

    # AutoGraph turns the user's `if` and `while` into ops, and has no business with this file.
    autograph = tf.__internal__.autograph
    function = autograph.tf_convert(function, autograph.control_status_ctx())
    jitted = tf.function(main, jit_compile=True, autograph=False)
    concrete = jitted.get_concrete_function(*inputs.values())
    if not names:
        raise UnsupportedError("the function returns no tensor")
    for op in _operations(concrete.graph):
        if re.search("Random|TruncatedNormal|Multinomial", op.type):
            raise UnsupportedError(
                f"the op {op.type} ({op.name}) draws random numbers; call the model with "
                "`training=False`, or pass the numbers as arguments"
            )
    proto = jitted.experimental_get_compiler_ir(*inputs.values())(stage="hlo_serialized")
    return from_proto(proto, "<tensorflow>"), concrete, names


def _result_leaves(result: Any) -> list[Any]:
    return [np.array(tf.convert_to_tensor(x)) for x in named_results(result).values()]


def _unfolded(module: Module, arrays: list[Any]) -> list[Any]:
    """The bridge folds an integer that sets a size or an axis, and then drops its parameter."""

    def aligned(step: int) -> list[Any]:
        wanted = [(p.shape.dims, p.shape.type.dtype) for p in module.entry.parameters][::step]
        kept = []
        for x in arrays[::step]:
            if wanted[len(kept) : len(kept) + 1] == [(x.shape, x.dtype)]:
                kept.append(x)
        return kept[::step]

    first, last = aligned(1), aligned(-1)
    is_whole = len(first) == len(last) == len(module.entry.parameters)
    if not is_whole or any(
        x is not y and not np.array_equal(x, y) for x, y in zip(first, last, strict=True)
    ):
        raise UnsupportedError(
            "the XLA bridge has folded some tensors into the module, and it is not clear which; "
            "pass sizes and axes as Python integers"
        )
    return first


def _load(function: Any, given: Any) -> TracedProgram:
    inputs = {k: x for k, x in leaves_by_path(given).items() if isinstance(x, tf.Tensor)}
    module, concrete, names = _exported(function, given, inputs)
    handles = {id(x.handle): x for x in concrete.variables}
    # The weights follow the arguments in the order of capture, not in that of `variables`.
    captured = [handles.get(id(x), x) for x in concrete.captured_inputs]
    arrays = _unfolded(module, [np.asarray(x) for x in (*inputs.values(), *captured)])
    root = module.entry.root
    # The new values of variables follow the results.
    module = returning(module, root.operands[: len(names)])

    def run(others: Sequence[Any]) -> list[list[Any]]:
        pairs = zip(others, arrays, strict=True)
        if not all(x is y or x.tobytes() == y.tobytes() for x, y in pairs):
            raise UnsupportedError("TensorFlow's own call is made only on the arguments given")
        args, kwargs = map_leaves(lambda _, x: x, given)
        with keeping(concrete.variables):
            try:
                return [_result_leaves(function(*args, **kwargs))]
            except Exception as error:
                raise UnsupportedError(f"the call raised {summary(error)}") from None

    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    device = f"tensorflow {tf.__version__}, {'GPU' if has_gpu else 'CPU'}"
    profile = "xla-gpu" if has_gpu else "xla"
    call = OwnCall(run, "TensorFlow's own call", "tensorflow", device, profile, caveat=_EXPORTER)
    module = _with_user_lines(module, concrete.graph)
    return TracedProgram(module, arrays, names, {}, [call], (), _result_leaves)


def load(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None
) -> TracedProgram:
    def converted(_: str, x: Any) -> Any:
        is_own = framework_of(x) == "tensorflow" or type(x).__module__.startswith("keras")
        return x if is_own else as_tf_tensor(x)

    try:
        return _load(function, map_leaves(converted, (tuple(args), dict(kwargs))))
    except HloError:
        raise
    except Exception as error:
        missing = re.search(r"No registered '(\w+)' OpKernel", str(error))
        reason = f"the op {missing[1]} has no XLA kernel" if missing else summary(error)
        raise UnsupportedError(f"TensorFlow cannot export the function: {reason}") from error
