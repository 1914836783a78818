"""Reads the attributes that are dictionaries: frontend attributes and backend configs."""

import codecs
import re
from collections.abc import Mapping
from functools import lru_cache

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|->|[{}\[\]()<>,=]', re.S)
_NESTING = {**dict.fromkeys("{[(<", 1), **dict.fromkeys("}])>", -1)}


def unquoted(text: str) -> str:
    if len(text) < 2 or text[0] + text[-1] != '""':
        return text
    return codecs.escape_decode(text[1:-1].encode())[0].decode(errors="replace")


@lru_cache(maxsize=1024)
def read_fields(text: str | None) -> Mapping[str, str]:
    """Read `{a=1,b="text"}` or MLIR's `{a = 1 : i32}`. Values stay as written, but unquoted."""
    text = unquoted(text or "").strip()
    fields, depth, name, start = {}, 0, None, 1
    for token in _TOKEN.finditer(text):
        if depth == 1 and token[0] in (",", "}") + ("=",) * (name is None):
            word, start = unquoted(text[start : token.start()].strip()), token.end()
            if name is not None:
                fields[name] = word
            name = word if token[0] == "=" else None
        depth += _NESTING.get(token[0], 0)
    return fields
