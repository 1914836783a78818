"""Splits PTX into functions, variables and statements. Statements are decoded when first run."""

import math
import re
import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import PtxError, PtxPlace

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_LINE_DIRECTIVE = re.compile(r"^[ \t]*\.(?:version|target|address_size|loc|file)\b.*$", re.M)
_DEBUG_SECTION = re.compile(r"\.section\s+\.debug\w*\s*\{[^{}]*\}")
_FUNCTION = re.compile(
    r"\s*(?:\.(?:visible|weak|extern)\s+)*\.(entry|func)\s*(?:\(([^()]*)\))?\s*([\w$]+)\s*"
    r"(?:\(([^()]*)\))?([^{;]*)([{;])"
)
_ITEM = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|(?:@(!?)([%\w$]+)\s+)?([^\s;{]+)\s*([^;]*);)")
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak|extern|common)\s+)*\.(global|const|shared|local|param)\s+"
    r"(?:\.align\s+(\d{1,9})\s+)?\.([bsuf])(8|16|32|64)\s+"
    r"(?:\.ptr\s*(?:\.\w+\s*)?(?:\.align\s+\d+\s+)?)?([\w$]+)\s*(?:\[(\d{0,18})\])?"
    r"\s*(?:=\s*\{?([^{}]*)\}?)?\s*"
)
_MOST_BYTES = {"shared": 228 << 10, "local": 512 << 10}
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")
_NAME = re.compile(r"[%\w$]+")
_HINTS = frozenset(["minnctapersm", "maxnctapersm", "maxnreg", "maxclusterrank", "noreturn"])
_SHARED_START = 1024
"""The driver keeps this much of each block's shared memory for itself."""


class Variable(NamedTuple):
    name: str
    space: str
    size: int
    contents: bytes | None = None
    is_dynamic: bool = False
    """Whether it is shared memory whose size comes with each launch."""
    alignment: int = 1


class BlockScope:
    """What is declared between a pair of braces, which hides the same names outside."""

    def __init__(self, parent: "BlockScope | None", number: int) -> None:
        self.parent, self.number = parent, number
        self.widths: dict[str, int] = {}
        self.labels: dict[str, int] = {}
        self.branch_targets: dict[str, list[str]] = {}
        self.variables: dict[str, str] = {}
        """Their names in the module, which are unique."""
        self.accessors: dict[Any, Any] = {}
        """Readers and writers already made for operands here."""
        self._found: dict[str, tuple[str, int] | None] = {}

    def find(self, name: str) -> tuple[str, int] | None:
        """A register's unique name and its width in bits (1 for a predicate)."""
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> tuple[str, int] | None:
        width = self.widths.get(name)
        if not width and (stem := name.rstrip("0123456789")) != name:
            count = self.widths.get(f"{stem}<count>", 0)
            width = int(name[len(stem) :]) < count and self.widths[f"{stem}<>"]
        if width:
            return f"{name}#{self.number}" if self.number else name, width
        return self.parent.find(name) if self.parent else None

    def look_up(self, table: str, name: str) -> Any:
        found = getattr(self, table).get(name)
        return self.parent.look_up(table, name) if found is None and self.parent else found

    def registers_in(self, text: str) -> set[str]:
        return {found[0] for name in _NAME.findall(text) if (found := self.find(name))}


class Statement(NamedTuple):
    opcode: str
    arguments: str
    guard: str | None
    negated: bool
    scope: BlockScope
    function: "Function"
    position: int

    @property
    def operands(self) -> list[str]:
        return _OPERAND.findall(self.arguments)

    @property
    def place(self) -> PtxPlace:
        line = self.function.module.text.count("\n", 0, self.position) + 1
        return PtxPlace(self.function.name, line, " ".join([self.opcode, *self.arguments.split()]))


