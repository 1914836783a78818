"""Brings StableHLO and MHLO, of any age, to the form that jaxlib converts to HLO."""

import importlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import InputError, Location, ParseError, UnsupportedError
from ..shapes import TOKEN_SHAPE, UNBOUNDED, Shape
from ..types import S64, TYPES
from .dialects import collectives_as_constraints, drop_foreign_attributes, inline_resources

_SYMBOL = re.compile(r'@(?:"([^"]+)"|([\w.$-]+))')
_SYMBOLIC = re.compile(r"tensor<[\dx]*\?[\d?x]*(?:complex<f\d+>|\w+)>")
_NOW_ARRAYS = re.compile(
    r"""\b(broadcast_dimensions|broadcast_sizes|dimensions|permutation|slice_sizes|fft_length
    |start_indices|limit_indices|strides|edge_padding_low|edge_padding_high|interior_padding
    |window_dimensions|window_strides|window_dilations|base_dilations|window_reversal
    |lhs_dilation|rhs_dilation|known_(?:non)?expanding_dimensions)
    \s*=\s*dense<\[?([^<>\[\]]*)\]?>\s*:\s*tensor<(\d{1,3})x(i64|i1)>""",
    re.X,
)
_OLD_SPELLINGS = {
    r'#(mhlo|stablehlo)<"([^"]*)">': r"#\1<\2>",
    r'\b(comparison_direction|fft_type|rng_distribution) = "(\w+)"': r"\1 = #mhlo<\1 \2>",
    r'\bcompare_type = "(\w+)"': r"compare_type = #mhlo<comparison_type \1>",
    r'\btranspose_a = "(\w+)"': r"transpose_a = #mhlo<transpose \1>",
    r'(?<=[\[ ])"(DEFAULT|HIGH|HIGHEST)"(?=[\],])': r"#mhlo<precision \1>",
    r"(?m)^(\s*)(?:builtin\.)?func(?= (?:public |private )?@)": r"\1func.func",
    r"\breverse = \[([01, ]+)\]": lambda m: m[0].replace("0", "false").replace("1", "true"),
}


