"""Finds the modules in text that has been through editors, chats, logs and bug reports."""

import itertools
import re
from typing import NamedTuple

from ..scanner import without_comments
from .logs import modules_in

_ODD_SPACE_OR_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|([\u200b\u2060\ufeff])|([^\S\n ])')
_FENCE = re.compile(r"^ *+(`{3,}+|~{3,}+)([^`\n]*+)$", re.M)
_MODULE_START = re.compile(r"^ *+(?:HloModule|ENTRY)\b", re.M)
_INSTRUCTION = re.compile(r"= *+\(*+[a-z]++\d*+\w*+\[[\d,<=? ]*+\][^=\n]{0,400}\w\(")
_STATEMENT = re.compile(r"^ *+(?:ENTRY +%?[\w.\-]+ *[({]|ROOT +%?[\w.\-]+ *=)", re.M)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MLIR = re.compile(
    r"""(?:\s++|//[^\n]*+|[#!][^\n]*+)*+
    (?:module\b\s*[@{]|module\s+attributes|"?(?:func\.func|builtin\.module|sdy\.mesh))""",
    re.X,
)
_LIT_SPLIT = re.compile(r"^ *+// -----+ *+$", re.M)
_CAUSES = {
    r"HloModule [^\n]{0,2000}?\\n": "the module is in a string, with \\n for line ends: print it",
    r"^IR \{$": "this is PyTorch/XLA's own IR: save it with XLA_SAVE_TENSORS_FMT=hlo",
    r"^ *+(?:[IWEF]\d{4} |\[?\d{4}-\d\d-\d\d|\[?\d\d:\d\d:\d\d|> |E  )": (
        "this looks like a log: remove the lines, or the starts of lines, that are not the module's"
    ),
}


class Piece(NamedTuple):
    text: str
    line: int
    """The line of the whole text on which this piece starts."""

    @property
    def is_mlir(self) -> bool:
        return _MLIR.match(self.text) is not None

    @property
    def likely_cause(self) -> str:
        """Suggest why parsing failed, if the text around the module is the likely reason."""
        for pattern, cause in _CAUSES.items():
            if re.search(pattern, self.text[:100_000], re.M):
                return f"; {cause}"
        return ""

    @property
    def name(self) -> str | None:
        found = re.search(r"^ *+HloModule +%?([\w.\-]+)", self.text, re.M)
        return found[1] if found else None


def _with_plain_spaces(text: str) -> str:
    """Replace unusual spaces. Strings keep their contents, and lines keep their numbers."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    if text.isascii() and "\t" not in text:
        return text
    return _ODD_SPACE_OR_STRING.sub(lambda m: "" if m[1] else " " if m[2] else m[0], text)


def _cut(whole: Piece, spans: list[tuple[int, int]]) -> list[Piece]:
    pieces, line, counted = [], whole.line, 0
    for start, end in spans:
        line, counted = line + whole.text.count("\n", counted, start), start
        pieces.append(Piece(whole.text[start:end], line))
    return pieces


def _code_blocks(whole: Piece) -> list[Piece]:
    """Return the fenced blocks of Markdown that look like modules. Other text is one block."""
    text = whole.text
    fences = list(_FENCE.finditer(text)) if "```" in text or "~~~" in text else []
    if not fences or _MODULE_START.search(text, 0, fences[0].start()):
        return [whole]
    spans, opening = [], None
    for fence in fences:
        if opening is None:
            opening = fence
        elif fence[1].startswith(opening[1]) and not fence[2].strip():
            spans.append((opening.end(), fence.start()))
            opening = None
    blocks = _cut(whole, [*spans, (opening.end(), len(text))] if opening else spans)
    modules = [
        block
        for block in blocks
        if _MODULE_START.search(block.text) or _INSTRUCTION.search(block.text) or block.is_mlir
    ]
    return modules or blocks[:1]


def _modules(block: Piece) -> list[Piece]:
    if block.is_mlir:
        cuts = [0, *(found.start() for found in _LIT_SPLIT.finditer(block.text)), len(block.text)]
        parts = _cut(block, list(itertools.pairwise(cuts)))
        return [part for part in parts if re.search(r"^ *+(?!//)\S", part.text, re.M)]
    found = [Piece(text, block.line + skipped) for skipped, text in modules_in(block.text)]
    if not found:
        return [block]
    before = Piece("\n".join(block.text.split("\n", found[0].line - block.line)[:-1]), block.line)
    # A module may lack its header, but prose that only mentions instructions is not a module.
    return [before, *found] if _STATEMENT.search(without_comments(before.text)) else found


def pieces(text: str) -> list[Piece]:
    """Return the text of each module. There is always at least one."""
    blocks = _code_blocks(Piece(_with_plain_spaces(text), 1))
    return [piece for block in blocks for piece in _modules(block)]
