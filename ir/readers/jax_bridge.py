"""Converts other formats to modules through jax and its private interfaces."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from ..builder import Builder
from ..errors import InputError, ParseError, SymbolicShapeError, UnsupportedError
from ..module import ENTRY_ATTRIBUTES, Instruction, Module
from ..ops.external import callback_index, is_python_callback
from ..rewrite import rewrite_module
from ..shapes import TOKEN_SHAPE, UNBOUNDED, Shape
from ..types import element_type
from ..values import flatten, require_executable
from .dialects import ELIDED
from .mlir import MlirModule, bytecode_of, imported
from .portable import portable
from .snapshots import Snapshot, read_snapshot
from .strings import parse

Arguments = Sequence[Any] | None
"""Arrays, or anything else with a `shape`, which fix a module's symbolic sizes."""


def _reparse(xla_module: Any, file: str, header: str = "") -> Module:
    options = imported("jaxlib._hlo", file).HloPrintOptions()
    options.print_large_constants = True
    options.print_operand_shape = False
    text = xla_module.to_string(options).replace("\n", f"{header}\n", 1)
    text = text.replace(f'custom-call(), custom_call_target="{ELIDED}"', "constant({...})")
    # MLIR names the text that it was given `-`.
    return parse(
        text.replace('source_file="-"', f"source_file={json.dumps(file, ensure_ascii=False)}"),
        f"{file} (as HLO)",
    )


def _converted(program: MlirModule) -> Module:
    names = {"num_partitions": "num_partitions", "replica_count": "num_replicas"}
    header = "".join(f", {k}={n}" for k, v in names.items() if (n := program.count(v)) != 1)
    return _reparse(program.to_xla(), program.file, header)


def _sizes(file: str, shapes: Sequence[Shape], arguments: Arguments) -> list[Shape]:
    """Return the parameters' shapes, with each `?` as the arguments have it."""
    if not any(shape.totals.is_unbounded for shape in shapes):
        return list(shapes)
    listed = ", ".join(map(str, shapes))
    if arguments is None:
        error = SymbolicShapeError(
            f"{file} has symbolic shapes, ({listed}), and takes its sizes from its inputs: "
            "give --inputs, or give ir.load the arguments"
        )
        b = Builder()
        b.op("tuple", *(b.parameter(shape, f"Arg_{n}") for n, shape in enumerate(shapes)))
        error.signature = b.module()
        raise error
    given = iter(np.shape(x) for x in flatten(tuple(arguments)) if x is not None)
    fixed = [shape.with_dims(next(given, ())) if shape.is_array else shape for shape in shapes]
    fits = (
        old.rank == new.rank
        and all(a in (b, UNBOUNDED) for a, b in zip(old.dims, new.dims, strict=True))
        for old, new in zip(shapes, fixed, strict=True)
    )
    if not all(fits) or next(given, None) is not None:
        raise InputError(f"{file} takes ({listed}), not {[list(np.shape(x)) for x in arguments]}")
    return fixed


def from_stablehlo(
    source: str | bytes,
    file: str,
    arguments: Arguments = None,
    first_line: int = 1,
    entry: int | None = None,
) -> Module:
    program = MlirModule(source, file, first_line, entry)
    if program.is_symbolic:
        try:
            program.refine(_sizes(file, program.parameters, arguments))
        except InputError as error:
            if arguments is not None:
                raise
            try:  # HLO can write some such modules, with `?`, though nothing runs them.
                return _converted(program)
            except ParseError:
                raise error from None
    return _converted(program)


def refined(module: Module, file: str, arguments: Arguments) -> Module:
    """Fix the `?` dimensions of HLO, as PyTorch/XLA writes them, by way of StableHLO."""
    purpose = f"{file} has symbolic shapes, and fixing them"
    hlo, mlir = imported("jaxlib._hlo", purpose), imported("jaxlib._jax", purpose).mlir
    try:
        source = mlir.hlo_to_stablehlo(
            hlo.hlo_module_from_text(str(module)).as_serialized_hlo_module_proto()
        )
    except RuntimeError as error:
        raise InputError(f"cannot fix the symbolic shapes of {file}: {error}") from None
    return from_stablehlo(source, file, arguments)


