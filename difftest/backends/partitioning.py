"""Checks that a compiler has really partitioned a sharded module."""

from collections.abc import Sequence

from ...ir import Module, UnsupportedError
from ...ir.manual import stated_shardings
from ...ir.sharding import Sharding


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
