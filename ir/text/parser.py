"""Parses HLO text into modules. It checks only the syntax, and `verify` checks the rest."""

import copyreg
import re
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from ..attributes import CALLEE_LISTS, CALLEES, CODECS, Raw
from ..devices import with_implied_partitions
from ..errors import LimitError, Location, ParseError, VerifyError
from ..module import Computation, Instruction, Module
from ..ops import RULES, UNDECLARED, infer_shape
from ..scanner import Scanner, suggestion
from ..shapes import Shape
from .literals import read_literal
from .precisions import with_widest_operands
from .respelling import Respeller, binds_late

SECOND_MODULE = "a second module starts here; give each its own text"
_HEADER = re.compile(r"HloModule\b")
_ENTRY = re.compile(r"ENTRY\s")
_ASSIGNMENT = re.compile(r"(ROOT\s+)?%?([A-Za-z_][\w.\-]*)\s*=")
_MORE_OF_A_MODULE = re.compile(
    r"ENTRY\b|ROOT\b|HloModule\b|[}%]|[A-Za-z_][\w.\-]*+\s*(?:\{|\(\)|\([\w.\-]+:|=\s*\(*\w+[\[(])"
)
_OPCODE = re.compile(r"([a-z][\w\-]*)\s*\(")
_PLAIN_OPERAND = re.compile(r"%?([A-Za-z_][\w.\-]*+)\s*([,)])\s*")
_ATTRIBUTE = re.compile(r",\s*([\w.\-]+)\s*=")
_NUMBER = re.compile(r"\d{1,9}")
_TABLE = re.compile(
    r"(?:FileNames|FunctionNames|FileLocations|StackFrames)\b(?!\s*[({])"
    r'(?:\s*\d+\s+(?:"(?:[^"\\]|\\.)*"|\{[^{}]*\}))*'
)
_COMPACT_GROUPS = re.compile(
    r"\[[\d,\s]*\]\s*<=\s*\[[\d,\s]*\](?:\s*T\([\d,\s]*\))?|mesh\[[^{}\n]*\{[^{}]*\}"
)
_ASYNC_SUGAR = re.compile(r"(.+)-(start|update|done)")
_STAYS_ON_ASYNC_START = frozenset(
    """metadata sharding frontend_attributes control-predecessors async_execution_thread
    backend_config output_to_operand_aliasing""".split()
)


def parse_module(text: str, file: str = "<string>", line: int = 1) -> Module:
    """Read the text of exactly one module, which starts at this line of the file."""
    return _Parser(Scanner(text, file, line)).module()


# A module is pickled as its text, because pickling the graph would recurse once per instruction.
copyreg.pickle(Module, lambda module: (parse_module, (str(module),)))


@lru_cache(maxsize=4096)
def _decode(name: str, text: str) -> Any:
    return CODECS[name].read(text)


class _Body:
    """A computation being read."""

    def __init__(self, is_fragment: bool = False) -> None:
        self.instructions: dict[str, Instruction] = {}
        self.elements: dict[tuple[Instruction, int], Instruction] = {}
        self.root: Instruction | None = None
        self.is_fragment = is_fragment
        self._parameters = 0

    def add(self, op: Instruction) -> Instruction:
        self.instructions[op.name] = op
        self._parameters += op.opcode == "parameter"
        return op

    def add_parameter(self, name: str, shape: Shape, location: Location) -> Instruction:
        number = {"number": self._parameters}
        return self.add(Instruction(name, "parameter", shape, (), number, location))