def _module_in_proto(data: bytes, file: str) -> tuple[Any, int]:
    """Return jaxlib's HloModule, and how many messages deep it lay."""
    purpose = f"{file} is binary, and reading it as an HLO proto"
    hlo = imported("jaxlib._hlo", purpose)
    first_field = imported("google.protobuf.wrappers_pb2", purpose).BytesValue.FromString
    # An HloSnapshot holds an HloProto in its first field, and that an HloModuleProto in its own.
    # The module's first field is its name, which does not start with the tag of a first field.
    with suppress(RuntimeError, imported("google.protobuf.message", purpose).DecodeError):
        for depth in range(3):
            if not (inner := first_field(data).value).startswith(b"\n"):
                return hlo.HloModule.from_serialized_hlo_module_proto(data), depth
            data = inner
    raise ParseError(f"{file} is neither text, StableHLO bytecode nor a serialised HLO proto")


def from_proto(data: bytes, file: str, _: Arguments = None) -> Module:
    return _reparse(_module_in_proto(data, file)[0], file)


def snapshot_in_proto(data: bytes, file: str, module: Module) -> Snapshot | None:
    return read_snapshot(data, file, _module_in_proto(data, file)[1], module)


def _as_called(
    module: Module, shapes: Sequence[Shape], kept: Collection[int], constants: Sequence[Any]
) -> Module:
    """Give a module the function's own signature, in place of the lowered one.

    The lowered signature lacks unused arguments, and leads with a token for each ordered effect and
    with constants, such as the number of the platform.
    """
    parameters, hidden = module.entry.parameters, iter(constants)
    leading = parameters[: len(parameters) - len(kept)]
    if not leading and len(kept) == len(shapes):
        return module
    b, used = Builder(module.entry.name), iter(parameters[len(leading) :])
    given = [
        b.copy(next(used), (), number=n) if n in kept else b.parameter(shape, f"unused.{n}")
        for n, shape in enumerate(shapes)
    ]
    made = [
        b.constant(next(hidden), p.shape.type) if p.shape.is_array else b.op("after-all")
        for p in leading
    ]
    root = b.inline(module.entry, made + [given[n] for n in sorted(kept)])
    if tokens := sum(p.shape == TOKEN_SHAPE for p in leading):
        root = b.one_or_tuple(b.leaves(root)[tokens:])
    called = module.with_entry(b.build(root), without=ENTRY_ATTRIBUTES)
    numbers = dict(enumerate(sorted(kept), len(leading)))
    donations: dict[str, Any] = {}
    if aliases := module.attributes.get("input_output_alias"):
        donations["input_output_alias"] = tuple(
            alias._replace(
                output=(alias.output[0] - tokens,) if root.shape.is_tuple else (),
                parameter=numbers[alias.parameter],
            )
            for alias in aliases
            if alias.parameter in numbers
        )
    if donors := module.attributes.get("buffer_donor"):
        donations["buffer_donor"] = re.sub(r"(?<=\()\d+", lambda n: str(numbers[int(n[0])]), donors)
    return replace(called, attributes=MappingProxyType({**called.attributes, **donations}))


def _shape_of(dims: Sequence[Any], dtype: Any) -> Shape:
    """Return an argument's shape. A typed key counts as its words, and a symbolic size as `?`."""
    core = imported("jax._src.core", "tracing")
    sizes = [int(size) if str(size).isdigit() else UNBOUNDED for size in dims]
    array = core.physical_aval(core.ShapedArray((), dtype))
    is_float0 = array.dtype.kind == "V" and not array.dtype.itemsize
    return Shape(element_type(bool if is_float0 else array.dtype), (*sizes, *array.shape))


def from_exported(data: bytes, file: str, arguments: Arguments = None) -> Module:
    """Read an export field by field, since `jax.export.deserialize` needs the program's classes."""
    purpose = f"{file} is from jax.export, and reading it"
    imported("flatbuffers", purpose)
    serialization = imported("jax._src.export.serialization", purpose)
    try:
        exported = serialization.ser_flatbuf.Exported.GetRootAs(data)

        def each(name: str) -> list[Any]:
            return list(map(getattr(exported, name), range(getattr(exported, f"{name}Length")())))

        avals = each("InAvals") or list(map(exported.UniqueAvals, each("InAvalsIdxs")))
        symbols = [[x.Shape(n).decode() for n in range(x.ShapeLength())] for x in avals]
        dtypes = [serialization._dtype_kind_to_dtype[x.Dtype()] for x in avals]
        shapes = list(map(_shape_of, symbols, dtypes))
        kept, platforms = each("ModuleKeptVarIdx"), each("Platforms")
        source = exported.MlirModuleSerializedAsNumpy().tobytes()
    # Flatbuffers check nothing, so a damaged one can raise any exception.
    except Exception as error:
        raise ParseError(f"cannot read {file} as a jax.export artefact: {error!r}") from None
    program, shapes = MlirModule(source, file), _sizes(file, shapes, arguments)
    sizes: dict[str, int] = {}
    for names, shape in zip(symbols, shapes, strict=True):
        for name, size in zip(names, shape.dims, strict=False):
            if sizes.setdefault(name, size) != size:
                raise InputError(f"in {file}, the inputs make {name} both {sizes[name]} and {size}")
    if program.is_symbolic:
        hidden = program.parameters[: len(program.parameters) - len(kept)]
        program.refine(hidden + [shapes[n] for n in kept])
    platform = platforms.index(b"cpu") if b"cpu" in platforms else 0
    return _as_called(_converted(program), shapes, kept, [platform])


