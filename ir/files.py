"""Reads modules from files."""

import codecs
import gzip
import os
import re
import zlib
from pathlib import Path

from . import jax_bridge
from .errors import InputError, Location, ParseError
from .module import Module
from .parser import parse

_MLIR_TEXT = re.compile(
    r"(?:\s++|//[^\n]*+|#[^\n]*+)*+(?:module\b(?!\S)\s*[@{a]|func\.func|\"builtin)"
)
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def load(path: str | os.PathLike[str]) -> Module:
    """Read HLO text or, with the `xla` extra, StableHLO or a serialised HLO proto."""
    file = os.fspath(path)
    try:
        data = Path(file).read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"cannot read {file}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if data.startswith(b"ML\xefR"):
        return jax_bridge.from_stablehlo(data, file)
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not utf16 and _CONTROL_BYTES.search(data):
        return jax_bridge.from_proto(data, file)
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        column = error.start - data.rfind(b"\n", 0, error.start)
        raise ParseError("the file is not UTF-8 text", Location(file, line, column)) from None
    return jax_bridge.from_stablehlo(text, file) if _MLIR_TEXT.match(text) else parse(text, file)