class _Parser:
    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.computations: dict[str, Computation] = {}
        self.call_depths: dict[Computation, int] = {}
        self.depth = 0
        self.respeller = Respeller()

    def module(self) -> Module:
        scanner = self.scanner
        location = scanner.locate()
        name, attributes = None, {}
        if scanner.match(_HEADER):
            name = scanner.name("the module's name")
            scanner.accept(":")
            attributes = self._attributes()
        tables = []
        while table := scanner.match(_TABLE):
            tables.append(table[0].replace("\r", ""))
        entry = None
        if scanner.sees_pattern(_ASSIGNMENT):
            entry = self._fragment()
        while not (scanner.at_end and self.computations):
            if entry and name and not scanner.sees_pattern(_MORE_OF_A_MODULE):
                break  # The rest belongs to the log around the module.
            start = scanner.position
            is_entry = scanner.match(_ENTRY)
            if is_entry and entry:
                scanner.fail("a module has only one ENTRY computation", start)
            if scanner.sees_pattern(_HEADER):
                scanner.fail(SECOND_MODULE)
            computation = self._computation()
            entry = computation if is_entry else entry
        self.respeller.finish()
        computations = tuple(self.computations.values())
        entry = entry or computations[-1]
        frozen = MappingProxyType(attributes)
        module = Module(
            name or entry.name, computations, entry, frozen, "\n\n".join(tables), location
        )
        return with_implied_partitions(module)

    def _fragment(self) -> Computation:
        """Read bare instructions, whose undefined operands are parameters if they carry shapes."""
        body, location = _Body(is_fragment=True), self.scanner.locate()
        while not self.scanner.at_end:
            self._statement(body)
        return self._define("main", body, {}, location)

    def _computation(self) -> Computation:
        scanner = self.scanner
        location = scanner.locate()
        name = scanner.name("a computation")
        if name in self.computations:
            raise ParseError(f"computation {name} is defined twice", location)
        signature = self._signature(named=True) if scanner.sees("(") else None
        computation = self._define(name, self._body(), self._attributes(), location)
        if signature and signature[1] != computation.root.shape:
            message = f"{name} is declared to return {signature[1]}, but its root is "
            raise ParseError(message + str(computation.root.shape), location)
        return computation

    def _signature(self, named: bool) -> tuple[tuple[Shape, ...], Shape]:
        scanner = self.scanner
        scanner.expect("(")
        shapes = []
        while not scanner.accept(")"):
            if shapes:
                scanner.expect(",")
            if named:
                scanner.name("a parameter's name")
                scanner.accept(":")
            shapes.append(scanner.shape())
        scanner.expect("->")
        return tuple(shapes), scanner.shape()

    def _body(self) -> _Body:
        self.scanner.expect("{")
        body = _Body()
        self._statement(body)
        while not self.scanner.accept("}"):
            self._statement(body)
        return body

    def _define(
        self, name: str, body: _Body, attributes: dict[str, Any], location: Location
    ) -> Computation:
        instructions = tuple(body.instructions.values())
        root = body.root or instructions[-1]
        computation = Computation(name, instructions, root, MappingProxyType(attributes), location)
        return self._register(name, computation, location)

    def _register(self, name: str, computation: Computation, location: Location) -> Computation:
        callees = (callee for op in computation.instructions for callee in op.called)
        depth = max((self.call_depths[callee] for callee in callees), default=0)
        self.scanner.require_shallow(depth + 1, "calls", location)
        self.call_depths[computation] = depth + 1
        self.computations[name] = computation
        return computation

    def _statement(self, body: _Body) -> None:
        scanner = self.scanner
        location = scanner.locate()
        head = scanner.match(_ASSIGNMENT) or scanner.fail_expected("an instruction")
        if head[2] in body.instructions:
            raise ParseError(f"%{head[2]} is defined twice", location)
        shape = scanner.shape() if scanner.sees_shape() else None
        instruction = self._operation(body, head[2], shape, location)
        if head[1]:
            if body.root:
                raise ParseError("a computation has only one ROOT", location)
            body.root = instruction

    def _operation(
        self, body: _Body, name: str, shape: Shape | None, location: Location
    ) -> Instruction:
        scanner = self.scanner
        start = scanner.position
        opcode = (scanner.match(_OPCODE) or scanner.fail_expected("an opcode and its operands"))[1]
        sugar = None if opcode in RULES else _ASYNC_SUGAR.fullmatch(opcode)
        if opcode not in RULES and not (sugar and sugar[1] in RULES):
            scanner.fail(f"unknown opcode {opcode!r}{suggestion(opcode, RULES)}", start)
        operands: tuple[Instruction, ...] = ()
        attributes: dict[str, Any] = {}
        if opcode == "parameter":
            number = scanner.match(_NUMBER) or scanner.fail_expected("a parameter number")
            attributes["number"] = int(number[0])
            scanner.expect(")")
        elif opcode == "constant":
            attributes["value"] = read_literal(
                scanner, shape or scanner.fail("a constant needs a shape", start)
            )
            scanner.expect(")")
        else:
            operands = self._operands(body)
        attributes = self._attributes(attributes)
        if opcode == "dot" and len(operands) > 2:
            opcode = "dot-general"
        if sugar:
            opcode = f"async-{sugar[2]}"
            if sugar[2] == "start":
                attributes = self._wrap_async(sugar[1], shape, operands, attributes, location)
        if shape is None:
            shape = self._inferred(
                Instruction(name, opcode, UNDECLARED, operands, attributes, location)
            )
        written = Instruction(name, opcode, shape, operands, attributes, location)
        *steps, op = self.respeller.respelled(written)
        for made in (*steps, op):
            for callee in made.called if made is not written else ():
                if callee not in self.call_depths:
                    self._register(_unused(callee.name, self.computations), callee, location)
            if made is not op and made.name in body.instructions:
                raise ParseError(f"%{made.name} is defined twice", location)
            body.add(made)
        return op

    def _inferred(self, op: Instruction) -> Shape:
        """Infer a shape, which unlike a written one may be far larger than its text."""
        try:
            shape = infer_shape(with_widest_operands(op))
        except VerifyError as error:
            message = f"no shape is given and none can be inferred: {error.message}"
            raise ParseError(message, op.location) from None
        self.scanner.require_countable(shape.dims, op.location)
        self.scanner.require_shallow(shape.totals.depth, "tuples", op.location)
        what = f"%{op.name} is a tuple of {{}} arrays"
        self.scanner.limits.require("max_instructions", shape.totals.leaves, what, op.location)
        return shape

    def _wrap_async(
        self,
        opcode: str,
        shape: Shape | None,
        operands: tuple[Instruction, ...],
        attributes: dict[str, Any],
        location: Location,
    ) -> dict[str, Any]:
        """`op-start` stands for an async-start of a computation that holds just `op`."""
        if shape is None or len(shape.elements) < 2:
            raise ParseError(f"{opcode}-start must have the shape (operands, result, …)", location)
        callee = attributes.get({"call": "to_apply", "fusion": "calls"}.get(opcode, ""))
        if callee and binds_late(shape, operands, callee):
            return {"calls": callee}
        body = _Body()
        parameters = tuple(
            body.add_parameter(f"async_param.{n}", operand.shape, location)
            for n, operand in enumerate(operands)
        )
        inner = {k: v for k, v in attributes.items() if k not in _STAYS_ON_ASYNC_START}
        body.instructions[opcode] = Instruction(
            opcode, opcode, shape.elements[1], parameters, inner, location
        )
        outer = {k: v for k, v in attributes.items() if k not in inner}
        name = _unused("async_wrapped", self.computations)
        return {"calls": self._define(name, body, {}, location), **outer}

    def _operands(self, body: _Body) -> tuple[Instruction, ...]:
        scanner = self.scanner
        operands: list[Instruction] = []
        closed = scanner.accept(")")
        while not closed:
            plain = _PLAIN_OPERAND.match(scanner.text, scanner.position)
            if plain and plain[1] in body.instructions:
                operands.append(body.instructions[plain[1]])
                scanner.position, closed = plain.end(), plain[2] == ")"
                continue
            operands.append(self._operand(body))
            closed = scanner.accept(")")
            if not closed and not scanner.accept(","):
                scanner.fail_expected("',' or ')'")
        return tuple(operands)

    def _operand(self, body: _Body) -> Instruction:
        scanner = self.scanner
        start = scanner.position
        shape = scanner.shape() if scanner.sees_shape() else None
        if scanner.sees_pattern(_OPCODE):
            self._descend()
            name = _unused(f"nested.{start}", body.instructions)
            nested = self._operation(body, name, shape, scanner.locate(start))
            self.depth -= 1
            return nested
        if body.is_fragment and shape and (scanner.sees(",") or scanner.sees(")")):
            name = _unused("parameter", body.instructions)
        else:
            name = scanner.name("an operand")
        operand = body.instructions.get(name)
        if operand is None:
            if body.is_fragment and shape:
                return body.add_parameter(name, shape, scanner.locate(start))
            hint = suggestion(name, list(body.instructions)[-200:])
            scanner.fail(f"%{name} is not defined before this use{hint}", start)
        while scanner.accept("#"):
            operand = self._element(body, operand)
        if shape is not None and shape != operand.shape:
            scanner.fail(f"%{name} is written as {shape} here but is {operand.shape}", start)
        return operand

    def _element(self, body: _Body, whole: Instruction) -> Instruction:
        """`%whole#1` stands for a get-tuple-element."""
        location = self.scanner.locate()
        index = int((self.scanner.match(_NUMBER) or self.scanner.fail_expected("an index"))[0])
        if index >= len(whole.shape.elements):
            raise ParseError(f"%{whole.name} is {whole.shape}, with no element {index}", location)
        if (whole, index) not in body.elements:
            name, shape = (
                _unused(f"{whole.name}_{index}", body.instructions),
                whole.shape.elements[index],
            )
            op = Instruction(name, "get-tuple-element", shape, (whole,), {"index": index}, location)
            body.elements[whole, index] = body.add(op)
        return body.elements[whole, index]

    def _descend(self) -> None:
        self.depth += 1
        self.scanner.require_shallow(self.depth, "instructions")

    def _attributes(self, found: dict[str, Any] | None = None) -> dict[str, Any]:
        scanner = self.scanner
        found = found or {}
        while key := scanner.match(_ATTRIBUTE):
            if key[1] in found:
                scanner.fail(f"attribute {key[1]} is given twice", key.start(1))
            found[key[1]] = self._attribute(key[1])
        return found

    def _attribute(self, name: str) -> Any:
        scanner = self.scanner
        start = scanner.position
        if name in CODECS:
            compact = name == "replica_groups" and scanner.match(_COMPACT_GROUPS)
            text = compact[0] if compact else scanner.raw_value()
            try:
                return _decode(name, text)
            except LimitError as error:
                scanner.fail(error.message, start)
            except (ParseError, ValueError, LookupError, TypeError, ArithmeticError):
                scanner.fail(f"{name} must be {CODECS[name].expected}, not {text[:60]}", start)
        if name in CALLEES:
            return self._callee()
        if name in CALLEE_LISTS:
            scanner.expect("{")
            callees = []
            while not scanner.accept("}"):
                if callees:
                    scanner.expect(",")
                callees.append(self._callee())
            return tuple(callees)
        if name == "entry_computation_layout":
            scanner.expect("{")
            signature = self._signature(named=False)
            scanner.expect("}")
            return signature
        if name == "outfeed_shape":
            return Raw(scanner.shape().text())
        if name == "literal":
            self._skip_shaped_literal()
            return Raw(scanner.text[start : scanner.position].rstrip())
        return Raw(scanner.raw_value())

    def _skip_shaped_literal(self) -> None:
        scanner = self.scanner
        if not scanner.accept("("):
            read_literal(scanner, scanner.shape())
            return
        self._descend()
        while not scanner.accept(")"):
            self._skip_shaped_literal()
            scanner.accept(",")
        self.depth -= 1

    def _callee(self) -> Computation:
        scanner = self.scanner
        start = scanner.position
        if scanner.sees("{"):
            self._descend()
            location, body = scanner.locate(), self._body()
            self.depth -= 1
            name = _unused("_", self.computations) if "_" in self.computations else "_"
            return self._define(name, body, {}, location)
        name = scanner.name("a computation's name")
        if name not in self.computations:
            hint = suggestion(name, self.computations)
            scanner.fail(f"computation {name} is not defined before this use{hint}", start)
        return self.computations[name]


def _unused(stem: str, taken: dict[str, Any]) -> str:
    name = f"{stem}.{len(taken)}"
    while name in taken:
        name += "_"
    return name