@dataclass(eq=False, repr=False)
class Function:
    module: "PtxModule"
    name: str
    is_kernel: bool
    parameters: list[Variable]
    results: list[Variable]
    max_threads: int = 1024
    required_block: tuple[int, ...] | None = None
    body: str = ""
    variables: list[str] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    decoded: dict[int, Any] = field(default_factory=dict)
    insertions: set[int] = field(default_factory=set)
    """The positions of the loads and swaps that only put bits into a word, once decoded."""
    fed_stores: dict[int, tuple[set[int], bool] | None] = field(default_factory=dict)
    """By the position of a load, what `stores_fed_by` has said of it."""

    def reached(self) -> list["Function"]:
        """It and all that it calls."""
        found: list[Function] = [self]
        for caller in (function for function in found if "call" in function.body):
            for name in re.findall(r"\bcall[.\w]*\s*(?:\([^)]*\)\s*,\s*)?([\w$]+)", caller.body):
                if (callee := self.module.functions.get(name)) and callee not in found:
                    found.append(callee)
        return found

    @cached_property
    def uses_async_proxy(self) -> bool:
        return any("wgmma" in f.body or "cp.async.bulk" in f.body for f in self.reached())

    @cached_property
    def atomics(self) -> list[Statement]:
        return [s for s in self.statements if s.opcode.startswith(("atom.", "red."))]

    @cached_property
    def shared_variables(self) -> list[Variable]:
        functions = self.reached()
        return [
            variable
            for name, variable in self.module.variables.items()
            if variable.space == "shared"
            and any(
                name in f.variables or (name in f.body and name in _NAME.findall(f.body))
                for f in functions
            )
        ]

    @cached_property
    def shared_layout(self) -> dict[str, int]:
        """Where each array starts in a block's shared memory. The dynamic ones come last."""
        dynamic = [v for v in self.shared_variables if v.is_dynamic]
        groups = [[v] for v in self.shared_variables if not v.is_dynamic] + [dynamic]
        starts, end = {}, _SHARED_START
        for group in groups:
            end += -end % max([16, *(v.alignment for v in group)])
            starts |= {v.name: end for v in group}
            end += sum(v.size for v in group)
        return starts


@dataclass(eq=False, repr=False)
class PtxModule:
    text: str = ""
    """Without comments, but with every line in its place."""
    target: int = 90
    """The compute capability that it was compiled for."""
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)


def integer_literal(text: str) -> int:
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0)


def _initial_bits(text: str, is_float: bool, width: int) -> int:
    if is_float and text[:2].lower() != {4: "0f", 8: "0d"}.get(width):
        return int(np.array(float(text), f"f{width}").view(f"u{width}"))
    return integer_literal(text) % (1 << 8 * width)


def _variable(text: str) -> Variable:
    found = _VARIABLE.fullmatch(text.strip())
    if not found:
        raise PtxError(f"cannot read the declaration {text.strip()[:80]!r}")
    space, align, kind, bits, name, count, values = found.groups()
    width = int(bits) // 8
    alignment = max(int(align or 0), width)
    if count == "" and values is None:
        if space != "shared":
            raise PtxError(f"{name} has no size")
        return Variable(name, space, 0, is_dynamic=True, alignment=alignment)
    try:
        parts = values.split(",") if values else []
        numbers = [_initial_bits(part.strip(), kind == "f", width) for part in parts]
    except (ValueError, TypeError):
        raise PtxError(f"cannot read the initial value of {name}") from None
    size = width * int(count or max(len(numbers), 1))
    if size > _MOST_BYTES.get(space, 1 << 22):
        raise PtxError(f"{name} is too large for {space} memory")
    if width * len(numbers) > size:
        raise PtxError(f"{name} has more initial values than elements")
    contents = np.array(numbers, f"<u{width}").tobytes().ljust(size, b"\0")
    is_filled = space in ("global", "const")
    return Variable(name, space, size, contents if is_filled else None, alignment=alignment)


def _variables(text: str | None) -> list[Variable]:
    return [_variable(part) for part in text.split(",")] if text and text.strip() else []


