# pyright: reportMissingImports=false
"""Lends CPU tensors to the simulator, and remembers which of their bytes nothing has written."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...gpu import sim
from ...ref.numerics import Array

_POISON = {1: 0x7F, 2: 0x7FA5, 4: 0x7FA57FA5, 8: 0x7FF57FA57FA57FA5}
"""The fill for each element size. It is a NaN in the floats of that size, and a large integer."""


def _bytes_of(storage: Any) -> Array:
    if not (size := storage.nbytes()):
        return np.zeros(0, np.uint8)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(storage.data_ptr()))


def _version(tensor: Any) -> int | None:
    return None if tensor.is_inference() else tensor._version


@dataclass
class _Blank:
    """A storage that came from `torch.empty`. PyTorch's own writes show as missing poison."""

    unwritten: Array
    poison: np.generic
    is_ambiguous: bool
    """Whether a real value may equal the poison, as a short integer may."""
    version: int | None
    left_by: tuple[str, str] | None = None
    """The last kernel that wrote some of it, and its name for the tensor."""


class TensorLedger:
    """Its methods must be called with PyTorch's function modes off."""

    def __init__(self) -> None:
        self._blanks: Any = WeakIdKeyDictionary()
        self.exposed: Any = WeakIdKeyDictionary()
        """The storages whose address was taken, and so may be in a table of pointers."""

    def mark_empty(self, tensor: Any) -> None:
        storage, size = tensor.untyped_storage(), min(tensor.element_size(), 8)
        poison = np.dtype(f"u{size}").type(1 if tensor.dtype == torch.bool else _POISON[size])
        _bytes_of(storage).view(poison.dtype)[:] = poison
        is_ambiguous = size < (2 if tensor.is_floating_point() else 4)
        unwritten = np.ones(storage.nbytes(), bool)
        self._blanks[storage] = _Blank(unwritten, poison, is_ambiguous, _version(tensor))

    def blank(self, storage: Any, tensor: Any = None) -> _Blank | None:
        """The record of a storage, brought up to date, or None if it is all written."""
        if (blank := self._blanks.get(storage)) is None:
            return None
        data = _bytes_of(storage)
        is_changed = tensor is None or blank.version is None or _version(tensor) != blank.version
        if data.size == blank.unwritten.size and not (blank.is_ambiguous and is_changed):
            is_poison = data.view(blank.poison.dtype) == blank.poison
            blank.unwritten &= np.repeat(is_poison, blank.poison.itemsize)
            if blank.unwritten.any():
                return blank
        del self._blanks[storage]
        return None

    def copy(self, tensor: Any) -> Any:
        """A copy of a tensor, which is unwritten where the tensor is."""
        new, blank = tensor.clone(), self.blank(tensor.untyped_storage(), tensor)
        if blank and new.stride() == tensor.stride() and new.nbytes == blank.unwritten.size:
            own = replace(blank, unwritten=blank.unwritten.copy(), version=_version(new))
            self._blanks[new.untyped_storage()] = own
        return new

    def carry_gaps(self, tensor: Any, new: Any) -> None:
        """Mark a new tensor whose elements were each made from one of `tensor`, in order."""
        storage, size = new.untyped_storage(), new.element_size()
        is_own = storage is not tensor.untyped_storage() and storage.nbytes() == new.nbytes
        if not (is_own and new.numel() == tensor.numel() and (gaps := self.gaps(tensor))):
            return
        (missing, kernel, name), values = gaps, _bytes_of(storage).copy()
        self.mark_empty(new)
        blank, strides = self._blanks[storage], [n * size for n in new.stride()]
        flags = np.lib.stride_tricks.as_strided(blank.unwritten, (*new.shape, size), (*strides, 1))
        flags[...], blank.left_by = missing.reshape(*new.shape, 1), (kernel, name)
        np.copyto(_bytes_of(storage), values, where=~blank.unwritten)

    def gaps(self, tensor: Any) -> tuple[Array, str, str] | None:
        """The elements that a kernel has left unwritten, that kernel, and its name for them."""
        blank = self.blank(tensor.untyped_storage(), tensor)
        if not (blank and blank.left_by and tensor.numel()):
            return None
        size = tensor.element_size()
        flags, strides = blank.unwritten[tensor.storage_offset() * size :], tensor.stride()
        found = np.lib.stride_tricks.as_strided(flags, tensor.shape, [n * size for n in strides])
        return (found, *blank.left_by) if found.any() else None


