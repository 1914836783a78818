"""Valid modules with their inputs, one file per family of opcodes."""

import importlib
from typing import TYPE_CHECKING, Any

from . import (  # noqa: F401 - importing a family registers its steps
    collective,
    control,
    dynamic,
    elementwise,
    external,
    idioms,
    indexing,
    linalg,
    loops,
    models,
    movement,
    random,
    reduction,
    sorting,
)
from .example import Example

if TYPE_CHECKING:
    from .strategies import arguments, element_types, modules, mutants, shapes

__all__ = ["Example", "arguments", "element_types", "modules", "mutants", "shapes"]


def __getattr__(name: str) -> Any:
    # Hypothesis is slow to import, and most commands do not need it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".strategies", __name__), name)