def imported(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.removeprefix("google.").partition(".")[0].removesuffix("lib")
        message = f"{purpose} needs {package}: install hlocheck's `xla` extra"
        raise UnsupportedError(message) from None


def _as_array(old: re.Match[str]) -> str:
    values = old[2] if "," in old[2] else ", ".join([old[2]] * int(old[3]))
    return f"{old[1]} = array<{old[4]}{': ' * bool(values)}{values}>"


def _modernised(text: str) -> str:
    """Update old spellings without changing line numbers.

    MHLO has kept the dense attributes that StableHLO gave up.
    """
    for old, new in _OLD_SPELLINGS.items():
        text = re.sub(old, new, text)
    return _NOW_ARRAYS.sub(_as_array, text) if re.search(r"\bstablehlo\.", text) else text


def bytecode_of(module: Any) -> bytes:
    file = io.BytesIO()
    module.operation.write_bytecode(file)
    return file.getvalue()


def _shape(text: str) -> Shape:
    """Convert an MLIR type to a shape. Any type but a ranked tensor becomes a token."""
    tensor = re.match(r"tensor<((?:[\d?]+x)*)(complex<f\d+>|\w+)", text)
    if not tensor:
        return TOKEN_SHAPE
    dims = [UNBOUNDED if size == "?" else int(size) for size in tensor[1].split("x")[:-1]]
    special = {"i1": "pred", "complex<f32>": "c64", "complex<f64>": "c128"}
    name = special.get(tensor[2]) or re.sub("^s?i", "s", tensor[2].lower()).replace("ui", "u")
    return Shape(TYPES.get(name, S64), tuple(dims))


class MlirFunction(NamedTuple):
    name: str
    is_entry: bool
    """Whether the function is a program by itself, because it is `main`, or it is public and
    nothing calls it."""


def _name(function: Any) -> str:
    return function.attributes["sym_name"].value


def _is_public(function: Any) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


def _callees(function: Any) -> set[str]:
    text = function.get_asm(large_elements_limit=1, use_local_scope=True, assume_verified=True)
    return {quoted or bare for quoted, bare in _SYMBOL.findall(text)} - {_name(function)}


class MlirFile:
    """Parsed MLIR, which may hold several programs."""

    def __init__(self, source: str | bytes, file: str, first_line: int = 1) -> None:
        purpose = f"{file} is StableHLO, and reading it"
        self.file = file
        self.jaxlib = imported("jaxlib._jax", purpose).mlir
        self._ir = imported("jaxlib.mlir.ir", purpose)
        self._new_context = imported("jax._src.interpreters.mlir", purpose).make_ir_context
        self._context = self._new_context()
        if isinstance(source, bytes) and source[5:].startswith(b"StableHLO_v"):
            self.module = self._call("deserialize_portable_artifact", source, self._context)
        else:
            self.module = self._parsed(
                source if first_line == 1 else "\n" * (first_line - 1) + str(source)
            )
        if any(op.operation.name == "vhlo.func_v1" for op in self.module.body.operations):
            data = bytecode_of(self.module)
            self.module = self._call("deserialize_portable_artifact", data, self._context)

    def _call(self, function: str, *args: Any, **options: Any) -> Any:
        try:
            return getattr(self.jaxlib, function)(*args, **options)
        except (RuntimeError, ValueError) as error:
            raise ParseError(f"cannot read {self.file} as StableHLO: {error}") from None

    def _parsed(self, source: str | bytes) -> Any:
        try:
            return self._ir.Module.parse(source, self._context)
        except self._ir.MLIRError as error:
            if isinstance(source, str) and (newer := _modernised(source)) != source:
                return self._parsed(newer)
            if not self._context.allow_unregistered_dialects:
                self._context.allow_unregistered_dialects = True
                return self._parsed(source)
            first = next(iter(error.error_diagnostics), error)
            place = re.search(r'"-":(\d+):(\d+)', str(getattr(first, "location", "")))
            line, column = map(int, place.groups()) if place else (1, 1)
            location = Location(self.file, line, column)
            raise ParseError(f"cannot read it as StableHLO: {first.message}", location) from None

    def _definitions(self, module: Any = None) -> Iterator[Any]:
        """Return the functions that have bodies, in nested modules too."""
        for op in (module or self.module.operation).regions[0].blocks[0].operations:
            if op.operation.name == "builtin.module":
                yield from self._definitions(op.operation)
            elif op.operation.name == "func.func" and len(op.regions[0].blocks):
                yield op.operation

    @property
    def functions(self) -> list[MlirFunction]:
        found = list(self._definitions())
        roots = [op for op in found if _is_public(op) or _name(op) == "main"] or found
        called = set().union(*map(_callees, found)) if len(roots) > 1 else set()
        entries = {op for op in roots if _name(op) == "main" or _name(op) not in called}
        return [MlirFunction(_name(op), op in entries) for op in found]


class MlirModule(MlirFile):
    """One program in MLIR, whose entry is named `main`.

    `entry` is that function's position in `functions`. It is needed where there are several.
    """

    def __init__(
        self, source: str | bytes, file: str, first_line: int = 1, entry: int | None = None
    ) -> None:
        super().__init__(source, file, first_line)
        with self._context, self._ir.Location.unknown():
            self._keep_only(self._only_entry() if entry is None else entry)
            if self._context.allow_unregistered_dialects:
                drop_foreign_attributes(self._ir, self.module, self._new_context(), file)
            inline_resources(self._ir, self.module, file)
            collectives_as_constraints(self._ir, self.module)

    @property
    def _functions(self) -> dict[str, Any]:
        return {_name(op): op for op in self._definitions()}

    def _only_entry(self) -> int:
        entries = {n: found.name for n, found in enumerate(self.functions) if found.is_entry}
        chosen = [n for n, name in entries.items() if name == "main"] or list(entries)
        if len(chosen) != 1:
            names = ", ".join(f"@{name}" for name in list(entries.values())[:8])
            reason = f"any of {names} could be its entry" if names else "no function to run"
            raise ParseError(f"{self.file} has no @main, and {reason}")
        return chosen[0]

    def _keep_only(self, position: int) -> None:
        """Drop the functions that this one does not call, since they might not convert."""
        ir, entry = self._ir, list(self._definitions())[position]
        name, has_others = _name(entry), sum(found.is_entry for found in self.functions) > 1
        if entry.parent != self.module.operation:
            self.module = self._parsed(bytecode_of(entry.parent))
        elif name == "main" and not has_others:
            return
        functions, needed = self._functions, [name]
        for caller in needed:
            needed += sorted(_callees(functions[caller]) & functions.keys() - set(needed))
        for unused in functions.keys() - set(needed):
            functions[unused].erase()
        if name != "main" and "main" in needed:
            for caller in needed:
                ir.SymbolTable.replace_all_symbol_uses("main", "main.called", functions[caller])
            ir.SymbolTable.set_symbol_name(functions["main"], "main.called")
        ir.SymbolTable.set_symbol_name(functions[name], "main")
        functions[name].attributes["sym_visibility"] = ir.StringAttr.get("public")
        if has_others:
            self.module.operation.attributes["sym_name"] = ir.StringAttr.get(name)

    @property
    def bytecode(self) -> bytes:
        return bytecode_of(self.module)

    def count(self, name: str) -> int:
        """Return `num_partitions` or `num_replicas`, which jaxlib's conversion drops."""
        attributes = self.module.operation.attributes
        return attributes[f"mhlo.{name}"].value if f"mhlo.{name}" in attributes else 1

    @property
    def _type(self) -> Any:
        return self._functions["main"].attributes["function_type"].value

    @property
    def parameters(self) -> list[Shape]:
        return [_shape(str(t)) for t in self._type.inputs]

    @property
    def is_symbolic(self) -> bool:
        """A dimension that has a bound is dynamic, as HLO's may be, and not symbolic."""
        text = self.module.operation.get_asm(large_elements_limit=1)
        return "@shape_assertion" in text or _SYMBOLIC.search(text) is not None

    def refine(self, shapes: Sequence[Shape]) -> None:
        """Give the parameters these sizes, and every other value the sizes that follow."""
        ir, main = self._ir, self._functions["main"]
        with self._context, ir.Location.unknown():
            block, types = main.regions[0].blocks[0], []
            for argument, shape in zip(block.arguments, shapes, strict=True):
                old = argument.type
                types.append(
                    ir.RankedTensorType.get(shape.dims, old.element_type)
                    if "?" in str(old)
                    else old
                )
                if types[-1] != old:
                    argument.set_type(types[-1])
                    start = ir.InsertionPoint.at_block_begin(block)
                    cast = ir.Operation.create("stablehlo.convert", [old], [argument], ip=start)
                    argument.replace_all_uses_except(cast.result, cast)
            signature = ir.FunctionType.get(types, self._type.results)
            main.attributes["function_type"] = ir.TypeAttr.get(signature)
        try:
            refined = self.jaxlib.refine_polymorphic_shapes(self.bytecode, enable_shardy=True)
        except (RuntimeError, ValueError) as error:
            reason = " ".join(str(error).split())[:1000]
            raise InputError(f"cannot fix the symbolic shapes of {self.file}: {reason}") from None
        self.module = self._parsed(refined)

    def to_xla(self) -> Any:
        """Convert the program to jaxlib's HloModule."""
        data = self.bytecode
        if b"mhlo\0" in data:
            data = self._call("mhlo_to_stablehlo", data)
        return self._call("mlir_module_to_xla_computation", data, False, False).get_hlo_module()
