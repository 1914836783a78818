"""A module with its arguments, which prints as the Python that makes it again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir import InputError, Module, Shape, parse
from ...ir.scanner import Scanner, parse_shape
from ...ir.text.literals import literal_text, read_literal
from ...ir.types import element_type

_MOST_PRINTED = 4096
_INDENT = "    "


def _printed(value: Any, indent: str) -> str:
    if isinstance(value, tuple | list):
        inner = indent + _INDENT
        lines = "".join(f"\n{inner}{_printed(x, inner)}," for x in value)
        return f"({lines}\n{indent})" if value else "()"
    if not isinstance(value, np.ndarray | np.generic):
        return repr(value)
    shape = Shape(element_type(value.dtype), value.shape)
    return f'"{shape} {literal_text(value if value.size <= _MOST_PRINTED else None, shape)}"'


def _read(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_read, value))
    if not isinstance(value, str):
        return value
    shape, _, literal = value.strip().partition(" ")
    scanner = Scanner(literal, "<argument>")
    if (array := read_literal(scanner, parse_shape(shape))) is None:
        raise InputError(f"{value} was too large to print; give an array in its place")
    if not scanner.at_end:
        scanner.fail_expected("the end of the argument")
    return array


class _Pair(NamedTuple):
    module: Module
    args: tuple[Any, ...]
    """The module's arguments; for several devices, a tuple of them for each."""


class Example(_Pair):
    """The module may be given as HLO text, and an argument as text: `"f32[2] {1, nan}"`."""

    __slots__ = ()

    def __new__(cls, module: Module | str, args: Sequence[Any] = ()) -> "Example":
        return super().__new__(
            cls, parse(module) if isinstance(module, str) else module, _read(args)
        )

    def __repr__(self) -> str:
        text = str(self.module).strip().replace("\\", "\\\\").replace('"""', '""\\"')
        return f'Example(\n{_INDENT}"""\n{text}\n""",\n{_INDENT}{_printed(self.args, _INDENT)},\n)'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would print a named tuple field by field."""
        printer.text(repr(self))