class LentMemory:
    """The simulator's copy of the storages that one launch is given."""

    def __init__(self, ledger: TensorLedger) -> None:
        self._ledger = ledger
        self._lent: dict[int, tuple[Any, str, sim.Pointer, _Blank | None]] = {}

    def _whole(self, storage: Any, name: str, tensor: Any = None) -> sim.Pointer:
        if id(storage) not in self._lent:
            # Triton relies on the alignment of the address that it has seen.
            start, size = storage.data_ptr() % 16, storage.nbytes()
            whole = sim.Pointer(sim.Allocation(start + size), start, size)
            whole.write(_bytes_of(storage))
            if blank := self._ledger.blank(storage, tensor):
                whole.allocation.written[whole.span] = ~blank.unwritten
            self._lent[id(storage)] = storage, name, whole, blank
        return self._lent[id(storage)][2]

    def pointer(self, tensor: Any, name: str) -> sim.Pointer:
        """A kernel may touch the bytes from the tensor's first element to its last."""
        whole, size = self._whole(tensor.untyped_storage(), name, tensor), tensor.element_size()
        if not tensor.numel():
            return replace(whole, size=0)
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        offset = whole.offset + tensor.storage_offset() * size
        return sim.Pointer(whole.allocation, offset, (last + 1) * size)

    def at_address(self, address: int, name: str) -> sim.Pointer | None:
        """The rest of the storage that holds an address which came from `data_ptr()`."""
        for storage in self._ledger.exposed:
            if 0 <= (offset := address - storage.data_ptr()) < storage.nbytes():
                whole = self._whole(storage, name)
                return sim.Pointer(whole.allocation, whole.offset + offset, whole.size - offset)
        return None

    def table(self, tensor: Any, name: str) -> sim.PointerTable | None:
        """Read a table of addresses, or return None if the tensor holds anything else."""
        if tensor.dtype not in (torch.int64, torch.uint64) or not tensor.is_contiguous():
            return None
        own, pointers = self.pointer(tensor, name), []
        for address in own.allocation.data[own.span].copy().view(np.uint64):
            if (pointer := self.at_address(int(address), name)) is None:
                return None
            pointers.append(pointer)
        return sim.PointerTable(tuple(pointers)) if pointers else None

    def _each(self) -> Iterator[tuple[Array, Array, Array, str, _Blank | None]]:
        for storage, name, whole, blank in self._lent.values():
            data, written = whole.allocation.data[whole.span], whole.allocation.written[whole.span]
            yield _bytes_of(storage), data, written, name, blank

    @property
    def newly_written(self) -> int:
        return sum(int((x & blank.unwritten).sum()) for _, _, x, _, blank in self._each() if blank)

    def give_back(self, kernel: str, fills_blanks: bool = True) -> None:
        for own, data, written, name, blank in self._each():
            changed = own != data
            if blank and not fills_blanks:
                changed &= ~blank.unwritten
            elif blank:
                # An output that the kernel has not touched at all looks like an unused input.
                if (written & blank.unwritten).any():
                    blank.left_by = kernel, name
                blank.unwritten &= ~written
            np.copyto(own, data, where=changed)

    def abandon(self, kernel: str) -> None:
        """After a fault, what the launch did not reach is zero, so that it is not blamed again."""
        for _, data, written, _, _ in self._each():
            data[~written], written[:] = 0, True
        self.give_back(kernel)
