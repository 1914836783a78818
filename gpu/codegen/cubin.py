"""Reads each kernel's resources from its cubin, since the assembler's report may be missing."""

import io
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_SIZED = 4
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F
"""Attributes of the section `.nv.info`, as `nvdisasm` shows them."""


class Resources(NamedTuple):
    registers: int
    spill_bytes: int
    """The part of a thread's stack frame that is beyond the arrays which its PTX declares."""
    shared_bytes: int
    """Static shared memory only."""


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        end = at + 4 + size * (form == _SIZED)
        yield attribute, info[at + 4 : end]
        at = end


def resources(cubin: bytes, ptx: str) -> dict[str, Resources]:
    """Returns the resources of each kernel, by its name."""
    from elftools.elf.elffile import ELFFile  # It is slow to import, and only compiles need it.

    elf, figures = ELFFile(io.BytesIO(cubin)), {}
    symbols: Any = elf.get_section_by_name(".symtab")
    info = elf.get_section_by_name(".nv.info")
    for attribute, payload in _attributes(info.data() if info else b""):
        if attribute in (_FRAME_SIZE, _REGISTER_COUNT):
            symbol, value = struct.unpack("<II", payload)
            figures[symbols.get_symbol(symbol).name, attribute] = value
    found = {}
    for name, body in re.findall(r"(?s)\.entry\s+([\w$]+)(.*?)(?=\.entry\s|\Z)", ptx):
        declared = sum(map(int, re.findall(r"\.local\s[^;\[]*\w\[(\d+)\];", body)))
        spilled = max(0, figures[name, _FRAME_SIZE] - -(-declared // 8) * 8)
        shared = sum(map(int, re.findall(r"\.shared\s[^;\[]*\w\[(\d+)\];", body)))
        found[name] = Resources(figures[name, _REGISTER_COUNT], spilled, shared)
    return found
