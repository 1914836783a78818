"""Reads a file, whatever its compression and encoding."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from typing import IO, Any

from ..errors import InputError
from ..limiting import current_limits
from ..outputs import FilePath

STANDARD_INPUT = "-"
MLIR_BYTECODE = b"ML\xefR"

_CHUNK_BYTES = 1 << 20
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"\xfd7zXZ": lzma} | {
    b"BZh%d" % level: bz2 for level in range(1, 10)
}
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
"""Only these are tried, since a short file would also fit many encodings that nobody uses for
code."""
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


def decode(data: bytes) -> str:
    """Turn bytes into text. This is the only place that decides on an encoding."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    # Text with a terminal's colour codes counts as binary, and is given no encoding.
    return data.decode(found["encoding"] or "utf-8", "replace")


def read_text(path: FilePath) -> str:
    """Read a text file that a person may have saved, in any usual encoding or compression."""
    return decode(read_bytes(os.fspath(path)))


def is_proto(data: bytes) -> bool:
    """Say whether these bytes are a serialised proto.

    Every message that holds a module starts with its first field, whose tag is a line feed.

    The field's length comes next, and is not zero, as it would be in UTF-16 text.
    """
    is_binary = data[1:2] != b"\0" and _CONTROL_BYTES.search(data, 0, 4096) is not None
    return is_binary and data.startswith(b"\n") and not data.lstrip().startswith(b"HloModule")


def is_exported(data: bytes) -> bool:
    """Recognise an export: a flatbuffer that starts with a small offset and holds MLIR."""
    return data[1:4] == bytes(3) and MLIR_BYTECODE in data


def module_text(data: bytes, name: str) -> str:
    """Decode a file that should hold modules, or say what other kind of file it is."""
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{name} is {what}, not a module")
    if data[257:263] in (b"ustar\0", b"ustar "):
        raise InputError(f"{name} is a tar archive; unpack it and give the folder")
    return decode(data)
