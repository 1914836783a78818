"""Launches the kernels of Mosaic GPU, which XLA holds only as calls into the plugin.

The plugin dumps each kernel's PTX, and the host function that launches it. That function is a
straight run of LLVM that fills tensor maps. It comes from the module, so it is read and never run.
"""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

from ....gpu.devices.base import Binary, TiledTensor
from ....gpu.runtime.thunks import Buffer, KernelLaunch
from ....ir import Instruction, Module, UnsupportedError
from ....ir.library.kernels import MOSAIC_GPU
from .libraries import alone
from .memory import part

_ELEMENTS = dict(enumerate("u8 u16 u32 u64 f16 f32 bf16".split(), 1)) | {9: "s32", 10: "s64"}
"""The element type for each of Mosaic's numbers. The types that are left out are narrower than a
byte."""
_OBJECT = 1 << 40
"""Each buffer and each `alloca` starts at a multiple of this."""
_MAP_BYTES = 128
_STATEMENT = re.compile(r"\s*(?:(%\w+) = )?(\w+) (.*)")
_TOP_LEVEL_COMMA = re.compile(r", (?![^{]*\})")


def kernel_key(op: Instruction) -> str:
    """XLA's passes leave this as it is."""
    found = re.search(r'kernel_hash = ("(?:[^"\\]|\\.)*")', str(op.attr("backend_config")))
    return found[1] if found else op.name


def kernels_alone(module: Module) -> dict[str, str]:
    """A module for each kernel, so that no kernel's dump can be taken for another's."""
    calls = (x for x in module.entry.walk() if x.attr("custom_call_target") == MOSAIC_GPU)
    bare = (
        replace(
            x,
            attributes={k: v for k, v in x.attributes.items() if k not in ("sharding", "metadata")},
        )
        for x in calls
    )
    return {kernel_key(x): str(alone(x)) for x in bare}


def _size(kind: str) -> int:
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", kind):
        return int(array[1]) * _size(array[2])
    return 8 if kind == "ptr" else int(kind[1:]) // 8


class _Launch(NamedTuple):
    grid: Any
    cluster: Any
    block: Any
    shared_bytes: int
    parameters: int


