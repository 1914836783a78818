"""Splits PTX into functions, variables and statements. Statements are decoded when first run."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .errors import PtxError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_LINE_DIRECTIVE = re.compile(r"^[ \t]*\.(?:version|target|address_size|loc|file)\b.*$", re.M)
_FUNCTION = re.compile(
    r"\s*(?:\.(?:visible|weak|extern)\s+)*\.(entry|func)\s*(?:\(([^()]*)\))?\s*([\w$]+)\s*"
    r"(?:\(([^()]*)\))?([^{;]*)([{;])"
)
_ITEM = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|(?:@(!?)([%\w$]+)\s+)?([^\s;]+)\s*([^;]*);)")
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak|extern)\s+)*\.(global|const|shared|local|param)\s+(?:\.align\s+\d+\s+)?"
    r"\.([bsuf])(8|16|32|64)\s+(?:\.ptr\s*(?:\.\w+\s*)?(?:\.align\s+\d+\s+)?)?([\w$]+)\s*(?:\[(\d{0,18})\])?"
    r"\s*(?:=\s*\{?([^{}]*)\}?)?\s*"
)
_MOST_BYTES = {"shared": 228 << 10, "local": 512 << 10}
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")


class Variable(NamedTuple):
    name: str
    space: str
    size: int
    contents: bytes | None = None
    is_dynamic: bool = False
    """Whether it is shared memory whose size comes with each launch."""


class Scope:
    """Registers declared between a pair of braces, which hide those outside."""

    def __init__(self, parent: "Scope | None", number: int) -> None:
        self.parent, self.number = parent, number
        self.widths: dict[str, int] = {}
        self.accessors: dict[Any, Any] = {}
        """Readers and writers already made for operands here."""

    def find(self, name: str) -> tuple[str, int] | None:
        """A register's unique name and its width in bits (1 for a predicate)."""
        width = self.widths.get(name) or self.widths.get(name.rstrip("0123456789") + "<>")
        if width:
            return f"{name}#{self.number}" if self.number else name, width
        return self.parent.find(name) if self.parent else None


class Statement(NamedTuple):
    opcode: str
    arguments: str
    guard: str | None
    negated: bool
    scope: Scope

    @property
    def operands(self) -> list[str]:
        return _OPERAND.findall(self.arguments)

    def __str__(self) -> str:
        return " ".join([self.opcode, *self.arguments.split()])


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    results: list[Variable]
    max_threads: int = 1024
    shared_bytes: int = 0
    """Of the static shared memory that it declares."""
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    decoded: dict[int, Any] = field(default_factory=dict)


@dataclass(eq=False)
class PtxModule:
    target: int = 90
    """The compute capability that it was compiled for."""
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)


def integer_literal(text: str) -> int:
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0)


def _variable(text: str) -> Variable:
    found = _VARIABLE.fullmatch(text.strip())
    if not found:
        raise PtxError(f"cannot read the declaration {text.strip()[:80]!r}")
    space, _, bits, name, count, values = found.groups()
    width = int(bits) // 8
    if count == "" and values is None:
        if space != "shared":
            raise PtxError(f"{name} has no size")
        return Variable(name, space, 0, is_dynamic=True)
    try:
        numbers = (
            [integer_literal(v.strip()) % (1 << 8 * width) for v in values.split(",")]
            if values
            else []
        )
    except ValueError:
        raise PtxError(f"cannot read the initial value of {name}") from None
    size = width * int(count or max(len(numbers), 1))
    if size > _MOST_BYTES.get(space, 1 << 22):
        raise PtxError(f"{name} is too large for {space} memory")
    contents = np.array(numbers, f"<u{width}").tobytes().ljust(size, b"\0")
    return Variable(name, space, size, contents if space in ("global", "const") else None)


def _variables(text: str | None) -> list[Variable]:
    return [_variable(part) for part in text.split(",")] if text and text.strip() else []


def _declare_registers(scope: Scope, declaration: str) -> None:
    found = re.fullmatch(
        r"\.reg\s*\.(pred|(?:[bsuf]|bf)(8|16|32|64)(x2)?)\s+(.*)", declaration, re.S
    )
    if not found:
        raise PtxError(f"cannot read the declaration {declaration!r}")
    for name in found[4].split(","):
        width = int(found[2] or 1) * (2 if found[3] else 1)
        scope.widths[re.sub(r"<\d+>", "<>", name.strip())] = width


def _read_body(text: str, position: int, function: Function, module: PtxModule) -> int:
    scope: Scope | None = Scope(None, 0)
    while scope:
        item = _ITEM.match(text, position)
        if not item:
            raise PtxError(f"{function.name} is cut off")
        position = item.end()
        brace, label, negated, guard, opcode, arguments = item.groups()
        if brace:
            scope = Scope(scope, position) if brace == "{" else scope.parent
        elif label:
            function.labels[label] = len(function.statements)
        elif opcode[0] != ".":
            function.statements.append(Statement(opcode, arguments, guard, bool(negated), scope))
        elif opcode.startswith(".reg"):
            _declare_registers(scope, f"{opcode} {arguments}")
        elif opcode not in (".pragma", ".param"):
            variable = _variable(f"{opcode} {arguments}")
            module.variables[variable.name] = variable
            function.shared_bytes += variable.size * (variable.space == "shared")
    function.statements.append(Statement("ret", "", None, False, Scope(None, 0)))
    return position


def parse_ptx(source: str) -> PtxModule:
    text = _LINE_DIRECTIVE.sub("", _COMMENT.sub("", source)).rstrip("\0 \t\r\n")
    target = re.search(r"^\.target\s+sm_(\d{2,3})", source, re.M)
    module, position = PtxModule(int(target[1])) if target else PtxModule(), 0
    while position < len(text):
        if header := _FUNCTION.match(text, position):
            kind, results, name, parameters, directives, ending = header.groups()
            position = header.end()
            if ending == "{":
                function = Function(
                    name, kind == "entry", _variables(parameters), _variables(results)
                )
                if limit := re.search(r"\.maxntid\s+(\d{1,9})", directives):
                    function.max_threads = int(limit[1])
                module.functions[name] = function
                position = _read_body(text, position, function, module)
        else:
            declaration = text[position:].partition(";")[0]
            variable = _variable(declaration)
            module.variables[variable.name] = variable
            position += len(declaration) + 1
    return module
