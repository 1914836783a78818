"""The ways in which a caller may give a module."""

import os
from collections.abc import Sequence
from typing import Any

from ...ir import InputError, Module, load, parse, verify


def as_module(given: Any, args: Sequence[Any] = ()) -> Module:
    """A verified module, from itself, its text or its path."""
    if isinstance(given, str) and "=" in given and not os.path.exists(given):
        given = parse(given)
    if not isinstance(given, Module | str | os.PathLike):
        raise InputError(f"expected a module, its text or path, or a function, not {given!r:.80}")
    module = given if isinstance(given, Module) else load(given, args or None)
    verify(module)
    return module
