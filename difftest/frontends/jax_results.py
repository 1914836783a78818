"""Matches a result that the user gives to the arrays that a JAX function returns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ...ir import InputError
from ...ir.readers.jax_tracer import is_value
from .jax_runtime import physical

_NUMBERED = re.compile(r"(?:arr_|out)(\d+)")


def _name(path: Any) -> str:
    """A key and an attribute are named alike, since saving a tree may turn one into the other."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _words(paths: Sequence[Any]) -> list[list[str]]:
    return [[x for x in _name(path).split("/") if x and not x.isdigit()] for path in paths]


@dataclass(frozen=True)
class ReturnedTree:
    paths: Sequence[Any]
    weak_types: Mapping[int, Any]
    """The dtype at each position where the function may have returned a Python number."""
    refs: Sequence[str]
    """The names of the Refs whose final values follow the function's own results."""

    def leaves(self, result: Any) -> list[Any]:
        if isinstance(result, Mapping) and jax.tree_util.all_leaves([result]):
            result = dict(result)  # Such as what `np.load` returns.
        given = [x for x in jax.tree.flatten_with_path(result)[0] if is_value(x[1])]
        if self.refs and len(given) == len(self.paths):
            raise InputError(
                f"the function also writes to {', '.join(self.refs)}, so give result=(what it "
                "returned, then each Ref's final array), while the Refs hold their values from "
                "before the call"
            )
        leaves = [given[n][1] for n in self._order([path for path, _ in given])]
        return [
            np.asarray(x, self.weak_types[n])
            if type(x) is float and n in self.weak_types
            else physical(x)
            for n, x in enumerate(leaves)
        ]

    def _order(self, paths: Sequence[Any]) -> Sequence[int]:
        """JAX sorts the keys of a dict but not of an OrderedDict, so positions can mislead."""
        places, given = range(len(paths)), list(map(_name, paths))
        wanted = list(map(_name, self.paths))
        if given != wanted and sorted(given) == sorted(set(wanted)):
            position = dict(zip(given, places, strict=True))
            return [position[name] for name in wanted]
        if _words(paths) == _words(self.paths):
            return places
        numbers = [int(found[1]) for found in map(_NUMBERED.fullmatch, given) if found]
        if len(numbers) == len(given):
            return sorted(places, key=numbers.__getitem__)
        has_keys = any(isinstance(key, jax.tree_util.DictKey) for path in paths for key in path)
        if has_keys and len(given) == len(wanted) > 1 and not self.refs:
            stray = [name for name in given if name not in wanted] or given
            raise InputError(
                f"the result has {', '.join(stray[:8])}, but the function returns "
                f"{', '.join(wanted[:8])}; use those keys, or give a list of the arrays in order"
            )
        return places
