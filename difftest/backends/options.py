"""Backend options as they are written on a command line."""

import shlex
from collections.abc import Iterable
from typing import Any

from ...ir import InputError

_TRUTH = {"true": True, "false": False}
_LISTS = {"disable": ",", "xla_disable_hlo_passes": ",", "flags": " "}
"""Options that add up when they are repeated, with their separators. Of others, the last wins."""
_TEXTS = ("run", "python", "plugin")
"""Options that name a program or a path, which may be spelt like a number or a truth value."""


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (name and equals):
            raise InputError(f"write NAME=VALUE, not {pair!r}")
        name = name.replace("-", "_")
        if name in _LISTS:
            options[name] = _LISTS[name].join(filter(None, [options.get(name), text]))
        elif name in _TEXTS:
            options[name] = text
        else:
            options[name] = int(text) if text.isdecimal() else _TRUTH.get(text.lower(), text)
    return options


def checked_truth(name: str, value: Any) -> bool:
    """Refuse words such as `no` and `off`, which Python would take for true."""
    if value not in (False, True):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def parse_backend(text: str) -> tuple[str, dict[str, Any]]:
    """A backend's name with options of its own after it, as in `xla python=../old`."""
    try:
        name, *pairs = shlex.split(text.replace("\\", "\\\\"))  # Paths on Windows have backslashes.
    except ValueError:
        raise InputError(f"write a backend as 'NAME [OPTION=VALUE …]', not {text!r}") from None
    return name, parse_options(pairs)
