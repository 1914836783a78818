"""A cursor over HLO text, with the pieces of syntax that need no symbol table."""

import difflib
import re
from collections.abc import Iterable
from typing import NoReturn

from .errors import Location, ParseError
from .limiting import current_limits
from .shapes import UNBOUNDED, Layout, Shape
from .types import TUPLE, TYPES

_STRING = r'(?<!\\)"(?:[^"\\]++|\\.)*+"'
_COMMENT_OR_STRING = re.compile(r'(?<!\\)"(?:[^"\\\n]++|\\.)*+"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)
_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"%?([A-Za-z_][\w.\-]*)\s*")
_ARRAY = re.compile(r"([a-z]\w*)\s*\[([^\[\]{}]*)\](?:\s*\{\s*((?:[\d:][^{}]*)?)\})?\s*")
_SHAPE_START = re.compile(r"\(|b\(|[a-z]\w*\s*\[")
_FLAT_BRACES = re.compile(rf'\{{(?:[^{{}}"]++|{_STRING})*+\}}', re.S)
_BRACE_OR_STRING = re.compile(rf"[{{}}]|{_STRING}", re.S)
_WORD_OR_STRING = re.compile(rf"{_STRING}|[\w.+\-?>]+", re.S)
_DIM = re.compile(r"\s*+(?:(<=)?\s*+(\d{1,18})|\?)\s*")
_MOST_ELEMENTS = 1 << 59
"""This limit lets an array's bytes be counted in 64 bits."""


def _blank(match: re.Match[str]) -> str:
    text = match[0]
    if text[0] == '"' or (text[1] == "*" and not text.endswith("*/")):
        return text
    return re.sub(r"[^\n]", " ", text) if "\n" in text else " " * len(text)


def without_comments(text: str) -> str:
    """Replace comments with spaces, so that positions stay true."""
    return _COMMENT_OR_STRING.sub(_blank, text) if "//" in text or "/*" in text else text


class Scanner:
    """A cursor that always rests on a token, since every method skips the white space after it."""

    def __init__(self, text: str, file: str, first_line: int = 1) -> None:
        self.text = without_comments(text)
        self.file = file
        self.limits = current_limits()
        self.position = 0
        self._shapes: dict[str, Shape] = {}
        self._located = (0, first_line, -1)
        """The last place that was asked for, its line, and the line feed before it."""
        self.advance(0)

    def advance(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        self.position = space.end() if space else position

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def locate(self, position: int | None = None) -> Location:
        position = self.position if position is None else position
        last, line, feed = self._located
        passed = self.text.count("\n", last, position) - self.text.count("\n", position, last)
        if passed:
            feed = self.text.rfind("\n", 0, position)
        self._located = (position, line + passed, feed)
        return Location(self.file, line + passed, position - feed)

    def fail(self, message: str, position: int | None = None) -> NoReturn:
        raise ParseError(message, self.locate(position))

    def fail_expected(self, what: str) -> NoReturn:
        found = self.text[self.position : self.position + 24].split(None, 1)
        self.fail(f"expected {what}, found {repr(found[0]) if found else 'the end of the text'}")

    def require_shallow(self, depth: int, what: str, location: Location | None = None) -> None:
        if depth > self.limits.max_nesting:
            message = self.limits.refusal("max_nesting", f"{what} nest deeper than {depth - 1}")
            raise ParseError(message, location or self.locate())

    def require_countable(self, dims: Iterable[int], location: Location | None = None) -> None:
        count = 1
        for size in dims:
            count *= max(size, 1)
            if count > _MOST_ELEMENTS:
                raise ParseError("this shape's size overflows 64 bits", location or self.locate())

    def sees(self, token: str) -> bool:
        return self.text.startswith(token, self.position)

    def sees_pattern(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self.text, self.position) is not None

    def accept(self, token: str) -> bool:
        if not self.text.startswith(token, self.position):
            return False
        self.advance(self.position + len(token))
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail_expected(repr(token))

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.advance(found.end())
        return found

    def name(self, what: str) -> str:
        found = _NAME.match(self.text, self.position) or self.fail_expected(what)
        self.position = found.end()
        return found[1]

    def raw_value(self) -> str:
        """Read a word, a string or anything in balanced braces."""
        start = self.position
        simple = self.match(_FLAT_BRACES) or self.match(_WORD_OR_STRING)
        if simple:
            return simple[0]
        if not self.sees("{"):
            self.fail_expected("a value")
        depth = 0
        for token in _BRACE_OR_STRING.finditer(self.text, start):
            depth += (token[0] == "{") - (token[0] == "}")
            if depth == 0:
                self.advance(token.end())
                return self.text[start : token.end()]
        return self.fail("this '{' is never closed")

    def sees_shape(self) -> bool:
        return self.sees_pattern(_SHAPE_START)

    def shape(self, depth: int = 0) -> Shape:
        array = _ARRAY.match(self.text, self.position)
        if array:
            shape = self._shapes.get(array[0]) or self._array_shape(array)
            self._shapes[array[0]] = shape
            self.position = array.end()
            return shape
        self.require_shallow(depth, "tuples")
        if self.accept("b("):
            inner = self.shape(depth + 1)
            self.expect(")")
            return Shape(inner.type, inner.dims, (), inner.layout, inner.dynamic, is_buffer=True)
        if not self.accept("("):
            self.fail_expected("a shape")
        elements = []
        while not self.accept(")"):
            if elements:
                self.expect(",")
            elements.append(self.shape(depth + 1))
        return Shape.tuple_of(elements)

    def _array_shape(self, array: re.Match[str]) -> Shape:
        element = TYPES.get(array[1], TUPLE)
        if element is TUPLE:
            self.fail(f"unknown element type {array[1]!r}")
        dims, dynamic = [], set()
        for d, text in enumerate(array[2].split(",") if array[2].strip() else ()):
            dim = _DIM.fullmatch(text) or self.fail(f"bad dimension size {text.strip()!r}")
            dims.append(int(dim[2]) if dim[2] else UNBOUNDED)
            if dim[1] or not dim[2]:
                dynamic.add(d)
        self.require_countable(dims)
        layout = None
        if array[3] is not None:
            order, _, details = array[3].partition(":")
            axes = "".join(order.split()).split(",") if order.strip() else []
            if sorted(axes) != sorted(map(str, range(len(dims)))):
                self.fail(f"layout {{{order}}} does not order {len(dims)} dimensions")
            layout = Layout(tuple(map(int, axes)), details.strip())
        return Shape(element, tuple(dims), (), layout, frozenset(dynamic))


def parse_shape(text: str) -> Shape:
    scanner = Scanner(text, "<shape>")
    shape = scanner.shape()
    if not scanner.at_end:
        scanner.fail_expected("the end of the shape")
    return shape


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100], list(known), 1)
    return f"; did you mean {close[0]!r}?" if close else ""
