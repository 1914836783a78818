"""Shape and attribute rules, one file per family of opcodes."""

from . import (  # noqa: F401 - importing a family registers its rules
    collective,
    control,
    dynamic,
    elementwise,
    external,
    indexing,
    linalg,
    movement,
    random,
    reduction,
)
from .rule import RULES, UNDECLARED, infer_shape

__all__ = ["RULES", "UNDECLARED", "infer_shape"]
