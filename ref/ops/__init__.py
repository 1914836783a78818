"""The meaning of each opcode, one file per family."""

from . import (  # noqa: F401 - importing a family registers its evaluators
    collective,
    control,
    dynamic,
    elementwise,
    external,
    indexing,
    lapack,
    linalg,
    movement,
    random,
    reduction,
    sorting,
    sparse,
)
