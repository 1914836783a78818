"""Opcodes taken apart into a name, types and modifiers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import PtxError

_BYTE_PAIRS = ["e4m3x2", "e5m2x2", "e3m2x2", "e2m3x2", "ue8m0x2"]
_BYTES = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"]
PAIRS = frozenset(["f32x2", "f16x2", "bf16x2", "s16x2", "u16x2", "e2m1x2", *_BYTE_PAIRS])
DTYPES: dict[str, np.dtype[Any]] = {
    **{
        f"{ptx}{n}": np.dtype(f"{kind}{n // 8}")
        for ptx, kind in ("bu", "uu", "si")
        for n in (8, 16, 32, 64)
    },
    **{f"f{n}": np.dtype(f"f{n // 8}") for n in (32, 64)},
    **dict.fromkeys([*_BYTES, "e2m1x2"], np.dtype("u1")),
    **dict.fromkeys(["f16", "bf16", *_BYTE_PAIRS], np.dtype("u2")),
    **dict.fromkeys(["tf32", "f16x2", "bf16x2", "s16x2", "u16x2"], np.dtype("u4")),
    "f32x2": np.dtype("u8"),
    "b128": np.dtype("V16"),
    "pred": np.dtype(bool),
}
HELD_AS_BITS = PAIRS | {"f16", "bf16", "tf32", *_BYTES}
"""Nothing may do integer arithmetic on these by mistake."""
U8, U16, U32, U64, F32, F64, PRED = map(DTYPES.__getitem__, "u8 u16 u32 u64 f32 f64 pred".split())
ROUNDINGS = frozenset(["rn", "rz", "rm", "rp"])
SHARED = "shared shared::cta shared::cluster"


class Operation(NamedTuple):
    reads: list[np.dtype[Any]]
    compute: Callable[..., Any]


class Form:
    """An opcode's parts. Each modifier must be taken, so that none is silently ignored."""

    def __init__(self, opcode: str) -> None:
        self.opcode = opcode
        self.name, *parts = opcode.split(".")
        self.types = [part for part in parts if part in DTYPES]
        self.modifiers = [part for part in parts if part not in DTYPES]

    @property
    def dtype(self) -> np.dtype[Any]:
        if not self.types:
            raise self.unknown()
        return DTYPES[self.types[-1]]

    def take(self, choices: Any) -> str | None:
        for modifier in self.modifiers:
            if modifier in (choices.split() if isinstance(choices, str) else choices):
                self.modifiers.remove(modifier)
                return modifier
        return None

    def one_of(self, choices: Any) -> str:
        if (modifier := self.take(choices)) is None:
            raise self.unknown()
        return modifier

    def require(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.one_of(modifier)

    def unknown(self) -> PtxError:
        return PtxError(f"the simulator does not implement {self.opcode}")

    def finish(self, types: int = 1) -> None:
        if self.modifiers or len(self.types) != types:
            raise self.unknown()
