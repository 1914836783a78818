"""Reads a file, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from typing import IO, Any

from ..errors import InputError, Location, ParseError
from ..limiting import current_limits

STANDARD_INPUT = "-"
MLIR_BYTECODE = b"ML\xefR"

_CHUNK_BYTES = 1 << 20
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"\xfd7zXZ": lzma} | {
    b"BZh%d" % level: bz2 for level in range(1, 10)
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an .npz file",
    b"\x93NUMPY": "an .npy file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"version https://git-lfs": "a Git LFS pointer",
}
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a]")


def shown_name(path: str) -> str:
    return "<stdin>" if path == STANDARD_INPUT else path


def _read_within_limit(file: IO[bytes], name: str) -> bytes:
    limits, chunks, size = current_limits(), [], 0
    while chunk := file.read(_CHUNK_BYTES):
        chunks.append(chunk)
        size += len(chunk)
        if size > limits.max_file_bytes:
            raise InputError(limits.refusal("max_file_bytes", f"{name} holds too many bytes"))
    return b"".join(chunks)


def read_bytes(path: str) -> bytes:
    name = shown_name(path)
    try:
        if path == STANDARD_INPUT:
            data = _read_within_limit(sys.stdin.buffer, name)
        else:
            with open(path, "rb") as file:
                data = _read_within_limit(file, name)
        for magic, library in _COMPRESSIONS.items():
            if data.startswith(magic):
                return _read_within_limit(library.open(io.BytesIO(data)), name)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {name}: {reason}") from None
    return data


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = data[0:16:2], data[1:16:2]
    if len(odd) == 8 and (all(even), any(odd)) == (True, False):
        return "utf-16-le"
    return "utf-16-be" if len(odd) == 8 and all(odd) and not any(even) else "utf-8"


def is_proto(data: bytes) -> bool:
    """Every message that holds a module starts with its first field, whose tag is a line feed."""
    is_binary = _encoding(data) == "utf-8" and _CONTROL_BYTES.search(data, 0, 4096) is not None
    return is_binary and data.startswith(b"\n") and not data.lstrip().startswith(b"HloModule")


def is_exported(data: bytes) -> bool:
    """A flatbuffer starts with the small offset of its root, and JAX's holds MLIR's bytecode."""
    return data[1:4] == bytes(3) and MLIR_BYTECODE in data


def decode(data: bytes, name: str) -> str:
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{name} is {what}, not a module")
    if data[257:263] in (b"ustar\0", b"ustar "):
        raise InputError(f"{name} is a tar archive; unpack it and give the folder")
    encoding = _encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, "replace")
        place = Location(name, before.count("\n") + 1, len(before) - before.rfind("\n"))
        raise ParseError(f"the file is not {encoding.upper()} text", place) from None
