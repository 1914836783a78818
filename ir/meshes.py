"""Lists and meshes of devices, which shardings and replica groups are written over."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .limiting import current_limits
from .scanner import Scanner

_Item = TypeVar("_Item")

_NUMBER = re.compile(r"\d{1,18}")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)"|(\d+)""")
_MOST_AXES = 32
_IDS_PER_DEVICE = 64
"""A module may name this many times more devices than a run may have."""


class Axis(NamedTuple):
    """An axis of a mesh or, written `'x':(2)4`, its factor of size 4 that follows one of 2."""

    name: str
    before: int = 1
    size: int = 0


class Mesh(NamedTuple):
    axes: tuple[tuple[str, int], ...]
    device_ids: tuple[int, ...] = ()
    """The ids in row-major order. If there are none, the devices are numbered in that order."""

    def grid(self, groups: Sequence[Sequence[Axis | str]]) -> np.ndarray[Any, Any]:
        """Arrange the devices with a dimension for each group of axes, and one for the rest."""
        sizes = dict(self.axes)
        named = [[Axis(a) if isinstance(a, str) else a for a in group] for group in groups]
        spans = [
            [(a.name, a.before, a.before * (a.size or sizes[a.name])) for a in group]
            for group in named
        ]
        used, factors = [span for group in spans for span in group if span[1] != span[2]], []
        for name, size in self.axes:
            cuts = sorted({1, size, *(cut for axis, *ends in used if axis == name for cut in ends)})
            factors += [(name, low, high) for low, high in itertools.pairwise(cuts)]
        ids = np.array(self.device_ids or _iota(list(sizes.values())))
        try:
            order = [
                *map(factors.index, used),
                *(n for n, f in enumerate(factors) if f not in used),
            ]
            ids = ids.reshape([high // low for _, low, high in factors]).transpose(order)
            return ids.reshape(*(math.prod(high // low for _, low, high in g) for g in spans), -1)
        except (ValueError, ZeroDivisionError):
            raise ValueError("its axes overlap, or do not fit the mesh") from None


def _iota(dims: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    limits = current_limits()
    if len(dims) > _MOST_AXES or math.prod(dims) > _IDS_PER_DEVICE * limits.max_devices:
        what = (
            f"{list(dims[:9])} names over {_IDS_PER_DEVICE} times the devices that a run may have"
        )
        raise limits.error("max_devices", what)
    ids = np.arange(math.prod(dims)).reshape(dims)
    return (ids if order is None else ids.transpose(order)).ravel().tolist()


def listed(scanner: Scanner, brackets: str, item: Callable[[Scanner], _Item]) -> list[_Item]:
    scanner.expect(brackets[0])
    items = []
    while not scanner.accept(brackets[1]):
        if items:
            scanner.expect(",")
        items.append(item(scanner))
    return items


def number(scanner: Scanner) -> int:
    return int((scanner.match(_NUMBER) or scanner.fail_expected("a number"))[0])


def read_device_ids(scanner: Scanner) -> list[int]:
    """Read ids that are written `0,1,2`, or as a transposed iota, `[2,4]T(1,0)`."""
    if scanner.sees("["):
        dims = listed(scanner, "[]", number)
        return _iota(dims, listed(scanner, "()", number) if scanner.accept("T") else None)
    ids = [number(scanner)]
    while scanner.accept(","):
        ids.append(number(scanner))
    return ids


def _axis_name(scanner: Scanner) -> str:
    return "".join((scanner.match(_QUOTED) or scanner.fail_expected("an axis")).groups(""))


def read_mesh(scanner: Scanner) -> Mesh:
    """Read what follows XLA's `mesh` or Shardy's `#sdy.mesh<`."""

    def sized(scanner: Scanner) -> tuple[str, int]:
        name = _axis_name(scanner)
        scanner.expect("=")
        return name, number(scanner)

    axes, ids = listed(scanner, "[]", sized), []
    if scanner.accept(",") and scanner.accept("device_ids"):
        scanner.expect("=")
        if scanner.accept("("):
            ids = read_device_ids(scanner)
            scanner.expect(")")
        else:
            ids = listed(scanner, "[]", number)
    return Mesh(tuple(axes), tuple(ids))


def read_axes(scanner: Scanner, mesh: Mesh) -> list[Axis]:
    """Read axes such as `{'x', 'y':(1)2, ?}`. A question mark leaves the rest to propagation."""

    def axis(scanner: Scanner) -> Axis | None:
        if scanner.accept("?"):
            return None
        name, names = _axis_name(scanner), [name for name, _ in mesh.axes]
        if name not in names and not (name.isdigit() and int(name) < len(names)):
            scanner.fail(f"the mesh has no axis {name!r}")
        name = name if name in names else names[int(name)]
        if not scanner.accept(":"):
            return Axis(name)
        (before,) = listed(scanner, "()", number)
        return Axis(name, before, number(scanner))

    return list(filter(None, listed(scanner, "{}", axis)))
