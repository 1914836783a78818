"""Loads compiled kernels onto a GPU, and lets them go with their programs."""

import itertools
import tempfile
import threading
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from .base import Binary

_LOADS_BETWEEN_SWEEPS = 1024
_loads = itertools.count(1)


class LoadedKernels:
    """The kernels that one device has loaded. That device must be the current one."""

    def __init__(self, cupy: Any, arch: str) -> None:
        self._cupy, self._arch = cupy, arch
        self._kernels: WeakKeyDictionary[Binary, dict[str, Any]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def get(self, binary: Binary, name: str, shared_bytes: int = 0) -> Any:
        with self._lock:
            kernels = self._kernels.setdefault(binary, {})
            if name not in kernels:
                kernels |= self._load(binary, {name, *binary.kernels})
            # A kernel must opt in to more than 48 KB, its static shared memory included.
            if shared_bytes and shared_bytes > kernels[name].max_dynamic_shared_size_bytes:
                kernels[name].max_dynamic_shared_size_bytes = shared_bytes
            return kernels[name]

    def _load(self, binary: Binary, names: set[str]) -> dict[str, Any]:
        number = next(_loads)
        if number % _LOADS_BETWEEN_SWEEPS == 0:
            self._cupy.clear_memo()  # CuPy keeps every module that it has loaded, by its path.
        # From source, CuPy would compile with -ftz=true; it takes a cubin only as a file.
        with tempfile.TemporaryDirectory(prefix="hlocheck-") as folder:
            path = Path(folder, f"{number}.cubin")
            path.write_bytes(binary.other_cubins.get(self._arch, binary.cubin))
            module = self._cupy.RawModule(path=str(path))
            return {name: module.get_function(name) for name in names}
