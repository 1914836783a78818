"""The plugin compiles a Mosaic GPU kernel only if it can link the host code that launches it.

That code is never run here, so a library that only has the names will do. The real one comes with
jax-cuda12-plugin, which must match jaxlib's version exactly and changes how JAX starts.
"""

import os
import struct

_NAMES = """module_load get_function launch_kernel build_kernel_spec init_tma_desc
    init_tma_im2col_desc""".split()
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_HEADERS = 64 + 3 * 56


def library_like(other: str) -> str:
    """The path of an ELF library in memory, for the same processor as another library."""
    names, symbols = b"\0", bytes(24)
    for name in _NAMES:  # Each is a global function, at an address that holds no code.
        symbols += struct.pack("<IBBHQQ", len(names), 0x12, 0, 1, 64, 0)
        names += f"mosaic_gpu_{name}\0".encode()
    count = len(_NAMES) + 1
    # The hash table has one bucket, whose chain runs through all the symbols.
    table = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))
    at_symbols = _HEADERS + 6 * 16
    at_table = at_symbols + len(symbols)
    at_names = at_table + len(table)
    dynamic = struct.pack(
        "<12Q", 4, at_table, 5, at_names, 6, at_symbols, 10, len(names), 11, 24, 0, 0
    )
    segments = (_LOAD, 0, at_names + len(names)), (_DYNAMIC, _HEADERS, len(dynamic)), (_STACK, 0, 0)
    with open(other, "rb") as file:
        header = file.read(24) + struct.pack("<3QI6H", 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    for kind, start, size in segments:
        header += struct.pack("<2I6Q", kind, 6, start, start, start, size, size, 1 << 16)
    descriptor = os.memfd_create("mosaic_gpu_runtime")
    os.write(descriptor, header + dynamic + symbols + table + names)
    return f"/proc/self/fd/{descriptor}"
