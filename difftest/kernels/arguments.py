# pyright: reportMissingImports=false
"""Turns the arguments of a Triton launch into the parameters of its PTX."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from ...gpu import sim
from ...gpu.sim.engine.tensor_maps import ELEMENT_TYPES
from ...ir import InputError, UnsupportedError
from .tensors import LentMemory
from .wording import TensorFacts

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}


class PtxArguments:
    def __init__(self, memory: LentMemory, metadata: Any) -> None:
        self._memory, self._maps = memory, list(getattr(metadata, "tensordesc_meta", None) or ())
        self.values: list[Any] = []
        self.names: list[str] = []
        self.tensors: dict[str, TensorFacts] = {}
        self.settings: dict[str, Any] = {}

    def append(self, name: str, value: Any) -> None:
        self.values.append(value)
        self.names.append(name)

    def add(self, name: str, kind: Any, value: Any) -> None:
        """`kind` is Triton's name for the type, or a tuple of such."""
        if isinstance(plain := getattr(value, "value", value), int | float | str):
            self.settings[name] = plain
        if isinstance(kind, tuple):
            for n, (own, item) in enumerate(zip(kind, value, strict=True)):
                self.add(f"{name}[{n}]", own, item)
        elif kind.startswith("tensordesc"):
            self._add_descriptor(name, value)
        elif kind.startswith("*"):
            self.append(name, self._pointer(name, value))
        elif kind in _FLOATS:
            self.append(name, np.array([value], _FLOATS[kind]).tobytes())
        elif kind != "constexpr":
            size = max(int(kind[1:]) // 8, 1)
            # An integer that is the address of a tensor may be cast to a pointer.
            pointer = self._memory.at_address(int(value), name) if size == 8 else None
            self.append(name, pointer or (int(value) % 256**size).to_bytes(size, "little"))

    def _tensor(self, name: str, value: Any) -> Any:
        tensor: Any = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
        if not (torch.is_tensor(tensor) and tensor.is_cpu):
            raise InputError(f"the simulator takes CPU tensors of PyTorch, and {name} is not one")
        is_part = tensor.nbytes < tensor.untyped_storage().nbytes()
        self.tensors[name] = TensorFacts(
            tuple(tensor.shape), tensor.stride(), tensor.element_size(), is_part
        )
        return tensor

    def _pointer(self, name: str, value: Any) -> Any:
        if value is None or isinstance(value, int):
            return self._memory.at_address(value or 0, name) or np.uint64(value or 0)
        tensor = self._tensor(name, value)
        return self._memory.table(tensor, name) or self._memory.pointer(tensor, name)

    def _add_descriptor(self, name: str, descriptor: Any) -> None:
        pointer = self._memory.pointer(self._tensor(name, descriptor.base), name)
        shape, strides = list(descriptor.shape), list(descriptor.strides)
        flags = [descriptor.padding == "nan"]
        flags += [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
        if not self._maps:  # Before Hopper, a descriptor is a pointer and some numbers.
            values = [pointer, *map(np.int64, shape + strides), *map(np.uint8, flags)]
        else:
            plan = self._maps.pop(0)
            if any(flags) or plan["fp4_padded"] or plan.get("is_im2col"):
                raise UnsupportedError(
                    f"{name} pads with NaN, rounds to TF32, pads fp4 or uses im2col, and the "
                    "simulator has only plain tensor descriptors"
                )
            size, box = plan["elem_size"], tuple(plan["block_size"][::-1])
            steps = tuple(size * n for n in strides[-2::-1])
            swizzle, element = (0, 32, 64, 128)[plan["swizzle"]], ELEMENT_TYPES[plan["elem_type"]]
            values = [
                sim.TensorMap(pointer, size, tuple(shape[::-1]), steps, box, swizzle, element)
            ]
        for value in (*values, *map(np.int32, shape), *map(np.int64, strides)):
            self.append(name, value)
