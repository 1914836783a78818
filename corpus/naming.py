"""Finds each parameter's array among named ones, such as a checkpoint's."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from ..ir import InputError, Instruction
from ..ir.fields import unquoted

_OP_NAME = re.compile(r'\bop_name=("(?:[^"\\]|\\.)*")')
_MOST_SHOWN = 8


def _words(name: str) -> tuple[str, ...]:
    """Split a name, so that `params['h'][0]`, `params.h.0` and `params/h/0` compare equal."""
    return tuple(re.findall(r"[^\W_]+", name))


def _names(parameter: Instruction) -> list[str]:
    """List the parameter's name, that name without XLA's number, and its pytree path if
    it has one.
    """
    path = _OP_NAME.search(parameter.attr("metadata") or "")
    return [
        parameter.name,
        re.sub(r"\.\d+$", "", parameter.name),
        *([unquoted(path[1])] if path else []),
    ]


def _listed(names: Collection[str]) -> str:
    rest = len(names) - _MOST_SHOWN
    return ", ".join(list(names)[:_MOST_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def keys_by_name(file: str, parameters: Sequence[Instruction], keys: Collection[str]) -> list[str]:
    """Return each parameter's key. A key may omit the argument's name from the start of a pytree
    path, and keys that match no parameter are ignored.
    """
    by_words = defaultdict(list)
    for key in keys:
        by_words[_words(key)].append(key)
    owners: dict[str, Instruction] = {}
    missing = []
    for parameter in parameters:
        names = _names(parameter)
        inside = (
            re.sub(r"^\w+(?=[\[.])", "", names[2]) if names[2:] else names[1].partition("__")[2]
        )
        choices = [[name] for name in names if name in keys]
        choices += [by_words[_words(name)] for name in (*names[1:], inside) if _words(name)]
        found = next(filter(None, choices), [])
        if len(found) > 1:
            raise InputError(f"{file}: any of {_listed(found)} could be %{parameter.name}")
        if not found:
            missing.append(f"arg{parameter.attr('number')}: {parameter.shape} ({names[-1]})")
        elif (other := owners.setdefault(found[0], parameter)) is not parameter:
            raise InputError(f"{file}: {found[0]} could be %{other.name} or %{parameter.name}")
    if missing:
        raise InputError(
            f"{file} holds {_listed(keys) or 'nothing'}, but the module needs {_listed(missing)}"
        )
    return list(owners)
