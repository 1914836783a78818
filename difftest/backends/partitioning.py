"""What the XLA backends check of a sharded module's compilation."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...ir import ExecutionError, HloError, Module, UnsupportedError
from ...ir.devices import is_sharded
from ...ir.manual import stated_shardings
from ...ir.sharding import Sharding
from ..transform.shardings import unsharded

_INVALID = re.compile(r"INVALID_ARGUMENT|\[hlo verifier\]")
_REAL_REFUSAL = re.compile(r"[Ss]harding|StableHLO|[Uu]nsupported|not supported")
"""The first is what XLA's verifier says of a bad sharding that it was given."""


@contextmanager
def own_invalid_ops_as_crashes(module: Module, run: Callable[[Module], object]) -> Iterator[None]:
    """XLA calls an op invalid in the same words whether it was given it or its partitioner wrote
    it. It is the partitioner's if the module runs without its shardings."""
    try:
        yield
    except UnsupportedError as error:
        said = error.message.partition("\n")[0]
        if not (_INVALID.search(said) and is_sharded(module)) or _REAL_REFUSAL.search(said):
            raise
        if str(plain := unsharded(module)) == str(module):  # Manual regions are all that it has.
            raise
        try:
            run(plain)
        except HloError:
            raise error from None
        raise ExecutionError(error.message) from None


def require_partitioned(module: Module, taken: Sequence[Sequence[int]] | None) -> None:
    """`taken` has the dimensions of each array that a device's program takes, or is None if no
    partitioner made that program. A right result would then say nothing of the partitioner."""
    if taken is None:
        raise UnsupportedError(f"{module.name} is sharded, but the compiler did not partition it")
    arrays = [
        (p, shape, sharding or Sharding())
        for p in module.entry.parameters
        for shape, sharding in zip(p.shape.leaves(), stated_shardings(module, p), strict=True)
        if shape.is_array
    ]
    for (p, shape, sharding), dims in zip(arrays, taken, strict=True):
        splits = list(zip(shape.dims, sharding.tiles, dims, strict=False))
        # Shardy loosens a sharding that does not divide an argument.
        divides = shape.size and all(size % parts == 0 for size, parts, _ in splits)
        if divides and any(own > size // parts for size, parts, own in splits):
            raise UnsupportedError(
                f"%{p.name} is {shape} with sharding {sharding}, but the compiler did not "
                f"partition it so: each device takes {shape.with_dims(dims)}",
                p.location,
            )
