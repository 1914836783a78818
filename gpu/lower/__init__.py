"""Each opcode's lowering, one file per family: into simpler ops, or into code for one element."""

from . import (  # noqa: F401 - importing a family registers its lowerings
    contraction,
    control,
    elementwise,
    fourier,
    indexing,
    linalg,
    movement,
    random,
    reduction,
    sorting,
)
