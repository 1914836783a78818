"""A module with everything that it is run with."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...ir import Module
from ...ir.values import flatten

DeviceArgs = Sequence[Sequence[Any]]
"""One list of arguments for each device."""


@dataclass(frozen=True)
class Run:
    module: Module
    device_args: DeviceArgs
    options: Mapping[str, Any] = field(default_factory=dict)

    def fingerprint(self) -> bytes:
        leaves = flatten(tuple(map(tuple, self.device_args)))
        data = b"".join(np.asarray(x).tobytes() for x in leaves if x is not None)
        return hashlib.sha256(f"{self.module}{self.options}".encode() + data).digest()

    @property
    def instructions(self) -> int:
        return sum(1 for _ in self.module.entry.walk())

    @property
    def operations(self) -> int:
        """Return the instructions other than parameters and constants."""
        return sum(op.opcode not in ("parameter", "constant") for op in self.module.entry.walk())

    @property
    def elements(self) -> int:
        """Count the elements of all the arrays that the module takes or makes."""
        return sum(leaf.size for op in self.module.entry.walk() for leaf in op.shape.leaves())
