"""Cuts modules out of logs, which have other lines around them and a prefix on each line."""

import itertools
import re

from ..scanner import without_comments

_APART = r'(?<![\w"%.\-])'
_HEADER = re.compile(r"HloModule\b(?: +%?[\w.\-]++ *+([,:\n]))?")
_MLIR_HEADER = re.compile(
    r"module(?: @[\w.$\-]++)?(?: attributes \{[^\n]{0,9999})? \{ *+\n"
    r'[^\n]{0,400}?(?:func (?:public |private )?@|"func\.func"|sdy\.mesh @)'
)
_LATER_LINE = re.compile(rf"{_APART}(?:ENTRY +%?[\w.\-]+ *[({{]|ROOT +%?[\w.\-]+ *=|func\.func )")
_CODE = re.compile(r"[{}]| = |=\(*[\w\-]+[\[(]")
_ALIAS = re.compile(r" *[#!][\w.]+ = ")
_LONGEST_PREFIX = 300


def _line_start(text: str, position: int) -> int:
    return text.rfind("\n", 0, position) + 1


def _headers(text: str) -> list[int]:
    """Find the modules' headers, which start a line or follow a prefix and are not in strings."""
    found = []
    for header in (*_HEADER.finditer(text), *_MLIR_HEADER.finditer(text)):
        nearby = text[max(header.start() - _LONGEST_PREFIX, 0) : header.start()]
        above, _, before = nearby.rpartition("\n")
        is_prefix = (
            (header.re is _MLIR_HEADER or header[1])
            and len(before) < _LONGEST_PREFIX
            and before.count('"') % 2 == 0
            and not re.search(r"[\w%.\-]\Z", before[-1:])
        )
        if (is_prefix or not before.strip()) and above.rpartition("\n")[2].strip() != '"':
            found.append(header.start())
    return sorted(found)


def _prefix(text: str) -> re.Pattern[str] | None:
    """Find the log's prefix on a line inside the module. Numbers and spaces in it may vary."""
    later = _LATER_LINE.search(text, text.find("\n") + 1 or len(text))
    words = text[_line_start(text, later.start()) : later.start()].strip() if later else ""
    if not words or len(words) > _LONGEST_PREFIX or _CODE.search(words):
        return None
    tokens = re.findall(r"\d+|[^\d\s]", words)
    pattern = " *+".join(r"\d++" if token.isdigit() else re.escape(token) for token in tokens)
    return re.compile(rf"^ *+{pattern}(?:(?<!\w)|(?!\w))", re.M)


def _blanked(prefix: re.Pattern[str] | None, text: str) -> str:
    """Replace each prefix with spaces, so that errors give the right column."""
    return prefix.sub(lambda found: " " * len(found[0]), text) if prefix else text


def _mlir_only(before: str, text: str) -> str:
    """Keep only a module, and the definitions of locations on either side of it."""
    lines, depth = text.split("\n"), 0
    for n, line in enumerate(lines):
        bare = re.sub(r'"(?:[^"\\]++|\\.)*+"|//.*', "", line)
        depth += bare.count("{") - bare.count("}")
        if depth <= 0 and "{-#" not in text:
            lines[n + 1 :] = itertools.takewhile(_ALIAS.match, lines[n + 1 :])
            break
    leading = itertools.takewhile(_ALIAS.match, reversed(before.split("\n")[:-1]))
    return "\n".join([*reversed(list(leading)), *lines])


def modules_in(text: str) -> list[tuple[int, str]]:
    """Return, for each module that has a header, the lines before it and its text from there on.

    The parser stops at the end of an HLO module, so the text may run past that.
    """
    code, found, line, counted = without_comments(text), [], 0, 0
    for start, end in itertools.pairwise([*_headers(code), len(text)]):
        first = _line_start(text, start)
        own = (
            " " * (start - first)
            + text[start : end if end == len(text) else _line_start(text, end)]
        )
        prefix = _prefix(code[start:end])
        own, before = _blanked(prefix, own), text[counted:first]
        line, counted, leading = line + before.count("\n"), first, 0
        if not text.startswith("HloModule", start):
            whole = _mlir_only(_blanked(prefix, before), own)
            leading, own = whole.count("\n", 0, whole.index(own.partition("\n")[0])), whole
        found.append((line - leading, own))
    return found
