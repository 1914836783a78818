"""Element types."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["pred", "signed", "unsigned", "float", "complex", "token", "opaque", "tuple"]


@dataclass(frozen=True, eq=False, repr=False)
class ElementType:
    """One of HLO's primitive types. Each exists once, so `is` compares them."""

    name: str
    kind: Kind
    bits: int
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return element_type, (self.name,)

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @cached_property
    def is_array(self) -> bool:
        return self.kind not in ("token", "opaque", "tuple")

    @cached_property
    def component(self) -> "ElementType":
        """The type of a complex number's parts; any other type is its own."""
        return TYPES[f"f{self.bits // 2}"] if self.is_complex else self

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or pred."""
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @cached_property
    def finfo(self) -> Any:
        return ml_dtypes.finfo(self.component.dtype)


def _all_types() -> list[ElementType]:
    def dtype(name: str) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, name, name))

    types = [ElementType("pred", "pred", 1, dtype("bool"))]
    for bits in (1, 2, 4, 8, 16, 32, 64):
        types.append(ElementType(f"s{bits}", "signed", bits, dtype(f"int{bits}")))
        types.append(ElementType(f"u{bits}", "unsigned", bits, dtype(f"uint{bits}")))
    types += [ElementType(f"f{n}", "float", n, dtype(f"float{n}")) for n in (16, 32, 64)]
    types.append(ElementType("bf16", "float", 16, dtype("bfloat16")))
    narrow = {
        4: ["e2m1fn"],
        6: ["e2m3fn", "e3m2fn"],
        8: ["e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"],
    }
    for bits, formats in narrow.items():
        types += [
            ElementType(f"f{bits}{f}", "float", bits, dtype(f"float{bits}_{f}")) for f in formats
        ]
    types += [ElementType(f"c{n}", "complex", n, dtype(f"complex{n}")) for n in (64, 128)]
    return types + [ElementType(k, k, 0, dtype("void")) for k in ("token", "opaque", "tuple")]


TYPES = {t.name: t for t in _all_types()}
_BY_DTYPE = {t.dtype: t for t in TYPES.values() if t.is_array}

PRED, TOKEN, TUPLE = TYPES["pred"], TYPES["token"], TYPES["tuple"]
S32, S64, U32, U64 = TYPES["s32"], TYPES["s64"], TYPES["u32"], TYPES["u64"]
F16, BF16, F32, F64 = TYPES["f16"], TYPES["bf16"], TYPES["f32"], TYPES["f64"]
C64, C128 = TYPES["c64"], TYPES["c128"]


def element_type(key: Any) -> ElementType:
    """Return the element type with this HLO name (`"f32"`) or NumPy dtype."""
    if isinstance(key, ElementType):
        return key
    found = TYPES.get(key) if isinstance(key, str) else _BY_DTYPE.get(np.dtype(key))
    if found is None:
        raise ValueError(f"{key!r} is not an HLO element type")
    return found


def complex_of(component: ElementType) -> ElementType:
    return TYPES[f"c{2 * component.bits}"]