def _declare_registers(scope: BlockScope, declaration: str) -> None:
    found = re.fullmatch(
        r"\.reg\s*\.(pred|(?:[bsuf]|bf)(8|16|32|64)(x2)?)\s+(.*)", declaration, re.S
    )
    if not found:
        raise PtxError(f"cannot read the declaration {declaration!r}")
    width = int(found[2] or 1) * (2 if found[3] else 1)
    for name in map(str.strip, found[4].split(",")):
        if several := re.fullmatch(r"(.*)<(\d{1,9})>", name):
            scope.widths |= {f"{several[1]}<>": width, f"{several[1]}<count>": int(several[2])}
        else:
            scope.widths[name] = width


def _declare_variable(scope: BlockScope, declaration: str, function: Function) -> None:
    variable, known = _variable(declaration), function.module.variables
    unique = f"{variable.name}#{len(known)}" if variable.name in known else variable.name
    scope.variables[variable.name], known[unique] = unique, variable._replace(name=unique)
    function.variables.append(unique)


def _read_body(position: int, function: Function) -> int:
    text, start, last_label = function.module.text, position, ""
    owner = weakref.proxy(function)  # A cycle would leave every kernel to the garbage collector.
    scope: BlockScope | None = BlockScope(None, 0)
    while scope:
        item = _ITEM.match(text, position)
        if not item:
            raise PtxError(f"{function.name} is cut off")
        position = item.end()
        brace, label, negated, guard, opcode, arguments = item.groups()
        if brace:
            scope = BlockScope(scope, position) if brace == "{" else scope.parent
        elif label:
            if label in scope.labels:
                raise PtxError(f"{function.name} defines {label} twice in one block")
            scope.labels[label], last_label = len(function.statements), label
        elif opcode[0] != ".":
            function.statements.append(
                Statement(opcode, arguments, guard, bool(negated), scope, owner, item.start(5))
            )
        elif opcode.startswith(".reg"):
            _declare_registers(scope, f"{opcode} {arguments}")
        elif opcode == ".branchtargets":
            scope.branch_targets[last_label] = _NAME.findall(arguments)
        elif opcode not in (".pragma", ".param"):
            _declare_variable(scope, f"{opcode} {arguments}", function)
    function.statements.append(
        Statement("ret", "", None, False, BlockScope(None, 0), owner, position)
    )
    function.body = text[start:position]
    return position


def _read_directives(text: str, function: Function) -> None:
    for name, *numbers in map(_NAME.findall, text.split(".")[1:]):
        extents = [int(n) for n in numbers if n.isdecimal() and len(n) < 10]
        if name == "maxntid":
            function.max_threads = min(math.prod(extents), 1024)
        elif name == "reqntid":
            function.required_block = (*extents, 1, 1)[:3]
        elif name not in _HINTS and (name, math.prod(extents)) != ("reqnctapercluster", 1):
            raise PtxError(f"the simulator does not implement .{name}, which {function.name} has")


def _line_breaks(found: re.Match[str]) -> str:
    return "\n" * found[0].count("\n")


def parse_ptx(source: str) -> PtxModule:
    text = _COMMENT.sub(_line_breaks if "/*" in source else "", source)
    text = _DEBUG_SECTION.sub(_line_breaks, _LINE_DIRECTIVE.sub("", text)).rstrip("\0 \t\r\n")
    if re.search(r"^\.address_size\s+32", source, re.M):
        raise PtxError("the simulator does not implement 32-bit addresses")
    target = re.search(r"^\.target\s+sm_(\d{2,3})", source, re.M)
    module, position = PtxModule(text, int(target[1]) if target else 90), 0
    while position < len(text):
        if header := _FUNCTION.match(text, position):
            kind, results, name, parameters, directives, ending = header.groups()
            position = header.end()
            if ending == "{":
                function = module.functions[name] = Function(
                    weakref.proxy(module),
                    name,
                    kind == "entry",
                    _variables(parameters),
                    _variables(results),
                )
                _read_directives(directives, function)
                position = _read_body(position, function)
        else:
            declaration = text[position:].partition(";")[0]
            if not declaration.lstrip().startswith(".pragma"):
                variable = _variable(declaration)
                module.variables[variable.name] = variable
            position += len(declaration) + 1
    return module
