"""Brings StableHLO and MHLO, of any age, to the form that jaxlib converts to HLO."""

import importlib
import io
import re
from collections.abc import Sequence
from typing import Any

from ..errors import InputError, Location, ParseError, UnsupportedError
from ..shapes import TOKEN_SHAPE, UNBOUNDED, Shape
from ..types import S64, TYPES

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
    """Lines keep their numbers. MHLO has kept the dense attributes that StableHLO gave up."""
    for old, new in _OLD_SPELLINGS.items():
        text = re.sub(old, new, text)
    return _NOW_ARRAYS.sub(_as_array, text) if re.search(r"\bstablehlo\.", text) else text


def bytecode_of(module: Any) -> bytes:
    file = io.BytesIO()
    module.operation.write_bytecode(file)
    return file.getvalue()


def _shape(text: str) -> Shape:
    """An MLIR type. Any but a ranked tensor's stands as a token."""
    tensor = re.match(r"tensor<((?:[\d?]+x)*)(complex<f\d+>|\w+)", text)
    if not tensor:
        return TOKEN_SHAPE
    dims = [UNBOUNDED if size == "?" else int(size) for size in tensor[1].split("x")[:-1]]
    special = {"i1": "pred", "complex<f32>": "c64", "complex<f64>": "c128"}
    name = special.get(tensor[2]) or re.sub("^s?i", "s", tensor[2].lower()).replace("ui", "u")
    return Shape(TYPES.get(name, S64), tuple(dims))


class MlirModule:
    """A parsed MLIR module, whose entry is named `main`."""

    def __init__(self, source: str | bytes, file: str, first_line: int = 1) -> None:
        purpose = f"{file} is StableHLO, and reading it"
        self.file = file
        self.jaxlib = imported("jaxlib._jax", purpose).mlir
        self._ir = imported("jaxlib.mlir.ir", purpose)
        self._context = imported("jax._src.interpreters.mlir", purpose).make_ir_context()
        if isinstance(source, bytes) and source[5:].startswith(b"StableHLO_v"):
            self.module = self._call("deserialize_portable_artifact", source, self._context)
        else:
            self.module = self._parsed(
                source if first_line == 1 else "\n" * (first_line - 1) + str(source)
            )
        if any(op.name == "vhlo.func_v1" for op in self._operations):
            self.module = self._call("deserialize_portable_artifact", self.bytecode, self._context)
        self._name_the_entry()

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
            first = next(iter(error.error_diagnostics), error)
            place = re.search(r'"-":(\d+):(\d+)', str(getattr(first, "location", "")))
            line, column = map(int, place.groups()) if place else (1, 1)
            location = Location(self.file, line, column)
            raise ParseError(f"cannot read it as StableHLO: {first.message}", location) from None

    @property
    def _operations(self) -> list[Any]:
        return [op.operation for op in self.module.body.operations]

    @property
    def _functions(self) -> dict[str, Any]:
        found = (op for op in self._operations if op.name == "func.func")
        return {op.attributes["sym_name"].value: op for op in found}

    def _name_the_entry(self) -> None:
        functions = self._functions
        if "main" in functions:
            return
        public = [
            name
            for name, op in functions.items()
            if "sym_visibility" not in op.attributes
            or op.attributes["sym_visibility"].value == "public"
        ]
        text = str(self.module)
        uncalled = [
            n
            for n in public or functions
            if len(re.findall(rf"@{re.escape(n)}(?![\w.$])", text)) < 2
        ]
        if len(uncalled) != 1:
            names = ", ".join(f"@{name}" for name in (uncalled or list(functions))[:8])
            reason = f"any of {names} could be its entry: rename one" if names else "no function"
            raise ParseError(f"{self.file} has no @main, and {reason}")
        self._ir.SymbolTable.set_symbol_name(functions[uncalled[0]], "main")

    @property
    def bytecode(self) -> bytes:
        return bytecode_of(self.module)

    def count(self, name: str) -> int:
        """`num_partitions` or `num_replicas`, which jaxlib's conversion drops."""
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
        """jaxlib's HloModule."""
        data = self.bytecode
        if b"mhlo\0" in data:
            data = self._call("mhlo_to_stablehlo", data)
        return self._call("mlir_module_to_xla_computation", data, False, False).get_hlo_module()
