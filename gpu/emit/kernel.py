"""A kernel under construction, with its buffers, and the finished result."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ...ir import Shape
from ..indexing import Index
from .code import Code
from .scalars import ctype, from_memory, to_memory

VECTOR_BYTES = 16
MAX_DIRECT_ARGUMENTS = 480
"""A kernel's parameters must fit in 4 KiB. Beyond this it gets one table of pointers."""

_HEADERS = {
    "integers": ("Int<",),
    "floats": ("float_", "to_", "from_", "Minifloat"),
    "complex": ("complex_",),
    "atomics": ("atomic_update",),
    "peers": ("peer_barrier",),
}


@cache
def _header(name: str) -> str:
    return (Path(__file__).with_name("cuda") / f"{name}.cuh").read_text(encoding="utf-8")


def program_source(kernels: Sequence[str]) -> str:
    """The kernels, after those headers that they use."""
    text = "\n".join(kernels)
    used = [name for name, marks in _HEADERS.items() if any(mark in text for mark in marks)]
    return "\n".join([*map(_header, ["base", *used]), text])


@dataclass(frozen=True)
class Kernel:
    """Its arguments are its buffers, then its integers. Nothing from a module's names gets in."""

    emitter: str
    body: str
    buffers: tuple[tuple[int, str], ...]
    """The number and C++ element type of each buffer that it uses."""
    blocks: int
    threads: int
    integers: tuple[str, ...] = ()
    overwritable: frozenset[int] = frozenset()
    """Inputs that may be the output's own buffer: each element is read only by its writer."""
    shared_bytes: int = 0
    """Of dynamic (`extern __shared__`) memory, for each block."""

    def source(self, aliased: frozenset[int] = frozenset()) -> tuple[str, str]:
        """The code, after a name that hashes it. `aliased` buffers overlap another."""
        buffers = [
            f"{element}* {'' if n in aliased else '__restrict__ '}b{n}"
            for n, element in self.buffers
        ]
        prologue = ""
        if len(buffers) > MAX_DIRECT_ARGUMENTS:
            prologue = "".join(
                f"  {t}* b{n} = ({t}*)table[{k}];\n" for k, (n, t) in enumerate(self.buffers)
            )
            buffers = ["void* const* table"]
        parameters = ", ".join([*buffers, *(f"int {name}" for name in self.integers)])
        rest = f"({parameters}) {{\n{prologue}{self.body}\n}}\n"
        name = f"{self.emitter}_{hashlib.sha256(f'{self.threads}{rest}'.encode()).hexdigest()[:12]}"
        return name, f'extern "C" __global__ void __launch_bounds__({self.threads}) {name}{rest}'


@dataclass(frozen=True)
class Step:
    """One launch of a kernel."""

    kernel: Kernel
    integers: tuple[int, ...] = ()


@dataclass
class KernelBuilder:
    """Buffers are numbered inputs first, then outputs. All are dense and row-major."""

    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    code: Code = field(default_factory=Code)
    vector_width: int = 1
    addresses_read: dict[int, set[Index]] = field(default_factory=dict)

    def thread_in_grid(self, blocks: int, threads: int) -> Index:
        return self.code.index("blockIdx.x", 0, blocks - 1) * threads + self.thread_in_block(
            threads
        )

    def thread_in_block(self, threads: int) -> Index:
        return self.code.index("threadIdx.x", 0, threads - 1)

    def each(self, count: int, threads: int) -> tuple[int, Index]:
        """One thread for each of `count` items: the number of blocks, and this thread's item."""
        blocks = -(-count // threads)
        item = self.thread_in_grid(blocks, threads)
        if blocks * threads > count:
            self.code.line(f"if ({item} >= {count}) return;")
        return blocks, self.code.index(str(item), 0, count - 1)

    def _lanes(self, shape: Shape) -> int:
        return min(self.vector_width, VECTOR_BYTES // shape.type.dtype.itemsize)

    def load(self, number: int, address: Index) -> str:
        """Where the address is a constant past an aligned one, its whole vector is loaded, once."""
        shape = self.inputs[number]
        self.addresses_read.setdefault(number, set()).add(address)
        lanes, text = self._lanes(shape), f"b{number}[{address}]"
        while lanes > 1 and (shape.size % lanes or any(c % lanes for c in address.terms.values())):
            lanes //= 2
        if lanes > 1 and (address.terms or shape.size <= self.vector_width):
            lane = address.constant % lanes
            vector = self.code.let("auto", f"load_vector<{lanes}>(b{number} + ({address - lane}))")
            text = f"{vector}.at[{lane}]"
        return self.code.let(ctype(shape.type), from_memory(shape.type, text))

    def output(self, number: int) -> str:
        return f"b{len(self.inputs) + number}"

    def read_output(self, number: int, address: Index | str) -> str:
        element = self.outputs[number].type
        return self.code.read(
            ctype(element), from_memory(element, f"{self.output(number)}[{address}]")
        )

    def store(self, number: int, address: Index | str, value: str) -> None:
        self.code.line(
            f"{self.output(number)}[{address}] = {to_memory(self.outputs[number].type, value)};"
        )

    def store_run(self, number: int, address: Index, values: Sequence[str]) -> None:
        """Store neighbouring values, from an address that is a multiple of their count."""
        element, lanes = self.outputs[number].type, self._lanes(self.outputs[number])
        for first in range(0, len(values), lanes):
            if lanes == 1:
                self.store(number, address + first, values[first])
                continue
            run = ", ".join(to_memory(element, value) for value in values[first : first + lanes])
            vector = f"Vector<{ctype(element)}, {lanes}>{{{{{run}}}}}"
            self.code.line(f"store_vector({self.output(number)} + ({address + first}), {vector});")

    def finish(
        self,
        emitter: str,
        blocks: int,
        threads: int,
        integers: tuple[str, ...] = (),
        overwritable: frozenset[int] = frozenset(),
    ) -> Kernel:
        types = [(n, f"const {ctype(self.inputs[n].type)}") for n in sorted(self.addresses_read)]
        types += [(n, ctype(s.type)) for n, s in enumerate(self.outputs, len(self.inputs))]
        return Kernel(
            emitter,
            "\n".join(self.code.lines),
            tuple(types),
            blocks,
            threads,
            integers,
            overwritable,
        )


def block_size(items: int, most: int = 256) -> int:
    return min(most, -(-items // 32) * 32)


def power_of_two_at_least(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
