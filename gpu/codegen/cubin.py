"""What the assembler gave each kernel, read from the cubin, since its report may be missing."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

_SIZED = 4
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F
"""Attributes of the section `.nv.info`, as `nvdisasm` shows them."""


class Resources(NamedTuple):
    registers: int
    spill_bytes: int
    """Of each thread's stack frame, beyond the arrays that its PTX declares."""
    shared_bytes: int
    """Without the dynamic part."""


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()


def _sections(elf: bytes) -> dict[str, bytes]:
    (start,), (size, count, names) = (
        struct.unpack_from("<Q", elf, 40),
        struct.unpack_from("<3H", elf, 58),
    )
    headers = [struct.unpack_from("<I20xQQ", elf, start + n * size) for n in range(count)]
    data = [elf[offset : offset + length] for _, offset, length in headers]
    return {_string(data[names], h[0]): d for h, d in zip(headers, data, strict=True)}


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        end = at + 4 + size * (form == _SIZED)
        yield attribute, info[at + 4 : end]
        at = end


def resources(cubin: bytes, ptx: str) -> dict[str, Resources]:
    sections, figures = _sections(cubin), {}
    symbols = [n for (n,) in struct.iter_unpack("<I20x", sections[".symtab"])]
    for attribute, payload in _attributes(sections.get(".nv.info", b"")):
        if attribute in (_FRAME_SIZE, _REGISTER_COUNT):
            symbol, value = struct.unpack("<II", payload)
            figures[_string(sections[".strtab"], symbols[symbol]), attribute] = value
    found = {}
    for name, body in re.findall(r"(?s)\.entry\s+([\w$]+)(.*?)(?=\.entry\s|\Z)", ptx):
        declared = sum(map(int, re.findall(r"\.local\s[^;\[]*\w\[(\d+)\];", body)))
        spilled = max(0, figures[name, _FRAME_SIZE] - -(-declared // 8) * 8)
        shared = sum(map(int, re.findall(r"\.shared\s[^;\[]*\w\[(\d+)\];", body)))
        found[name] = Resources(figures[name, _REGISTER_COUNT], spilled, shared)
    return found
