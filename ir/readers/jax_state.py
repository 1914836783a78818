"""Undoes what tracing does to a function that stores arrays, as in `self.w = self.w + x`.

Tracing such a function replaces the user's array with a tracer, which nothing can use afterwards.
"""

import functools
import operator
import os
import sys
import sysconfig
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

_MOST_OBJECTS, _MOST_OF_A_CONTAINER = 100_000, 2_000
"""The search takes the nearest objects first, and these keep it from reading a whole data set."""
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_UNSET: Any = object()


class _Holder(NamedTuple):
    """Something that can be assigned to, and what it held when it was found."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], None]
    contents: list[Any]

    def new_contents(self) -> list[Any]:
        now = self.read()
        if len(now) == len(self.contents) and all(map(operator.is_, now, self.contents)):
            return []
        old = set(map(id, self.contents))
        return [x for x in now if id(x) not in old]


def _holder(read: Callable[[], list[Any]], write: Callable[[list[Any]], None]) -> _Holder:
    return _Holder(read, write, read())


def _dictionary(entries: dict[Any, Any]) -> _Holder:
    before = dict(dict.items(entries))
    base: Any = OrderedDict if isinstance(entries, OrderedDict) else dict  # A subclass may refuse.

    def write(_: list[Any]) -> None:
        for key in dict.keys(entries) - before.keys():
            base.__delitem__(entries, key)
        for key, value in before.items():
            base.__setitem__(entries, key, value)

    return _holder(lambda: list(dict.values(entries)), write)


def _sequence(items: Any) -> _Holder:
    def write(values: list[Any]) -> None:
        items.clear()
        items.extend(values)

    return _holder(lambda: list(items), write)


def _variable(
    get: Callable[[], Any], put: Callable[[Any], Any], drop: Callable[[], Any]
) -> _Holder:
    def read() -> list[Any]:
        try:
            return [get()]
        except (AttributeError, KeyError, ValueError):
            return [_UNSET]

    def write(values: list[Any]) -> None:
        if values[0] is not _UNSET:
            put(values[0])
        elif read()[0] is not _UNSET:
            drop()

    return _holder(read, write)


def _slot(descriptor: Any, owner: Any) -> _Holder:
    methods = descriptor.__get__, descriptor.__set__, descriptor.__delete__
    return _variable(*(functools.partial(x, owner) for x in methods))


def _global(space: dict[str, Any], name: str) -> _Holder:
    return _variable(
        *(functools.partial(x, name) for x in (space.__getitem__, space.__setitem__, space.pop))
    )


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_users(space: dict[str, Any]) -> bool:
    """Say whether these are the globals of the user's own code."""
    file = space.get("__file__")
    return not str(file).startswith(_LIBRARIES) if file else space.get("__name__") == "__main__"


def _parts(x: Any) -> Iterator[Any]:
    """Yield the holders in an object, and the other objects that it leads to."""
    kind = type(x)
    if issubclass(kind, types.ModuleType):
        return
    if issubclass(kind, type):
        module = sys.modules.get(str(vars(x).get("__module__")))
        if module and _is_users(vars(module)):
            yield from (*vars(x).values(), *x.__bases__)
        return
    if issubclass(kind, dict):
        yield _dictionary(x)
    elif issubclass(kind, list | deque):
        yield _sequence(x)
    elif issubclass(kind, tuple):
        yield from x
    elif kind is types.MethodType:
        yield from (x.__self__, x.__func__)
    elif issubclass(kind, functools.partial):
        yield from (x.func, x.args, x.keywords)
    elif kind is types.FunctionType:
        yield from (_slot(types.CellType.cell_contents, cell) for cell in x.__closure__ or ())
        yield from (x.__defaults__, x.__kwdefaults__)
        if _is_users(x.__globals__):
            names = sorted(_names(x.__code__))
            used = [x.__globals__.get(name) for name in names]
            spaces = [x.__globals__, *(vars(m) for m in used if type(m) is types.ModuleType)]
            yield from (_global(own, name) for own in filter(_is_users, spaces) for name in names)
    elif str(kind.__module__).partition(".")[0] in ("jax", "jaxlib", "numpy") and not callable(x):
        return
    for base in (base for base in kind.__mro__ if "__slots__" in vars(base)):
        slots = (y for y in vars(base).values() if isinstance(y, types.MemberDescriptorType))
        yield from (_slot(slot, x) for slot in slots)
    with suppress(Exception):  # It may have none, and a proxy may raise anything.
        yield object.__getattribute__(x, "__dict__")
    yield kind


def _reachable(roots: Sequence[Any]) -> Iterator[Any]:
    seen, waiting = {}, deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        x = waiting.popleft()
        if type(x) not in _ATOMS and id(x) not in seen:
            seen[id(x)] = x
            yield x
            parts = x.contents if type(x) is _Holder else _parts(x)
            waiting.extend(islice(parts, _MOST_OF_A_CONTAINER))


class StoredState:
    """The variables, attributes and containers that a function and its arguments can reach."""

    def __init__(self, tracer: type, *roots: Any) -> None:
        self._tracer, self._holders = tracer, [x for x in _reachable(roots) if type(x) is _Holder]
        self._written: set[int] = set()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Afterwards, put back all that was in each holder which has ever gained a tracer.

        A real call writes arrays where tracing wrote tracers, so that is undone too. Any other
        holder, such as a callback's log or another thread's queue, keeps its changes.
        """
        try:
            yield
        finally:
            for n, holder in enumerate(self._holders):
                if any(
                    issubclass(type(x), self._tracer) for x in _reachable(holder.new_contents())
                ):
                    self._written.add(n)
            for holder in map(self._holders.__getitem__, self._written):
                holder.write(holder.contents)