def callbacks_of(module: Module) -> dict[int, Any]:
    """Return a lowering's Python callbacks, which its text leaves out."""
    ops = filter(is_python_callback, module.entry.walk())
    return {callback_index(op): op.attr("callback") for op in ops if op.attr("callback")}


def with_callbacks(module: Module, functions: Mapping[int, Any]) -> Module:
    def attach(b: Builder, op: Instruction) -> Instruction | None:
        function = is_python_callback(op) and functions.get(callback_index(op))
        return b.copy(op, op.operands, callback=function) if function else None

    return rewrite_module(module, attach) if functions else module


def _with_all_parameters(module: Module, facts: Any, constants: Sequence[Any]) -> Module:
    """Restore the unused parameters from JAX's `facts` on a lowering.

    Closed-over Refs come last.
    """
    avals, kept, mutation = facts["all_args_info"].in_avals, facts["kept_var_idx"], facts["mut"]
    refs = mutation.in_mut if mutation else []
    kept = {n - len(constants) for n in (*kept, *range(len(avals), len(avals) + len(refs)))}
    shapes = [_shape_of(x.shape, x.dtype) for x in (*avals[len(constants) :], *refs)]
    return _as_called(module, shapes, {n for n in kept if n >= 0}, constants)


def from_lowering(lowering: Any, name: str) -> Module:
    """Do as `from_lowered` does, for the private object behind a `jax.stages.Lowered`."""
    facts = lowering.compile_args
    module = from_stablehlo(bytecode_of(lowering.stablehlo()), name)
    module = with_callbacks(module, dict(enumerate(facts["host_callbacks"])))
    return _with_all_parameters(module, facts, lowering.const_args)


def from_lowered(lowered: Any, name: str = "<jax>") -> Module:
    """Convert the result of `jax.jit(f).lower(…)`.

    The parameters are all the leaves of f's arguments. A Ref is a parameter, and its final value
    follows the function's own results.
    """
    return from_lowering(lowered._lowering, name)


def from_compiled(compiled: Any, name: str) -> Module:
    """Return the optimised module of `jax.jit(f).lower(…).compile()`."""
    executable = compiled._executable
    module = _reparse(compiled.runtime_executable().hlo_modules()[0], name)
    facts = {
        "all_args_info": executable._all_args_info,
        "kept_var_idx": executable._kept_var_idx,
        "mut": executable._mut,
    }
    return _with_all_parameters(module, facts, compiled._params.const_args)


def to_stablehlo(module: Module) -> str:
    """Return the module as StableHLO text.

    Tuples among the arguments and the result become their arrays, in order.

    Fusions are inlined and layouts dropped, since StableHLO has neither.
    """
    hlo = imported("jaxlib._hlo", "writing StableHLO")
    require_executable(module)
    try:
        proto = hlo.hlo_module_from_text(str(portable(module))).as_serialized_hlo_module_proto()
        converter = imported("jaxlib._jax", "writing StableHLO").mlir
        text = converter.xla_computation_to_mlir_module(hlo.XlaComputation(proto))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(f"jaxlib cannot convert it to StableHLO: {reason}") from None
    return with_device_counts(text, module)


def with_device_counts(stablehlo: str, module: Module) -> str:
    """Restore the numbers of replicas and partitions, which jaxlib's conversion may leave out."""
    counts = {"num_partitions": module.num_partitions, "num_replicas": module.replica_count}
    for name, count in counts.items():
        if count > 1 and f"mhlo.{name}" not in stablehlo:
            stablehlo = stablehlo.replace(
                "attributes {", f"attributes {{mhlo.{name} = {count} : i32, ", 1
            )
    return stablehlo