class _HostFunction:
    """Memory holds whole values by their address, since each is read as it was stored."""

    def __init__(self, text: str, buffers: list[Buffer]) -> None:
        found = re.search(
            r"^define void @(?!_mlir)\w+_mosaic_gpu\((.*)\).*\n((?s:.*?))^}", text, re.M
        )
        if not found:
            raise ValueError("it has no function that launches")
        self._buffers, self._objects = buffers, len(buffers) + 1
        table = self._allocate()
        self.memory: dict[int, Any] = {
            table + 8 * n: _OBJECT * (n + 1) for n in range(len(buffers))
        }
        names = re.findall(r"%\w+", found[1])
        self._values: dict[str, Any] = dict.fromkeys(names, 0) | {names[-1]: table}
        self.launches: list[_Launch] = []
        for line in found[2].splitlines():
            if not (statement := _STATEMENT.fullmatch(re.sub(r", (align|!).*", "", line))):
                raise ValueError(line.strip())
            self._values[statement[1]] = self._evaluate(statement[2], statement[3])

    def _allocate(self) -> int:
        self._objects += 1
        return self._objects * _OBJECT

    def _value(self, operand: str) -> Any:
        word = operand.rpartition(" ")[2]
        if word in ("undef", "poison", "null"):
            return 0 if word == "null" else {}
        return self._values[word] if word.startswith("%") else int(word)

    def _evaluate(self, name: str, text: str) -> Any:
        text = re.sub(r"^((inbounds|nuw|nsw|nusw) )+", "", text)
        words = _TOP_LEVEL_COMMA.split(text)
        match name:
            case "alloca":
                return self._allocate()
            case "ptrtoint" | "inttoptr" | "zext" | "sext":
                return self._value(text.partition(" to ")[0])
            case "add" | "mul":
                return (sum if name == "add" else math.prod)(map(self._value, words))
            case "insertvalue":
                return self._value(words[0]) | {tuple(words[2:]): self._value(words[1])}
            case "extractvalue":
                return self._value(words[0])[tuple(words[1:])]
            case "getelementptr":
                kind, (address, first, *inner) = words[0], map(self._value, words[1:])
                if kind.startswith("{"):  # Its fields only have to lie apart.
                    return address + (inner[0] << 20)
                step = _size(kind.partition(" x ")[2][:-1]) if inner else 0
                return address + first * _size(kind) + step * sum(inner)
            case "load":
                address = self._value(words[1])
                if not words[0].startswith("["):
                    return self.memory[address]
                places = range(0, _size(words[0]), _MAP_BYTES)
                return [self.memory[address + n] for n in places]
            case "store":
                value, address = map(self._value, words)
                values = value if isinstance(value, list) else [value]
                self.memory |= {address + n * _MAP_BYTES: x for n, x in enumerate(values)}
            case "call":
                callee, _, arguments = text.partition("@")[2].removesuffix(")").partition("(")
                self._call(callee, [*map(self._value, arguments.split(", "))])
            case _ if name != "ret":
                raise ValueError(name)
        return None

    def buffer(self, address: int) -> Buffer:
        number, offset = divmod(address, _OBJECT)
        whole = self._buffers[number - 1]
        return part(whole, offset, whole.size - offset) if offset else whole

    def _call(self, callee: str, given: list[int]) -> None:
        if callee == "mosaic_gpu_init_tma_desc":
            target, base, kind, rank, sizes, strides, swizzle, box = given
            if kind not in _ELEMENTS:
                raise ValueError("a tiled copy of elements that are narrower than a byte")
            size = int(re.sub(r"\D", "", _ELEMENTS[kind])) // 8
            dims, steps, sides = (
                tuple(self.memory[start + 8 * n] for n in reversed(range(rank)))
                for start in (sizes, strides, box)
            )
            steps, swizzle = tuple(size * n for n in steps[1:]), swizzle * (swizzle > 16)
            self.memory[target] = TiledTensor(
                self.buffer(base), size, dims, steps, sides, swizzle, _ELEMENTS[kind]
            )
        elif callee in ("mosaic_gpu_launch_kernel", "mosaic_gpu_build_kernel_spec"):
            grid, cluster, block = (tuple(given[n : n + 3]) for n in (1, 4, 7))
            parameters = given[12 + (callee != "mosaic_gpu_launch_kernel")]
            self.launches.append(_Launch(grid, cluster, block, given[10], parameters))
        else:
            raise ValueError(callee)

    def arguments(self, ptx: str, table: int) -> list[Any]:
        """Each parameter is a pointer, or else an array of tensor maps."""
        found = []
        header = ptx.partition(".entry")[2].partition(")")[0]
        for n, size in enumerate(re.findall(r"_param_\d+(?:\[(\d+)\])?", header)):
            start = self.memory[table + 8 * n]
            maps = tuple(self.memory[start + k] for k in range(0, int(size or 0), _MAP_BYTES))
            found.append(maps or self.buffer(self.memory[start]))
        return found


def mosaic_launch(
    op: Instruction, dump: dict[str, str], reads: list[Buffer], writes: list[Buffer]
) -> tuple[KernelLaunch, Binary]:
    ptx, name = dump["ptx"], re.sub(r"\W", "_", op.name)
    try:
        host = _HostFunction(dump["host"], [*reads, *writes])
        ((grid, cluster, block, shared_bytes, table),) = host.launches
        arguments = host.arguments(ptx, table)
    except (ValueError, LookupError, TypeError) as error:
        raise UnsupportedError(
            f"the launch of the Mosaic kernel %{op.name} has something unknown here: {error}"
        ) from None
    directive = (
        f" .reqnctapercluster {', '.join(map(str, cluster))}" if math.prod(cluster) > 1 else ""
    )
    ptx = re.sub(r"\.entry [\w$]+(\([^)]*\))", rf".entry {name}\1{directive}", ptx)
    # The plugin declares one byte, and relies on the dynamic shared memory that follows it.
    ptx = re.sub(r"(\.shared .* __dynamic_shmem__\d+);", r"\1[];", ptx)
    launch = KernelLaunch(op, [*reads, *writes], writes, name, grid, block, arguments, shared_bytes)
    return launch, Binary(ptx, is_hand_written=True)
